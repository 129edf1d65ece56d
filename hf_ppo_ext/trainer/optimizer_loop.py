"""The optimise stage: PPO's epochs, minibatches and micro-batches over one rollout."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean, variance
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..backends.replicated import Backend
from ..config import PPOConfig
from ..forward.cpu import tokens_to_fill
from ..forward.modes import ppo_mode
from ..forward.packing import is_packed
from ..forward.passes import forward_policy
from ..forward.runner import BatchLimits
from ..modeling.parts import has_trainable_weights
from ..models.wrapper import PolicyAndValueWrapper
from ..reporting.metrics import DEVIATION, OUTSIDE
from ..rollout.randomness import Purpose
from ..types import TokenOutputs, TokenSequence
from .gradients import GradientNorms
from .objective import Objective, Terms

Forward = Callable[[list[TokenSequence]], TokenOutputs]


@dataclass(frozen=True)
class OptimizerLoop:
    """Takes every optimizer step of an update but the last, whose gradient it leaves for Trainer.

    Attributes:
        wrapped: `networks` inside DDP or a DeepSpeed engine.
        update: How many updates came before this one.
    """

    networks: PolicyAndValueWrapper
    wrapped: nn.Module
    backend: Backend
    args: PPOConfig
    optimizer_step: Callable[[], None]
    update: int

    def run(self, objective: Objective) -> dict[str, float]:
        """Minimise `objective`, and return its metrics, averaged over the optimizer steps."""
        args, episodes = self.args, len(objective.experience.rollout)
        steps: list[dict[str, float]] = []
        norms = GradientNorms(self.networks, self.backend.accelerator)
        with torch.enable_grad(), ppo_mode(self.networks), norms.watching():
            # The critic's own passes come first, so that the gradient that is left for Trainer is the policy's too.
            for minibatch in self._minibatches(episodes, args._extra_value_epochs, Purpose.VALUE_MINIBATCHES):
                self._reduce(self._accumulate_gradient(objective, minibatch, critic_alone=True), norms.take())
                self.optimizer_step()
            for minibatch in self._minibatches(episodes, args.num_ppo_epochs, Purpose.MINIBATCHES):
                if steps:
                    self.optimizer_step()
                passes = self._accumulate_gradient(objective, minibatch, self.update < args.value_warmup_steps)
                steps.append(self._reduce(passes, norms.take()))
                if steps[-1].get("policy/approxkl_avg", 0) > (args.max_approx_kl or math.inf):
                    break
        metrics = {name: fmean(step[name] for step in steps) for name in steps[0]}
        metrics["optimizer_steps"] = len(steps)
        if DEVIATION in metrics:
            metrics |= {name: steps[0][name] for name in (DEVIATION, OUTSIDE)}
            metrics["val/ratio_var"] = variance(step["val/ratio"] for step in steps) if len(steps) > 1 else 0.0
        return metrics

    def _minibatches(self, episodes: int, epochs: int, purpose: Purpose) -> Iterator[Tensor]:
        shuffle = np.random.default_rng([self.args.seed, purpose, self.update, self.backend.ranks.index])
        for _ in range(epochs):
            yield from torch.from_numpy(shuffle.permutation(episodes)).tensor_split(self.args.num_mini_batches)

    def _forwards(self, with_router: bool) -> list[Forward]:
        """List the passes over a micro-batch. Where critic and policy take turns, only one holds activations."""
        networks = self.networks
        options: dict[str, Any] = {"temperature": self.args.temperature, "with_router": with_router}
        has_own_gradient = not networks.shares_backbone and has_trainable_weights(networks.value_model)
        if not (has_own_gradient and self.backend.allows_separate_passes()):
            return [partial(networks.forward_both, **options)]
        return [networks.forward_critic, partial(forward_policy, networks.policy, **options)]

    def _accumulate_gradient(self, objective: Objective, minibatch: Tensor, critic_alone: bool) -> list[Terms]:
        """Run forward and backward over the minibatch, and return the terms of each pass."""
        sequences, ranks = objective.experience.rollout.sequences, self.backend.ranks
        weights = objective.weights(minibatch, ranks.sum)
        lengths = [sequences[row].length for row in minibatch]
        size = self.args.per_device_train_batch_size
        packs = is_packed(self.networks)
        fill = tokens_to_fill(size, max(lengths)) if packs and self.backend.accelerator.device.type == "cpu" else 0
        limits = BatchLimits(size, self.args.max_tokens_per_micro_batch, fill)
        micro_batches = [(minibatch[rows], 1) for rows in limits.split(lengths, padded=not packs)]
        # Most back ends communicate in every pass, so a process with fewer runs fillers that count for nothing.
        micro_batches += [(minibatch[:1], 0)] * (int(ranks.max(len(micro_batches))) - len(micro_batches))
        forwards = [self.networks.forward_critic] if critic_alone else self._forwards(weights.experts is not None)
        passes, results = list(itertools.product(forwards, micro_batches)), []
        for number, (forward, (rows, counts)) in enumerate(passes, start=1):
            with self.backend.accumulating(self.wrapped, last=number == len(passes)):
                outputs = self.wrapped(work=partial(self._forward, forward, [sequences[row] for row in rows]))
                terms = objective.terms(outputs, rows, weights)
                self.backend.backward(terms["loss"] * counts * ranks.size)  # back ends take the mean
            results.append({name: term.detach() * counts for name, term in terms.items()})
        return results

    def _forward(self, forward: Forward, sequences: list[TokenSequence]) -> TokenOutputs:
        device = self.backend.accelerator.device  # and a copy, since FSDP warns of an output that is a view
        return TokenOutputs(*(None if part is None else part.to(device, copy=True) for part in forward(sequences)))

    def _reduce(self, passes: list[Terms], norms: dict[str, Tensor]) -> dict[str, float]:
        """Sum the terms of one optimizer step over its passes on all processes, and refuse a non-finite one."""
        names = dict.fromkeys(name for terms in passes for name in terms)
        stacked = {name: torch.stack([terms[name] for terms in passes if name in terms]) for name in names}
        ranks, deviations = self.backend.ranks, stacked.pop(DEVIATION, None)
        sums = ranks.sum(torch.stack([*(parts.sum() for parts in stacked.values()), *norms.values()]))
        largest = sums.new_zeros(()) if deviations is None else ranks.reduce(deviations.max(), "MAX")
        deviation, *totals = torch.cat([largest[None], sums]).tolist()  # the step's one wait for the device
        metrics = dict(zip(stacked, totals, strict=False))
        _refuse_non_finite(metrics, dict(zip(norms, totals[len(stacked) :], strict=True)))
        return metrics if deviations is None else metrics | {DEVIATION: deviation}


def _refuse_non_finite(metrics: dict[str, float], norms: dict[str, float]) -> None:
    if not math.isfinite(metrics["loss"]):
        role = "policy" if math.isfinite(metrics.get("loss/value_avg", 0)) else "critic"
        raise FloatingPointError(
            f"The loss of the {role} is not finite. Lower the learning rate, or set max_grad_norm."
        )
    if roles := [role for role, norm in norms.items() if not math.isfinite(norm)]:
        raise FloatingPointError(
            f"The gradient of the {' and of the '.join(roles)} is not finite, so the step was not taken. "
            "Lower the learning rate, or look for an overflow in the model or in a loss hook."
        )
