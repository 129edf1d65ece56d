"""Teach FLAN-T5, an encoder-decoder, to answer in six words or so, by LoRA and a rule.

python examples/seq2seq.py
python examples/seq2seq.py --prompts my_prompts.jsonl
"""

import argparse

from datasets import Dataset
from peft import LoraConfig

from hf_ppo_ext import Critic, PPOConfig, PPOTrainer

WORDS = 6
TOPICS = ("bread", "a bicycle", "the moon", "a library", "rain", "a piano", "a volcano", "tea", "a map", "winter")
QUESTIONS = ("What is {}?", "Describe {}.", "Tell me about {}.", "Why do people like {}?", "Explain {} to a child.")


def full_answer(completions, **kwargs):
    """1 for six different words, falling to 0 for none and for twelve."""
    return [max(0.0, 1 - abs(len(set(text.lower().split())) - WORDS) / WORDS) for text in completions]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", default="outputs/seq2seq")
    parser.add_argument("--prompts", help="a JSON Lines file with a `prompt` in each line")
    parser.add_argument("--updates", type=int, default=24)
    options = parser.parse_args()

    built_in = [{"prompt": question.format(topic)} for topic in TOPICS for question in QUESTIONS]
    prompts = Dataset.from_json(options.prompts) if options.prompts else Dataset.from_list(built_in)
    prompts = prompts.train_test_split(0.2, seed=0)
    args = PPOConfig(
        options.output_dir,
        max_steps=options.updates,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        per_device_eval_batch_size=48,
        max_prompt_length=64,
        response_length=16,
        num_ppo_epochs=1,
        learning_rate=4e-3,
        kl_coef=0.005,
        num_sample_generations=0,
        save_strategy="no",
        save_value_model=True,
    )
    trainer = PPOTrainer(
        args,
        model="google/flan-t5-small",
        reward_funcs=full_answer,
        train_dataset=prompts["train"],
        eval_dataset=prompts["test"],
        peft_config=LoraConfig(r=16, lora_alpha=32, task_type="SEQ_2_SEQ_LM"),
        value_peft_config=LoraConfig(r=8),
    )
    before = trainer.evaluate()["eval_score"]
    trainer.train()
    after = trainer.evaluate()["eval_score"]
    trainer.save_model()
    [value] = Critic.from_pretrained(options.output_dir).score("What is bread?", "Bread is a")
    print(f"Held-out reward: {before:.2f} before, {after:.2f} after. The critic expects {value:.2f} of 'Bread is a'.")


if __name__ == "__main__":
    main()
