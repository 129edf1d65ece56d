"""Attention masks for packed rows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def packed_mask(position_ids: Tensor) -> Tensor:
    """`[rows, 1, width, width]`, True where a token may attend: backwards, and within its own sequence."""
    sequence = (position_ids == 0).cumsum(dim=1)
    return (sequence[:, :, None] == sequence[:, None, :]).tril()[:, None]


class SequenceMask(Tensor):
    """The `packed_mask` of one row, which makes sdpa attend sequence by sequence.

    The CPU kernel computes masked blocks too, and in a packed row that is most of them. Any other operation sees
    the plain mask and returns a plain tensor, so a model that reworks its mask only loses the speed.
    """

    lengths: Sequence[int]

    @classmethod
    def of(cls, position_ids: Tensor, lengths: Sequence[int]) -> "SequenceMask":
        mask = packed_mask(position_ids).as_subclass(cls)
        mask.lengths = lengths
        return mask

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if func is scaled_dot_product_attention and isinstance(options.get("attn_mask"), cls) and len(args) == 3:
            lengths = options.pop("attn_mask").lengths
            sequences = zip(*(states.split(lengths, dim=2) for states in args), strict=True)
            return torch.cat([func(*states, **options | {"is_causal": True}) for states in sequences], dim=2)
        return torch._C._disabled_torch_function_impl(func, types, args, options)
