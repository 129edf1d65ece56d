"""The runs whose statistics are pinned in trl_numbers.json. To take them from TRL again:

    python -m tests.classic.oracle FOLDER

That installs TRL 0.11.4 and its libraries in FOLDER, unless they are there. So this file must also run under those.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models

from tests.support import processes

NUMBERS = Path(__file__).with_name("trl_numbers.json")
PACKAGES = {
    "0.11.4": "trl==0.11.4 transformers==4.45.2 tokenizers==0.20.3 accelerate==0.34.2 huggingface_hub==0.25.2 "
    "peft==0.13.2 datasets==3.0.2 fsspec==2024.9.0 tyro==0.8.14 docstring_parser shtab requests urllib3 certifi "
    "charset_normalizer aiohttp aiosignal frozenlist multidict yarl propcache attrs aiohappyeyeballs",
    "0.9.6": "trl==0.9.6",  # for score scaling, which crashes in 0.11.4
}
# A gamma of 0.7 spreads the returns. var_explained divides by their variance, which magnifies rounding.
SHARED_CASES = {
    "defaults": {"learning_rate": 1.41e-5, "ppo_epochs": 4},
    "abs": {"kl_penalty": "abs", "adap_kl_ctrl": False},
    "mse": {"kl_penalty": "mse", "gamma": 0.9, "lam": 0.8, "cliprange": 0.02, "cliprange_value": 0.02},
    "full": {"kl_penalty": "full", "target": 0.01},
    "whitening": {"whiten_rewards": True},
    "accumulation": {"batch_size": 8, "gradient_accumulation_steps": 2},
    "masks": {"masks": True},
    "scaling": {"use_score_scaling": True},
    "norm-and-clip": {"use_score_scaling": True, "use_score_norm": True, "score_clip": 0.8, "gamma": 0.7},
    "lora": {"lora": True},
}
CASES = {
    **{
        f"{family}-{name}": {"family": family, **case}
        for family in ("gpt2", "t5")
        for name, case in SHARED_CASES.items()
    },
    "gpt2-one-episode": {"family": "gpt2", "batch_size": 1, "mini_batch_size": 1, "gamma": 0.7},
    "gpt2-early-stop": {"family": "gpt2", "early_stopping": True, "target_kl": 1e-3, "ppo_epochs": 4},
    "gpt2-ratio-threshold": {"family": "gpt2", "ratio_threshold": 1.001},
    "gpt2-shared-layers": {"family": "gpt2", "shared": 1},
    "gpt2-sgd-schedule": {"family": "gpt2", "schedule": True, "gradient_accumulation_steps": 2},
    "llama-left-padding": {"family": "llama", "side": "left", "whiten_rewards": True, "masks": True},
}


def tokenizer(side):
    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(32)}, unk_token="w2"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="w1", eos_token="w1", padding_side=side
    )


def language_model(family):
    tokens = {"vocab_size": 32, "bos_token_id": 1, "eos_token_id": 1}
    if family == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
        return transformers.T5ForConditionalGeneration(
            transformers.T5Config(**tokens, **sizes, decoder_start_token_id=0)
        )
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **tokens, **sizes))


def value_head_model(library, family, lora, shift):
    """Its weights come from a formula, since random ones differ between versions of transformers."""
    model = language_model(family)
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, task_type="SEQ_2_SEQ_LM" if family == "t5" else "CAUSAL_LM"))
    model = getattr(library, f"AutoModelFor{'Seq2Seq' if family == 't5' else 'Causal'}LMWithValueHead").from_pretrained(
        model
    )
    for name, weight in model.named_parameters():
        wave = (torch.arange(weight.numel(), dtype=torch.float64) ** 2 * 0.37 + sum(name.encode())).sin()
        is_scale = weight.ndim == 1 and name.endswith("weight")
        weight.data.copy_((is_scale + 0.2 * wave + shift * wave.roll(1)).view_as(weight))
    return model


def episodes(count, step, family, masks):
    def tokens(row, length):
        return [2 + (7 * row + 11 * step + 5 * place**2) % 30 for place in range(length)]

    start, skipped = ([0], 2) if family == "t5" else ([], 0)
    queries = [torch.tensor(tokens(row, 1 + (3 * row + step) % 5)) for row in range(count)]
    responses = [torch.tensor([*start, *tokens(row + 9, 4 + (row + step) % 4), 1]) for row in range(count)]
    scores = [torch.tensor(1.5 * np.sin(2.0 * row + step) + 0.3, dtype=torch.float32) for row in range(count)]
    kept = [((torch.arange(len(ids) - skipped) + row) % 3 > 0).long() for row, ids in enumerate(responses)]
    return queries, responses, scores, kept if masks else None


def run(library, family, masks=False, lora=False, shared=None, schedule=False, side="right", **settings):
    """Return every scalar statistic but the times, for each of two steps."""
    defaults = {"batch_size": 4, "mini_batch_size": 2, "ppo_epochs": 2, "learning_rate": 2e-3, "horizon": 20}
    config, model = library.PPOConfig(**defaults | settings), value_head_model(library, family, lora, 0.0)
    parts = {"num_shared_layers": shared}
    if not lora and shared is None:
        parts["ref_model"] = value_head_model(library, family, lora, 0.03)
    if schedule:
        parts["optimizer"] = torch.optim.SGD(model.parameters(), 0.05)
        parts["lr_scheduler"] = torch.optim.lr_scheduler.ExponentialLR(parts["optimizer"], 0.5)
    trainer = library.PPOTrainer(config, model, tokenizer=tokenizer(side), **parts)
    steps = [trainer.step(*episodes(config.batch_size, step, family, masks)) for step in range(2)]
    return [
        {name: float(value) for name, value in stats.items() if np.isscalar(value) and not name.startswith("time/")}
        | {"keys": sorted(stats)}
        for stats in steps
    ]


def record():
    import trl

    cases = {
        name: case for name, case in CASES.items() if ("use_score_scaling" in case) == (trl.__version__ == "0.9.6")
    }
    print(
        json.dumps({"defaults": trl.PPOConfig().to_dict(), "runs": {name: run(trl, **cases[name]) for name in cases}})
    )


def pin(folder):
    path, records = [], []
    for version, packages in PACKAGES.items():
        path.insert(0, folder / version)
        if not path[0].exists():
            processes.python("-m", "pip", "install", "--no-deps", "--target", path[0], *packages.split())
        environment = processes.environment(*path, HF_HUB_OFFLINE="1")
        output = processes.python("-c", "from tests.classic.oracle import record; record()", env=environment).stdout
        records.append(json.loads(output.splitlines()[-1]))
    runs = records[0]["runs"] | records[1]["runs"]
    first = runs["gpt2-defaults"][0]
    names = sorted(first.keys() - {"keys"})
    lines = {"defaults": records[0]["defaults"] | {"exp_name": None}, "keys": first["keys"], "statistics": names}
    lines |= {case: [[round(stats[name], 7) for name in names] for stats in runs[case]] for case in CASES}
    NUMBERS.write_text("{\n" + ",\n".join(f'"{name}": {json.dumps(line)}' for name, line in lines.items()) + "\n}\n")


if __name__ == "__main__":
    pin(Path(sys.argv[1]).absolute())
