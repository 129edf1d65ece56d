"""PPO against trl's GRPOTrainer, on four small games and on a chat model that learns sums.

    python examples/compare_grpo.py                  # everything, in about two hours on one core
    python examples/compare_grpo.py --tasks guess    # one task. Several such commands can run side by side.

All sides get the same model, episodes and temperature, a constant learning rate, gradients clipped at 1, and no KL
or entropy term. In the games they also share the loop that plays. A GRPO group shares its game's seed.

Each side is tuned for its mean reward, on seeds that are not reported. First comes the learning rate, on a grid that
extends until the best is not at an edge. Then the games try four passes over a rollout in place of one, at that rate,
the first, and the next lower of each. Last, GRPO tries other group sizes, and the recipe's side the other
recipes. Finished runs are kept in `output_dir`, and are not run again.
"""

import argparse
import itertools
import json
import os
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import verifiable_reward
import word_games
from datasets import Dataset
from scipy.stats import t as student
from transformers import PrinterCallback, TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer

from hf_ppo_ext import PPOConfig, PPOTrainer

GAMES = {
    "walk": word_games.Walk,
    "lake": word_games.Lake,
    "slippery": word_games.SlipperyLake,
    "guess": word_games.Guess,
}
GRPO, DEFAULTS, RECIPE, CONTEXT = "GRPO", "PPO, defaults", "PPO, best recipe", "PPO, with context"
VARIANTS = {GRPO: (8, 4, 16), DEFAULTS: (None,), RECIPE: ("verifiable", "sao", "bpco"), CONTEXT: (None,)}
RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
CRITIC_FACTOR = 2  # a recipe's critic gets this times the policy's rate, since its own rates are for large models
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
    episodes, passes, first_rate, tuning_seeds, seeds = 64, (1, 4), 3e-3, (100, 101), range(10)

    def __init__(self, game):
        self.game, self.length, self.updates = game, 2 * game.turns, 50 if game.turns > 4 else 80
        self.sides = [GRPO, DEFAULTS, RECIPE, *([CONTEXT] if game.hides else [])]

    def parts(self, side, group_size, seed):
        model, tokenizer = word_games.player(self.game, seed)
        games, draws = [self.game() for _ in range(self.episodes)], np.random.default_rng(seed)

        def rollout(prompts, trainer):
            seeds = draws.integers(2**31, size=self.episodes // group_size).repeat(group_size).tolist()
            played = word_games.play(model, tokenizer, games, seeds)
            return played | ({"critic_context": played["hidden"]} if side == CONTEXT else {})

        prompts = Dataset.from_dict({"prompt": ["start"] * self.episodes * self.updates})
        return {"model": model, "processing_class": tokenizer, "train_dataset": prompts, "rollout_func": rollout}

    def reward(self, outcome, **kwargs):
        return outcome


class Sums:
    """The task of verifiable_reward.py."""

    updates, episodes, passes, first_rate, tuning_seeds, seeds = 10, 16, (1,), 3e-4, (100,), range(3)
    length, sides, reward = 12, (GRPO, DEFAULTS), staticmethod(verifiable_reward.right_answer)

    def parts(self, side, group_size, seed):
        set_seed(seed)
        policy, critic = verifiable_reward.adapters()
        parts = {"model": verifiable_reward.MODEL, "train_dataset": verifiable_reward.sums()[0], "peft_config": policy}
        return parts | ({} if side == GRPO else {"value_peft_config": critic})


TASKS = {name: Game(game) for name, game in GAMES.items()} | {"sums": Sums()}


def train(task, side, rate, passes, variant, seed, folder, **changes):
    curve = Curve(passes if side == GRPO else 1)

    def reward(**kwargs):
        curve.rewards.append(float(np.mean(rewards := task.reward(**kwargs))))
        return rewards

    parts = task.parts(side, variant if side == GRPO else 1, seed) | {"reward_funcs": reward, "callbacks": [curve]}
    shared = {"output_dir": folder, "seed": seed, "learning_rate": rate, "lr_scheduler_type": "constant"}
    shared |= {"per_device_train_batch_size": task.episodes, "gradient_accumulation_steps": 1, "temperature": 1.0}
    shared |= {"max_steps": task.updates * curve.steps_per_rollout, "max_grad_norm": 1.0, "logging_strategy": "no"}
    shared |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True} | changes
    if side == GRPO:
        own = {"max_completion_length": task.length, "num_iterations": passes, "num_generations": variant}
        trainer = GRPOTrainer(args=GRPOConfig(**shared, **own, gradient_checkpointing=False), **parts)
    else:
        own = {"response_length": task.length, "num_ppo_epochs": passes, "kl_coef": 0.0, "num_sample_generations": 0}
        if variant is not None:
            own |= {"value_learning_rate": CRITIC_FACTOR * rate}
            own |= {"num_value_epochs": 2 * passes} if variant == "sao" else {}
        args = PPOConfig(**shared, **own) if variant is None else PPOConfig.from_recipe(variant, **shared, **own)
        trainer = PPOTrainer(args, **parts)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return {"rewards": curve.rewards, "seconds": curve.seconds}


