"""Kernels for packed rows, through stand-ins that know only the cumulative lengths."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from transformers.integrations import flash_attention

from hf_ppo_ext.forward import attention
from hf_ppo_ext.forward.logits import operand_dtype
from hf_ppo_ext.forward.modes import ppo_mode
from hf_ppo_ext.forward.passes import forward_policy
from hf_ppo_ext.forward.vocabulary_head import _Logits
from tests.forward.test_passes import PROMPTS, RESPONSES, SEQUENCES, gradients
from tests.support import tiny
from tests.support.sampling import sample

FAMILIES = {"llama": {}, "gpt2": {}, "stablelm": {}, "mistral": {}, "gemma3_text": {"sliding_window": 4}}


def by_lengths(query, key, value, starts, scale, window, cap=None):
    """Causal attention over `[tokens, heads, size]`, which leaks between sequences unless `starts` is right."""
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    outputs = []
    for start, end in itertools.pairwise(starts.tolist()):
        scores = torch.einsum("qhd,khd->hqk", query[start:end], key[start:end]) * (scale or query.shape[-1] ** -0.5)
        scores = cap * (scores / cap).tanh() if cap else scores
        behind = torch.arange(end - start)[:, None] - torch.arange(end - start)
        scores = scores.masked_fill((behind < 0) | (behind >= (window or end)), -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value[start:end]))
    return torch.cat(outputs)


def assert_same_numbers(model, plain):
    with ppo_mode(model):
        ours = forward_policy(model, SEQUENCES, 0.7).logprobs
    expected = torch.cat([tiny.plain_logprobs(plain, *pair, 0.7) for pair in zip(PROMPTS, RESPONSES, strict=True)])
    assert_close(ours, expected, atol=2e-5, rtol=1e-5)
    assert_close(gradients(model, ours.mean()), gradients(plain, expected.mean()), atol=2e-5, rtol=1e-4)
    for prompt, (tokens, logprobs, *_) in zip(PROMPTS, sample(model, PROMPTS, 5, 0.7, ()), strict=True):
        assert_close(logprobs, tiny.plain_logprobs(plain, prompt, tokens, 0.7), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(("family", "settings"), [*FAMILIES.items(), ("gemma2", {"attn_logit_softcapping": 0.2})])
def test_flash_attention(family, settings, monkeypatch):
    kinds = set()

    def kernel(query, key, value, mask, *, cu_seq_lens_q, max_length_q, attn_implementation, **options):
        assert mask is None and len(query) == 1 and max_length_q == cu_seq_lens_q.diff().max()
        kinds.add(attn_implementation)
        settings = (options[name] for name in ("softmax_scale", "sliding_window", "softcap"))
        return by_lengths(query[0], key[0], value[0], cu_seq_lens_q, *settings)[None]

    monkeypatch.setattr(flash_attention, "_flash_attention_forward", kernel)
    monkeypatch.setattr(flash_attention, "get_target_dtype", lambda *_: None)
    model = tiny.policy(family, **settings)
    model.config._attn_implementation = "flash_attention_2"
    assert_same_numbers(model, tiny.policy(family, attention="eager", **settings))
    assert kinds == {"flash_attention_2"}


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_varlen_attention(family, monkeypatch):
    real, calls = attention.varlen.varlen_attn, []

    def kernel(query, key, value, starts, key_starts, *longest, scale, window_size, **groups):
        on_meta = (tensor.detach().to("meta") for tensor in (query, key, value, starts, key_starts))
        calls.append(real(*on_meta, *longest, scale=scale, window_size=window_size, **groups))
        assert calls[-1].shape == query.shape and window_size[1] == 0
        return by_lengths(query, key, value, starts, scale, window_size[0] + 1)

    monkeypatch.setattr(attention.varlen, "varlen_attn", kernel)
    monkeypatch.setattr(attention, "takes_varlen", lambda *_: True)
    assert_same_numbers(*(tiny.policy(family, **FAMILIES[family]) for _ in range(2)))
    assert calls


@pytest.mark.parametrize(
    ("family", "path"), [("llama", "padding-free row, with sdpa"), ("opt", "padded batches, since")]
)
def test_the_path_is_logged_once(family, path, tmp_path, caplog):
    tiny.trainer(tmp_path, family)
    assert path not in caplog.text
    caplog.set_level("INFO", "hf_ppo_ext")
    tiny.trained(tmp_path, family)
    assert caplog.text.count(path) == 1


def test_varlen_attention_gets_equal_heads_where_torch_takes_no_groups(monkeypatch):
    heads = set()

    def kernel(query, key, value, starts, key_starts, *longest, scale, window_size):
        heads.add((query.shape[1], key.shape[1], value.shape[1]))
        return by_lengths(query, key, value, starts, scale, window_size[0] + 1)

    monkeypatch.setattr(attention.varlen, "varlen_attn", kernel)
    monkeypatch.setattr(attention, "takes_varlen", lambda *_: True)
    monkeypatch.setattr(attention, "VARLEN_TAKES_GROUPS", False)
    assert_same_numbers(tiny.policy(), tiny.policy())
    assert heads == {(4, 4, 4)}


def test_sdpa_gets_equal_heads_where_only_its_quadratic_kernel_takes_groups(monkeypatch):
    real, grouped = torch.nn.functional.scaled_dot_product_attention, []

    def kernel(query, key, value, **options):
        grouped.append(query.shape[1] != key.shape[1])
        return real(query, key, value, **options)

    monkeypatch.setattr(attention, "needs_equal_heads", lambda _: True)
    assert_same_numbers(model := tiny.policy("mistral"), tiny.policy("mistral"))
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", kernel)
    with ppo_mode(model):
        forward_policy(model, SEQUENCES, 0.7)
    assert grouped and not any(grouped) and model.model.layers[0].self_attn.num_key_value_groups == 2


@pytest.mark.parametrize(
    ("capability", "dtype", "operands", "repeats"),
    [
        ((7, 5), torch.bfloat16, torch.float32, True),
        ((7, 5), torch.float16, torch.float16, True),
        ((9, 0), torch.float32, torch.float32, True),
        ((9, 0), torch.bfloat16, torch.bfloat16, False),
    ],
)
def test_what_each_generation_of_gpu_is_given(capability, dtype, operands, repeats, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    tensor = SimpleNamespace(is_cuda=True, device=torch.device("cuda"), dtype=dtype)
    assert (operand_dtype(tensor), attention.needs_equal_heads(tensor)) == (operands, repeats)


def test_no_pass_may_use_cudnn_attention_and_the_setting_is_restored(tmp_path):
    trainer, enabled = tiny.trainer(tmp_path, reward_model=tiny.classifier(), gradient_checkpointing=True), []
    for model in (trainer.policy_model, trainer.value_model, trainer.ref_model, trainer.reward_model):
        layer = model.model.layers[0].self_attn
        layer.register_forward_hook(lambda *_: enabled.append(torch.backends.cuda.cudnn_sdp_enabled()))
    trainer.train()
    assert enabled and not any(enabled) and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("tokens", [1, 7777, 300_000])
def test_vocabulary_tiles_are_aligned(tokens):
    inputs, weight = torch.empty(tokens, 8, device="meta"), torch.empty(151_936, 8, device="meta")
    assert all(tile.start % 256 == 0 for tile in _Logits(inputs, weight, None, 1.0, None).tiles())
