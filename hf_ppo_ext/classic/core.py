"""The helpers that scripts import from `trl.core`."""

import numpy as np
import torch
from torch import Tensor, nn
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper, set_seed

from ..forward.modes import ppo_mode

__all__ = ["LengthSampler", "logprobs_from_logits", "masked_mean", "masked_var", "respond_to_batch", "set_seed"]


class LengthSampler:
    """Draws a length at each call, from `min_value` up to but not including `max_value`, with NumPy's generator."""

    def __init__(self, min_value: int, max_value: int) -> None:
        if min_value >= max_value:
            raise ValueError(f"max_value is never drawn, so it must be above {min_value}, but is {max_value}.")
        self.values = list(range(min_value, max_value))

    def __call__(self) -> int:
        return self.values[np.random.randint(len(self.values))]


def logprobs_from_logits(logits: Tensor, labels: Tensor | None, gather: bool = True) -> Tensor:
    """Turn logits into fp32 log-probabilities.

    Args:
        logits: `[batch, tokens, vocabulary]`.
        labels: `[batch, tokens]`, the ids whose log-probabilities to return.
        gather: False returns those of the whole vocabulary, and needs no `labels`.
    """
    logprobs = logits.log_softmax(dim=-1, dtype=torch.float32)
    return logprobs.gather(-1, labels[..., None])[..., 0] if gather and labels is not None else logprobs


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Average the `values` that `mask` keeps. If it keeps none, return a 0 that still has a gradient."""
    return torch.where(mask.bool(), values, 0).sum() / mask.sum().clamp(min=1)


def masked_var(values: Tensor, mask: Tensor) -> Tensor:
    """Return the unbiased variance of the `values` that `mask` keeps, or 0 for fewer than two."""
    return masked_mean((values - masked_mean(values, mask)).square(), mask) * mask.sum() / (mask.sum() - 1).clamp(min=1)


@torch.no_grad()
def respond_to_batch(
    model: nn.Module, queries: Tensor, txt_len: int = 20, top_k: int = 0, top_p: float = 1.0
) -> Tensor:
    """Sample `[batch, txt_len]` tokens from a decoder-only model, without stopping at EOS.

    Args:
        model: A language model, with or without a value head.
        queries: `[batch, tokens]`, without padding.
        txt_len: The length of each response.
        top_k: Sample among this many of the likeliest tokens. 0 takes all.
        top_p: Sample among the likeliest tokens that hold this share of the probability.
    """
    filters = LogitsProcessorList([TopKLogitsWarper(int(top_k))] if top_k > 0 else [])
    filters += [TopPLogitsWarper(top_p)] if top_p < 1 else []
    ids = queries.to(next(model.parameters()).device)
    with ppo_mode(model):
        for _ in range(txt_len):
            logits = filters(ids, model(ids)[0][:, -1].float())
            ids = torch.cat([ids, logits.softmax(dim=-1).multinomial(1)], dim=1)
    return ids[:, queries.shape[1] :]
