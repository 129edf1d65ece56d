"""The rows that the decoding loop is at work on: with a key-value cache for fast families, or with none."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from ..forward.packing import PackedBatch
from ..forward.passes import logits_at
from ..modeling.parts import Model, base_of, compute_dtype
from ..types import Stem, TokenSequence


class _ReservedLayer(DynamicLayer):
    """A layer's keys and values, with memory reserved for the response, so that no token copies the old ones."""

    def __init__(self, keys: Tensor, values: Tensor, reserve: int) -> None:
        super().__init__()
        self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True
        self.buffers = [functional.pad(states, (0, 0, 0, reserve)) for states in (keys, values)]
        self._show(keys.shape[2])

    def _show(self, length: int) -> None:
        self.keys, self.values = (buffer[:, :, :length] for buffer in self.buffers)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._show(self.keys.shape[2] + 1)
        self.keys[:, :, -1:], self.values[:, :, -1:] = key_states, value_states
        return self.keys, self.values

    def keep(self, rows: Tensor, skipped_columns: int) -> None:
        self.buffers = [buffer[rows.to(self.device), :, skipped_columns:] for buffer in self.buffers]
        self._show(self.keys.shape[2] - skipped_columns)


class CachedBatch:
    """Prefills without padding, and then holds each row's keys and values left-padded.

    With `grouped`, equal rows share one prefill.

    Attributes:
        logits: `[rows, vocabulary]`, for each row's next token.
    """

    def __init__(self, policy: Model, stems: Sequence[Stem], reserve: int, grouped: bool = False) -> None:
        self.policy, self.lengths = policy, [len(prompt) + len(response) for prompt, response in stems]
        keywords = inspect.signature(base_of(policy).forward).parameters
        self.cache_keyword = "cache" if "cache" in keywords else "past_key_values"  # transformers renamed it
        distinct, places = _distinct(stems) if grouped else (stems, list(range(len(stems))))
        packed, prefilled = _at_last_tokens(policy, distinct), DynamicCache()
        logits, _ = logits_at(policy, packed.value_index, self._with_cache(packed.inputs, prefilled))
        self.logits = logits[places] if grouped else logits

        self.positions, width = torch.tensor(self.lengths, device=packed.device), max(self.lengths)
        offsets = (torch.arange(width, device=packed.device) - (width - self.positions[:, None])).clamp(min=0)
        index = torch.tensor([packed.starts[place] for place in places], device=packed.device)[:, None] + offsets

        def unpack(states: Tensor) -> Tensor:
            states = states.to(compute_dtype(states))  # RoPE gives fp32 keys, which autocast would cast for each token
            return states.transpose(1, 2).flatten(0, 1)[index.to(states.device)].transpose(1, 2)

        layers = []
        while prefilled.layers:  # free each packed layer as soon as it is copied
            layer = prefilled.layers.pop(0)
            layers.append(_ReservedLayer(unpack(layer.keys), unpack(layer.values), reserve))
        self.cache = Cache(layers=layers)

    def _with_cache(self, inputs: dict[str, Any], cache: Cache) -> dict[str, Any]:
        return {**inputs, self.cache_keyword: cache, "use_cache": True}

    def advance(self, tokens: Tensor) -> None:
        """Add a token to each row."""
        width = max(self.lengths)
        visible = torch.arange(width + 1, device=tokens.device) >= width - self.positions[:, None]
        inputs = {
            "input_ids": tokens[:, None],
            "position_ids": self.positions[:, None],
            "attention_mask": visible[:, None, None],  # of a 2D mask, transformers would ask the device whether it pads
        }
        self.logits = self.policy(**self._with_cache(inputs, self.cache), return_dict=True).logits[:, -1]
        self.positions, self.lengths = self.positions + 1, [length + 1 for length in self.lengths]

    def keep(self, rows: list[int], index: Tensor) -> None:
        """Drop all but `rows`, which `index` holds on the device."""
        width, self.lengths = max(self.lengths), [self.lengths[row] for row in rows]
        self.positions = self.positions[index]
        for layer in self.cache.layers:
            layer.keep(index, width - max(self.lengths))


class UncachedBatch:
    """Reads every row from its start, as a training pass does. That is slow, and right for any causal model."""

    def __init__(self, policy: Model, stems: Sequence[Stem], reserve: int) -> None:
        packed = _at_last_tokens(policy, stems)
        self.logits, _ = logits_at(policy, packed.value_index, {**packed.inputs, "use_cache": False})


def _distinct(stems: Sequence[Stem]) -> tuple[list[Stem], list[int]]:
    """Return the stems without repeats, and each stem's place among those."""
    seen: dict[tuple[tuple[int, ...], ...], int] = {}
    places = [seen.setdefault((tuple(prompt), tuple(response)), len(seen)) for prompt, response in stems]
    return [(list(prompt), list(response)) for prompt, response in seen], places


def _at_last_tokens(policy: Model, stems: Sequence[Stem]) -> PackedBatch:
    return PackedBatch(policy, [TokenSequence.after(stem) for stem in stems])
