"""LongRoPE, computed so that a sequence's outputs do not depend on the rest of its batch.

Above a certain length, the switch, LongRoPE uses other frequencies for the entire sequence, and transformers then
switches the entire batch. Here each token gets the output that it had when its sequence was generated alone: tokens
before the switch use the short frequencies, and later ones come from a second pass with the long frequencies.
"""

import bisect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map

from ..types import TokenSequence


def longrope_switch(config: Any) -> int | None:
    """Return the longest sequence length that uses the short frequencies, or None without LongRoPE."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def split_at_switch(sequence: TokenSequence, switch: int | None) -> list[TokenSequence]:
    """Split a sequence in two if it needs outputs both before and after `switch`. The outputs keep their order."""
    if switch is None or sequence.length <= switch:
        return [sequence]
    cuts = [bisect.bisect_left(positions, switch) for positions in (sequence.logprobs_at, sequence.values_at)]
    early = sequence._replace(logprobs_at=sequence.logprobs_at[: cuts[0]], values_at=sequence.values_at[: cuts[1]])
    late = sequence._replace(logprobs_at=sequence.logprobs_at[cuts[0] :], values_at=sequence.values_at[cuts[1] :])
    return [early, late] if any(cuts) else [late]


def rotate_by_sequence(forward: Callable, switch: int, states: Tensor, position_ids: Tensor, **kwargs: Any) -> Any:
    """Compute the rotary embedding with both sets of frequencies, and pick for each token by its sequence's length."""
    sequence = (position_ids.diff(dim=1, prepend=position_ids[:, :1]) < 1).cumsum(dim=1) - 1
    last = torch.zeros_like(position_ids).scatter_reduce(1, sequence, position_ids, "amax")
    is_long = (last.gather(1, sequence) >= switch)[..., None]
    short = forward(states, position_ids.clamp(max=switch - 1), **kwargs)
    long = forward(states, functional.pad(position_ids, (0, 1), value=switch), **kwargs)
    return tree_map(lambda below, beyond: torch.where(is_long, beyond[:, :-1], below), short, long)
