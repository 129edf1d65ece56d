"""What an update minimises. Rows are episodes of the rollout, and each term is their share of the minibatch's mean."""

from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from ..algorithm.advantages import generalized_advantages, length_adaptive_lambda
from ..algorithm.kl import estimate_kl
from ..algorithm.losses import importance_weights, loss_weights, policy_loss, value_loss
from ..algorithm.statistics import Total, whiten
from ..config import PPOConfig
from ..models.forward import Readings
from .experience import Experience, sampler_logprobs

DEVIATION = "val/ratio_deviation"
ALL_ROWS = slice(None)


class Weights(NamedTuple):
    """Grids that sum to 1 over a minibatch on all processes, so how it is split changes no result."""

    policy: Tensor
    value: Tensor


class Objective:
    """`returns` are the critic's targets, and `advantages` the policy's, once every old value is known."""

    advantages: Tensor

    def __init__(self, experience: Experience, args: PPOConfig, total: Total) -> None:
        self.old, self.args, self.total = experience, args, total
        self.episodes = experience.episodes
        self.rewards = experience.rewards
        if args.whiten_rewards:
            self.rewards = whiten(self.rewards, self.episodes.value_mask, keep_mean=True, total=total)
        self.returns = self._returns(ALL_ROWS)

    def record_old_values(self, rows: Tensor, values: Tensor) -> None:
        """Take the flat values of rows that were appraised without them. A row's returns need no other row."""
        self.old.values[rows] = self.old.values[rows].masked_scatter(self.episodes.value_mask[rows], values.cpu())
        self.returns[rows] = self._returns(rows)

    def compute_advantages(self) -> None:
        args, mask = self.args, self.episodes.policy_mask
        alpha = args.lam_length_alpha
        lam = args.lam if alpha is None else length_adaptive_lambda(mask.sum(dim=1), alpha)
        self.advantages = whiten(self._gae(ALL_ROWS, lam), mask, total=self.total)

    def _returns(self, rows: Tensor | slice) -> Tensor:
        lam = self.args.lam if self.args.lam_value is None else self.args.lam_value
        return self._gae(rows, lam) + self.old.values[rows]

    def _gae(self, rows: Tensor | slice, lam: float | Tensor) -> Tensor:
        mask = self.episodes.value_mask[rows]
        return generalized_advantages(self.rewards[rows], self.old.values[rows], mask, self.args.gamma, lam)

    def weights(self, minibatch: Tensor) -> Weights:
        grids = Weights(self.episodes.zeros(), self.episodes.zeros())
        for grid, mask in zip(grids, (self.episodes.policy_mask, self.episodes.value_mask), strict=True):
            grid[minibatch] = loss_weights(mask[minibatch], self.args.loss_aggregation, self.total)
        return grids

    def terms(self, new: Readings, rows: Tensor, weights: Weights) -> dict[str, Tensor]:
        """`loss` and the metrics, of whichever networks were read."""
        value = {} if new.values is None else self._value_terms(new.values, rows, weights.value)
        if new.logprobs is None or new.entropy is None:
            return value
        policy = self._policy_terms(new.logprobs, new.entropy, rows, weights.policy)
        return value | policy | {"loss": policy["loss"] + value.get("loss", 0)}

    def _value_terms(self, values: Tensor, rows: Tensor, weight_grid: Tensor) -> dict[str, Tensor]:
        def at_values(grid: Tensor) -> Tensor:
            return grid[rows][self.episodes.value_mask[rows]].to(values.device)

        weights, clip = at_values(weight_grid), self.args.cliprange_value
        errors, clipped = value_loss(values, at_values(self.old.values), at_values(self.returns), clip)
        loss = weights @ errors
        return {"loss": self.args.vf_coef * loss, "loss/value_avg": loss, "val/clipfrac_avg": weights @ clipped.float()}

    def _policy_terms(self, logprobs: Tensor, entropy: Tensor, rows: Tensor, weight_grid: Tensor) -> dict[str, Tensor]:
        def at_actions(grid: Tensor) -> Tensor:
            return grid[rows][self.episodes.policy_mask[rows]].to(logprobs.device)

        args, weights, old_logprobs = self.args, at_actions(weight_grid), at_actions(self.old.logprobs)
        log_ratio = logprobs - old_logprobs
        ratio = log_ratio.exp()
        clip_high = args.cliprange if args.cliprange_high is None else args.cliprange_high
        losses, clipped = policy_loss(ratio, at_actions(self.advantages), args.cliprange, clip_high, args.dual_clip)
        if args.importance_weight_cap is not None:
            outside = at_actions(self._sampler_logprobs)
            losses = losses * importance_weights(old_logprobs, outside, args.importance_weight_cap)
        terms = {
            "loss/policy_avg": weights @ losses,
            "policy/entropy_avg": weights @ entropy,
            "policy/clipfrac_avg": weights @ clipped.float(),
            "policy/approxkl_avg": weights @ log_ratio.square() / 2,
            "val/ratio": weights @ ratio,
            DEVIATION: (ratio - 1).abs().max(),
        }
        loss = terms["loss/policy_avg"]
        if args.entropy_coef:
            loss = loss - args.entropy_coef * terms["policy/entropy_avg"]
        if args.kl_loss_coef:
            assert self.old.ref_logprobs is not None
            terms["loss/kl_avg"] = weights @ estimate_kl(logprobs, at_actions(self.old.ref_logprobs), "k3")
            loss = loss + args.kl_loss_coef * terms["loss/kl_avg"]
        return {"loss": loss, **terms}

    @cached_property
    def _sampler_logprobs(self) -> Tensor:
        return sampler_logprobs(self.old)
