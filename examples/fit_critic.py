"""Fit the critic that examples/sentiment.py saved to its finished policy, and measure it on held-out prompts.

python examples/sentiment.py
python examples/fit_critic.py
"""

import argparse
from pathlib import Path

from sentiment import RESPONSE_LENGTH, REWARD, prompt_sets
from transformers import AutoModelForSequenceClassification

from hf_ppo_ext import Critic

LAYERS = 3  # of distilgpt2's 6


def lower_layers(folder, count):
    """The saved critic without its upper layers. The time that they would take is better spent on more episodes."""
    critic = AutoModelForSequenceClassification.from_pretrained(folder)
    del critic.transformer.h[count:]
    critic.config.n_layer = count
    return critic


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", type=Path, default="outputs/sentiment", help="what the example wrote")
    parser.add_argument("--episodes", type=int, default=9200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder = options.output_dir / "_value_model"
    if not folder.is_dir():
        parser.error(f"{options.output_dir} holds no critic. Run examples/sentiment.py with that --output_dir first.")

    train_prompts, held_out = prompt_sets()
    critic = Critic.fit(
        options.output_dir,
        train_prompts,
        folder,
        eval_dataset=held_out,
        value_model=lower_layers(folder, LAYERS),
        reward_funcs=REWARD,
        reward_label="POSITIVE",
        response_length=RESPONSE_LENGTH,
        stop_token="none",
        episodes=options.episodes,
        exploration_temperature=1.0,
        learning_rate=3e-4,
        layer_decay=0.5,
        seed=options.seed,
        per_device_train_batch_size=32,
        local_rollout_sampling_batch_size=200,
        local_rollout_forward_batch_size=32,  # texts of like length share a pass, so little of it is padding
    )
    print(critic.report)
    print(f"\nThe critic and its card are in {folder}")


if __name__ == "__main__":
    main()
