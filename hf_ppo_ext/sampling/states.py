"""Decoding states. A state holds a batch of growing sequences, and gives the model's output after each last token."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from ..forward.packing import PackedBatch
from ..forward.passes import forward_scores, logits_at
from ..modeling.adapter import adapter_for
from ..modeling.critics import apply_head
from ..modeling.parts import Model, base_of, compute_dtype, has_score_head, on_device
from ..types import STATE_WIDTH, CachedPrefix, TokenSequence


class DecodingState:
    """Decodes without a cache, by running every row from its start. Slow, but correct for any model in `ppo_mode`.

    The subclasses keep a cache instead.
    """

    hidden: Tensor  # `[rows, width]`, the hidden states behind `output`. Only `PackedCacheState` keeps them.

    def __init__(self, model: Model, sequences: Sequence[TokenSequence]) -> None:
        self.model, self.sequences = model, list(sequences)

    def output(self) -> Tensor:
        """Return a policy's `[rows, vocabulary]` logits for the next token, or a critic's `[rows, 1]` values."""
        if has_score_head(self.model):
            return forward_scores(self.model, self.sequences)
        packed = PackedBatch(self.model, self.sequences)
        return logits_at(self.model, packed.value_index, {**packed.inputs, "use_cache": False})[0]

    def append(self, tokens: Tensor) -> None:
        """Add a token to each row."""
        self.sequences = [each.extended([token]) for each, token in zip(self.sequences, tokens.tolist(), strict=True)]

    def select(self, rows: list[int], index: Tensor) -> None:
        """Keep only `rows`, which may repeat. `index` holds the same numbers on the model's device."""
        self.sequences = [self.sequences[row] for row in rows]

    def prefixes(self, rows: Mapping[int, int]) -> dict[int, CachedPrefix]:
        """Return the key-value caches of `rows`, if this state has any. `rows` maps a row to its key in the result."""
        return {}


class _ReservedLayer(DynamicLayer):
    """A layer's key-value cache, preallocated for the response so that appending a token copies nothing."""

    def __init__(self, keys: Tensor, values: Tensor, reserve: int) -> None:
        super().__init__()
        self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True
        self.buffers = [functional.pad(states, (0, 0, 0, reserve)) for states in (keys, values)]
        self._set_length(keys.shape[2])

    def _set_length(self, length: int) -> None:
        self.keys, self.values = (buffer[:, :, :length] for buffer in self.buffers)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.keys.shape[2]
        self._set_length(start + key_states.shape[2])
        self.keys[:, :, start:], self.values[:, :, start:] = key_states, value_states
        return self.keys, self.values

    def keep(self, rows: Tensor, skipped_columns: int) -> None:
        """Keep only `rows`, and drop the first `skipped_columns`, which hold only padding for those rows."""
        self.buffers = [buffer[rows.to(self.device), :, skipped_columns:] for buffer in self.buffers]
        self._set_length(self.keys.shape[2] - skipped_columns)


