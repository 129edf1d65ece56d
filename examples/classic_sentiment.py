"""Steer distilgpt2 towards positive text with TRL 0.11's loop, in the order of its sentiment notebook.

python examples/classic_sentiment.py
python examples/classic_sentiment.py --log_with tensorboard
"""

import argparse

import torch
from datasets import Dataset
from transformers import AutoTokenizer, pipeline

from hf_ppo_ext.classic import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer, set_seed
from hf_ppo_ext.classic.core import LengthSampler

SUBJECTS = (
    *("movie", "film", "book", "story", "ending", "plot", "acting", "music", "album", "concert", "show", "game"),
    *("restaurant", "food", "dinner", "coffee", "hotel", "room", "trip", "city", "weather", "service", "phone", "car"),
)
REVIEWS = (
    *("The {} was, all in all, what it was", "This {} is the kind that you", "I thought the {} would be a bit"),
    *("Honestly, the {} left me feeling", "My review of the {} is that", "After the {}, I had to say"),
    *("Our {} turned out to be rather", "That {} made me want to", "Overall the {} felt like a"),
)


def review_openings(tokenizer, subjects):
    """The first few tokens of each review, as `input_ids` and as the text `query`."""
    opening_length = LengthSampler(3, 7)

    def cut(row):
        ids = tokenizer.encode(row["review"])[: opening_length()]
        return {"input_ids": ids, "query": tokenizer.decode(ids)}

    reviews = Dataset.from_dict({"review": [review.format(subject) for review in REVIEWS for subject in subjects]})
    return reviews.map(cut).with_format("torch")


def as_columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", default="outputs/classic_sentiment")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--reward_model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--log_with", help="a tracker, such as tensorboard or wandb")
    options = parser.parse_args()

    config = PPOConfig(
        model_name=options.model,
        reward_model=options.reward_model,
        learning_rate=5e-5,
        batch_size=16,
        mini_batch_size=16,
        ppo_epochs=2,
        log_with=options.log_with,
        project_kwargs={"logging_dir": options.output_dir},
    )
    set_seed(config.seed)
    model = AutoModelForCausalLMWithValueHead.from_pretrained(config.model_name)
    ref_model = AutoModelForCausalLMWithValueHead.from_pretrained(config.model_name)
    tokenizer = AutoTokenizer.from_pretrained(config.model_name)
    tokenizer.pad_token = tokenizer.eos_token
    dataset, held_out = review_openings(tokenizer, SUBJECTS[8:]), review_openings(tokenizer, SUBJECTS[:8])
    trainer = PPOTrainer(config, model, ref_model, tokenizer, dataset=dataset, data_collator=as_columns)
    classifier = pipeline("sentiment-analysis", model=config.reward_model, device=trainer.accelerator.device)

    def positive_logits(texts):
        results = classifier(texts, top_k=None, function_to_apply="none", batch_size=16)
        return [torch.tensor(row["score"]) for rows in results for row in rows if row["label"] == "POSITIVE"]

    sampling = {"min_length": -1, "top_k": 0.0, "top_p": 1.0, "do_sample": True, "pad_token_id": tokenizer.eos_token_id}
    response_length = LengthSampler(4, 12)
    for epoch in range(options.epochs):
        for batch in trainer.dataloader:
            queries, responses = batch["input_ids"], []
            for query in queries:
                whole = trainer.generate(query, max_new_tokens=response_length(), **sampling)
                responses.append(whole.squeeze()[len(query) :])
            batch["response"] = [tokenizer.decode(response) for response in responses]
            rewards = positive_logits([a + b for a, b in zip(batch["query"], batch["response"], strict=True)])
            stats = trainer.step(queries, responses, rewards)
            trainer.log_stats(stats, batch, rewards)
            print(f"epoch {epoch}: reward {stats['ppo/mean_scores']:.2f}, KL {stats['objective/kl']:.2f}", flush=True)

    def mean_reward(writer):
        prompts = [ids.unsqueeze(0).to(trainer.accelerator.device) for ids in held_out[:]["input_ids"]]
        texts = [tokenizer.decode(writer.generate(ids, max_new_tokens=8, **sampling).squeeze()) for ids in prompts]
        return torch.stack(positive_logits(texts)).mean()

    before, after = mean_reward(ref_model), mean_reward(model)
    model.save_pretrained(options.output_dir)
    tokenizer.save_pretrained(options.output_dir)
    trainer.accelerator.end_training()
    print(f"The mean positive logit on held-out prompts: {before:.2f} before, {after:.2f} after.")


if __name__ == "__main__":
    main()
