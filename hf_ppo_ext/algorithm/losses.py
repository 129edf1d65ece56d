"""PPO's losses, one entry per token. The caller averages them with `loss_weights`."""

import torch
from torch import Tensor

from .kl import MAX_LOG_RATIO
from .statistics import Total, local


def probability_ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    """Return the probability ratio `exp(new − old)`.

    It is capped far above any clip range, since an infinite ratio has a NaN gradient even when clipped.
    """
    return (logprobs - old_logprobs).clamp(max=MAX_LOG_RATIO).exp()


def sequence_ratio(logprobs: Tensor, old_logprobs: Tensor, mask: Tensor) -> Tensor:
    """Return at each token GSPO's ratio (arXiv 2507.18071): the geometric mean of the ratios in the token's episode.

    The gradient at a token reaches only that token's log-probability. This is the paper's GSPO-token, which lets each
    token have an advantage of its own, and has GSPO's gradient where an episode's advantages are all equal.
    """
    log_ratios = torch.where(mask, logprobs.detach() - old_logprobs, 0)
    mean = log_ratios.sum(dim=1, keepdim=True) / mask.sum(dim=1, keepdim=True).clamp(min=1)
    return probability_ratio(logprobs, logprobs.detach() - mean)


def policy_loss(
    ratio: Tensor,
    advantages: Tensor,
    clip_low: float | Tensor,
    clip_high: float | Tensor,
    dual_clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute PPO's clipped surrogate loss (arXiv 1707.06347), `max(−A r, −A clip(r, 1 − low, 1 + high))`.

    Args:
        ratio: The probability of each token now, over its probability when it was sampled.
        advantages: Shaped like `ratio`.
        clip_low: How far the ratio may fall below 1.
        clip_high: How far it may rise above 1.
        dual_clip: A constant `c` that caps the loss at `−A c` where the advantage is negative (arXiv 1912.09729).

    Returns:
        The loss per token, and True where the clip was active.
    """
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(min=1 - clip_low).clamp(max=1 + clip_high)
    loss = torch.maximum(unclipped, clipped)
    if dual_clip is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * dual_clip), loss)
    return loss, clipped > unclipped


def dppo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    sampler_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute DPPO's loss (arXiv 2602.04879), which bounds the change of a token's probability, and not its ratio.

    It is `policy_loss` with the probability clipped to `[π_sampler − low, π_sampler + high]`, and returns the same.
    """
    inverse = probability_ratio(torch.zeros_like(old_logprobs), old_logprobs)
    shift = probability_ratio(sampler_logprobs, old_logprobs) - 1  # 0 where the old policy itself sampled
    ratio = probability_ratio(logprobs, old_logprobs)
    return policy_loss(ratio, advantages, clip_low * inverse - shift, clip_high * inverse + shift, dual_clip)


def sao_loss(
    ratio: Tensor, sampler_ratio: Tensor, advantages: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """Compute SAO's loss (arXiv 2607.07508): `−A r`, and 0 where π / π_sampler is outside `(1 − low, 1 + high)`.

    The paper writes `−stopgrad(r) A log π`, which has the same gradient. Also returns True where a token is dropped.
    """
    dropped = (sampler_ratio <= 1 - low) | (sampler_ratio >= 1 + high)
    return torch.where(dropped, 0, -advantages * ratio), dropped


def cispo_loss(ratio: Tensor, logprobs: Tensor, advantages: Tensor, high: float) -> tuple[Tensor, Tensor]:
    """Compute CISPO's loss (arXiv 2506.13585), `−stopgrad(min(r, 1 + high)) A log π`.

    The clip bounds a token's weight, so a clipped token keeps a gradient. Also returns True where the clip was active.
    """
    return -ratio.detach().clamp(max=1 + high) * advantages * logprobs, ratio > 1 + high


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Return `½ max((V − R)², (clip(V, old ± clip) − R)²)` per token, and True where the clip was active."""
    unclipped = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.maximum(unclipped, clipped) / 2, clipped > unclipped


def importance_weights(logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """Return `min(policy / sampler, cap)`: truncated importance weights (Ionides 2008) for an outside sampler."""
    return probability_ratio(logprobs, sampler_logprobs).clamp(max=cap)


def loss_weights(mask: Tensor, aggregation: str, total: Total = local) -> Tensor:
    """Return weights, shaped like `mask`, that sum to 1 over all processes.

    `token-mean` weighs every token alike, and `sequence-mean` every episode. If `mask` keeps nothing, all are 0.
    """
    weights = mask.float()
    if aggregation == "sequence-mean":
        weights = weights / weights.sum(dim=1, keepdim=True).clamp(min=1)
    summed = total(weights.sum())
    return weights / torch.where(summed > 0, summed, 1)
