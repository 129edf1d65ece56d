"""Attention over one row of packed sequences, in which each sequence attends only to itself."""

import copy
import inspect
import itertools
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import varlen
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..modeling.parts import compute_dtype, is_ampere_or_later
from ..utils.overrides import overriding

PACKED = "hf_ppo_ext_packed"
VARLEN_TAKES_GROUPS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters  # since torch 2.12


def packed_config(config: Any) -> Any:
    """Return a config under which an attention layer calls `packed_attention`."""
    packed = copy.copy(config)
    packed.own_config, packed._attn_implementation_internal = config, PACKED
    return packed


def lengths_mask(lengths: Sequence[int]) -> Tensor:
    """Disguise the sequence lengths as a 4D `attention_mask`, which every family hands to its attention unchanged."""
    return torch.tensor(lengths).view(1, 1, 1, -1)


@torch.compiler.disable
def packed_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> tuple:
    """Compute attention for each packed sequence separately, if `mask` is a `lengths_mask`.

    A boolean `[rows, 1, 1, keys]` mask comes from a step of our decoding loop. With any other mask, this just calls the
    model's own attention function.
    """
    kind, window = module.config.own_config._attn_implementation, options.get("sliding_window")
    is_ours = mask is not None and mask.shape[1:3] == (1, 1) and mask.ndim == 4
    if is_ours and mask.dtype == torch.long:
        return _attend_packed(kind, module, (query, key, value), tuple(mask.flatten().tolist()), options), None
    if is_ours and mask.dtype == torch.bool:
        if "flash" in kind:  # flash attention would remove the padding, and wait for the device in every layer
            kind = "eager" if options.get("softcap") else "sdpa"
        seen = slice(-(window + query.shape[2] - 1) if window else 0, None)
        key, value, mask = key[:, :, seen], value[:, :, seen], mask[..., seen]
        mask = mask if query.shape[2] == 1 else _causal_mask(mask, query.shape[2], window)
        mask = _additive_mask(mask, query.dtype) if kind == "eager" else mask
    return _attend(kind, module, (query, key, value), mask, options), None


def _causal_mask(visible: Tensor, queries: int, window: int | None) -> Tensor:
    """Expand a `[rows, 1, 1, keys]` padding mask into a causal mask for the last `queries` positions.

    A padding position attends to itself, since attention over no keys would give NaN.
    """
    keys = torch.arange(visible.shape[-1], device=visible.device)
    distance = keys[-queries:, None] - keys
    return (visible & (distance >= 0) & (distance < (window or len(keys)))) | (distance == 0)


def _attend_packed(
    kind: str, module: Any, states: Sequence[Tensor], lengths: tuple[int, ...], options: dict[str, Any]
) -> Tensor:
    query, window, longest = states[0], options.get("sliding_window"), max(lengths)
    if "flash" in kind:
        starts = _sequence_offsets(lengths, query.device)
        bounds = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": longest, "max_length_k": longest}
        return _attend(kind, module, states, None, options | bounds)
    if kind == "sdpa" and takes_varlen(query.device, dtype := compute_dtype(query), query.shape[-1]):
        starts = _sequence_offsets(lengths, query.device)
        heads = states if VARLEN_TAKES_GROUPS else _ungrouped(*states)
        flat: Any = [part[0].transpose(0, 1).to(dtype) for part in heads]
        settings: Any = {"scale": options.get("scaling"), "window_size": ((window or 0) - 1, 0)}
        settings |= {"enable_gqa": True} if VARLEN_TAKES_GROUPS else {}
        output: Any = varlen.varlen_attn(flat[0], flat[1], flat[2], starts, starts, longest, longest, **settings)
        return output[None]
    # No kernel takes the packed row, so attend to each sequence. Neighbours of equal length form one batch.
    runs = [(length, len(list(equal))) for length, equal in itertools.groupby(lengths)]
    outputs, sizes = [], [length * count for length, count in runs]
    for (length, count), *parts in zip(runs, *(part.split(sizes, dim=2) for part in states), strict=True):
        mask = None
        if kind == "eager" or (window or length) < length:
            visible = query.new_ones(1, 1, length, length, dtype=torch.bool).tril().triu(1 - (window or length))
            mask = _additive_mask(visible, query.dtype)
        batch = [part.squeeze(0).unflatten(1, (count, length)).transpose(0, 1) for part in parts]
        outputs.append(_attend(kind, module, batch, mask, options).flatten(0, 1))
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None]


def takes_varlen(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Tell whether torch's `varlen_attn` (FlashAttention 2) supports this device, dtype and head size."""
    return has_flash_kernel(device, dtype) and torch.version.hip is None and head_size % 8 == 0 and head_size <= 128


def has_flash_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16) and is_ampere_or_later(device)


def needs_equal_heads(query: Tensor) -> bool:
    """Tell whether key and value heads must be repeated to keep SDPA from its slow kernel with quadratic memory.

    On CUDA, flash attention is the only fast kernel that supports grouped-query attention.
    """
    return query.is_cuda and not has_flash_kernel(query.device, compute_dtype(query))


def _ungrouped(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Repeat each key and value head for the query heads that share it."""
    groups = query.shape[1] // key.shape[1]
    return [query, *(part.repeat_interleave(groups, dim=1) if groups > 1 else part for part in (key, value))]


def _attend(kind: str, module: Any, states: Sequence[Tensor], mask: Tensor | None, options: dict[str, Any]) -> Tensor:
    """Call the attention function called `kind` on the query, key and value in `states`."""
    attend = ALL_ATTENTION_FUNCTIONS.get(kind) or sys.modules[type(module).__module__].eager_attention_forward
    is_grouped = getattr(module, "num_key_value_groups", 1) > 1
    with overriding() as override:
        override(module, "config", module.config.own_config)  # flash attention looks up its kernel in the config
        # With a mask, `attend` repeats the heads itself.
        if is_grouped and kind == "sdpa" and mask is None and needs_equal_heads(states[0]):
            states = _ungrouped(*states)
            override(module, "num_key_value_groups", 1)
        return attend(module, *states, mask, **options)[0]


@lru_cache(maxsize=1)  # every layer needs the same offsets
def _sequence_offsets(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def _additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, -torch.inf)


AttentionInterface.register(PACKED, packed_attention)