class PackedCacheState(DecodingState):
    """The state for a policy of a fast family. It prefills without padding, and then keeps a left-padded cache.

    If every row comes with a cached prefix, the model runs only on the tokens after the prefixes.

    Args:
        reserve: How many tokens may be appended.
        grouped: Whether to look for equal rows, which then share one prefill.
    """

    def __init__(self, model: Model, sequences: Sequence[TokenSequence], reserve: int, grouped: bool = False) -> None:
        self.model, self.lengths = model, [each.length for each in sequences]
        keywords = inspect.signature(base_of(model).forward).parameters
        self.cache_keyword = "cache" if "cache" in keywords else "past_key_values"  # transformers renamed it
        self.positions = torch.tensor(self.lengths, device=next(model.parameters()).device)
        unread = max(max(1, each.length - (each.cached.length if each.cached else 0)) for each in sequences)
        self._lm_head = adapter_for(model).lm_head
        with self._lm_head.register_forward_hook(self._keep_hidden):
            if all(each.cached for each in sequences):
                self._resume(sequences, unread, reserve)
            else:
                self._prefill(sequences, reserve, grouped)

    def _keep_hidden(self, _head: Any, inputs: tuple[Tensor, ...], _logits: Tensor) -> None:
        self.hidden = inputs[0].flatten(0, -2)[:, :STATE_WIDTH]

    def _resume(self, sequences: Sequence[TokenSequence], unread: int, reserve: int) -> None:
        """Build the cache from the rows' cached prefixes, and run the model on the last `unread` tokens of every row.

        Some rows have a part of those tokens cached already. Running them again keeps all rows right-aligned.
        """
        device, kept = self.positions.device, [max(0, length - unread) for length in self.lengths]
        layers = []
        for rows in zip(*(each.cached.layers for each in sequences if each.cached), strict=True):
            parts = ([states[part][:length] for states, length in zip(rows, kept, strict=True)] for part in (0, 1))
            keys, values = (pad_sequence(each, batch_first=True, padding_side="left").transpose(1, 2) for each in parts)
            layers.append(_ReservedLayer(keys, values, unread + reserve))
        self.cache = Cache(layers=layers)
        ids = torch.tensor([[0] * (unread - each.length) + each.tokens[-unread:] for each in sequences], device=device)
        width = max(self.lengths)
        inputs = {
            "input_ids": ids,
            "position_ids": (self.positions[:, None] - unread + torch.arange(unread, device=device)).clamp(min=0),
            "attention_mask": (torch.arange(width, device=device) >= width - self.positions[:, None])[:, None, None],
        }
        last = torch.arange(1, len(sequences) + 1) * unread - 1
        self.logits, _ = logits_at(self.model, last, self._with_cache(inputs, self.cache))

    def _prefill(self, sequences: Sequence[TokenSequence], reserve: int, grouped: bool) -> None:
        """Run all rows as one packed row, and then unpack their keys and values into a left-padded cache."""
        model = self.model
        distinct, places = _distinct(sequences) if grouped else (sequences, list(range(len(sequences))))
        packed, prefilled = PackedBatch(model, distinct), DynamicCache()
        logits, _ = logits_at(model, packed.value_index, self._with_cache(packed.inputs, prefilled))
        self.logits, self.hidden = (logits[places], self.hidden[places]) if grouped else (logits, self.hidden)

        width = max(self.lengths)
        offsets = (torch.arange(width, device=packed.device) - (width - self.positions[:, None])).clamp(min=0)
        index = torch.tensor([packed.starts[place] for place in places], device=packed.device)[:, None] + offsets

        def unpack(states: Tensor) -> Tensor:
            states = states.to(compute_dtype(states))  # or autocast would cast RoPE's fp32 keys again at every step
            return states.transpose(1, 2).flatten(0, 1)[index.to(states.device)].transpose(1, 2)

        layers = []
        while prefilled.layers:  # free each packed layer as soon as it is copied
            layer = prefilled.layers.pop(0)
            layers.append(_ReservedLayer(unpack(layer.keys), unpack(layer.values), reserve))
        self.cache = Cache(layers=layers)

    def _with_cache(self, inputs: dict[str, Any], cache: Cache) -> dict[str, Any]:
        return {**inputs, self.cache_keyword: cache, "use_cache": True}

    def output(self) -> Tensor:
        return self.logits

    def append(self, tokens: Tensor) -> None:
        width = max(self.lengths)
        visible = torch.arange(width + 1, device=tokens.device) >= width - self.positions[:, None]
        inputs = {
            "input_ids": tokens[:, None],
            "position_ids": self.positions[:, None],
            "attention_mask": visible[:, None, None],  # 4D, since transformers syncs the device to inspect a 2D mask
        }
        with self._lm_head.register_forward_hook(self._keep_hidden):
            self.logits = self.model(**self._with_cache(inputs, self.cache), return_dict=True).logits[:, -1]
        self.positions, self.lengths = self.positions + 1, [length + 1 for length in self.lengths]

    def select(self, rows: list[int], index: Tensor) -> None:
        width, self.lengths = max(self.lengths), [self.lengths[row] for row in rows]
        self.positions = self.positions[index]
        for layer in self.cache.layers:
            layer.keep(index, width - max(self.lengths))

    def prefixes(self, rows: Mapping[int, int]) -> dict[int, CachedPrefix]:
        index = self.positions.new_tensor(list(rows))
        # Indexing makes copies. A view would keep the memory of the other rows alive too.
        layers = [
            [each[index.to(each.device)].transpose(1, 2).unbind() for each in (layer.keys, layer.values)]
            for layer in self.cache.layers
        ]
        prefixes = {}
        for place, (row, key) in enumerate(rows.items()):
            length = self.lengths[row]
            prefixes[key] = CachedPrefix(
                [(keys[place][-length:], values[place][-length:]) for keys, values in layers], length
            )
        return prefixes


