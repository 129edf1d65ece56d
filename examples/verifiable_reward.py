"""Teach a chat model to answer a sum with the bare number, by LoRA and a rule that reads the `answer` column.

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
    """1 for a reply that ends on the right number, less a little for each character beyond it."""
    rewards = []
    for [message], expected in zip(completions, answer, strict=True):
        correct = re.findall(r"\d+", message["content"])[-1:] == [expected]
        rewards.append(1 - 0.03 * (len(message["content"]) - len(expected)) if correct else 0.0)
    return rewards


def adapters():
    """The policy's and the critic's."""
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"), LoraConfig(r=8)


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
    peft_config, value_peft_config = adapters()
    trainer = PPOTrainer(
        args,
        model=MODEL,
        reward_funcs=right_answer,
        train_dataset=train_prompts,
        eval_dataset=held_out,
        peft_config=peft_config,
        value_peft_config=value_peft_config,
    )
    before = trainer.evaluate()["eval_score"]
    trainer.train()
    after = trainer.evaluate()["eval_score"]
    trainer.generate_completions(sampling=True)
    trainer.save_model()
    print(f"Held-out reward: {before:.2f} before, {after:.2f} after")


if __name__ == "__main__":
    main()
