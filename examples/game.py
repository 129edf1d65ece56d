"""Learn to cross Gymnasium's FrozenLake 8×8 from any square, one move for each turn.

    python examples/game.py
    python examples/game.py --model HuggingFaceTB/SmolLM2-135M-Instruct --updates 2 --episodes 4 --turns 4

By default a small random model plays, whose words are the squares and the moves. The only reward is 1 at the goal.
"""

import argparse
from pathlib import Path

import gymnasium
import matplotlib.pyplot as plt
import numpy as np
from word_models import word_model

from hf_ppo_ext import PPOConfig, PPOTrainer

MOVES = ["left", "down", "right", "up"]
SIZE = 8
TEMPLATE = "{% for m in messages %}{{ m.content }} {% endfor %}"
RULES = f"Cross a lake of {SIZE} by {SIZE} squares to its last one. You are told your square. Say one of {MOVES}."


class Lake(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("FrozenLake8x8-v1", is_slippery=False))
        is_ice = np.isin(self.unwrapped.desc.flatten(), [b"S", b"F"])
        self.unwrapped.initial_state_distrib = is_ice / is_ice.sum()

    def reset(self, seed, options):
        self.square, info = self.env.reset(seed=seed)
        return str(self.square), info

    def step(self, action):
        move = next((number for number, name in enumerate(MOVES) if name in action.lower()), None)
        if move is None:
            return str(self.square), 0.0, False, False, {}
        self.square, *rest = self.env.step(move)
        return str(self.square), *rest


def word_player(seed):
    """A random model, nudged so that it says a move more often than a square."""
    model, tokenizer = word_model([*MOVES, *map(str, range(SIZE * SIZE))], seed)
    tokenizer.chat_template = TEMPLATE
    model.model.embed_tokens.weight.data[:, 0] = 0.05
    model.lm_head.weight.data[tokenizer.convert_tokens_to_ids(MOVES), 0] = 2.5
    return model, tokenizer


def show(trainer, when):
    [episode] = trainer.generate_completions(sampling=True)[:1]
    print(f"An episode {when}, from square {episode['query'].split()[-1]}, with a score of {episode['score']:g}:")
    print(episode["model response"].replace("\n", ", "))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", type=Path, default="outputs/game")
    parser.add_argument("--model", help="a chat model's id or folder")
    parser.add_argument("--updates", type=int, default=120)
    parser.add_argument("--episodes", type=int, default=64, help="in each update")
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    model, tokenizer = (options.model, None) if options.model else word_player(options.seed)
    rows = [{"prompt": [{"role": "system", "content": RULES}]} if options.model else {}]
    args = PPOConfig(
        str(options.output_dir),
        max_steps=options.updates,
        per_device_train_batch_size=options.episodes,
        per_device_eval_batch_size=options.episodes,
        max_turns=options.turns,
        max_turn_length=4 if options.model else 1,
        response_length=options.turns * (20 if options.model else 2),
        temperature=1.0,
        learning_rate=3e-6 if options.model else 2e-3,
        gamma=0.95,
        lam=0.8,
        num_ppo_epochs=2,
        max_grad_norm=1.0,
        kl_coef=0.0,
        num_sample_generations=0,
        num_completions_to_print=0,
        save_strategy="no",
        save_value_model=True,
        disable_tqdm=True,
        seed=options.seed,
    )
    datasets = {"train_dataset": rows, "eval_dataset": rows * options.episodes * 4}
    trainer = PPOTrainer(args, tokenizer, model, gym_factory=Lake, **datasets)
    show(trainer, "before")
    before = trainer.evaluate()["eval_score"]
    trainer.train()
    show(trainer, "after")
    after = trainer.evaluate()["eval_score"]
    trainer.save_model()

    lines = [line for line in trainer.state.log_history if "objective/scores" in line]
    figure, panel = plt.subplots(figsize=(7, 4), layout="constrained")
    panel.plot([line["episode"] for line in lines], [line["objective/scores"] for line in lines])
    panel.set(xlabel="episodes", ylabel="share that reaches the goal")
    figure.savefig(options.output_dir / "game.png", dpi=100)
    print(f"The policy, its critic and game.png are in {options.output_dir}.")
    print(f"Reaches the goal on held-out seeds: {before:.0%} before, {after:.0%} after")


if __name__ == "__main__":
    main()