class ModelCacheState(DecodingState):
    """The state for a policy or a critic of any family. It uses the model's own kind of cache, on left-padded rows."""

    latest: Tensor

    def __init__(self, model: Model, sequences: Sequence[TokenSequence]) -> None:
        self.model, adapter, device = model, adapter_for(model), next(model.parameters()).device
        self.prefix = "decoder_" if adapter.has_encoder else ""
        self.counts_positions = (
            not self.prefix and "position_ids" in inspect.signature(adapter.backbone.forward).parameters
        )
        inputs = adapter.generation_inputs(sequences)
        inputs.pop("decoder_start_token_id", None)
        self.inputs = on_device(inputs, device)
        output = self._run()
        self.cache_name, self.cache = next(item for item in output.items() if isinstance(item[1], Cache))
        if adapter.has_encoder:
            del self.inputs["input_ids"]
            self.encoded = output.encoder_last_hidden_state

    def output(self) -> Tensor:
        return self.latest

    def append(self, tokens: Tensor) -> None:
        self.inputs[f"{self.prefix}input_ids"] = tokens[:, None].to(self.latest.device)
        state = {self.cache_name: self.cache}
        if self.prefix:
            state["encoder_outputs"] = (self.encoded,)
        elif not any(hasattr(layer, "keys") for layer in self.cache.layers):  # such as Mamba, which needs no mask
            self.inputs.pop("attention_mask", None)
        else:
            self.inputs["attention_mask"] = functional.pad(self.inputs["attention_mask"], (0, 1), value=1)
        self._run(**state)

    def select(self, rows: list[int], index: Tensor) -> None:
        index = index.to(self.latest.device)
        self.cache.reorder_cache(index)
        self.inputs, self.latest = {name: tensor[index] for name, tensor in self.inputs.items()}, self.latest[index]
        if self.prefix:
            self.encoded = self.encoded[index]

    def _run(self, **state: Any) -> Any:
        inputs = {**self.inputs, **state, "use_cache": True}
        rows, width = inputs[f"{self.prefix}input_ids"].shape
        if self.counts_positions:
            inputs["position_ids"] = (inputs["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)[:, -width:]
        if has_score_head(self.model):
            output = adapter_for(self.model).backbone(**inputs, return_dict=True)
            self.latest = apply_head(self.model, output.last_hidden_state[:, -1]).float()
        else:
            self.latest, output = logits_at(self.model, torch.arange(1, rows + 1) * width - 1, inputs)
        return output


def _distinct(sequences: Sequence[TokenSequence]) -> tuple[list[TokenSequence], list[int]]:
    """Return the sequences without repeats, and for each given sequence its index in that shorter list."""
    distinct = {each.key: each for each in sequences}
    places = {key: place for place, key in enumerate(distinct)}
    return list(distinct.values()), [places[each.key] for each in sequences]
