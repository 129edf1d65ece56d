"""TRL-default PPO, our recipe with and without a stronger critic, and GRPO, on a task with a delayed reward.

    python examples/compare_grpo.py

The task is a walk. The prompt names a goal on a line, each response token steps left, right or not at all, and the
only reward comes after the last step: 1 at the goal, falling to 0 four places away.

Every method gets the same model, rollout size, temperature and number of episodes, those of value pre-training
included. Each is tuned on one seed, on a grid of learning rates that grows until the best is not at its edge. That
rate is then run on three other seeds. The final reward is the mean of the last tenth of the episodes.
"""

import argparse
import json
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from datasets import Dataset
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer
from word_models import word_model

from hf_ppo_ext import PPOConfig, PPOTrainer

GOALS = [-9, -6, -3, 0, 3, 6, 9]
STEPS, ROLLOUT, REACH = 16, 32, 4
LEARNING_RATES, FIRST_RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1), (3e-4, 1e-3, 3e-3)
TUNING_SEED, SEEDS = 0, (1, 2, 3)
PRETRAINING_SHARE, VALUE_EPOCHS = 1 / 15, 12
SMOOTHING = 5  # updates
CRITIC_RATE_FACTOR = 2  # on the policy's rate, in place of the recipe's own
DEFAULT, OURS, FITTED, GRPO = "PPO, TRL's defaults", "PPO, verifiable recipe", "PPO, stronger critic", "GRPO"


def learning_curve(method, learning_rate, seed, updates, folder):
    """The mean reward of each rollout's worth of episodes."""
    sampled, pretraining = [], max(1, round(updates * PRETRAINING_SHARE)) if method == FITTED else 0

    def near_goal(completions, goal, **kwargs):
        ends = [text.split().count("right") - text.split().count("left") for text in completions]
        rewards = [max(0.0, 1 - abs(end - target) / REACH) for end, target in zip(ends, goal, strict=True)]
        sampled.extend(rewards)
        return rewards

    model, tokenizer = word_model(["left", "right", "wait", *(f"goal{goal}" for goal in GOALS)], seed)
    prompts = Dataset.from_list([{"prompt": f"goal{goal}", "goal": goal} for goal in GOALS] * ROLLOUT)
    shared = {"output_dir": folder, "max_steps": updates - pretraining, "seed": seed, "learning_rate": learning_rate}
    shared |= {"per_device_train_batch_size": ROLLOUT, "gradient_accumulation_steps": 1, "temperature": 1.0}
    shared |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    parts = {"model": model, "processing_class": tokenizer, "reward_funcs": near_goal, "train_dataset": prompts}
    if method == GRPO:
        trainer = GRPOTrainer(
            args=GRPOConfig(**shared, max_completion_length=STEPS, gradient_checkpointing=False), **parts
        )
    else:
        settings = shared | ({} if method == DEFAULT else {"value_learning_rate": CRITIC_RATE_FACTOR * learning_rate})
        if method == FITTED:
            settings |= {"value_warmup_steps": 0, "num_value_epochs": VALUE_EPOCHS}
        settings |= {"response_length": STEPS, "stop_token": "eos", "num_sample_generations": 0}
        args = PPOConfig(**settings) if method == DEFAULT else PPOConfig.from_recipe("verifiable", **settings)
        trainer = PPOTrainer(args=args, **parts)
    trainer.remove_callback(PrinterCallback)
    if pretraining:
        trainer.fit_critic(pretraining * ROLLOUT)
    trainer.train()
    return np.reshape(sampled, (updates, ROLLOUT)).mean(axis=1).tolist()


def tune(method, updates, folder):
    """The final reward at each rate that was tried."""
    tried, wanted = {}, FIRST_RATES
    while rates := [rate for rate in wanted if rate not in tried]:
        tried |= {rate: float(final(learning_curve(method, rate, TUNING_SEED, updates, folder))) for rate in rates}
        best = LEARNING_RATES.index(max(tried, key=tried.get))
        wanted = LEARNING_RATES[max(0, best - 1) : best + 2]
    return dict(sorted(tried.items()))


def final(curves):
    curves = np.asarray(curves)
    return curves[..., -max(1, curves.shape[-1] // 10) :].mean(axis=-1)


def smooth(curve):
    return np.array([np.mean(curve[max(0, end - SMOOTHING) : end]) for end in range(1, len(curve) + 1)])


def report(results, folder):
    bar = final(results[GRPO]["curves"]).mean()
    figure, panel = plt.subplots(figsize=(7, 4), layout="constrained")
    print(f"\nmethod                   rate    final reward by seed   episodes to reach {bar:.2f}")
    for method, result in results.items():
        curves = np.array([smooth(curve) for curve in result["curves"]])
        episodes = ROLLOUT * np.arange(1, curves.shape[1] + 1)
        reached = episodes[curves.mean(axis=0) >= bar]
        finals = " ".join(f"{value:.2f}" for value in final(result["curves"]))
        print(f"{method:24} {result['rate']:<7g} {finals:22} {reached[0] if len(reached) else 'never'}")
        panel.plot(episodes, curves.mean(axis=0), label=method)
        panel.fill_between(episodes, curves.min(axis=0), curves.max(axis=0), alpha=0.2)
    panel.set(xlabel="episodes", ylabel="reward", title="Mean and range of three seeds")
    panel.legend()
    figure.savefig(folder / "compare_grpo.png", dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", type=Path, default="outputs/compare_grpo")
    parser.add_argument("--updates", type=int, default=150)
    options = parser.parse_args()

    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for method in (DEFAULT, OURS, FITTED, GRPO):
            tuning = tune(method, options.updates, folder)
            rate = max(tuning, key=tuning.get)
            print(
                f"{method}: final reward by learning rate",
                {key: round(float(value), 2) for key, value in tuning.items()},
                flush=True,
            )
            results[method] = {
                "rate": rate,
                "curves": [learning_curve(method, rate, seed, options.updates, folder) for seed in SEEDS],
            }
    options.output_dir.mkdir(parents=True, exist_ok=True)
    (options.output_dir / "curves.json").write_text(json.dumps(results))
    report(results, options.output_dir)


if __name__ == "__main__":
    main()
