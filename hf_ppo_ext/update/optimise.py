"""The PPO epochs over one rollout."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean, variance

import numpy as np
import torch
from torch import Tensor

from ..algorithm.kl import estimate_kl
from ..algorithm.losses import importance_weights, loss_weights, policy_loss, value_loss
from ..config import PPOConfig
from ..distributed.backends import Backend
from ..models.architectures import Model
from ..models.forward import Readings
from ..models.layout import Span
from ..models.modes import ppo_mode
from ..models.runner import batches_by_length
from ..models.wrapper import PolicyAndValueWrapper
from ..rollout.randomness import Purpose
from .experience import Experience, sampler_logprobs

DEVIATION = "val/ratio_deviation"


@dataclass
class Epochs:
    """Takes every optimizer step of an update but the last, whose gradient it leaves for Trainer."""

    experience: Experience
    advantages: Tensor
    returns: Tensor
    networks: PolicyAndValueWrapper
    wrapped: Model  # `networks` inside DDP or a DeepSpeed engine
    backend: Backend
    args: PPOConfig
    update: int  # how many came before

    def run(self, optimizer_step: Callable[[], None]) -> dict[str, float]:
        steps: list[dict[str, float]] = []
        with torch.enable_grad(), ppo_mode(self.networks):
            for rows in self._minibatches():
                if steps:
                    optimizer_step()
                steps.append(self._accumulate_gradient(rows))
                if steps[-1].get("policy/approxkl_avg", 0) > (self.args.max_approx_kl or math.inf):
                    break
        metrics = {name: fmean(step[name] for step in steps) for name in steps[0]}
        metrics["optimizer_steps"] = len(steps)
        if self.trains_policy:
            metrics[DEVIATION] = steps[0][DEVIATION]
            metrics["val/ratio_var"] = variance(step["val/ratio"] for step in steps) if len(steps) > 1 else 0.0
        return metrics

    @property
    def trains_policy(self) -> bool:
        return self.update >= self.args.value_warmup_steps

    def _minibatches(self) -> Iterator[Tensor]:
        shuffle = np.random.default_rng([self.args.seed, Purpose.MINIBATCHES, self.update, self.backend.ranks.index])
        for _ in range(self.args.num_ppo_epochs):
            order = torch.from_numpy(shuffle.permutation(len(self.experience.episodes)))
            yield from order.tensor_split(self.args.num_mini_batches)

    def _accumulate_gradient(self, rows: Tensor) -> dict[str, float]:
        """Weights sum to 1 over the whole minibatch, so how it is split changes no result."""
        episodes, ranks = self.experience.episodes, self.backend.ranks
        weights = []
        for mask in (episodes.policy_mask, episodes.value_mask):
            weights.append(episodes.zeros())
            weights[-1][rows] = loss_weights(mask[rows], self.args.loss_aggregation, ranks.sum)

        lengths = [episodes.spans[row].length for row in rows]
        batches = [rows[batch] for batch in batches_by_length(lengths, self.args.per_device_train_batch_size)]
        passes = int(ranks.max(len(batches)))  # most back ends reduce gradients in every backward pass
        terms: dict[str, list[Tensor]] = defaultdict(list)
        for number in range(passes):
            is_filler = number >= len(batches)
            batch = rows[:1] if is_filler else batches[number]
            spans = [episodes.spans[row] for row in batch]
            with self.backend.accumulating(self.wrapped, last=number == passes - 1):
                readings = self.wrapped(work=partial(self._read, spans))
                loss, batch_terms = self._loss(readings, batch, *weights)
                self.backend.backward(loss * (0 if is_filler else ranks.size))  # back ends average over processes
            for name, term in batch_terms.items():
                terms[name].append(term.detach() * (not is_filler))

        deviations = terms.pop(DEVIATION, None)
        totals = ranks.sum(torch.stack([torch.stack(parts).sum() for parts in terms.values()]))
        metrics = dict(zip(terms, totals.tolist(), strict=True))
        if not math.isfinite(metrics["loss"]):
            raise FloatingPointError("The loss is not finite. Lower the learning rate, or set max_grad_norm.")
        if deviations:
            metrics[DEVIATION] = ranks.max(torch.stack(deviations).max().item())
        return metrics

    def _read(self, spans: list[Span]) -> Readings:
        networks = self.networks
        readings = networks.read(spans, self.args.temperature) if self.trains_policy else networks.read_values(spans)
        assert readings.values is not None
        return readings._replace(values=readings.values.clone())  # FSDP warns of an output that is a view

    def _loss(
        self, new: Readings, rows: Tensor, policy_weights: Tensor, value_weights: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """A micro-batch's share of the minibatch's loss and metrics."""
        args, old, device = self.args, self.experience, self.backend.accelerator.device

        def at_values(grid: Tensor) -> Tensor:
            return grid[rows][old.episodes.value_mask[rows]].to(device)

        def at_actions(grid: Tensor) -> Tensor:
            return grid[rows][old.episodes.policy_mask[rows]].to(device)

        assert new.values is not None
        weights = at_values(value_weights)
        errors, clipped = value_loss(
            new.values.to(device), at_values(old.values), at_values(self.returns), args.cliprange_value
        )
        terms = {"loss/value_avg": weights @ errors, "val/clipfrac_avg": weights @ clipped.float()}
        loss = args.vf_coef * terms["loss/value_avg"]
        if new.logprobs is None or new.entropy is None:
            return loss, {"loss": loss, **terms}

        weights, logprobs = at_actions(policy_weights), new.logprobs.to(device)
        log_ratio = logprobs - at_actions(old.logprobs)
        ratio = log_ratio.exp()
        clip_high = args.cliprange if args.cliprange_high is None else args.cliprange_high
        losses, clipped = policy_loss(ratio, at_actions(self.advantages), args.cliprange, clip_high, args.dual_clip)
        if args.importance_weight_cap is not None:
            outside = at_actions(sampler_logprobs(old))
            losses = losses * importance_weights(at_actions(old.logprobs), outside, args.importance_weight_cap)
        terms |= {
            "loss/policy_avg": weights @ losses,
            "policy/entropy_avg": weights @ new.entropy.to(device),
            "policy/clipfrac_avg": weights @ clipped.float(),
            "policy/approxkl_avg": weights @ log_ratio.square() / 2,
            "val/ratio": weights @ ratio,
            DEVIATION: (ratio - 1).abs().max(),
        }
        loss = loss + terms["loss/policy_avg"]
        if args.entropy_coef:
            loss = loss - args.entropy_coef * terms["policy/entropy_avg"]
        if args.kl_loss_coef:
            assert old.ref_logprobs is not None
            terms["loss/kl_avg"] = weights @ estimate_kl(logprobs, at_actions(old.ref_logprobs), "k3")
            loss = loss + args.kl_loss_coef * terms["loss/kl_avg"]
        return loss, {"loss": loss, **terms}
