"""The gradient of one optimizer step: a minibatch, cut into micro-batches, run forward and backward."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from statistics import fmean, variance
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..backends.replicated import Backend
from ..forward.cpu import tokens_to_fill
from ..forward.modes import ppo_mode
from ..forward.packing import is_packed
from ..forward.passes import forward_policy
from ..forward.runner import BatchLimits
from ..reporting.metrics import DEVIATION, OUTSIDE
from ..types import TokenOutputs
from ..utils.seeds import Seed
from ..wrappers.wrapper import PolicyAndValueWrapper
from .gradients import GradientNorms, Terms, accumulate_gradient
from .objective import Objective, Weights

Pass = Literal["policy", "critic", "both"]  # the networks that one forward and backward pass runs


class MinibatchGradients:
    """Computes the gradient of `objective` for one minibatch at a time. Use it in a `with` block.

    Args:
        wrapped: `networks` inside DDP or a DeepSpeed engine.
    """

    def __init__(
        self, networks: PolicyAndValueWrapper, wrapped: nn.Module, backend: Backend, objective: Objective
    ) -> None:
        self.networks, self.wrapped, self.backend, self.objective = networks, wrapped, backend, objective
        self.args, self.rollout = backend.args, objective.experience.rollout
        self._norms, self._modes = GradientNorms(networks, backend), ExitStack()

    def __enter__(self) -> Self:
        for mode in (torch.enable_grad(), ppo_mode(self.networks), self._norms.watching()):
            self._modes.enter_context(mode)
        return self

    def __exit__(self, *_: Any) -> None:
        self._modes.close()

    def minibatches(self, epochs: int, key: Seed) -> Iterator[Tensor]:
        """Yield the rows of each minibatch of `epochs` shuffled passes over this process's episodes."""
        shuffle = np.random.default_rng([self.args.seed, *key, self.backend.ranks.index])
        for _ in range(epochs):
            yield from torch.from_numpy(shuffle.permutation(len(self.rollout))).tensor_split(self.args.num_mini_batches)

    def accumulate(self, minibatch: Tensor, *, critic_alone: bool) -> dict[str, float]:
        """Leave the minibatch's gradient in the weights, and return its losses and metrics over all processes."""
        backend, weights = self.backend, self.objective.begin(minibatch, self.backend.ranks.sum)
        passes = [partial(self._terms, kind, minibatch, weights) for kind in self._passes(critic_alone)]
        around = partial(backend.accumulating, self.wrapped)
        terms = accumulate_gradient(passes, self._micro_batches(minibatch), backend.ranks, backend.backward, around)
        return self._reduce(terms, self._norms.take())

    def _passes(self, critic_alone: bool) -> list[Pass]:
        """List the passes over each micro-batch. Running the critic and the policy apart saves activation memory."""
        if critic_alone:
            return ["critic"]
        runs_apart = self.networks.critic.has_own_gradient and self.backend.allows_separate_passes()
        return ["critic", "policy"] if runs_apart else ["both"]

    def _micro_batches(self, minibatch: Tensor) -> list[list[int]]:
        rollout, size, packs = self.rollout, self.args.per_device_train_batch_size, is_packed(self.networks)
        lengths = [max(rollout.sequences[row].length, rollout.critic_sequences[row].length) for row in minibatch]
        fill = tokens_to_fill(size, max(lengths)) if packs and self.backend.accelerator.device.type == "cpu" else 0
        return BatchLimits(size, self.backend.limits.tokens, fill).split(lengths, padded=not packs)

    def _terms(self, kind: Pass, minibatch: Tensor, weights: Weights, places: list[int]) -> Terms:
        rows = minibatch[places or [0]]
        return self.objective.terms(self.wrapped(work=partial(self._forward, kind, rows)), rows, weights)

    def _forward(self, kind: Pass, rows: Tensor) -> TokenOutputs:
        critic, temperature = self.networks.critic, self.args.temperature
        inputs = [self.rollout.sequences[row] for row in rows]
        critic_inputs = [self.rollout.critic_sequences[row] for row in rows]
        with_router = any(term.needs_router for term in self.objective.further_terms)
        if kind == "critic":
            outputs = TokenOutputs(values=critic.values(critic_inputs))
        elif kind == "policy":
            outputs = forward_policy(self.networks.policy, inputs, temperature, with_router=with_router)
        else:
            outputs = critic.forward_with_policy(inputs, critic_inputs, temperature, with_router)
        device = self.backend.accelerator.device
        return TokenOutputs(*(x if x is None else x.to(device, copy=True) for x in outputs))  # FSDP warns of a view

    def _reduce(self, passes: list[Terms], norms: dict[str, Tensor]) -> dict[str, float]:
        """Sum the terms of one optimizer step over its passes on all processes, and raise if the sum is not finite."""
        names = dict.fromkeys(name for terms in passes for name in terms)
        stacked = {name: torch.stack([terms[name] for terms in passes if name in terms]) for name in names}
        ranks, deviations = self.backend.ranks, stacked.pop(DEVIATION, None)
        sums = ranks.sum(torch.stack([*(parts.sum() for parts in stacked.values()), *norms.values()]))
        largest = sums.new_zeros(()) if deviations is None else ranks.reduce(deviations.max(), "MAX")
        deviation, *totals = torch.cat([largest[None], sums]).tolist()  # the only wait for the device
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


def mean_over_steps(steps: list[dict[str, float]]) -> dict[str, float]:
    """Average the metrics of an update's optimizer steps. The ratio's checks are those from before the first step."""
    metrics = {name: fmean(step[name] for step in steps) for name in steps[0]}
    metrics["optimizer_steps"] = len(steps)
    if DEVIATION in metrics:
        metrics |= {name: steps[0][name] for name in (DEVIATION, OUTSIDE)}
        metrics["val/ratio_var"] = variance(step["val/ratio"] for step in steps) if len(steps) > 1 else 0.0
    return metrics
