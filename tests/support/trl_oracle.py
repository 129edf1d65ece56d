"""Runs TRL 1.12 and records what it sampled and learned: `python -m tests.support.trl_oracle FOLDER`."""

import dataclasses
import inspect
import itertools
import sys
from pathlib import Path

import torch
from datasets import Dataset

from tests.support import architectures, tiny

CASES = [
    *(
        {"stop_token": stop, "kl_estimator": estimator, "whiten_rewards": whiten}
        for stop, estimator, whiten in itertools.product([None, "eos"], ["k1", "k3"], [False, True])
    ),
    {"stop_token": "eos", "missing_eos_penalty": 1.5, "gamma": 0.9, "lam": 0.8, "lr_scheduler_type": "linear"},
]
SETTINGS = {
    **tiny.SGD,
    "per_device_train_batch_size": 8,
    "total_episodes": 24,
    "response_length": 10,
    "num_ppo_epochs": 3,
    "cliprange_value": 0.05,
    "use_cpu": True,
    "bf16": False,
    "num_sample_generations": 0,
    "save_strategy": "no",
    "disable_tqdm": True,
}


def parts():
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})  # with no embedding, as in TRL's scripts
    return {
        "processing_class": tokenizer,
        "model": tiny.policy("gpt2"),
        "ref_model": tiny.policy("gpt2", seed=5, initializer_range=0.1),
        "reward_model": tiny.classifier("gpt2", seed=1),
        "value_model": tiny.classifier("gpt2", seed=2),
        "train_dataset": Dataset.from_dict({"input_ids": tiny.ragged(8)}),
    }


def train(ppo, folder, case):
    sampler, rollouts, inputs = ppo.ppo_trainer.batch_generation, [], parts()
    pad = inputs["processing_class"].pad_token_id

    def recording(model, queries, *rest):
        sequences, logits = sampler(model, queries, *rest)
        rollouts.append({"queries": [], "responses": []})
        for query, response in zip(queries.tolist(), sequences[:, queries.shape[1] :].tolist(), strict=True):
            length = response.index(tiny.EOS) + 1 if case["stop_token"] and tiny.EOS in response else len(response)
            rollouts[-1]["queries"].append([token for token in query if token != pad])
            rollouts[-1]["responses"].append(response[:length])
        return sequences, logits

    ppo.ppo_trainer.batch_generation = recording
    trainer = ppo.PPOTrainer(ppo.PPOConfig(str(folder), **SETTINGS | case), **inputs)
    trainer.train()
    ppo.ppo_trainer.batch_generation = sampler
    state = {name: tensor for name, tensor in trainer.model.state_dict().items() if "critic_backbone" not in name}
    return {"rollouts": rollouts, "weights": state, "logs": trainer.state.log_history}


def save_value_heads(ppo, folder):
    heads = {}
    for name, adapter, options in (
        ("full", None, {}),
        ("sharded", None, {"max_shard_size": "20KB"}),
        ("lora", tiny.lora(init_lora_weights=False), {}),
    ):
        model = ppo.AutoModelForCausalLMWithValueHead.from_pretrained(str(folder / "base"), peft_config=adapter).eval()
        (folder / name).mkdir()
        model.save_pretrained(str(folder / name), **options)
        logits, _, values = model(torch.tensor([[7, 8, 9]]))
        heads[name] = logits.detach(), values.detach()
    architectures.build("t5").save_pretrained(folder / "t5-base")
    model = ppo.AutoModelForSeq2SeqLMWithValueHead.from_pretrained(str(folder / "t5-base")).eval()
    model.save_pretrained(str(folder / "t5"))
    logits, _, values = model(**architectures.inputs_of(model.pretrained_model, [7, 8], [9]))
    return heads | {"t5": (logits.detach(), values.detach())}


if __name__ == "__main__":
    import trl
    from trl.experimental import ppo

    assert trl.__version__ == "1.12.0"
    folder = Path(sys.argv[1])
    tiny.policy().save_pretrained(folder / "base")
    record = {
        "runs": [train(ppo, folder, case) for case in CASES],
        "parameters": list(inspect.signature(ppo.PPOTrainer).parameters),
        "defaults": {
            field.name: field.default
            for field in dataclasses.fields(ppo.PPOConfig)
            if field.default is not dataclasses.MISSING
        },
        "value_heads": save_value_heads(ppo, folder),
    }
    torch.save(record, folder / "record.pt")
