"""Each card's own snippet, run against the Hub, gives the model that was trained."""

import re

import peft
import pytest
import torch
from huggingface_hub import HfApi, ModelCard
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, PolicyAndValueWrapper
from tests.support import tiny

IDS = torch.tensor([[7, 8, 9]])


def run_snippet(hub, repo_id, branch="main"):
    card, names = ModelCard(hub.repos[repo_id].branches[branch]["README.md"].decode()), {}
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], names)
    return names.get("generator") or names["critic"]


def resized(base):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(40, mean_resizing=False)
    return {"model": model, "peft_config": tiny.lora(), "processing_class": tiny.tokenizer([*tiny.WORDS, *"abcdefgh"])}


def quantized(base):
    pytest.importorskip("bitsandbytes")
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return {"peft_config": tiny.lora(), "model_init_kwargs": {"quantization_config": quantization, "device_map": "cpu"}}


KINDS = {
    "whole": lambda base: {"max_shard_size": "100KB"},
    "value-head": lambda base: {"model": AutoModelForCausalLMWithValueHead.from_pretrained(base)},
    "lora": lambda base: {"peft_config": tiny.lora(), "value_peft_config": tiny.lora()},
    "dora": lambda base: {"peft_config": tiny.lora(use_dora=True), "model_adapter_name": "tuned"},
    "pissa": lambda base: {"peft_config": tiny.lora(init_lora_weights="pissa")},
    "fast-pissa": lambda base: {"peft_config": tiny.lora(init_lora_weights="pissa_niter_1")},
    "olora": lambda base: {"peft_config": tiny.lora(init_lora_weights="olora")},
    "ia3": lambda base: {"peft_config": peft.IA3Config()},
    "resized": resized,
    "qlora": quantized,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings(
    "ignore:init_lora_weights='pissa_niter_1' rewrites the base", "ignore:Setting `save_embedding_layers`"
)
def test_the_snippets_give_the_trained_models(kind, tmp_path, hub, repo_id, monkeypatch):
    if kind == "qlora":  # on some CPUs the snippet would run an inference kernel that rounds to bf16
        monkeypatch.setattr(pytest.importorskip("bitsandbytes.nn.modules"), "has_avx512bf16", lambda: False)
    base = f"{repo_id}-base"
    stored = torch.float32 if kind in ("resized", "qlora") else torch.bfloat16  # and trained in fp32 all the same
    tiny.policy(hidden_size=64, intermediate_size=64, num_hidden_layers=1).to(stored).push_to_hub(base)
    settings = {"hub_model_id": repo_id, "hub_revision": "run-1", "save_value_model": True, "max_steps": 1}
    trainer = tiny.trained(tmp_path, **{"model": base, **settings, **KINDS[kind](base)})
    trainer.push_to_hub()
    output, values = trainer.model.eval()(input_ids=IDS)
    assert_close(run_snippet(hub, repo_id, "run-1").model(IDS).logits, output.logits, atol=1e-4, rtol=0)
    [result] = run_snippet(hub, f"{repo_id}-value-model", "run-1")("w7 w8 w9")
    assert result["score"] == pytest.approx(values[0, -1].item(), abs=1e-4)


@pytest.mark.parametrize("loader", ["trainer", "user"])
def test_an_adapter_remembers_its_bases_revision(loader, tmp_path, hub, repo_id):
    base = f"{repo_id}-base"
    tiny.policy(seed=5).push_to_hub(base)
    HfApi().create_branch(base, branch="step1000")
    tiny.policy().push_to_hub(base)
    AutoModelForCausalLM.from_pretrained(base)  # so that the cache holds both
    parts = {"model": base, "model_init_kwargs": {"revision": "step1000"}}
    if loader == "user":
        parts = {"model": AutoModelForCausalLM.from_pretrained(base, revision="step1000")}
    trainer = tiny.trained(tmp_path, peft_config=tiny.lora(), hub_model_id=repo_id, save_value_model=True, **parts)
    trainer.push_to_hub()
    assert trainer.policy_model.active_peft_config.revision is None  # the user's object
    for model in (run_snippet(hub, repo_id).model, PolicyAndValueWrapper.from_pretrained(repo_id).policy):
        assert_close(model(IDS).logits, trainer.policy_model(IDS).logits)
