"""Hand-worked numbers and identities."""

import math

import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from hf_ppo_ext.algorithm import advantages, kl, losses, statistics

T, F = True, False


def test_gae_by_hand():
    # δ = 1 + .5·2 − 1 = 1, 0 + .5·4 − 2 = 0, 3 − 4 = −1. With γλ = .25: −1, −.25, .9375.
    rewards, values = tensor([[1.0, 0, 3, 9]]), tensor([[1.0, 2, 4, 9]])
    result = advantages.generalized_advantages(rewards, values, tensor([[T, T, T, F]]), 0.5, 0.5)
    assert_close(result, tensor([[0.9375, -0.25, -1, 0]]))


@pytest.mark.parametrize("seed", range(5))
def test_gae_reduces_to_returns_and_to_one_step_errors_across_masked_slots(seed):
    torch.manual_seed(seed)
    rewards, values, mask = torch.randn(2, 12), torch.randn(2, 12), torch.rand(2, 12) > 0.3
    result = advantages.generalized_advantages(rewards, values, mask, 1.0, tensor([1.0, 0.0]))
    (r0, r1), (v0, v1) = ([row[kept] for row, kept in zip(grid, mask, strict=True)] for grid in (rewards, values))
    assert_close(result[0, mask[0]], r0.flip(0).cumsum(0).flip(0) - v0)
    assert_close(result[1, mask[1]], r1 + torch.cat([v1[1:], torch.zeros(1)]) - v1)
    assert not result[~mask].any()


@pytest.mark.parametrize("slots", [1, 2, 64, 65, 700])
def test_gae_follows_its_recurrence_at_any_length(slots):
    torch.manual_seed(slots)
    rewards, values, mask = torch.randn(slots), torch.randn(slots), torch.rand(slots) > 0.3
    expected, next_value, next_advantage = torch.zeros(slots), 0.0, 0.0
    for slot in reversed(mask.nonzero()[:, 0].tolist()):
        next_advantage = rewards[slot].item() + 0.999 * (next_value + 0.99 * next_advantage) - values[slot].item()
        expected[slot], next_value = next_advantage, values[slot].item()
    rewards[~mask] = values[~mask] = torch.nan
    result = advantages.generalized_advantages(rewards[None], values[None], mask[None], 0.999, 0.99)
    assert_close(result[0], expected, atol=1e-4, rtol=1e-5)


def test_length_adaptive_lambda_is_clamped():
    assert_close(advantages.length_adaptive_lambda(tensor([5, 20, 100]), 0.05), tensor([0, 0, 0.8]))


def test_rewards_move_to_unmasked():
    mask = tensor([[F, T, F, T, F]])
    assert_close(advantages.move_to_unmasked(tensor([[1.0, 2, 4, 8, 16]]), mask), tensor([[0.0, 7, 0, 24, 0]]))
    assert_close(advantages.at_last_token(tensor([3.0]), mask), tensor([[0.0, 0, 0, 3, 0]]))


@pytest.mark.parametrize(("name", "expected"), [("k1", math.log(2)), ("k2", 0.2402265), ("k3", math.log(2) - 0.5)])
def test_kl_estimators(name, expected):
    assert kl.estimate_kl(tensor(0.5).log(), tensor(0.25).log(), name).item() == pytest.approx(expected)


@pytest.mark.parametrize(("measured", "expected"), [(6.6, 0.202), (60, 0.204), (0, 0.196)])
def test_kl_controller(measured, expected):
    assert kl.adapt_kl_coef(0.2, measured, target=6, episodes=100, horizon=1000) == pytest.approx(expected)


def test_policy_loss_clips_low_high_and_dual():
    ratio, advantage = tensor([1.5, 0.5, 0.5, 5.0, 1.25]), tensor([2.0, 2, -2, -2, 1])
    loss, clipped = losses.policy_loss(ratio, advantage, 0.2, 0.3)
    assert_close(loss, tensor([-2.6, -1, 1.6, 10, -1.25]))
    assert clipped.tolist() == [T, F, T, F, F]
    assert_close(losses.policy_loss(ratio, advantage, 0.2, 0.3, dual_clip=3)[0], tensor([-2.6, -1, 1.6, 6, -1.25]))


def test_value_loss_takes_the_worse_error():
    loss, clipped = losses.value_loss(tensor([1.0, -1]), tensor([0.0, 0]), tensor([1.0, 1]), 0.2)
    assert_close(loss, tensor([0.32, 2]))
    assert clipped.tolist() == [T, F]


