"""PPO's default critic against no critic and against trl's GRPOTrainer, on small games and on the tutorial's task.

    python examples/compare_grpo.py                  # everything
    python examples/compare_grpo.py --tasks guess    # one task. Several such commands can run side by side.

All sides get the same model, number of episodes and temperature, a constant learning rate, gradients clipped at 1, and
no KL or entropy term. In the games they also share the loop that plays, and take four passes over each rollout. GRPO
samples groups of eight that share their game's seed, and the main trainer one episode for each seed. The side
`from_grpo` runs GRPO's very settings and rewards.

In the games, each side's learning rate is tuned for its mean reward, on a seed that is not reported. The grid of rates
extends until the best rate is not at an edge. Finished runs are kept in `output_dir`, and are not run again.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import trl
import verifiable_reward
import word_games
from datasets import Dataset
from scipy.stats import t as student
from transformers import PrinterCallback, TrainerCallback, set_seed

from hf_ppo_ext import PPOConfig, PPOTrainer, from_grpo

GRPO, NO_CRITIC, DEFAULTS, LOW_LAMBDA = "GRPO", "no critic", "default critic", "default critic, λ = 0.8"
FROM_GRPO = "from_grpo"  # GRPO's script with its import changed
# With vf_coef=0 all values stay 0, so whitening makes the rollout's mean return the baseline.
SETTINGS = {NO_CRITIC: {"vf_coef": 0.0}, DEFAULTS: {}, LOW_LAMBDA: {"lam": 0.8}}
GROUP_SIZE = 8
RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
END = 0.2  # the share of a run that counts as its end


class Curve(TrainerCallback):
    """Records each rollout's mean reward, and the processor seconds until it had been trained on."""

    def __init__(self, passes):
        self.rewards, self.seconds, self.steps_per_rollout = [], [], passes

    def on_train_begin(self, args, state, control, **kwargs):
        self.start = time.process_time()

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step % self.steps_per_rollout == 0:
            self.seconds.append(time.process_time() - self.start)


class Game:
    """A game of word_games.py. With `bias`, each prompt adds a constant of that spread, as a reward model might."""

    passes, first_rate, tuning_seeds, seeds = 4, 3e-3, (100,), range(5)

    def __init__(self, game, episodes=64, updates=50, bias=0.0, more_sides=()):
        self.game, self.length, self.episodes, self.updates, self.bias = game, 2 * game.turns, episodes, updates, bias
        self.sides = (GRPO, NO_CRITIC, DEFAULTS, *more_sides, FROM_GRPO)

    def parts(self, group_size, seed):
        model, tokenizer = word_games.player(self.game, seed)
        games, draws = [self.game() for _ in range(self.episodes)], np.random.default_rng(seed)

        def rollout(prompts, trainer):
            seeds = draws.integers(2**31, size=self.episodes // group_size).repeat(group_size).tolist()
            return word_games.play(model, tokenizer, games, seeds)

        prompts = Dataset.from_dict({"prompt": ["start"] * self.episodes * self.updates})
        return {"model": model, "processing_class": tokenizer, "train_dataset": prompts, "rollout_func": rollout}

    def scores(self, token_rewards, **kwargs):
        """What the curve shows, which leaves out the bias."""
        return [sum(each) for each in token_rewards]

    def rewards(self, token_rewards, start, **kwargs):
        biases = (self.bias * np.random.default_rng(prompt).normal() for prompt in start)
        return [[*each[:-1], each[-1] + bias] for each, bias in zip(token_rewards, biases, strict=True)]


class Sentences:
    """The task of verifiable_reward.py. A run takes minutes, so all sides have one rate, which is not tuned."""

    updates, episodes, passes, first_rate, tuning_seeds, seeds = 10, 16, 1, 1e-3, (), range(5)
    length, sides = verifiable_reward.RESPONSE_LENGTH, (GRPO, NO_CRITIC, DEFAULTS)
    scores = rewards = staticmethod(verifiable_reward.short_sentence)

    def parts(self, group_size, seed):
        set_seed(seed)
        prompts, adapter = verifiable_reward.prompt_sets()[0], verifiable_reward.adapter()
        return {"model": verifiable_reward.MODEL, "train_dataset": prompts, "peft_config": adapter}


TASKS = {
    "walk": Game(word_games.Walk),
    "lake": Game(word_games.Lake),
    "slippery": Game(word_games.SlipperyLake),
    "guess": Game(word_games.Guess, updates=80),
    "biased": Game(word_games.Walk, bias=1.0),
    "long": Game(word_games.FirstWord, episodes=32, updates=20),
    "quiz": Game(word_games.Quiz, episodes=32, updates=12, more_sides=[LOW_LAMBDA]),
    "sentences": Sentences(),
}


def train(task, side, rate, seed, folder, **changes):
    is_grpo = side in (GRPO, FROM_GRPO)
    curve = Curve(task.passes if is_grpo else 1)

    def reward(**kwargs):
        curve.rewards.append(float(np.mean(task.scores(**kwargs))))
        rewards = task.rewards(**kwargs)
        return [float(np.sum(each)) for each in rewards] if is_grpo else rewards  # GRPO takes one number for each

    parts = task.parts(GROUP_SIZE if is_grpo else 1, seed) | {"reward_funcs": reward, "callbacks": [curve]}
    shared = {"output_dir": folder, "seed": seed, "learning_rate": rate, "lr_scheduler_type": "constant"}
    shared |= {"per_device_train_batch_size": task.episodes, "gradient_accumulation_steps": 1, "temperature": 1.0}
    shared |= {"max_steps": task.updates * curve.steps_per_rollout, "max_grad_norm": 1.0, "logging_strategy": "no"}
    shared |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    if is_grpo:
        own = {"max_completion_length": task.length, "num_iterations": task.passes, "num_generations": GROUP_SIZE}
        library = trl if side == GRPO else from_grpo
        trainer = library.GRPOTrainer(args=library.GRPOConfig(**shared, **own, gradient_checkpointing=False), **parts)
    else:
        own = {"response_length": task.length, "num_ppo_epochs": task.passes, "kl_coef": 0.0}
        trainer = PPOTrainer(PPOConfig(**shared | own | SETTINGS[side] | changes, num_sample_generations=0), **parts)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return {"rewards": curve.rewards, "seconds": curve.seconds}


def runs(name, side, rate, seeds, folder):
    """The curves of one side at one learning rate. Each is trained unless it is on disk."""
    paths = [folder / name / f"{side} {rate} {seed}.json" for seed in seeds]
    for seed, path in zip(seeds, paths, strict=True):
        if not path.exists():
            with tempfile.TemporaryDirectory() as scratch:
                curve = train(TASKS[name], side, rate, seed, scratch)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(curve))
            print(f"{name}: {path.stem}: {np.mean(curve['rewards']):.3f} in {curve['seconds'][-1]:.0f} s", flush=True)
    return [json.loads(path.read_text()) for path in paths]


