"""Detecting a rollout with no learning signal, whose rounding noise whitening and Adam would amplify to full steps."""

import torch
from torch import Tensor

from ..algorithm.advantages import discounted_returns
from ..algorithm.statistics import Moments
from ..distributed.ranks import Ranks
from ..types import Rollout, RolloutEvaluation, Scores

# The most that rounding changes a log-probability between two passes: in machine epsilons, and a floor for fp32
ROUNDING_STEPS, MIN_ROUNDING = 4, 1e-4


def all_alike(rollout: Rollout, rewards: Tensor, gamma: float, ranks: Ranks) -> bool:
    """Tell whether the trained episodes of all processes have the same return. With only one, that must be 0."""
    first = rollout.value_mask.int().argmax(dim=1, keepdim=True)
    returns = discounted_returns(rewards, rollout.value_mask, gamma).gather(1, first)
    moments = Moments.of(returns[rollout.trained], ranks.sum)
    return moments.is_constant and (moments.size > 1 or moments.mean == 0)


def is_only_rounding(
    rollout: Rollout, scores: Scores, old: RolloutEvaluation, dtype: torch.dtype, ranks: Ranks
) -> bool:
    """Tell whether all scores are equal, and the policy differs from the reference only by rounding in `dtype`."""
    if old.ref_logprobs is None or not Moments.of(scores.totals[rollout.trained[:, 0]], ranks.sum).is_constant:
        return False
    gap = Moments.of((old.logprobs - old.ref_logprobs)[rollout.policy_mask].abs(), ranks.sum).mean
    return gap < max(MIN_ROUNDING, ROUNDING_STEPS * torch.finfo(dtype).eps)
