"""PPO's losses, one entry per token. The caller averages them with `loss_weights`."""

import torch
from torch import Tensor

from .statistics import Total, local


def policy_loss(
    ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float, dual_clip: float | None = None
) -> tuple[Tensor, Tensor]:
    """`max(−A r, −A clip(r, 1 − low, 1 + high))`, and where the clip was active.

    With `dual_clip = c`, the loss of a negative advantage is at most `−A c`.
    """
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    loss = torch.maximum(plain, clipped)
    if dual_clip is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * dual_clip), loss)
    return loss, clipped > plain


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """`½ max((V − R)², (clip(V, old ± clip) − R)²)`, and where the clip was active."""
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.maximum(plain, clipped) / 2, clipped > plain


def importance_weights(logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """`min(policy / sampler, cap)`: corrects for tokens drawn by a sampler that differs from the policy."""
    return (logprobs - sampler_logprobs).exp().clamp(max=cap)


def loss_weights(mask: Tensor, aggregation: str, total: Total = local) -> Tensor:
    """Weights, shaped like `mask`, that sum to 1 over all processes.

    `token-mean` weighs every token alike, and `sequence-mean` every episode.
    """
    weights = mask.float()
    if aggregation == "sequence-mean":
        weights = weights / weights.sum(dim=1, keepdim=True)
    return weights / total(weights.sum())
