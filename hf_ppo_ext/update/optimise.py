"""The PPO epochs over one rollout."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import fmean, variance

import numpy as np
import torch
from torch import Tensor

from ..config import PPOConfig
from ..distributed.backends import Backend
from ..models.architectures import Model
from ..models.forward import Readings, read_policy
from ..models.layout import Span, room_in_micro_batch
from ..models.modes import ppo_mode
from ..models.runner import batches_by_length
from ..models.wrapper import PolicyAndValueWrapper
from ..rollout.episodes import Episodes
from ..rollout.randomness import Purpose
from .experience import refuse_non_finite
from .objective import DEVIATION, Objective

Reader = Callable[[list[Span]], Readings]
Terms = dict[str, Tensor]  # a micro-batch's share of the loss and of the metrics


@dataclass
class Epochs:
    """Takes every optimizer step of an update but the last, whose gradient it leaves for Trainer."""

    episodes: Episodes
    networks: PolicyAndValueWrapper
    wrapped: Model  # `networks` inside DDP or a DeepSpeed engine
    backend: Backend
    args: PPOConfig
    update: int  # how many came before

    @cached_property
    def minibatches(self) -> list[Tensor]:
        shuffle = np.random.default_rng([self.args.seed, Purpose.MINIBATCHES, self.update, self.backend.ranks.index])
        orders = (torch.from_numpy(shuffle.permutation(len(self.episodes))) for _ in range(self.args.num_ppo_epochs))
        return [rows for order in orders for rows in order.tensor_split(self.args.num_mini_batches)]

    @property
    def trains_apart(self) -> bool:
        """Whether the two networks take turns, so that only one holds activations at a time."""
        return not self.networks.shares_backbone and self.backend.can_train_apart()

    @property
    def rows_valued_here(self) -> list[int]:
        """The first step sees the critic as it was in the rollout, so its rows need no pass for their old values."""
        return self.minibatches[0].tolist() if self.trains_apart else []

    @property
    def trains_policy(self) -> bool:
        return self.update >= self.args.value_warmup_steps

    def run(self, objective: Objective, optimizer_step: Callable[[], None]) -> dict[str, float]:
        steps: list[dict[str, float]] = []
        with torch.enable_grad(), ppo_mode(self.networks):
            for rows in self.minibatches:
                if steps:
                    optimizer_step()
                steps.append(self._metrics(self._gradient(objective, rows, is_first=not steps)))
                if steps[-1].get("policy/approxkl_avg", 0) > (self.args.max_approx_kl or math.inf):
                    break
        metrics = {name: fmean(step[name] for step in steps) for name in steps[0]}
        metrics["optimizer_steps"] = len(steps)
        if self.trains_policy:
            metrics[DEVIATION] = steps[0][DEVIATION]
            metrics["val/ratio_var"] = variance(step["val/ratio"] for step in steps) if len(steps) > 1 else 0.0
        return metrics

    def _gradient(self, objective: Objective, rows: Tensor, *, is_first: bool) -> list[Terms]:
        """The critic's passes come first, since in the first step they find the values that advantages need."""
        networks, temperature = self.networks, self.args.temperature
        terms = partial(objective.terms, weights=objective.weights(rows))
        if not self.trains_apart:
            if is_first:
                objective.compute_advantages()
            read = partial(networks.read, temperature=temperature) if self.trains_policy else networks.read_values
            return self._passes(rows, read, terms)

        def value_terms(new: Readings, batch: Tensor) -> Terms:
            if is_first and new.values is not None:
                objective.record_old_values(batch, new.values.detach())
            return terms(new, batch)

        passes = self._passes(rows, networks.read_values, value_terms, ends_step=not self.trains_policy)
        if is_first:
            with self.backend.ranks.together():
                refuse_non_finite(objective.old)
            objective.compute_advantages()
        if self.trains_policy:
            passes += self._passes(rows, partial(read_policy, networks.policy, temperature=temperature), terms)
        return passes

    def _passes(
        self, rows: Tensor, read: Reader, terms: Callable[[Readings, Tensor], Terms], *, ends_step: bool = True
    ) -> list[Terms]:
        """Forward and backward over the micro-batches of a minibatch."""
        spans, ranks = self.episodes.spans, self.backend.ranks
        batches = self._micro_batches(rows)
        count = int(ranks.max(len(batches)))  # most back ends reduce gradients in every backward pass
        passes = []
        for number in range(count):
            is_filler = number >= len(batches)
            batch = rows[:1] if is_filler else batches[number]
            with self.backend.accumulating(self.wrapped, last=ends_step and number == count - 1):
                found = terms(self.wrapped(work=partial(self._read, read, [spans[row] for row in batch])), batch)
                self.backend.backward(found["loss"] * (0 if is_filler else ranks.size))  # back ends take the mean
            passes.append({name: term.detach() * (not is_filler) for name, term in found.items()})
        return passes

    def _micro_batches(self, rows: Tensor) -> list[Tensor]:
        networks, size = self.networks, self.args.per_device_train_batch_size
        lengths = [self.episodes.spans[row].length for row in rows]
        models = [networks.policy] if networks.shares_backbone else [networks.policy, networks.value_model]
        on_cpu = self.backend.accelerator.device.type == "cpu"
        room = min(room_in_micro_batch(model, size, max(lengths)) for model in models) if on_cpu else 0
        return [rows[batch] for batch in batches_by_length(lengths, size, room)]

    def _read(self, read: Reader, spans: list[Span]) -> Readings:
        device = self.backend.accelerator.device  # and a copy, since FSDP warns of an output that is a view
        return Readings(*(None if part is None else part.to(device, copy=True) for part in read(spans)))

    def _metrics(self, passes: list[Terms]) -> dict[str, float]:
        """The terms of one step, summed over its passes on all processes."""
        terms: dict[str, list[Tensor]] = defaultdict(list)
        for found in passes:
            for name, term in found.items():
                terms[name].append(term)
        ranks, deviations = self.backend.ranks, terms.pop(DEVIATION, None)
        totals = ranks.sum(torch.stack([torch.stack(parts).sum() for parts in terms.values()]))
        metrics = dict(zip(terms, totals.tolist(), strict=True))
        if not math.isfinite(metrics["loss"]):
            raise FloatingPointError("The loss is not finite. Lower the learning rate, or set max_grad_norm.")
        if deviations:
            metrics[DEVIATION] = ranks.max(torch.stack(deviations).max().item())
        return metrics
