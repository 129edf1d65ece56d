"""The load-balancing loss of a mixture of experts.

As in transformers it is `experts × Σ load[e] × mean probability[e]`, over all layers and all tokens, the prompt's too.
The load has no gradient, and is counted over the whole minibatch first. That makes the loss a sum over micro-batches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backends.replicated import Backend
from ..forward.passes import forward_router
from ..forward.runner import FILLER
from ..modeling.adapter import adapter_for
from ..modeling.parts import Model
from ..types import TokenSequence


@dataclass(frozen=True)
class RouterBalancing:
    """Weighs the router probabilities of `policy`, for a loss of weight `coef`."""

    policy: Model
    coef: float
    backend: Backend

    def expert_weights(self, minibatch: Sequence[TokenSequence]) -> Tensor:
        """Return `[experts]` weights under which the probabilities of all tokens, on all processes, sum to the loss."""
        top_k: Any = adapter_for(self.policy).experts_per_token

        def count(batch: list[TokenSequence]) -> list[Tensor]:
            logits = forward_router(self.policy, batch)
            counts = logits.topk(top_k).indices.flatten().bincount(minlength=logits.shape[1]).cpu()
            return [counts, *[torch.zeros_like(counts)] * (len(batch) - 1)]

        with self.backend.autocast():
            counts = self.backend.map(self.policy, count, minibatch, [each.length for each in minibatch], FILLER)
        load = self.backend.ranks.sum(torch.stack(counts).sum(dim=0)).double()
        return (len(load) * load / (load.sum() / top_k) ** 2).float()


def balancing_coef(policy: Model, asked: float | None) -> float:
    """Return the weight of the loss: `asked`, or else the config's if that has `output_router_logits` on."""
    adapter = adapter_for(policy)
    is_on = getattr(adapter.config, "output_router_logits", False)
    coef = getattr(adapter.config, "router_aux_loss_coef", 0.0) if asked is None and is_on else asked
    if coef and adapter.experts_per_token is None:
        raise ValueError(
            f"{type(adapter.base).__name__} gives no router logits to balance. Set router_aux_loss_coef=0."
        )
    return coef or 0.0
