import pytest
import torch

from hf_ppo_ext.sampling.decoding import draw
from tests.support import tiny
from tests.support.sampling import sample


def test_draws_follow_the_tempered_distribution():
    torch.manual_seed(0)
    logits, count = torch.full((700,), -torch.inf), 20_000
    support = torch.tensor([1, 255, 256, 300, 699])
    logits[support] = torch.tensor([0.0, 1, 0.5, -1, 0.2])
    tokens, logprobs = draw(logits.expand(count, -1), 0.7, torch.rand(count, 2))
    expected = (logits / 0.7).softmax(0)
    observed = tokens.bincount(minlength=700)
    assert observed[support].sum() == count
    chi_square = ((observed - count * expected)[support].square() / (count * expected[support])).sum()
    assert chi_square < 18.5  # p = 0.001 at 4 degrees of freedom
    torch.testing.assert_close(logprobs, expected[tokens].log())


@pytest.mark.parametrize("edge", [0.0, 1 - 2**-24])
def test_extreme_noise_draws_no_impossible_token(edge):
    logits = torch.full((1, 600), -torch.inf).index_fill(1, torch.tensor([300, 310]), 0)
    assert draw(logits, 1.0, torch.full((1, 2), edge))[0].item() in (300, 310)


def test_work_follows_the_tokens_produced():
    model, seen = tiny.policy(), []
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0].numel()))
    samples = sample(model, [[7]] * 64, 80, 5.0, {1, 8})
    lengths = [len(result.tokens) for result in samples]
    assert 64 * max(lengths) > 3 * sum(lengths)
    assert sum(seen) < 1.15 * sum(lengths)
