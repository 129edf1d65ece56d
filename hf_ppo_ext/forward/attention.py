"""Attention over one row of packed sequences, with no mask between them."""

import copy
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

PACKED = "hf_ppo_ext_packed"


def packed_config(config: Any) -> Any:
    """Return a config under which an attention layer calls `packed_attention`."""
    packed = copy.copy(config)
    packed.own_attention, packed._attn_implementation_internal = config._attn_implementation, PACKED
    return packed


def lengths_mask(lengths: Sequence[int]) -> Tensor:
    """Dress the lengths as a 4D mask, which is the one input that every family hands to its attention unchanged."""
    return torch.tensor(lengths).view(1, 1, 1, -1)


@torch.compiler.disable
def packed_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> tuple:
    """Apply the model's own attention to each sequence of a `lengths_mask`. With another mask, pass the call on."""
    kind = module.config.own_attention
    attend = ALL_ATTENTION_FUNCTIONS.get(kind) or sys.modules[type(module).__module__].eager_attention_forward
    if mask is None or mask.ndim != 4 or mask.dtype != torch.long:
        if mask is not None and mask.shape[1:3] == (1, 1) and mask.dtype == torch.bool:  # one new token for each row
            window = slice(-(kwargs.get("sliding_window") or 0), None)
            key, value, mask = key[:, :, window], value[:, :, window], mask[..., window]
            mask = _additive(mask, query.dtype) if kind == "eager" else mask
        return attend(module, query, key, value, mask, **kwargs)
    outputs, lengths = [], mask.flatten().tolist()
    for length, *states in zip(lengths, *(part.split(lengths, dim=2) for part in (query, key, value)), strict=True):
        window, mask = kwargs.get("sliding_window") or length, None
        if kind == "eager" or window < length:
            visible = query.new_ones(1, 1, length, length, dtype=torch.bool).tril().triu(1 - window)
            mask = _additive(visible, query.dtype)
        outputs.append(attend(module, *states, mask, **kwargs)[0])
    return torch.cat(outputs, dim=1), None


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, -torch.inf)


AttentionInterface.register(PACKED, packed_attention)
