"""The loss of an update: the two loss hooks plus any extra terms, weighted so that micro-batches add up to a mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..algorithm.losses import importance_weights, loss_weights, probability_ratio, value_loss
from ..algorithm.statistics import Total
from ..config import PPOConfig
from ..reporting.metrics import DEVIATION, OUTSIDE
from ..types import (
    Episode,
    Experience,
    Hooks,
    PolicyBatch,
    Rollout,
    TokenLoss,
    TokenOutputs,
    ValueBatch,
)
from ..utils.metric_names import OWN_METRICS, users_name
from .gradients import Terms
from .terms import LossTerm


class Weights(NamedTuple):
    """Per-token loss weights, `[episodes, tokens]`. Each tensor sums to 1 over a minibatch on all processes."""

    policy: Tensor
    value: Tensor


@dataclass(frozen=True)
class Objective:
    """Hands micro-batches of `experience` to the loss hooks, and weighs what they return."""

    experience: Experience
    args: PPOConfig
    hooks: Hooks
    further_terms: Sequence[LossTerm]
    value_scale: float = 1.0  # the unit in which the critic's errors are measured

    def begin(self, minibatch: Tensor, total: Total) -> Weights:
        """Begin a minibatch, and return weights that make its loss independent of the split into micro-batches."""
        rollout, aggregation = self.experience.rollout, self.args.loss_aggregation
        weights = Weights(rollout.zeros(), rollout.zeros())
        masks = rollout.policy_mask & rollout.trained, rollout.value_mask & rollout.scored
        for own, mask in zip(weights, masks, strict=True):
            own[minibatch] = loss_weights(mask[minibatch], aggregation, total)
        for term in self.further_terms:
            term.begin([rollout.sequences[row] for row in minibatch])
        return weights

    def terms(self, new: TokenOutputs, rows: Tensor, weights: Weights) -> Terms:
        """Return the weighted terms of the episodes in `rows`, for whichever networks gave the outputs `new`."""
        episodes = tuple(self.experience.rollout.episodes[row] for row in rows)
        parts = [] if new.values is None else [self._value_terms(new.values, rows, episodes, weights.value[rows])]
        if new.logprobs is not None:
            parts += self._policy_terms(new, rows, episodes, weights.policy[rows])
        merged = {name: term for part in parts for name, term in part.items()}
        return merged | {"loss": torch.stack([part["loss"] for part in parts]).sum()}

    def _value_terms(self, values: Tensor, rows: Tensor, episodes: tuple[Episode, ...], weights: Tensor) -> Terms:
        experience, mask, device = self.experience, self.experience.rollout.value_mask[rows], values.device
        old_values, returns = (tensor[rows].to(device) for tensor in (experience.start_values, experience.returns))
        batch = ValueBatch(mask.to(device), _unflatten(values, mask), old_values, returns, episodes, self.value_scale)
        loss, metrics = _checked(self.hooks.compute_value_loss(batch), mask, "compute_value_loss")
        mean = partial(weighted_sum, weights.to(device))
        terms = {name: mean(tensor) for name, tensor in {"loss/value_avg": loss, **metrics}.items()}
        return {"loss": self.args.vf_coef / self.value_scale**2 * terms["loss/value_avg"], **terms}

    def _policy_batch(self, new: Any, rows: Tensor, episodes: tuple[Episode, ...]) -> PolicyBatch:
        old, device = self.experience.old, new.logprobs.device
        mask = self.experience.rollout.policy_mask[rows]
        return PolicyBatch(
            mask=mask.to(device),
            logprobs=_unflatten(new.logprobs, mask),
            entropy=_unflatten(new.entropy, mask),
            old_logprobs=old.logprobs[rows].to(device),
            ref_logprobs=None if old.ref_logprobs is None else old.ref_logprobs[rows].to(device),
            advantages=self.experience.advantages[rows].to(device),
            episodes=episodes,
            sampler_logprobs=old.sampler_logprobs[rows].to(device),
        )

    def _policy_terms(self, new: Any, rows: Tensor, episodes: tuple[Episode, ...], weights: Tensor) -> list[Terms]:
        args, old, device = self.args, self.experience.old, new.logprobs.device
        batch = self._policy_batch(new, rows, episodes)
        loss, metrics = _checked(self.hooks.compute_policy_loss(batch), batch.mask, "compute_policy_loss")
        if (cap := args.applied_weight_cap) is not None:
            loss = loss * importance_weights(old.logprobs[rows], old.sampler_logprobs[rows], cap).to(device)
        log_ratio = (batch.logprobs - batch.old_logprobs).detach()
        ratio = probability_ratio(batch.logprobs.detach(), batch.old_logprobs)
        per_token = {"loss/policy_avg": loss, "policy/entropy_avg": batch.entropy, **metrics}
        per_token |= {"policy/approxkl_avg": log_ratio.square() / 2, "val/ratio": ratio}
        per_token[OUTSIDE] = (ratio < 1 - args.cliprange) | (ratio > 1 + args.clip_high)
        mean = partial(weighted_sum, weights.to(device))
        terms = {name: mean(tensor) for name, tensor in per_token.items()}
        terms |= {"loss": terms["loss/policy_avg"], DEVIATION: (ratio - 1).abs().max()}
        return [terms, *(term(batch, new, mean) for term in self.further_terms)]


def is_default_value_loss(hooks: Hooks, rollout: Rollout, returns: Tensor, args: PPOConfig) -> bool:
    """Call `compute_value_loss` on made-up values, and tell whether it gives the clipped squared error."""
    errors = 2 * torch.randn(2, *returns.shape, generator=torch.Generator().manual_seed(0))
    mask, returns = rollout.value_mask.to(args.device), returns.to(args.device)
    values, old_values = (returns + errors.to(args.device)) * mask
    with torch.enable_grad():
        batch = ValueBatch(mask, values.requires_grad_(), old_values, returns, rollout.episodes)
        loss, _ = _checked(hooks.compute_value_loss(batch), mask, "compute_value_loss")
    return torch.allclose(loss[mask].float(), value_loss(values, old_values, returns, args.cliprange_value)[0][mask])


def _unflatten(flat: Tensor, mask: Tensor) -> Tensor:
    """Put `flat` at the positions that `mask`, on the CPU, keeps. Boolean indexing would wait for the device."""
    index = mask.flatten().nonzero()[:, 0].to(flat.device)
    return flat.new_zeros(mask.numel()).index_copy(0, index, flat).view(mask.shape)


def _checked(result: TokenLoss | Tensor, mask: Tensor, hook: str) -> TokenLoss:
    loss, metrics = TokenLoss(result) if isinstance(result, Tensor) else result
    if any(tensor.shape != mask.shape for tensor in (loss, *metrics.values())):
        raise ValueError(f"{hook} must return one term per token, shaped like batch.mask. The trainer averages them.")
    # The default hooks report the clip fractions themselves, so those names stay.
    taken = {name for name in metrics if name in OWN_METRICS and not name.endswith("clipfrac_avg")}
    return TokenLoss(loss, {users_name(name, taken): tensor for name, tensor in metrics.items()})


def weighted_sum(weights: Tensor, per_token: Tensor) -> Tensor:
    return (torch.where(weights > 0, per_token, 0) * weights).sum()
