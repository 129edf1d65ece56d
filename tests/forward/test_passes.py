"""Every path against a plain, unbatched forward pass."""

import pytest
import torch
from peft import get_peft_model
from torch.testing import assert_close

from hf_ppo_ext.forward import vocabulary_head
from hf_ppo_ext.forward.modes import ppo_mode
from hf_ppo_ext.forward.packing import PackedBatch
from hf_ppo_ext.forward.passes import forward_policy, forward_scores
from hf_ppo_ext.modeling import adapter
from hf_ppo_ext.types import TokenSequence
from tests.support import tiny
from tests.support.sampling import sample

PROMPTS = [*tiny.ragged(6, longest=6), tiny.ragged(1, shortest=14, longest=14)[0]]
RESPONSES = [[*ids[:-1], tiny.PAD] for ids in tiny.ragged(7, seed=1, longest=5)]
SEQUENCES = [
    TokenSequence(p + r, range(len(p) - 1, len(p + r) - 1), range(len(p) - 1, len(p + r)))
    for p, r in zip(PROMPTS, RESPONSES, strict=True)
]


def gradients(model, loss):
    return torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad], materialize_grads=True)


def assert_matches_plain_pass(model):
    with ppo_mode(model):
        readings = forward_policy(model, SEQUENCES, 0.7)
    expected, entropy = [], []
    for prompt, response in zip(PROMPTS, RESPONSES, strict=True):
        logits = model(input_ids=torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1] / 0.7
        expected.append(logits.log_softmax(-1)[range(len(response)), response])
        entropy.append(torch.distributions.Categorical(logits=logits).entropy())
    expected, entropy = torch.cat(expected), torch.cat(entropy)
    assert_close((readings.logprobs, readings.entropy), (expected, entropy), atol=2e-5, rtol=1e-5)
    weights = torch.randn(2, len(expected)) / len(expected)
    ours = gradients(model, weights[0] @ readings.logprobs + weights[1] @ readings.entropy)
    assert_close(ours, gradients(model, weights[0] @ expected + weights[1] @ entropy), atol=2e-5, rtol=1e-4)


def test_every_fast_family_is_tested_and_really_packs():
    assert tiny.FAMILIES.keys() > adapter.FAST_FAMILIES
    assert len(PackedBatch(tiny.policy(), SEQUENCES).inputs["input_ids"]) == 1
    assert len(PackedBatch(tiny.policy("opt"), SEQUENCES).inputs["input_ids"]) == len(SEQUENCES)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logprobs_entropy_and_gradients(family):
    assert_matches_plain_pass(tiny.policy(family))


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_eager_attention(family):
    assert_matches_plain_pass(tiny.policy(family, attention="eager"))


@pytest.mark.parametrize("family", ["gemma2", "cohere", "phi", "opt"])
@pytest.mark.parametrize("kept", [0, 2**20])
def test_many_tiles_kept_or_recomputed(family, kept, monkeypatch):
    for name, value in {"CPU_TILE": 1, "MIN_TILE_WIDTH": 7, "MAX_KEPT_LOGITS": kept}.items():
        monkeypatch.setattr(vocabulary_head, name, value)
    assert_matches_plain_pass(tiny.policy(family))


@pytest.mark.parametrize("family", ["granite", "llama"])
@pytest.mark.parametrize("head", [{"target_modules": ["lm_head", "q_proj"]}, {"modules_to_save": ["lm_head"]}])
def test_heads_with_an_adapter(family, head):
    assert_matches_plain_pass(get_peft_model(tiny.policy(family), tiny.lora(init_lora_weights=False, **head)))


def test_low_precision_logits_are_reduced_in_fp32():
    torch.manual_seed(0)
    logits, targets = (torch.randn(5, 3000) * 8).bfloat16(), torch.arange(5)
    logits[:, 100:] = logits[:, 100:].masked_fill(torch.rand(5, 2900) > 0.5, -torch.inf)
    logprobs, entropy = vocabulary_head.from_logits(logits, targets, 1.0)
    exact = torch.distributions.Categorical(logits=logits.double())
    assert_close((logprobs, entropy), (exact.log_prob(targets).float(), exact.entropy().float()))


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "mistral", "bloom", "opt"])
def test_values(family):
    critic = tiny.classifier(family)
    expected = torch.cat([tiny.plain_values(critic, sequence.tokens)[sequence.values_at] for sequence in SEQUENCES])
    with ppo_mode(critic):
        values = forward_scores(critic, SEQUENCES)[:, 0]
    assert_close(values, expected, atol=2e-5, rtol=1e-5)
    assert_close(*(gradients(critic, found.square().mean()) for found in (values, expected)), atol=2e-5, rtol=1e-4)


def test_a_custom_head_sees_every_position():
    class RunningSum(torch.nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden.cumsum(dim=1))

    critic, sequence = tiny.classifier(), SEQUENCES[-1]
    critic.score = RunningSum(32, 1)
    with ppo_mode(critic):
        values = forward_scores(critic, [sequence])[:, 0]
    assert_close(values, tiny.plain_values(critic, sequence.tokens)[sequence.values_at])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_sampling_agrees_with_a_plain_pass_and_with_the_plain_sampler(family, monkeypatch):
    model, stops = tiny.policy(family), {1, 7, 8, 9}
    samples = sample(model, PROMPTS, 9, 0.7, stops)
    assert len({len(result.tokens) for result in samples}) > 1
    for prompt, (tokens, logprobs, *_) in zip(PROMPTS, samples, strict=True):
        assert not stops & {*tokens[:-1]} and (tokens[-1] in stops or len(tokens) == 9)
        assert_close(logprobs, tiny.plain_logprobs(model, prompt, tokens, 0.7), atol=2e-5, rtol=1e-5)
    monkeypatch.setattr(adapter, "FAST_FAMILIES", ())
    plain = sample(model, PROMPTS, 9, 0.7, stops, batch_size=3)
    assert [result.tokens for result in plain] == [result.tokens for result in samples]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_ratio_is_one_before_the_first_step(family, tmp_path):
    trainer = tiny.trained(tmp_path, family, model=tiny.policy(family).train(), gradient_accumulation_steps=2)
    assert max(tiny.column(trainer, "val/ratio_deviation")) < 2e-5
    assert tiny.column(trainer, "objective/kl")[0] == pytest.approx(0, abs=2e-5)
    assert min(tiny.column(trainer, "policy/approxkl_avg")) > 1e-6  # and it moves afterwards


@pytest.mark.parametrize("family", ["mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3", "starcoder2"])
def test_sliding_windows(family):
    layers = {"use_sliding_window": True, "max_window_layers": 1, "no_rope_layer_interval": 2}
    assert_matches_plain_pass(tiny.policy(family, sliding_window=3, **layers))


def test_a_soft_cap_on_attention():
    assert_matches_plain_pass(tiny.policy("gemma2", attention="eager", attn_logit_softcapping=0.1))