def tune(name, side, folder):
    """The learning rate with the highest mean reward on the tuning seeds."""
    task, tried = TASKS[name], {}
    best, previous = task.first_rate, None
    while task.tuning_seeds and best != previous:
        place, previous = RATES.index(best), best
        for rate in RATES[max(0, place - 1) : place + 2]:
            tried[rate] = np.mean([run["rewards"] for run in runs(name, side, rate, task.tuning_seeds, folder)])
        best = max(tried, key=tried.get)
    return best


def interval(values):
    """The mean over seeds, and half the width of its 95% interval."""
    count = len(values)
    return np.mean(values, axis=0), student.ppf(0.975, count - 1) * np.std(values, axis=0, ddof=1) / count**0.5


def mean_and_end(curves):
    means = [np.mean(each) for each in curves], [np.mean(each[-max(1, round(END * len(each))) :]) for each in curves]
    return " | ".join("{:.2f} ± {:.2f}".format(*interval(each)) for each in means)


def smooth(curve, width):
    return [np.mean(curve[max(0, end - width) : end]) for end in range(1, len(curve) + 1)]


def report(name, results, panel):
    """Print a task's rows of the table, and draw its curves. Equal seconds are those of the quickest side."""
    task = TASKS[name]
    seconds = {side: np.mean([run["seconds"] for run in own], axis=0) for side, (_, own) in results.items()}
    budget, episodes = min(each[-1] for each in seconds.values()), task.episodes * np.arange(1, task.updates + 1)
    bar = np.mean([run["rewards"][-round(END * task.updates) :] for run in results[GRPO][1]])
    for side, (rate, own) in results.items():
        curves = [run["rewards"] for run in own]
        timed = [curve[: max(1, (seconds[side] <= budget).sum())] for curve in curves]
        mean, margin = interval([smooth(curve, max(3, task.updates // 10)) for curve in curves])
        reached = next((f"{count / episodes[-1]:.0%}" for count in episodes[mean >= bar]), "never")
        cells = name, side, f"{rate:g}", mean_and_end(curves), reached, f"{seconds[side][-1]:.0f}", mean_and_end(timed)
        print("|", " | ".join(cells), "|")
        colour = f"C{[GRPO, *SETTINGS, FROM_GRPO].index(side)}"
        panel.plot(episodes, mean, label=side, color=colour)
        panel.fill_between(episodes, mean - margin, mean + margin, alpha=0.15, color=colour, linewidth=0)
    panel.set(title=name, xlabel="episodes")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", type=Path, default="outputs/compare_grpo")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    options = parser.parse_args()
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"  # trl's rollout_func is experimental
    torch.set_num_threads(1)

    results = {name: {} for name in options.tasks}
    for name, own in results.items():
        for side in TASKS[name].sides:
            rate = own[GRPO][0] if side == FROM_GRPO else tune(name, side, options.output_dir)
            own[side] = rate, runs(name, side, rate, TASKS[name].seeds, options.output_dir)

    print("| task | side | rate | mean | end | to GRPO's end | seconds | timed mean | timed end |")
    columns, rows = min(4, len(results)), -(-len(results) // 4)
    figure, panels = plt.subplots(rows, columns, figsize=(3 * columns, 3 * rows), layout="constrained", squeeze=False)
    for (name, own), panel in zip(results.items(), panels.flat, strict=False):
        report(name, own, panel)
    for spare in panels.flat[len(results) :]:
        spare.set_visible(False)
    panels[0, 0].set(ylabel="reward, with its 95% interval")
    lines = max((panel.get_legend_handles_labels() for panel in panels.flat), key=lambda each: len(each[0]))
    figure.legend(*lines, loc="outside lower center", ncols=len(lines[0]))
    figure.savefig(options.output_dir / "compare_grpo.png", dpi=80)


if __name__ == "__main__":
    main()
