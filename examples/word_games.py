"""Games in which each observation and each action is one word, and a loop that plays them with any trainer.

A game's `reset(seed)` returns its first observation. Its `step(word)` returns the next observation, the reward, and
whether the game is over. A word that is no action wastes the turn.
"""

import gymnasium
import numpy as np
import torch
from word_models import word_model


class Walk:
    """End at a named place on a line. The reward is 1 there, falling to 0 four places away. Nothing else is shown."""

    turns, actions, goals = 16, ("left", "right", "wait"), range(-9, 10, 3)
    observations = tuple(f"goal{goal}" for goal in goals)

    def reset(self, seed):
        self.goal, self.place, self.turn = np.random.default_rng(seed).choice(self.goals), 0, 0
        return f"goal{self.goal}"

    def step(self, word):
        self.place, self.turn = self.place + (word == "right") - (word == "left"), self.turn + 1
        return "", max(0.0, 1 - abs(self.place - self.goal) / 4) * (self.turn == self.turns), False


class Lake:
    """Gymnasium's FrozenLake 8×8, not slippery, from a random square. The reward is 1 at the goal."""

    turns, firm, actions = 20, 1.0, ("left", "down", "right", "up")
    observations = tuple(map(str, range(64)))

    def __init__(self):
        self.env = gymnasium.make("FrozenLake8x8-v1", is_slippery=self.firm < 1, success_rate=self.firm).unwrapped
        is_ice = np.isin(self.env.desc.flatten(), [b"S", b"F"])
        self.env.initial_state_distrib = is_ice / is_ice.sum()

    def reset(self, seed):
        return str(self.env.reset(seed=seed)[0])

    def step(self, word):
        if word not in self.actions:
            return str(self.env.s), 0.0, False
        square, reward, is_over, *_ = self.env.step(self.actions.index(word))
        return str(square), reward, is_over


class SlipperyLake(Lake):
    """The lake with fewer turns, where one move in five slips."""

    turns, firm = 12, 0.8


class Guess:
    """GEM's GuessTheNumber from 1 to 10. It hints higher or lower, and a hit earns 1."""

    turns, actions = 4, tuple(map(str, range(1, 11)))
    observations = ("guess", "higher", "lower", "again")

    def __init__(self):
        import gem

        self.env = gem.make("game:GuessTheNumber-v0-easy")

    def reset(self, seed):
        self.env.reset(seed)
        return "guess"

    def step(self, word):
        if word not in self.actions:
            return "again", 0.0, False
        text, _, is_over, *_ = self.env.step(f"\\boxed{{{word}}}")
        hint = next((hint for hint in ("higher", "lower") if hint in text), "again")
        return hint, float(text.startswith("Congratulations")), is_over


class FirstWord:
    """Say 128 words, of which only the first counts. It earns 1, at the end, if it is the answer to the question."""

    turns, actions = 128, tuple(f"answer{number}" for number in range(8))
    observations = tuple(f"question{number}" for number in range(8))

    def reset(self, seed):
        self.question, self.said = np.random.default_rng(seed).integers(8), []
        return self.observations[self.question]

    def step(self, word):
        self.said.append(word)
        return "", float(len(self.said) == self.turns and self.said[0] == self.actions[self.question]), False


class Quiz(FirstWord):
    """Answer 50 questions in a row. Each right answer earns 1/50 at once."""

    turns = 50

    def reset(self, seed):
        self.draws = np.random.default_rng(seed)
        self.question = self.draws.integers(8)
        return self.observations[self.question]

    def step(self, word):
        reward, self.question = (word == self.actions[self.question]) / self.turns, self.draws.integers(8)
        return self.observations[self.question], reward, False


def player(game, seed):
    """A random model, nudged so that it says an action more often than another word."""
    model, tokenizer = word_model(["start", *game.actions, *game.observations], seed)
    model.model.embed_tokens.weight.data.normal_()[:, 0] = 2.5  # large, so that the first steps do not blur the words
    model.lm_head.weight.data[tokenizer.convert_tokens_to_ids(list(game.actions)), 0] = 2.5
    return model, tokenizer


@torch.no_grad()
def play(model, tokenizer, games, seeds):
    """Play one episode of each game at temperature 1, and return them as a `rollout_func` does."""
    vocabulary = tokenizer.get_vocab()
    words = sorted(vocabulary, key=vocabulary.get)
    prompts = [[vocabulary[game.reset(seed)]] for game, seed in zip(games, seeds, strict=True)]
    responses, masks, rewards = [[] for _ in games], [[] for _ in games], [[] for _ in games]
    playing, inputs, cache, last = list(range(len(games))), prompts, None, games[0].turns - 1
    for turn in range(last + 1):
        output = model(input_ids=torch.tensor(inputs), past_key_values=cache, use_cache=True)
        cache, inputs, kept = output.past_key_values, [], []
        actions = output.logits[:, -1].softmax(dim=-1).multinomial(1)[:, 0].tolist()
        for place, (row, action) in enumerate(zip(playing, actions, strict=True)):
            observation, reward, is_over = games[row].step(words[action])
            seen = [] if is_over or turn == last else [vocabulary[word] for word in observation.split()]
            responses[row] += [action, *seen]
            masks[row] += [1] + [0] * len(seen)
            rewards[row] += [float(reward)] + [0.0] * len(seen)
            if not is_over:
                inputs.append([action, *seen])
                kept.append(place)
        if not kept:
            break
        playing = [playing[place] for place in kept]
        cache.batch_select_indices(torch.tensor(kept))
    episodes = {"prompt_ids": prompts, "completion_ids": responses, "logprobs": None, "env_mask": masks}
    return episodes | {"token_rewards": rewards, "start": [prompt[0] for prompt in prompts]}
