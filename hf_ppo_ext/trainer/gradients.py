"""The norms by which a non-finite gradient is found before it is applied."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedType
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..models.wrapper import PolicyAndValueWrapper


class GradientNorms:
    """Measures each network's gradient on this process, without waiting for the device."""

    def __init__(self, networks: PolicyAndValueWrapper, accelerator: Accelerator) -> None:
        self.device, self.in_backward = accelerator.device, accelerator.distributed_type == DistributedType.DEEPSPEED
        # fp16's loss scaler expects overflows, and skips those steps.
        is_scaled = accelerator.scaler is not None or (self.in_backward and accelerator.mixed_precision == "fp16")
        self.networks = {} if is_scaled else {"policy": networks.policy, "critic": networks.value_model}
        self._seen: dict[str, list[Tensor]] = {role: [] for role in self.networks}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wrap the backward passes. DeepSpeed steps or skips inside them, and leaves no gradient to look at."""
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
