"""Runs TRL 1.12 and records what it sampled and learned: `python -m tests.support.trl_oracle FOLDER`."""

import dataclasses
import gc
import inspect
import itertools
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import get_peft_model

from tests.support import architectures, tiny, trl_habits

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


def train(ppo, folder, case, inputs=None):
    sampler, rollouts, inputs = ppo.ppo_trainer.batch_generation, [], inputs or parts()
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


def habits(ppo, folder):
    case = {"stop_token": "eos", "total_episodes": 8}
    sliced = trl_habits.with_slicing_reward(parts())
    return {
        "sliced": train(ppo, folder, case, sliced) | {"batches": sliced["reward_model"].batches},
        "frozen": train(ppo, folder, case, trl_habits.with_frozen_critic(parts())),
        "own_train": [trls_train_on_both(ppo, folder, adapted) for adapted in (False, True)],
    }


def trls_train_on_both(ppo, folder, adapted):
    """TRL's trainer, and a subclass of ours whose `train` is TRL's very function."""
    import hf_ppo_ext

    settings = SETTINGS | {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "total_episodes": 16}
    settings |= {"num_ppo_epochs": 1, "lr_scheduler_type": "linear", "num_sample_generations": 1}
    settings |= {"save_strategy": "steps", "save_steps": 2, "gradient_checkpointing": False}
    ours, weights = type("Ours", (hf_ppo_ext.PPOTrainer,), {"train": ppo.PPOTrainer.train}), []
    for kind, config in ((ppo.PPOTrainer, ppo.PPOConfig), (ours, hf_ppo_ext.PPOConfig)):
        inputs = parts()
        if adapted:
            inputs |= {"ref_model": None, "model": get_peft_model(inputs["model"], tiny.lora(fan_in_fan_out=True))}
        weights.append(trl_habits.seeded_train(kind(config(str(folder / kind.__name__), **settings), **inputs)))
    return weights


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
    import trl.trainer.utils
    from trl.experimental import ppo

    assert trl.__version__ == "1.12.0"
    trl.trainer.utils.redact_secrets = str  # which our trainer takes from a later trl
    gc.freeze()  # TRL collects garbage several times in each update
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
        "habits": habits(ppo, folder),
        "value_heads": save_value_heads(ppo, folder),
    }
    torch.save(record, folder / "record.pt")
