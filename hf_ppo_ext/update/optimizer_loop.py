"""The optimise stage: PPO's epochs, minibatches and micro-batches over one rollout."""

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
from ..config.stages import UpdateSettings
from ..forward.cpu import tokens_to_fill
from ..forward.modes import ppo_mode
from ..forward.packing import is_packed
from ..forward.passes import forward_policy
from ..forward.runner import BatchLimits
from ..modeling.parts import has_trainable_weights
from ..reporting.metrics import DEVIATION, OUTSIDE
from ..types import TokenOutputs, TokenSequence
from ..utils.seeds import Purpose
from ..wrappers.wrapper import PolicyAndValueWrapper
from .gradients import GradientNorms, Terms, accumulate_gradient
from .objective import Objective

Forward = Callable[[list[TokenSequence], list[TokenSequence]], TokenOutputs]  # of the policy's and the critic's inputs


@dataclass(frozen=True)
class OptimizerLoop:
    """Takes every optimizer step of an update but the last, whose gradient it leaves for Trainer.

    Attributes:
        wrapped: `networks` inside DDP or a DeepSpeed engine.
        weights_replaced: Tells the optimizer that other code has set some weights.
        update: How many updates came before this one.
    """

    networks: PolicyAndValueWrapper
    wrapped: nn.Module
    backend: Backend
    settings: UpdateSettings
    optimizer_step: Callable[[], None]
    weights_replaced: Callable[[list[Tensor]], None]
    update: int

    def run(self, objective: Objective) -> dict[str, float]:
        """Minimise `objective`, and return its metrics, averaged over the optimizer steps."""
        settings, episodes = self.settings, len(objective.experience.rollout)
        steps: list[dict[str, float]] = []
        norms = GradientNorms(self.networks, self.backend)
        with torch.enable_grad(), ppo_mode(self.networks), norms.watching():
            # Critic-only epochs come first, so that the last step, which Trainer takes, trains both networks.
            for minibatch in self._minibatches(episodes, settings.extra_value_epochs, Purpose.VALUE_MINIBATCHES):
                with self.backend.policy_held():
                    self._reduce(self._accumulate_gradient(objective, minibatch, critic_alone=True), norms.take())
                    self.optimizer_step()
            for minibatch in self._minibatches(episodes, settings.num_ppo_epochs, Purpose.MINIBATCHES):
                if steps:
                    self.optimizer_step()
                passes = self._accumulate_gradient(objective, minibatch, self.update < settings.value_warmup_steps)
                steps.append(self._reduce(passes, norms.take()))
                if steps[-1].get("policy/approxkl_avg", 0) > (settings.max_approx_kl or math.inf):
                    break
        metrics = {name: fmean(step[name] for step in steps) for name in steps[0]}
        metrics["optimizer_steps"] = len(steps)
        if DEVIATION in metrics:
            metrics |= {name: steps[0][name] for name in (DEVIATION, OUTSIDE)}
            metrics["val/ratio_var"] = variance(step["val/ratio"] for step in steps) if len(steps) > 1 else 0.0
        return metrics

    def _minibatches(self, episodes: int, epochs: int, purpose: Purpose) -> Iterator[Tensor]:
        shuffle = np.random.default_rng([self.settings.seed, purpose, self.update, self.backend.ranks.index])
        for _ in range(epochs):
            yield from torch.from_numpy(shuffle.permutation(episodes)).tensor_split(self.settings.num_mini_batches)

    def _forwards(self, with_router: bool) -> list[Forward]:
        """List the forward passes of a micro-batch. Running critic and policy separately saves activation memory."""
        networks = self.networks
        options: dict[str, Any] = {"temperature": self.settings.temperature, "with_router": with_router}
        has_own_gradient = not networks.shares_backbone and has_trainable_weights(networks.value_model)
        if not (has_own_gradient and self.backend.allows_separate_passes()):
            return [partial(networks.forward_both, **options)]
        return [self._forward_critic, lambda inputs, _: forward_policy(networks.policy, inputs, **options)]

    def _forward_critic(self, _: list[TokenSequence], inputs: list[TokenSequence]) -> TokenOutputs:
        return self.networks.forward_critic(inputs)

    def _accumulate_gradient(self, objective: Objective, minibatch: Tensor, critic_alone: bool) -> list[Terms]:
        """Run forward and backward over the minibatch, and return the terms of each pass."""
        backend, rollout, size = self.backend, objective.experience.rollout, self.settings.per_device_train_batch_size
        weights, device = objective.begin(minibatch, backend.ranks.sum), backend.accelerator.device
        lengths = [max(rollout.sequences[row].length, rollout.critic_sequences[row].length) for row in minibatch]
        packs = is_packed(self.networks)
        fill = tokens_to_fill(size, max(lengths)) if packs and device.type == "cpu" else 0
        micro_batches = BatchLimits(size, backend.limits.tokens, fill).split(lengths, padded=not packs)

        def outputs(forward: Forward, rows: Tensor) -> TokenOutputs:
            new = forward(*([inputs[row] for row in rows] for inputs in (rollout.sequences, rollout.critic_sequences)))
            return TokenOutputs(*(x if x is None else x.to(device, copy=True) for x in new))  # FSDP warns of a view

        def terms(forward: Forward, places: list[int]) -> Terms:
            rows = minibatch[places or [0]]
            return objective.terms(self.wrapped(work=partial(outputs, forward, rows)), rows, weights)

        with_router = any(term.needs_router for term in objective.further_terms)
        passes = [
            partial(terms, each) for each in ([self._forward_critic] if critic_alone else self._forwards(with_router))
        ]
        around = partial(backend.accumulating, self.wrapped)
        return accumulate_gradient(passes, micro_batches, backend.ranks, backend.backward, around)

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
