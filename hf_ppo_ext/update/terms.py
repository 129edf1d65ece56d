"""The terms that are added to the policy's loss. To add a term, subclass `LossTerm` and list it in `loss_terms`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..algorithm.kl import estimate_kl
from ..backends.replicated import Backend
from ..config import PPOConfig
from ..forward.passes import forward_router
from ..forward.runner import FILLER
from ..modeling.adapter import adapter_for
from ..modeling.parts import Model
from ..types import PolicyBatch, RolloutEvaluation, TokenOutputs, TokenSequence
from .gradients import Terms


class LossTerm:
    """One term of the policy's loss.

    Attributes:
        needs_router: Whether it reads the router logits of a mixture of experts.
    """

    needs_router = False

    def begin(self, minibatch: Sequence[TokenSequence]) -> None:
        """Look at this process's share of a minibatch, before its micro-batches."""

    def __call__(self, batch: PolicyBatch, outputs: TokenOutputs, mean: Callable[[Tensor], Tensor]) -> Terms:
        """Return the micro-batch's share of the `loss` and of any metrics.

        `mean` turns a per-token tensor into this micro-batch's share of the minibatch mean.
        """
        raise NotImplementedError


@dataclass
class EntropyBonus(LossTerm):
    coef: float

    def __call__(self, batch: PolicyBatch, outputs: TokenOutputs, mean: Callable[[Tensor], Tensor]) -> Terms:
        return {"loss": -self.coef * mean(batch.entropy)}


@dataclass
class KLLoss(LossTerm):
    """The k3 estimate of the KL from the reference, as in GRPO (Shao et al. 2024, arXiv 2402.03300)."""

    coef: float

    def __call__(self, batch: PolicyBatch, outputs: TokenOutputs, mean: Callable[[Tensor], Tensor]) -> Terms:
        assert batch.ref_logprobs is not None
        kl = mean(estimate_kl(batch.logprobs, batch.ref_logprobs, "k3"))
        return {"loss": self.coef * kl, "loss/kl_avg": kl}


@dataclass
class RouterBalancing(LossTerm):
    """The load-balancing loss of a mixture of experts (Fedus et al. 2021, arXiv 2101.03961).

    As in transformers it is `experts × Σ load[e] × mean probability[e]`, over all layers and tokens, the prompt's too.
    The load has no gradient, and is counted over the whole minibatch first. So the loss is a sum over micro-batches.
    """

    coef: float
    policy: Model
    backend: Backend
    needs_router = True

    def begin(self, minibatch: Sequence[TokenSequence]) -> None:
        top_k: Any = adapter_for(self.policy).experts_per_token

        def count(batch: list[TokenSequence]) -> list[Tensor]:
            logits = forward_router(self.policy, batch)
            counts = logits.topk(top_k).indices.flatten().bincount(minlength=logits.shape[1]).cpu()
            return [counts, *[torch.zeros_like(counts)] * (len(batch) - 1)]

        with self.backend.autocast():
            counts = self.backend.map(self.policy, count, minibatch, [each.length for each in minibatch], FILLER)
        load = self.backend.ranks.sum(torch.stack(counts).sum(dim=0)).double()
        self.expert_weights = (len(load) * load / (load.sum() / top_k) ** 2).float()

    def __call__(self, batch: PolicyBatch, outputs: TokenOutputs, mean: Callable[[Tensor], Tensor]) -> Terms:
        assert outputs.router_logits is not None
        probabilities = outputs.router_logits.float().softmax(dim=1).sum(dim=0)
        balance = (probabilities * self.expert_weights.to(probabilities.device)).sum()
        return {"loss": self.coef * balance, "aux_loss": balance}


def loss_terms(
    args: PPOConfig, old: RolloutEvaluation, router_coef: float, policy: Model, backend: Backend
) -> list[LossTerm]:
    """List the terms whose weight is not 0."""
    terms = (
        EntropyBonus(args.entropy_coef),
        KLLoss(0.0 if old.kl_is_rounding else args.kl_loss_coef),
        RouterBalancing(router_coef, policy, backend),
    )
    return [term for term in terms if term.coef]


def balancing_coef(policy: Model, asked: float | None) -> float:
    """Return the load-balancing loss's weight: `asked`, or else the model's if `output_router_logits` is on."""
    adapter = adapter_for(policy)
    is_on = getattr(adapter.config, "output_router_logits", False)
    coef = getattr(adapter.config, "router_aux_loss_coef", 0.0) if asked is None and is_on else asked
    if coef and adapter.experts_per_token is None:
        raise ValueError(
            f"{type(adapter.base).__name__} gives no router logits to balance. Set router_aux_loss_coef=0."
        )
    return coef or 0.0
