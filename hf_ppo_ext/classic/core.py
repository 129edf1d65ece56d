"""The helpers that scripts import from `trl.core`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper
from transformers import set_seed as set_seed  # for scripts to import

from ..forward.modes import ppo_mode
from ..trainer.trl.helpers import masked_whiten

WANDB_PADDING = -1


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
        gather: If False, return the log-probabilities of the whole vocabulary. `labels` may then be None.
    """
    logprobs = logits.log_softmax(dim=-1, dtype=torch.float32)
    return logprobs.gather(-1, labels[..., None])[..., 0] if gather and labels is not None else logprobs


def masked_mean(values: Tensor, mask: Tensor, axis: int | None = None) -> Tensor:
    """Average the `values` that `mask` keeps. If it keeps none, return a 0 that still has a gradient."""
    return torch.where(mask.bool(), values, 0).sum(axis) / mask.sum(axis).clamp(min=1)


def masked_var(values: Tensor, mask: Tensor, unbiased: bool = True) -> Tensor:
    """Return the variance of the `values` that `mask` keeps, or 0 for fewer than two."""
    squares = masked_mean((values - masked_mean(values, mask)).square(), mask) * mask.sum()
    return squares / (mask.sum() - int(unbiased)).clamp(min=1)


def whiten(values: Tensor, shift_mean: bool = True) -> Tensor:
    """Standardise `values`. `shift_mean=False` keeps their mean."""
    return masked_whiten(values, torch.ones_like(values), shift_mean)


def clip_by_value(x: Tensor, tensor_min: Tensor, tensor_max: Tensor) -> Tensor:
    return x.clamp(tensor_min, tensor_max)


def entropy_from_logits(logits: Tensor) -> Tensor:
    return torch.special.entr(logits.softmax(dim=-1)).sum(dim=-1)


def top_k_top_p_filtering(
    logits: Tensor, top_k: int = 0, top_p: float = 1.0, filter_value: float = -math.inf, min_tokens_to_keep: int = 1
) -> Tensor:
    """Replace the logits outside the likeliest `top_k` tokens, or outside the share `top_p`, by `filter_value`."""
    filters = [TopKLogitsWarper(int(top_k), filter_value, min_tokens_to_keep)] if top_k > 0 else []
    filters += [TopPLogitsWarper(top_p, filter_value, min_tokens_to_keep)] if top_p < 1 else []
    return LogitsProcessorList(filters)(None, logits)


def pad_to_size(tensor: Tensor, size: int, dim: int = 1, padding: int = 50256) -> Tensor:
    """Pad `tensor` at the end of `dim`, by default with GPT-2's EOS."""
    return nn.functional.pad(tensor.movedim(dim, -1), (0, size - tensor.shape[dim]), value=padding).movedim(-1, dim)


def listify_batch(tensor: Tensor) -> list[Tensor]:
    return list(tensor)


def build_bert_batch_from_txt(text_list: Sequence[str], tokenizer: Any, device: Any) -> tuple[Tensor, Tensor]:
    """Return the ids of the texts and their attention mask, both padded on the right with 0."""
    rows = [torch.tensor(tokenizer.encode(text), device=device) for text in text_list]
    return pad_sequence(rows, batch_first=True), pad_sequence([*map(torch.ones_like, rows)], batch_first=True)


def flatten_dict(nested: Mapping[str, Any], sep: str = "/") -> dict[str, Any]:
    """Join the keys of nested dicts with `sep`."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        inner = flatten_dict(value, sep) if isinstance(value, Mapping) else None
        flat |= {key: value} if inner is None else {f"{key}{sep}{name}": item for name, item in inner.items()}
    return flat


def add_suffix(input_dict: Mapping[str, Any], suffix: str) -> dict[str, Any]:
    return {key + suffix: value for key, value in input_dict.items()}


def stack_dicts(stats_dicts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Stack the dicts' tensors by key. Each tensor is flattened into a row, and padded with `WANDB_PADDING`."""
    rows = {key: [each[key].flatten() for each in stats_dicts] for key in stats_dicts[0]}
    return {key: pad_sequence(own, batch_first=True, padding_value=WANDB_PADDING) for key, own in rows.items()}


def average_torch_dicts(list_of_dicts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {key: torch.stack([each[key] for each in list_of_dicts]).mean(dim=0) for key in list_of_dicts[0]}


def stats_to_np(stats_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Turn tensors into NumPy arrays, or into numbers if they have no axis."""
    tensors = {name: value for name, value in stats_dict.items() if isinstance(value, Tensor)}
    arrays = {name: value.detach().float().cpu().numpy() for name, value in tensors.items()}
    return {**stats_dict, **{name: array if array.ndim else array.item() for name, array in arrays.items()}}


def convert_to_scalar(stats: Mapping[str, Any]) -> dict[str, Any]:
    """Turn each tensor or array of one element into a number."""
    is_single = {name: getattr(value, "shape", None) in ((), (1,)) for name, value in stats.items()}
    return {name: value.item() if is_single[name] else value for name, value in stats.items()}


class PPODecorators:
    """Decorators for a subclass's methods, which free the device's cache afterwards if the config says so."""

    optimize_device_cache = False

    @classmethod
    @contextmanager
    def empty_device_cache(cls) -> Iterator[None]:
        yield
        if cls.optimize_device_cache:
            clear_device_cache(garbage_collection=True)

    empty_cuda_cache = empty_device_cache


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
    ids = queries.to(next(model.parameters()).device)
    with ppo_mode(model):
        for _ in range(txt_len):
            logits = top_k_top_p_filtering(model(ids)[0][:, -1].float(), top_k, top_p)
            ids = torch.cat([ids, logits.softmax(dim=-1).multinomial(1)], dim=1)
    return ids[:, queries.shape[1] :]
