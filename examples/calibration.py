"""How soon a new critic beats the best constant, on a real model with no critic setting.

    python examples/calibration.py --model distilbert/distilgpt2 --scale 100

Half of the prompts lead into a number and half into words, and the reward is for a digit in the response. The figure
is the critic's squared error on each fresh rollout, over that of the rollout's own mean.
"""

import argparse
import random
from statistics import median

from hf_ppo_ext import PPOConfig, PPOTrainer

NUMBERS = ["The {} was built in the year", "The price of the {} is $", "The {} is located at No."]
WORDS = ["She loved the {} because", "My favourite thing about the {} is", "He walked to the {} and"]
PLACES = [
    "bridge",
    "castle",
    "school",
    "museum",
    "church",
    "library",
    "tower",
    "market",
    "theatre",
    "hotel",
    "station",
    "harbour",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", default="outputs/calibration")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scale", type=float, default=1.0, help="the reward for a digit")
    parser.add_argument("--updates", type=int, default=20)
    options = parser.parse_args()

    def has_digit(completions, **kwargs):
        return [options.scale * any(map(str.isdigit, text)) for text in completions]

    rows = [{"prompt": form.format(place)} for form in NUMBERS + WORDS for place in PLACES]
    random.Random(0).shuffle(rows)
    args = PPOConfig(
        options.output_dir,
        max_steps=options.updates,
        per_device_train_batch_size=16,
        response_length=6,
        stop_token="none",
        num_sample_generations=0,
        save_strategy="no",
    )
    trainer = PPOTrainer(args, model=options.model, reward_funcs=has_digit, train_dataset=rows)
    trainer.train()
    shares = [1 - line["val/skill"] for line in trainer.state.log_history if "val/skill" in line]
    print("Error over the best constant's, by update:", *(f"{share:.2f}" for share in shares))
    print(f"Median over the later half: {median(shares[len(shares) // 2 :]):.2f}")


if __name__ == "__main__":
    main()
