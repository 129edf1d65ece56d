"""Detecting a rollout with no learning signal, whose rounding noise whitening and Adam would amplify to full steps."""

from dataclasses import replace

import torch
from torch import Tensor

from ..algorithm.advantages import discounted_returns
from ..algorithm.statistics import Moments
from ..distributed.ranks import Ranks
from ..types import Rollout, RolloutEvaluation, Scores

# The most that rounding changes a log-probability between two passes: in machine epsilons, and a floor for fp32
ROUNDING_STEPS, MIN_ROUNDING = 4, 1e-4


def all_alike(rollout: Rollout, rewards: Tensor, gamma: float, ranks: Ranks, has_baseline: bool) -> bool:
    """Tell whether all trained episodes have the same return. Without `has_baseline`, so does a single return of 0."""
    first = rollout.value_mask.int().argmax(dim=1, keepdim=True)
    returns = discounted_returns(rewards, rollout.value_mask, gamma).gather(1, first)
    moments = Moments.of(returns[rollout.trained], ranks.sum)
    return moments.is_constant and (moments.size > 1 or (moments.mean == 0 and not has_baseline))


def without_rounding_kl(
    old: RolloutEvaluation, rollout: Rollout, scores: Scores, dtype: torch.dtype, ranks: Ranks
) -> RolloutEvaluation:
    """Set the KL to 0 if all scores are equal and the policy differs from the reference only by rounding in `dtype`."""
    if old.ref_logprobs is None or not Moments.of(scores.totals[rollout.trained[:, 0]], ranks.sum).is_constant:
        return old
    gap = Moments.of((old.logprobs - old.ref_logprobs)[rollout.policy_mask].abs(), ranks.sum).mean
    is_rounding = gap < max(MIN_ROUNDING, ROUNDING_STEPS * torch.finfo(dtype).eps)
    return replace(old, kl=rollout.zeros(), kl_is_rounding=True) if is_rounding else old
