"""Every path against a plain, unbatched forward pass."""

import pytest
import torch
from peft import get_peft_model
from torch.testing import assert_close

from hf_ppo_ext.models import architectures, layout, vocabulary_head
from hf_ppo_ext.models.forward import read_policy, read_scores
from hf_ppo_ext.models.layout import Layout, Span
from hf_ppo_ext.models.modes import ppo_mode
from hf_ppo_ext.models.runner import Runner
from hf_ppo_ext.rollout.sampling import sample
from tests.support import tiny

PROMPTS = [*tiny.ragged(6, longest=6), tiny.ragged(1, shortest=14, longest=14)[0]]
RESPONSES = [[*ids[:-1], tiny.PAD] for ids in tiny.ragged(7, seed=1, longest=5)]
SPANS = [
    Span(p + r, range(len(p) - 1, len(p + r) - 1), range(len(p) - 1, len(p + r)))
    for p, r in zip(PROMPTS, RESPONSES, strict=True)
]


@pytest.fixture(params=["one row", "several rows"])
def each_packing(request, monkeypatch):
    """Several rows are what long batches and accelerators get."""
    if request.param == "several rows":
        monkeypatch.setattr(layout, "MAX_ONE_ROW_WIDTH", 0)


def gradients(model, loss):
    return torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad], materialize_grads=True)


def assert_matches_plain_pass(model):
    with ppo_mode(model):
        readings = read_policy(model, SPANS, 0.7)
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


def test_every_fast_family_is_tested_and_really_packs(each_packing):
    assert tiny.FAMILIES.keys() > architectures.FAST_FAMILIES
    assert len(Layout(tiny.policy(), SPANS).inputs["input_ids"]) < len(SPANS)
    assert len(Layout(tiny.policy("opt"), SPANS).inputs["input_ids"]) == len(SPANS)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logprobs_entropy_and_gradients(family, each_packing):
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
def test_values(family, each_packing):
    critic = tiny.classifier(family)
    expected = torch.cat([tiny.plain_values(critic, span.tokens)[span.values_at] for span in SPANS])
    values = read_scores(critic, SPANS)[:, 0]
    assert_close(values, expected, atol=2e-5, rtol=1e-5)
    assert_close(*(gradients(critic, found.square().mean()) for found in (values, expected)), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("family", sorted(architectures.FAST_FAMILIES))
def test_the_last_mlp_runs_only_where_it_is_read(family):
    model, outputs = tiny.policy(family), []
    for name, module in model.named_modules():
        if name.endswith(".mlp"):
            module.register_forward_hook(lambda _, inputs, output: outputs.append(output.shape[:2].numel()))
    read_policy(model, SPANS, 1.0)
    assert outputs[0] >= sum(span.length for span in SPANS) > outputs[1] == sum(len(r) + 1 for r in RESPONSES)


def test_a_custom_head_sees_every_position():
    class RunningSum(torch.nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden.cumsum(dim=1))

    critic, span = tiny.classifier(), SPANS[-1]
    critic.score = RunningSum(32, 1)
    assert_close(read_scores(critic, [span])[:, 0], tiny.plain_values(critic, span.tokens)[span.values_at])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_sampling_agrees_with_a_plain_pass_and_with_the_plain_sampler(family, each_packing, monkeypatch):
    model, stops = tiny.policy(family), {1, 7, 8, 9}
    noise = list(torch.rand(len(PROMPTS), 9, 2))
    samples = sample(Runner(8), model, PROMPTS, noise, 9, 0.7, stops)
    assert len({len(result.tokens) for result in samples}) > 1
    for prompt, (tokens, logprobs) in zip(PROMPTS, samples, strict=True):
        assert not stops & {*tokens[:-1]} and (tokens[-1] in stops or len(tokens) == 9)
        assert_close(logprobs, tiny.plain_logprobs(model, prompt, tokens, 0.7), atol=2e-5, rtol=1e-5)
    monkeypatch.setattr(architectures, "FAST_FAMILIES", ())
    plain = sample(Runner(3), model, PROMPTS, noise, 9, 0.7, stops)
    assert [result.tokens for result in plain] == [result.tokens for result in samples]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_ratio_is_one_before_the_first_step(family, tmp_path):
    trainer = tiny.trained(tmp_path, family, model=tiny.policy(family).train(), gradient_accumulation_steps=2)
    assert max(tiny.column(trainer, "val/ratio_deviation")) < 2e-5
    assert tiny.column(trainer, "objective/kl")[0] == pytest.approx(0, abs=2e-5)
    assert min(tiny.column(trainer, "policy/approxkl_avg")) > 1e-6  # and it moves afterwards
