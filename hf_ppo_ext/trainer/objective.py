"""What an update minimises: the two loss hooks and the regularisers, as a micro-batch's share of their means."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..algorithm.kl import estimate_kl
from ..algorithm.losses import importance_weights, loss_weights, probability_ratio
from ..algorithm.statistics import Total
from ..config import PPOConfig
from ..reporting.metrics import DEVIATION, OUTSIDE
from ..types import Experience, PolicyBatch, TokenLoss, TokenOutputs, ValueBatch
from ..utils.metric_names import OWN_METRICS, users_name
from .balancing import RouterBalancing

Terms = dict[str, Tensor]  # `loss` and the metrics


class Weights(NamedTuple):
    """What each term counts for in a minibatch on all processes, so that its split changes no result."""

    policy: Tensor  # `[episodes, tokens]`, summing to 1
    value: Tensor  # the same
    experts: Tensor | None  # of the router probabilities


@dataclass(frozen=True)
class Objective:
    """Hands micro-batches of `experience` to the loss hooks, and weighs what they return."""

    experience: Experience
    args: PPOConfig
    compute_policy_loss: Callable[[PolicyBatch], TokenLoss | Tensor]
    compute_value_loss: Callable[[ValueBatch], TokenLoss | Tensor]
    balancing: RouterBalancing | None = None

    def weights(self, minibatch: Tensor, total: Total) -> Weights:
        """Return the weights of the episodes whose rows are `minibatch`."""
        rollout = self.experience.rollout
        policy, value = rollout.zeros(), rollout.zeros()
        for weights, mask in ((policy, rollout.policy_mask), (value, rollout.value_mask)):
            weights[minibatch] = loss_weights((mask & rollout.trained)[minibatch], self.args.loss_aggregation, total)
        sequences = [rollout.sequences[row] for row in minibatch]
        return Weights(policy, value, None if self.balancing is None else self.balancing.expert_weights(sequences))

    def terms(self, new: TokenOutputs, rows: Tensor, weights: Weights) -> Terms:
        """Return the weighted terms of the episodes in `rows`, for whichever networks gave the outputs `new`."""
        value = {} if new.values is None else self._value_terms(new.values, rows, weights.value[rows])
        if new.logprobs is None or new.entropy is None:
            return value
        policy = self._policy_terms(new.logprobs, new.entropy, rows, weights.policy[rows])
        if new.router_logits is not None and weights.experts is not None and self.balancing is not None:
            probabilities = new.router_logits.float().softmax(dim=1).sum(dim=0)
            policy["aux_loss"] = (probabilities * weights.experts.to(probabilities.device)).sum()
            policy["loss"] = policy["loss"] + self.balancing.coef * policy["aux_loss"]
        return value | policy | {"loss": policy["loss"] + value.get("loss", 0)}

    def _value_terms(self, values: Tensor, rows: Tensor, weights: Tensor) -> Terms:
        experience, mask = self.experience, self.experience.rollout.value_mask[rows]
        old_values, returns = (tensor[rows].to(values.device) for tensor in (experience.old.values, experience.returns))
        batch = ValueBatch(mask.to(values.device), _unflatten(values, mask), old_values, returns)
        loss, metrics = _checked(self.compute_value_loss(batch), mask, "compute_value_loss")
        terms = _weighted_sums({"loss/value_avg": loss, **metrics}, weights.to(values.device))
        return {"loss": self.args.vf_coef * terms["loss/value_avg"], **terms}

    def _policy_terms(self, logprobs: Tensor, entropy: Tensor, rows: Tensor, weights: Tensor) -> Terms:
        args, old, device = self.args, self.experience.old, logprobs.device
        mask = self.experience.rollout.policy_mask[rows]
        batch = PolicyBatch(
            mask=mask.to(device),
            logprobs=_unflatten(logprobs, mask),
            entropy=_unflatten(entropy, mask),
            old_logprobs=old.logprobs[rows].to(device),
            ref_logprobs=None if old.ref_logprobs is None else old.ref_logprobs[rows].to(device),
            advantages=self.experience.advantages[rows].to(device),
        )
        loss, metrics = _checked(self.compute_policy_loss(batch), mask, "compute_policy_loss")
        if (cap := args._importance_weight_cap) is not None:
            loss = loss * importance_weights(old.logprobs[rows], old.sampler_logprobs[rows], cap).to(device)
        log_ratio = (batch.logprobs - batch.old_logprobs).detach()
        ratio = probability_ratio(batch.logprobs.detach(), batch.old_logprobs)
        per_token = {"loss/policy_avg": loss, "policy/entropy_avg": batch.entropy, **metrics}
        per_token |= {"policy/approxkl_avg": log_ratio.square() / 2, "val/ratio": ratio}
        per_token[OUTSIDE] = (ratio < 1 - args.cliprange) | (ratio > 1 + args._clip_high)
        if args.entropy_coef:
            loss = loss - args.entropy_coef * batch.entropy
        if args.kl_loss_coef and batch.ref_logprobs is not None:
            per_token["loss/kl_avg"] = estimate_kl(batch.logprobs, batch.ref_logprobs, "k3")
            loss = loss + args.kl_loss_coef * per_token["loss/kl_avg"]
        terms = _weighted_sums({"loss": loss, **per_token}, weights.to(device))
        return terms | {DEVIATION: (ratio - 1).abs().max()}


def _unflatten(flat: Tensor, mask: Tensor) -> Tensor:
    """Put `flat` at the positions that `mask`, on the CPU, keeps. Boolean indexing would wait for the device."""
    index = mask.flatten().nonzero()[:, 0].to(flat.device)
    return flat.new_zeros(mask.numel()).index_copy(0, index, flat).view(mask.shape)


def _checked(result: TokenLoss | Tensor, mask: Tensor, hook: str) -> TokenLoss:
    loss, metrics = TokenLoss(result) if isinstance(result, Tensor) else result
    if any(tensor.shape != mask.shape for tensor in (loss, *metrics.values())):
        raise ValueError(f"{hook} must return one term per token, shaped like batch.mask. The trainer averages them.")
    taken = {
        name for name in metrics if name in OWN_METRICS and not name.endswith("clipfrac_avg")
    }  # those are a hook's
    return TokenLoss(loss, {users_name(name, taken): tensor for name, tensor in metrics.items()})


def _weighted_sums(per_token: Mapping[str, Tensor], weights: Tensor) -> Terms:
    return {name: (torch.where(weights > 0, tensor, 0) * weights).sum() for name, tensor in per_token.items()}
