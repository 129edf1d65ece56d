"""GRPO's loss around the default loss hook: its normalisers, its KL term and its entropy bonus."""

from typing import Any

import torch
from torch import Tensor

from ..algorithm.kl import estimate_kl
from ..algorithm.losses import probability_ratio, sequence_ratio
from ..algorithm.statistics import Total
from ..types import Episode, PolicyBatch, Rollout
from ..update.gradients import Terms
from ..update.objective import Objective, Weights, weighted_sum
from .config import PPOConfig

SUMS = ("tokens", "entropy", "kl", "low", "high")  # the columns of `episode_sums`


def loss_mask(rollout: Rollout) -> Tensor:
    """Return the tokens in GRPO's loss. An episode without a score counts there, with an advantage of 0."""
    return rollout.policy_mask & torch.tensor([each.is_trained for each in rollout.episodes], dtype=torch.bool)[:, None]


def token_kl(batch: PolicyBatch, args: PPOConfig) -> Tensor:
    """Return GRPO's KL at each token: k3, with `use_bias_correction_kl` times the ratio (arXiv 2512.02556)."""
    if batch.ref_logprobs is None:
        return torch.zeros_like(batch.logprobs)
    kl = estimate_kl(batch.logprobs, batch.ref_logprobs, "k3")
    return kl * probability_ratio(batch.logprobs, batch.old_logprobs) if args.use_bias_correction_kl else kl


@torch.no_grad()
def episode_sums(batch: PolicyBatch, mask: Tensor, args: PPOConfig) -> Tensor:
    """Return `[episodes, 5]` sums over `mask`: of tokens, entropy, KL, and tokens beyond the low and the high clip."""
    ratio = probability_ratio(batch.logprobs, batch.old_logprobs)
    if args.importance_sampling_level == "sequence":
        ratio = sequence_ratio(batch.logprobs, batch.old_logprobs, batch.mask)
    low = (ratio < 1 - args.epsilon) & (batch.advantages < 0)
    high = (ratio > 1 + args.clip_high) & (batch.advantages > 0)
    columns = mask, batch.entropy, token_kl(batch, args), low, high
    return torch.stack([torch.where(mask, each.float(), 0).sum(dim=1) for each in columns], dim=1)


class GRPOObjective(Objective):
    """Weighs the tokens as `loss_type` says. `begin` sets its attributes for one minibatch.

    Attributes:
        batches: The rows of the batches that trl would accumulate. Our own micro-batches may be cut differently.
        batch_means: Weights that take the mean over the tokens of each such batch, and then over the batches.
        scale: The sum of the loss's weights. The base class gets weights that sum to 1, as its metrics need.
        sums: The rows of each micro-batch so far, with their `episode_sums`.
    """

    args: PPOConfig

    def begin(self, minibatch: Tensor, total: Total) -> Weights:
        rollout = self.experience.rollout
        self.mask = mask = loss_mask(rollout)
        lengths = (rollout.lengths * mask.any(dim=1))[minibatch]
        self.batches = minibatch[lengths.argsort(stable=True)].split(self.args.per_device_train_batch_size)
        self.batch_means = rollout.zeros()
        for rows in self.batches:
            self.batch_means[rows] = mask[rows] / mask[rows].sum().clamp(min=1)
        self.batch_means /= total(torch.tensor(len(self.batches)))
        self.sums: list[tuple[Tensor, Tensor]] = []

        weights = rollout.zeros()
        weights[minibatch] = self._loss_weights(total(torch.tensor(len(minibatch))), total)[minibatch]
        self.scale = total(weights.sum()).item() or 1.0
        return super().begin(minibatch, total)._replace(policy=weights / self.scale)

    def _loss_weights(self, episodes: Tensor, total: Total) -> Tensor:
        """Return the weight of each token of the rollout, in a minibatch of that many `episodes` on all processes."""
        args, mask = self.args, self.mask
        if args.loss_type == "grpo":
            return mask / mask.sum(dim=1, keepdim=True).clamp(min=1) / episodes
        if args.loss_type == "dr_grpo":
            return mask / (episodes * args.max_completion_length)
        if args.loss_type == "bnpo":
            return self.batch_means
        return mask * args.num_mini_batches / total(mask.sum()).clamp(min=1)  # the tokens of an average minibatch

    def _policy_terms(self, new: Any, rows: Tensor, episodes: tuple[Episode, ...], weights: Tensor) -> list[Terms]:
        args, device = self.args, new.logprobs.device
        terms, *others = super()._policy_terms(new, rows, episodes, weights)
        batch, loss = self._policy_batch(new, rows, episodes), terms["loss"]
        self.sums.append((rows, episode_sums(batch, self.mask[rows].to(device), args)))
        if args.beta and not self.experience.old.kl_is_rounding:
            terms["loss/kl_avg"] = weighted_sum(weights.to(device), token_kl(batch, args))
            loss = loss + args.beta * terms["loss/kl_avg"]
        loss = self.scale * loss
        if args.entropy_coef:
            terms["policy_loss"] = loss
            loss = loss - args.entropy_coef * weighted_sum(self.batch_means[rows].to(device), batch.entropy)
        return [terms | {"loss": loss}, *others]

    def sums_by_batch(self) -> list[Tensor]:
        """Return the `episode_sums` of each of `batches`, or nothing if the step has trained only the critic."""
        table = torch.zeros(len(self.mask), len(SUMS))
        for rows, sums in self.sums:
            table[rows] = sums.cpu()
        return [table[rows] for rows in self.batches] if self.sums else []
