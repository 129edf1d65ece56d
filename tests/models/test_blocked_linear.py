"""Products in blocks against torch's own."""

import pytest
import torch
from peft import get_peft_model
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

from hf_ppo_ext.models import blocked_linear
from hf_ppo_ext.models.runner import Runner
from hf_ppo_ext.rollout.sampling import sample
from tests.models.test_forward import PROMPTS, assert_matches_plain_pass
from tests.support import tiny

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="blocks are for MKL")


@pytest.fixture
def batched_products(monkeypatch):
    """Two threads on any machine, and a record of each product that ran in blocks."""
    calls, bmm, threads = [], torch.bmm, torch.get_num_threads()
    monkeypatch.setattr(torch, "bmm", lambda rows, blocks: calls.append(len(blocks)) or bmm(rows, blocks))
    torch.set_num_threads(2)
    yield calls
    torch.set_num_threads(threads)


@pytest.fixture
def small_blocks(monkeypatch):
    for name, value in {"MIN_WEIGHTS": 1, "BLOCK_WIDTH": 5, "STREAMING_WIDTH": 3, "STREAMING_ROWS": 4}.items():
        monkeypatch.setattr(blocked_linear, name, value)


@pytest.mark.parametrize("make", [lambda: torch.nn.Linear(400, 775), lambda: Conv1D(775, 400)])
@pytest.mark.parametrize(("shape", "in_blocks"), [((8, 1), True), ((3, 50), True), ((300,), True), ((1, 500), False)])
@pytest.mark.parametrize("frozen", [False, True])
def test_outputs_and_gradients(make, shape, in_blocks, frozen, batched_products):
    torch.manual_seed(0)
    layer = make().requires_grad_(not frozen)
    torch.nn.init.normal_(layer.bias)
    inputs = torch.randn(*shape, 800)[..., ::2].requires_grad_()
    assert blocked_linear.suits(layer)
    ours, theirs = blocked_linear.forward(layer, inputs), layer(inputs)
    assert bool(batched_products) == in_blocks
    assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
    leaves, upstream = [inputs, *([] if frozen else layer.parameters())], torch.randn_like(theirs)
    found, expected = (torch.autograd.grad(outputs, leaves, upstream) for outputs in (ours, theirs))
    assert_close(found, expected, atol=1e-4, rtol=1e-5)


def test_autocast_still_applies():
    layer, inputs = torch.nn.Linear(400, 775), torch.randn(8, 400)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(blocked_linear.forward(layer, inputs), layer(inputs), atol=0, rtol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_whole_models(family, small_blocks, batched_products):
    model = tiny.policy(family)
    assert_matches_plain_pass(model)
    samples = sample(Runner(8), model, PROMPTS, list(torch.rand(len(PROMPTS), 4, 2)), 4, 0.7, ())
    for prompt, (tokens, logprobs) in zip(PROMPTS, samples, strict=True):
        assert_close(logprobs, tiny.plain_logprobs(model, prompt, tokens, 0.7), atol=2e-5, rtol=1e-5)
    assert batched_products
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("adapter", [{}, {"use_dora": True}])
def test_adapters(adapter, small_blocks):
    assert_matches_plain_pass(get_peft_model(tiny.policy(), tiny.lora(init_lora_weights=False, **adapter)))


@pytest.mark.parametrize("settings", [{}, {"gradient_checkpointing": True}])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_training_ends_with_the_same_weights(family, settings, tmp_path, request, batched_products):
    plain = tiny.trained(tmp_path, family, **tiny.SGD, **settings)
    assert not batched_products
    request.getfixturevalue("small_blocks")
    assert tiny.distance(tiny.trained(tmp_path, family, **tiny.SGD, **settings), plain) < 1e-5
    assert batched_products
