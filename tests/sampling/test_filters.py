"""`top_k`, `top_p` and `min_p`."""

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from hf_ppo_ext.sampling.decoding import draw
from hf_ppo_ext.sampling.engine import Filters
from tests.support import tiny

GREEDY = [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}]


@pytest.mark.parametrize("filters", [Filters(top_k=3), Filters(top_p=0.6), Filters(min_p=0.3), Filters(6, 0.8, 0.1)])
def test_draws_follow_transformers_filters_and_keep_the_whole_distributions_logprobs(filters):
    torch.manual_seed(0)
    logits, count = torch.randn(1, 300) * 1.5, 4000
    kept = TopKLogitsWarper(filters.top_k or 300)(None, logits / 0.7)
    expected = MinPLogitsWarper(filters.min_p)(None, TopPLogitsWarper(filters.top_p)(None, kept))[0].softmax(0)
    tokens, logprobs = draw(logits.expand(count, -1), 0.7, torch.rand(count, 2), filters)
    shares = tokens.bincount(minlength=300) / count
    assert (shares > 0).equal(expected > 0) and (shares - expected).abs().max() < 0.03
    torch.testing.assert_close(logprobs, (logits[0] / 0.7).log_softmax(0)[tokens])


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_the_first_ratio_stays_1(family, tmp_path):
    trainer = tiny.trained(tmp_path, family, top_k=4, top_p=0.8, min_p=0.1, max_steps=1)
    assert tiny.column(trainer, "val/ratio_deviation")[0] < 2e-5


@pytest.mark.parametrize("engine", [{}, {"family": "opt"}, {"use_transformers_continuous_batching": True}], ids=str)
def test_each_filter_acts_from_the_config_and_from_generate(engine, tmp_path):
    trainer = tiny.trainer(tmp_path, **engine)
    expected = [tiny.greedy(trainer.policy_model, [7, 8], 6)] * 2

    def sampled(**keywords):
        return [response.tolist() for response in trainer.generate([[7, 8]] * 2, **keywords)]

    assert sampled() != expected == sampled(top_k=1)
    for setting in GREEDY:
        vars(trainer.args).update({"top_k": 0, "top_p": 1.0, "min_p": None} | setting)
        assert sampled() == expected, setting
    with pytest.raises(ValueError, match="top_p must be"):
        sampled(top_p=2)
