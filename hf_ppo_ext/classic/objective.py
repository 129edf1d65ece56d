"""The classic trainer's arithmetic: rewards, advantages, losses and statistics, under TRL 0.11's method names."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..algorithm.advantages import at_last_token, generalized_advantages
from ..algorithm.kl import adapt_kl_coef, estimate_kl
from ..algorithm.losses import policy_loss, probability_ratio, value_loss
from ..algorithm.statistics import WHITENING_EPSILON, Moments, whiten
from .config import PPOConfig
from .core import masked_mean, masked_var


@dataclass
class KLController:
    """Holds the KL coefficient, and adapts it to keep the KL near `target`, if there is one."""

    value: float
    target: float | None
    horizon: float

    def update(self, current: float, n_steps: int) -> None:
        if self.target is not None:
            self.value = adapt_kl_coef(self.value, current, self.target, n_steps, self.horizon)


class AdaptiveKLController(KLController):
    def __init__(self, init_kl_coef: float, target: float, horizon: float) -> None:
        super().__init__(init_kl_coef, target, horizon)


class FixedKLController(KLController):
    def __init__(self, kl_coef: float) -> None:
        super().__init__(kl_coef, None, math.inf)


class Objective:
    """The methods of `PPOTrainer` that need no model. A subclass of the trainer may override each."""

    config: PPOConfig
    kl_ctl: KLController

    def compute_rewards(
        self, scores: Tensor, logprobs: Tensor, ref_logprobs: Tensor, masks: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Give each token its KL penalty, and add each episode's score at its last unmasked token.

        Args:
            scores: `[episodes]`, scaled and clipped.
            logprobs, ref_logprobs: `[episodes, tokens]`, or `[episodes, tokens, vocabulary]` if `kl_penalty="full"`.
            masks: `[episodes, tokens]`, 1 where a position counts.

        Returns:
            The rewards, the KL penalties without the scores, and the KL, each `[episodes, tokens]`.
        """
        kls = torch.stack([self._kl_penalty(*pair) for pair in zip(logprobs, ref_logprobs, strict=True)])
        penalties = -self.kl_ctl.value * kls
        return penalties + at_last_token(scores, masks.bool()), penalties, kls

    def _kl_penalty(self, logprob: Tensor, ref_logprob: Tensor) -> Tensor:
        kind = self.config.kl_penalty
        kl = estimate_kl(logprob, ref_logprob, "k2" if kind == "mse" else "k1")
        return (logprob.exp() * kl).sum(dim=-1) if kind == "full" else kl.abs() if kind == "abs" else kl

    def compute_advantages(self, values: Tensor, rewards: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Estimate advantages with GAE. As in TRL, a masked position counts as a time step with value and reward 0.

        Args:
            values, rewards: `[episodes, tokens]`, from the critic and from `compute_rewards`.
            mask: 1 where a position counts.

        Returns:
            The masked values, the whitened advantages, and the returns.
        """
        is_kept = mask.bool()
        values, rewards = torch.where(is_kept, values, 0), torch.where(is_kept, rewards, 0)
        if self.config.whiten_rewards:  # as in TRL, this shifts the masked positions too, and returns include them
            moments = Moments.of(rewards[is_kept])
            rewards = (rewards - moments.mean) * (moments.variance + WHITENING_EPSILON) ** -0.5 + moments.mean
        everywhere = torch.ones_like(is_kept)
        advantages = generalized_advantages(rewards, values, everywhere, self.config.gamma, self.config.lam)
        return values, whiten(advantages, is_kept), advantages + values

    def loss(
        self,
        old_logprobs: Tensor,
        values: Tensor,
        logits: Tensor,
        vpreds: Tensor,
        logprobs: Tensor,
        mask: Tensor,
        advantages: Tensor,
        returns: Tensor,
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Compute the clipped losses of one minibatch. Each tensor's first two axes are `[episodes, tokens]`.

        Args:
            old_logprobs, values: The policy's log-probabilities and the critic's values before the update.
            logits, vpreds, logprobs: The current logits, values and log-probabilities.
            mask: 1 where a position counts.
            advantages, returns: From `compute_advantages`.

        Returns:
            The policy loss, the value loss times `vf_coef`, and statistics, which `step` reports under `ppo/`.
        """
        config, ratio = self.config, probability_ratio(logprobs, old_logprobs)
        policy_terms, policy_clipped = policy_loss(ratio, advantages, config.cliprange, config.cliprange)
        value_terms, value_clipped = value_loss(vpreds, values, returns, config.cliprange_value)
        policy, value = masked_mean(policy_terms, mask), masked_mean(value_terms, mask)
        if (mean_ratio := masked_mean(ratio, mask).item()) > config.ratio_threshold:
            warnings.warn(
                f"A minibatch gives no gradient: its mean ratio, {mean_ratio:.2f}, is above ratio_threshold. "
                "If this goes on, lower the learning rate.",
                stacklevel=1,
            )
            policy, value = policy * 0, value * 0
        with torch.no_grad():
            per_token = {
                "policy/approxkl": estimate_kl(old_logprobs, logprobs, "k2"),
                "policy/policykl": estimate_kl(old_logprobs, logprobs, "k1"),
                "policy/clipfrac": policy_clipped,
                "policy/advantages_mean": advantages,
                "returns/mean": returns,
                "val/vpred": vpreds,
                "val/error": (vpreds - returns).square(),
                "val/clipfrac": value_clipped,
                "val/mean": values,
            }
            entropies = torch.special.entr(logits[mask.bool()].float().softmax(dim=-1))
            stats = {name: masked_mean(tensor, mask) for name, tensor in per_token.items()} | {
                "loss/policy": policy.detach(),
                "loss/value": value.detach(),
                "loss/total": policy + config.vf_coef * value,
                "policy/entropy": entropies.sum() / max(len(entropies), 1),
                "policy/advantages": advantages,
                "policy/ratio": ratio.detach(),
                "returns/var": masked_var(returns, mask),
                "val/var": masked_var(values, mask),
            }
        return policy, config.vf_coef * value, stats

    def record_step_stats(self, kl_coef: float, **data: Any) -> dict[str, Any]:
        """Return this process's statistics, given the step's `kl_coef` and its tensors by name."""
        mask, scores = data["masks"], data["scores"]
        kls = (data["kls"] * mask).sum(dim=1)
        if kls.mean() < -1:
            warnings.warn(
                f"The KL is {kls.mean():.2f}, so the responses hardly come from the plain policy. "
                "Sample with do_sample=True, top_k=0, top_p=1.0 and no min_length.",
                stacklevel=1,
            )
        stats = {f"ppo/{name}": value for name, value in data["train_stats"].items()} | {
            "objective/kl": kls.mean(),
            "objective/kl_dist": kls,
            "objective/logprobs": data["logprobs"],
            "objective/ref_logprobs": data["ref_logprobs"],
            "objective/kl_coef": kl_coef,
            "objective/entropy": -(data["logprobs"] * mask).sum(dim=1).mean(),
            "ppo/mean_non_score_reward": masked_mean(data["non_score_reward"], mask),
            "ppo/mean_scores": scores.mean(),
            "ppo/std_scores": deviation(scores),
        }
        if {"ppo/val/error", "ppo/returns/var"} <= stats.keys():  # a subclass's loss may report less
            stats["ppo/val/var_explained"] = 1 - stats["ppo/val/error"] / stats["ppo/returns/var"]
        for part in ("queries", "responses"):
            lengths = torch.tensor([float(len(row)) for row in data[part]])
            stats[f"tokens/{part}_len_mean"], stats[f"tokens/{part}_len_std"] = lengths.mean(), deviation(lengths)
            stats[f"tokens/{part}_dist"] = lengths
        return stats


def deviation(values: Tensor) -> Tensor:
    """Return the standard deviation. A single value gives NaN, without the warning that torch would raise."""
    return values.std() if len(values) > 1 else values.new_tensor(math.nan)