def runs(name, side, choice, seeds, folder):
    """The curves of one side with `choice`: its rate, passes and variant. Each is trained unless it is on disk."""
    paths = [folder / name / f"{side} {' '.join(map(str, choice))} {seed}.json" for seed in seeds]
    for seed, path in zip(seeds, paths, strict=True):
        if not path.exists():
            with tempfile.TemporaryDirectory() as scratch:
                curve = train(TASKS[name], side, *choice, seed, scratch)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(curve))
            print(f"{name}: {path.stem}: {np.mean(curve['rewards']):.3f} in {curve['seconds'][-1]:.0f} s", flush=True)
    return [json.loads(path.read_text()) for path in paths]


def tune(name, side, folder):
    """The rate, passes and variant with the highest mean reward on the tuning seeds."""
    task, tried = TASKS[name], {}

    def best_after(choices):
        for choice in choices:
            tried[choice] = np.mean([run["rewards"] for run in runs(name, side, choice, task.tuning_seeds, folder)])
        return max(tried, key=tried.get)

    best, previous, first = (task.first_rate,), None, VARIANTS[side][:1]
    while best != previous:
        place, previous = RATES.index(best[0]), best
        best = best_after(itertools.product(RATES[max(0, place - 1) : place + 2], task.passes[:1], first))
    # Also at the first rate, since the best says nothing where one pass learns nothing.
    places = [RATES.index(rate) for rate in (best[0], task.first_rate)]
    rates = sorted({RATES[max(0, place - lower)] for place in places for lower in (0, 1)})
    best = best_after(itertools.product(rates, task.passes[1:], first))
    return best_after((*best[:2], variant) for variant in VARIANTS[side] if variant != task.episodes)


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
    for side, (choice, own) in results.items():
        curves = [run["rewards"] for run in own]
        timed = [curve[: max(1, (seconds[side] <= budget).sum())] for curve in curves]
        mean, margin = interval([smooth(curve, max(3, task.updates // 10)) for curve in curves])
        reached = next((f"{count / episodes[-1]:.0%}" for count in episodes[mean >= bar]), "never")
        setting = ", ".join(str(each) for each in choice if each is not None)
        cells = name, side, setting, mean_and_end(curves), reached, f"{seconds[side][-1]:.0f}", mean_and_end(timed)
        print("|", " | ".join(cells), "|")
        panel.plot(episodes, mean, label=side)
        panel.fill_between(episodes, mean - margin, mean + margin, alpha=0.15)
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
            choice = tune(name, side, options.output_dir)
            own[side] = choice, runs(name, side, choice, TASKS[name].seeds, options.output_dir)

    print("| task | side | rate, passes, variant | mean | end | to GRPO's end | seconds | timed mean | timed end |")
    figure, panels = plt.subplots(1, len(results), figsize=(3 * len(results), 3.4), layout="constrained", squeeze=False)
    for (name, own), panel in zip(results.items(), panels[0], strict=True):
        report(name, own, panel)
    panels[0, 0].set(ylabel="reward, with its 95% interval")
    lines = max((panel.get_legend_handles_labels() for panel in panels[0]), key=lambda each: len(each[0]))
    figure.legend(*lines, loc="outside lower center", ncols=len(lines[0]))
    figure.savefig(options.output_dir / "compare_grpo.png", dpi=80)


if __name__ == "__main__":
    main()
