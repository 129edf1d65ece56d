"""Products in blocks against torch's own, and 4-bit layers on a CPU."""

import pytest
import torch
from peft import get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from hf_ppo_ext.forward import cpu
from hf_ppo_ext.forward.modes import ppo_mode
from tests.support import tiny
from tests.support.sampling import sample

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="blocks are for MKL")


@pytest.fixture
def batched_products(monkeypatch):
    """Two threads on any machine, and a record of each product that ran in blocks."""
    calls, bmm, threads = [], torch.bmm, torch.get_num_threads()
    monkeypatch.setattr(torch, "bmm", lambda rows, blocks: calls.append(len(blocks)) or bmm(rows, blocks))
    torch.set_num_threads(2)
    yield calls
    torch.set_num_threads(threads)


@torch.no_grad()
@pytest.mark.parametrize("make", [lambda: torch.nn.Linear(400, 775), lambda: Conv1D(775, 400)])
@pytest.mark.parametrize(("shape", "in_blocks"), [((8, 1), True), ((3, 50), True), ((1, 500), False)])
def test_outputs(make, shape, in_blocks, batched_products):
    torch.manual_seed(0)
    layer, inputs = make(), torch.randn(*shape, 800)[..., ::2]
    torch.nn.init.normal_(layer.bias)
    with cpu.blocked_products(layer):
        ours = layer(inputs)
    assert bool(batched_products) == in_blocks
    assert_close(ours, layer(inputs), atol=1e-5, rtol=1e-5)


def test_autocast_still_applies():
    layer = torch.nn.Linear(400, 775)
    with torch.autocast("cpu", torch.bfloat16), cpu.blocked_products(layer):
        assert layer(torch.randn(8, 400)).dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["gpt2", "llama", "opt"])
def test_sampling_with_an_adapter(family, batched_products, monkeypatch):
    for name, value in {"MIN_BLOCKED_WEIGHTS": 1, "BLOCK_WIDTH": 5, "STREAMING_WIDTH": 3, "STREAMING_ROWS": 4}.items():
        monkeypatch.setattr(cpu, name, value)
    model, prompts = (
        get_peft_model(tiny.policy(family), tiny.lora(init_lora_weights=False, use_dora=True)),
        tiny.ragged(6),
    )
    for prompt, (tokens, logprobs, *_) in zip(prompts, sample(model, prompts, 4, 0.7, ()), strict=True):
        assert_close(logprobs, tiny.plain_logprobs(model, prompt, tokens, 0.7), atol=2e-5, rtol=1e-5)
    assert batched_products
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("ran_before", [False, True], ids=["fresh", "after a user's own inference"])
def test_gradients_pass_through_4_bit_layers_after_a_pass_without_gradients(ran_before, tmp_path):
    pytest.importorskip("bitsandbytes")
    base, ids = tiny.store(tiny.policy(hidden_size=64, intermediate_size=64), tmp_path), torch.tensor([[7, 8, 9]])

    def load():
        quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = AutoModelForCausalLM.from_pretrained(base, quantization_config=quantization, device_map="cpu")
        torch.manual_seed(0)
        return get_peft_model(model, tiny.lora())

    def gradient(model):
        model(ids, labels=ids).loss.backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])

    expected, model = gradient(load().train()), load().eval()
    if ran_before:
        model(ids)
    with torch.no_grad(), ppo_mode(model):
        model(ids)
    with ppo_mode(model):  # bitsandbytes rounds the scales to bf16 when it repacks a layer
        assert (gradient(model) - expected).norm() <= (0.05 if ran_before else 1e-5) * expected.norm()
