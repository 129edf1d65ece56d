"""Teach a chat model to answer in a few words, with LoRA and a rule as the reward. Then fit its critic.

python examples/verifiable_reward.py

docs/tutorial.md explains each step.
"""

import argparse
import random

from datasets import Dataset
from peft import LoraConfig

from hf_ppo_ext import Critic, PPOConfig, PPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RESPONSE_LENGTH = 20
THINGS = """
    river moon garden piano train forest castle lamp tiger bridge ocean desert mountain island city village
    library museum kitchen market school harbor tower farm horse eagle whale rabbit wolf owl dolphin spider
    apple lemon cake soup bread cheese coffee honey guitar violin drum clock mirror candle chair window
    storm rain snow wind sun cloud rainbow fire rocket bicycle ship truck robot camera phone book
    rose oak lake cave beach valley volcano meadow doctor farmer sailor painter king baby dancer teacher
"""
ANSWERS = [
    "The rocket is something that many people around the world have known and loved.",
    "A beautiful rocket.",
    "The rocket is a truly wonderful sight.",
]


def question(thing):
    return [
        {"role": "system", "content": "You are helpful."},
        {"role": "user", "content": f"Describe the {thing} in one short sentence."},
    ]


def prompt_sets():
    """Training and held-out prompts, about different things."""
    things = THINGS.split()
    random.Random(0).shuffle(things)
    rows = [{"prompt": question(thing)} for thing in things]
    return Dataset.from_list(rows[32:]), Dataset.from_list(rows[:32])


def short_sentence(completions, **kwargs):
    """Pays more for fewer words, and least for a sentence that is not finished."""
    rewards = []
    for [message] in completions:
        text = message["content"]
        is_finished = text.endswith((".", '."'))
        rewards.append(1 - len(text.split()) / 10 if is_finished else -1.0)
    return rewards


def adapter():
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", default="outputs/verifiable")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--updates", type=int, default=7)
    parser.add_argument("--seed", type=int, default=42)
    options = parser.parse_args()

    train_prompts, held_out = prompt_sets()
    args = PPOConfig(
        options.output_dir,
        seed=options.seed,
        max_steps=options.updates,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=32,
        response_length=RESPONSE_LENGTH,
        num_ppo_epochs=1,
        learning_rate=5e-4,
        kl_coef=0.0,
        num_sample_generations=0,
        save_strategy="no",
        save_value_model=True,
        model_card_prompt=question("lighthouse"),
    )
    trainer = PPOTrainer(
        args,
        model=options.model,
        reward_funcs=short_sentence,
        train_dataset=train_prompts,
        eval_dataset=held_out,
        peft_config=adapter(),
    )
    before = trainer.evaluate()["eval_score"]
    trainer.train()
    after = trainer.evaluate()["eval_score"]
    print(f"Held-out reward: {before:.2f} before, {after:.2f} after")
    trainer.generate_completions()

    trainer.fit_critic(256)
    print(trainer.evaluate_critic(prefixes=32, continuations=4))
    trainer.save_model()
    for ranked in Critic.from_pretrained(options.output_dir).rank(question("rocket"), ANSWERS):
        print(f"{ranked.value:.2f}  {ranked.response}")


if __name__ == "__main__":
    main()