def test_loss_weights():
    mask = tensor([[T, T, T], [T, F, F]])
    assert_close(losses.loss_weights(mask, "token-mean"), mask / 4)
    assert_close(losses.loss_weights(mask, "sequence-mean"), tensor([[1 / 6] * 3, [0.5, 0, 0]]))


def test_importance_weights_are_truncated():
    assert_close(losses.importance_weights(tensor([0.1, 0.9]).log(), tensor([0.2, 0.1]).log(), 2), tensor([0.5, 2]))


def test_whitening_is_unbiased_and_may_keep_the_mean():
    values, mask = tensor([[1.0, 3, 5, 99]]), tensor([[T, T, T, F]])
    assert_close(statistics.whiten(values, mask), tensor([[-1.0, 0, 1, 0]]))
    assert_close(statistics.whiten(values, mask, keep_mean=True), tensor([[2.0, 3, 4, 0]]))
    assert statistics.whiten(tensor([[7.0]]), tensor([[T]])).item() == 0


def test_statistics_match_numpy():
    torch.manual_seed(0)
    first, second = torch.randn(20) + 3, torch.randn(20)
    merged = statistics.Moments().merge(statistics.Moments.of(first[:7])).merge(statistics.Moments.of(first[7:]))
    assert (merged.mean, merged.variance) == pytest.approx((first.mean().item(), first.var().item()))
    assert statistics.correlation(first, second) == pytest.approx(np.corrcoef(first, second)[0, 1])
    assert statistics.explained_variance(first / 2, first) == pytest.approx(0.75)


def test_dppo_bounds_the_probability_and_not_the_ratio():
    old, new = torch.tensor([0.01, 0.5, 0.5, 0.5, 0.5]), torch.tensor([0.1, 0.8, 0.8, 0.1, 0.1])
    loss, clipped = losses.dppo_loss(new.log(), old.log(), old.log(), torch.tensor([1.0, 1, -1, -1, 1]), 0.2, 0.2)
    assert loss.tolist() == pytest.approx([-10, -1.4, 1.6, 0.6, -0.2], abs=1e-5)
    assert clipped.tolist() == [False, True, False, True, False]


def test_dppo_measures_the_change_from_the_samplers_probability():
    # The sampler's 0.4 allows 0.2 to 0.7. The old policy's 0.5 would allow 0.3 to 0.8.
    new, old, sampler = torch.tensor([0.75, 0.65, 0.25, 0.1]), torch.full([4], 0.5), torch.full([4], 0.4)
    loss, clipped = losses.dppo_loss(new.log(), old.log(), sampler.log(), torch.tensor([1.0, 1, -1, -1]), 0.2, 0.3)
    assert loss.tolist() == pytest.approx([-1.4, -1.3, 0.5, 0.4], abs=1e-5)
    assert clipped.tolist() == [True, False, False, True]


def test_sao_drops_tokens_outside_its_range_whatever_their_advantage():
    ratio, advantages = torch.tensor([1.0, 1, 2, 1, 1]), torch.tensor([1.0, -1, 3, 1, -1])
    loss, dropped = losses.sao_loss(ratio, torch.tensor([0.6, 0.6, 5.9, 6.1, 6.1]), advantages, 0.3, 5.0)
    assert loss.tolist() == [0, 0, -6, 0, 0] and dropped.tolist() == [True, True, False, True, True]


def test_a_sequence_ratio_is_the_geometric_mean_and_its_gradient_stays_at_each_token():
    logprobs, mask = tensor([[2.0, 8, 50], [3, 1, 1]]).log().requires_grad_(), tensor([[1, 1, 0], [0, 0, 0]]).bool()
    ratio = losses.sequence_ratio(logprobs, torch.zeros(2, 3), mask)
    assert_close(ratio, tensor([[4.0, 4, 4], [1, 1, 1]]))
    (ratio * mask * tensor([1, -2, 5])).sum().backward()
    assert_close(logprobs.grad, tensor([[4.0, -8, 0], [0, 0, 0]]))


def test_cispo_caps_a_tokens_weight_and_keeps_its_gradient():
    logprobs = tensor([-1.0, -2, -3], requires_grad=True)
    ratio = tensor([0.1, 2, 9]) * (logprobs - logprobs.detach()).exp()
    loss, clipped = losses.cispo_loss(ratio, logprobs, tensor([1.0, -1, 2]), high=3)
    assert_close(loss, tensor([0.1, -4, 24]))
    assert_close(torch.autograd.grad(loss.sum(), logprobs)[0], tensor([-0.1, 2, -8]))
    assert clipped.tolist() == [False, False, True]
