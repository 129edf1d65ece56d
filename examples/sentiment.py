"""Steer distilgpt2 towards positive text, with a sentiment classifier as the reward. Needs no GPU and no account.

python examples/sentiment.py
"""

import argparse
import random
from pathlib import Path

import matplotlib.pyplot as plt
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback

from hf_ppo_ext import PPOConfig, PPOTrainer

POLICY = "distilbert/distilgpt2"
REWARD = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESPONSE_LENGTH = 12

SUBJECTS = (
    *("movie", "film", "book", "story", "ending", "plot", "acting", "music", "album", "concert", "show", "game"),
    *("restaurant", "food", "dinner", "coffee", "hotel", "room", "trip", "city", "weather", "service", "phone"),
    *("laptop", "car", "class", "lecture", "meeting", "weekend", "party"),
)
OPENINGS = (
    *("The {} was", "This {} is", "I thought the {}", "Honestly, the {}", "My review: the {}"),
    *("After the {}, I", "Our {} turned out", "That {} made me", "Overall the {} felt", "They said the {}"),
)


def prompt_sets():
    """Training and held-out prompts, about different subjects."""
    subjects = random.Random(0).sample(SUBJECTS, len(SUBJECTS))
    return [
        Dataset.from_dict({"prompt": [opening.format(subject) for opening in OPENINGS for subject in part]})
        for part in (subjects[10:], subjects[:10])
    ]


class Progress(TrainerCallback):
    def on_log(self, args, state, control, logs, **kwargs):
        if "objective/scores" in logs:
            figures = f"positive {logs['objective/scores']:.2f}, KL {logs['objective/kl']:.2f}"
            print(f"update {state.global_step}/{state.max_steps}: {figures}", flush=True)


def show(trainer, moment):
    score = trainer.evaluate()["eval_score"]
    print(f"\n{moment}: the mean positive probability on held-out prompts is {score:.3f}")
    tokenizer, prompts = trainer.processing_class, trainer.eval_dataset["prompt"][::13]
    for prompt, response in zip(prompts, trainer.generate(tokenizer(prompts)["input_ids"]), strict=True):
        print(f"  {prompt + tokenizer.decode(response)!r}")
    print()


def plot(history, path):
    lines = [line for line in history if "objective/scores" in line]
    curves = {
        "Score": ["objective/scores"],
        "KL from the start, in nats": ["objective/kl"],
        "The critic's mean value, and the real return": ["val/mean_value", "val/mean_return"],
    }
    figure, panels = plt.subplots(1, 3, figsize=(12, 3.2), layout="constrained")
    for panel, (title, metrics) in zip(panels, curves.items(), strict=True):
        for metric in metrics:
            panel.plot([line["step"] for line in lines], [line[metric] for line in lines], label=metric)
        panel.set(title=title, xlabel="update")
        panel.legend()
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", default="outputs/sentiment")
    parser.add_argument("--updates", type=int, default=40)
    options = parser.parse_args()

    train_prompts, held_out = prompt_sets()
    args = PPOConfig(
        options.output_dir,
        max_steps=options.updates,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=50,
        response_length=RESPONSE_LENGTH,
        stop_token="none",
        num_ppo_epochs=1,
        learning_rate=4e-5,
        kl_coef=0.05,
        reward_label="POSITIVE",
        num_sample_generations=0,
        save_strategy="no",
        save_value_model=True,
        disable_tqdm=True,
    )
    trainer = PPOTrainer(args, model=POLICY, reward_funcs=REWARD, train_dataset=train_prompts, eval_dataset=held_out)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Progress)

    show(trainer, "Before")
    trainer.train()
    show(trainer, "After")
    trainer.save_model()
    plot(trainer.state.log_history, Path(options.output_dir) / "training.png")
    print(f"The policy, its critic and training.png are in {options.output_dir}")


if __name__ == "__main__":
    main()
