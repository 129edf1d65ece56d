"""Accumulating a gradient over micro-batches, and finding a non-finite one before it is applied."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..backends.replicated import Backend
from ..distributed.ranks import Ranks
from ..wrappers.wrapper import PolicyAndValueWrapper

Terms = dict[str, Tensor]  # `loss` and the metrics


def accumulate_gradient(
    passes: Sequence[Callable[[list[int]], Terms]],
    micro_batches: list[list[int]],
    ranks: Ranks,
    backward: Callable[[Tensor], Any],
    around: Callable[[bool], AbstractContextManager] = nullcontext,
) -> list[Terms]:
    """Run each pass over each micro-batch, forward and backward, for PPO or for the critic's fit.

    Args:
        passes: Each takes the rows of a micro-batch, and returns their share of the loss of all processes.
        micro_batches: This process's. Back ends communicate in every pass, so a process with fewer adds dummy ones:
            the pass then gets an empty list, must run on some input anyway, and has its result multiplied by 0.
        ranks: The processes.
        backward: Backpropagates a loss, and averages the gradient over the processes.
        around: Wraps each forward and backward pass, given whether it is the last.

    Returns:
        The terms of each pass, without their graph.
    """
    micro_batches = micro_batches + [[]] * (int(ranks.max(len(micro_batches))) - len(micro_batches))
    work, results = list(itertools.product(passes, micro_batches)), []
    for number, (run, rows) in enumerate(work, start=1):
        with around(number == len(work)):
            terms = run(rows)
            backward(terms["loss"] * bool(rows) * ranks.size)
        results.append({name: term.detach() * bool(rows) for name, term in terms.items()})
    return results


class GradientNorms:
    """Measures each network's gradient on this process, without waiting for the device."""

    def __init__(self, networks: PolicyAndValueWrapper, backend: Backend) -> None:
        self.device, self.in_backward = backend.accelerator.device, backend.steps_in_backward
        self.networks = {} if backend.scales_loss else {"policy": networks.policy, "critic": networks.value_model}
        self._seen: dict[str, list[Tensor]] = {role: [] for role in self.networks}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record gradient norms during backward passes if the back end steps in them, as DeepSpeed does."""
        with ExitStack() as hooks:
            for role, network in self.networks.items() if self.in_backward else ():
                for weight in network.parameters():
                    if weight.requires_grad:
                        hooks.enter_context(weight.register_hook(partial(self._note, role)))
            yield

    def _note(self, role: str, gradient: Tensor) -> None:
        self._seen[role].append(torch.linalg.vector_norm(gradient, dtype=torch.float32))

    def take(self) -> dict[str, Tensor]:
        """Return, by network, a number that is finite only if the gradient of this optimizer step is."""
        norms = {}
        for role, network in self.networks.items():
            gradients = [weight.grad for weight in network.parameters() if weight.grad is not None]
            parts = [part.to_local() if isinstance(part, DTensor) else part for part in self._seen[role] or gradients]
            norms[role], self._seen[role] = torch.nn.utils.get_total_norm(parts).to(self.device, torch.float32), []
        return norms
