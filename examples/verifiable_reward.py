"""Teach a chat model to answer a sum briefly, by LoRA and a rule that reads the `answer` column.

python examples/verifiable_reward.py
"""

import argparse
import random
import re

from datasets import Dataset
from peft import LoraConfig

from hf_ppo_ext import PPOConfig, PPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = {"role": "system", "content": "Reply with a number."}


def sums():
    pairs = [(first, second) for first in range(1, 11) for second in range(1, 11)]
    random.Random(0).shuffle(pairs)
    rows = [
        {"prompt": [SYSTEM, {"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)} for a, b in pairs
    ]
    return Dataset.from_list(rows[32:]), Dataset.from_list(rows[:32])


def right_answer(completions, answer, **kwargs):
    """0 for a wrong answer, 1 for the bare right number, and at least 0.5 for a longer reply that ends on it."""
    rewards = []
    for [message], expected in zip(completions, answer, strict=True):
        is_right = re.findall(r"\d+", message["content"])[-1:] == [expected]
        rewards.append(0.5 + 0.5 * len(expected) / len(message["content"]) if is_right else 0.0)
    return rewards


def adapter():
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", default="outputs/verifiable")
    parser.add_argument("--updates", type=int, default=12)
    options = parser.parse_args()

    train_prompts, held_out = sums()
    args = PPOConfig(
        options.output_dir,
        max_steps=options.updates,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=32,
        response_length=12,
        num_ppo_epochs=1,
        learning_rate=5e-4,
        kl_coef=0.0,
        num_sample_generations=0,
        save_strategy="no",
    )
    trainer = PPOTrainer(
        args,
        model=MODEL,
        reward_funcs=right_answer,
        train_dataset=train_prompts,
        eval_dataset=held_out,
        peft_config=adapter(),
    )
    before = trainer.evaluate()["eval_score"]
    trainer.train()
    after = trainer.evaluate()["eval_score"]
    trainer.generate_completions(sampling=True)
    trainer.save_model()
    print(f"Held-out reward: {before:.2f} before, {after:.2f} after")


if __name__ == "__main__":
    main()
