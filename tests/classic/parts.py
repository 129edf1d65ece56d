"""Tiny classic trainers, and the loop that scripts run on them."""

import torch
from datasets import Dataset

from hf_ppo_ext.classic import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer
from tests.support import tiny

SAMPLING = {"min_length": -1, "top_k": 0.0, "top_p": 1.0, "do_sample": True, "max_new_tokens": 4}


def model(family="llama", lora=False, dtype=torch.float32):
    adapter = tiny.lora(lora_dropout=0.3) if lora else None
    return AutoModelForCausalLMWithValueHead.from_pretrained(tiny.policy(family).to(dtype), peft_config=adapter)


def dataset(count):
    ids = tiny.ragged(count)
    columns = {"input_ids": ids, "query": list(map(tiny.text, ids)), "label": range(count), "review": ["long"] * count}
    return Dataset.from_dict(columns).with_format("torch")


def as_columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def trainer(kind=PPOTrainer, **overrides):
    """Keywords go to PPOConfig if it has such a field, else to the trainer."""
    fields = {name: overrides.pop(name) for name in list(overrides) if name in PPOConfig.__dataclass_fields__}
    config = PPOConfig(**{"batch_size": 4, "mini_batch_size": 2, "ppo_epochs": 1, "learning_rate": 1e-2} | fields)
    given = {"model": overrides.get("model") or model(), "tokenizer": tiny.tokenizer(), "data_collator": as_columns}
    return kind(config, **given | overrides)


def with_sgd(policy=None, **overrides):
    """A trainer whose change of weights is minus the gradient."""
    policy = policy or model()
    return trainer(model=policy, optimizer=torch.optim.SGD(policy.parameters(), 1.0), **overrides)


def episodes(seed=0):
    queries, responses = (list(map(torch.tensor, tiny.ragged(4, seed + shift, 2, 6))) for shift in (0, 100))
    return queries, responses, [torch.tensor(score + seed) for score in (1.0, -0.5, 0.25, 2.0)]


def loop(ppo):
    """Run one pass over the dataloader, and yield each batch, its rewards and its statistics."""
    for batch in ppo.dataloader:
        responses = ppo.generate(batch["input_ids"], batch_size=16, return_prompt=False, **SAMPLING)
        batch["response"] = ppo.tokenizer.batch_decode(responses)
        rewards = [(response >= 20).float().mean() for response in responses]
        stats = ppo.step(batch["input_ids"], responses, rewards)
        ppo.log_stats(stats, batch, rewards)
        yield batch, [reward.item() for reward in rewards], stats
