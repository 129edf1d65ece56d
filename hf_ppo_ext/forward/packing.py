"""Packing or padding token sequences of different lengths into the inputs of one forward pass."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..modeling.adapter import adapter_for
from ..modeling.longrope import split_at_switch
from ..modeling.parts import Model, on_device
from ..types import TokenSequence
from .attention import lengths_mask, takes_varlen


class PackedBatch:
    """The inputs of one pass: a single packed row for a fast family, and otherwise one right-padded row per sequence.

    Attributes:
        inputs: Keywords for the model, which must be in `ppo_mode`.
        starts: Where each sequence begins, among the flattened positions.
    """

    def __init__(self, model: Model, sequences: Sequence[TokenSequence]) -> None:
        adapter, self.device = adapter_for(model), next(model.parameters(), torch.empty(0)).device
        self.sequences = [
            piece
            for sequence in sequences
            for piece in split_at_switch(embeddable(sequence, adapter.vocabulary_size), adapter.rope_switch)
        ]
        if not adapter.is_fast:
            inputs, self.starts = adapter.pad(self.sequences)
            self.inputs = on_device(inputs, self.device)
            return
        lengths = [sequence.length for sequence in self.sequences]
        self.starts = list(itertools.accumulate(lengths[:-1], initial=0))
        self.inputs = {
            "input_ids": self._tensor([token for each in self.sequences for token in each.tokens[: each.length]])[None],
            "position_ids": self._tensor([position for length in lengths for position in range(length)])[None],
            "attention_mask": lengths_mask(lengths),
        }

    def _tensor(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long, device=self.device)

    def _index(self, positions: list[Sequence[int]]) -> Tensor:
        return self._tensor([start + at for start, ats in zip(self.starts, positions, strict=True) for at in ats])

    @property
    def logprob_index(self) -> Tensor:
        return self._index([sequence.logprobs_at for sequence in self.sequences])

    @property
    def value_index(self) -> Tensor:
        return self._index([sequence.values_at for sequence in self.sequences])

    @property
    def token_index(self) -> Tensor:
        return self._index([range(sequence.length) for sequence in self.sequences])

    @property
    def targets(self) -> Tensor:
        return self._tensor([sequence.tokens[at + 1] for sequence in self.sequences for at in sequence.logprobs_at])


def embeddable(sequence: TokenSequence, size: int | None) -> TokenSequence:
    """Clamp token ids to this model's vocabulary `size`, since the policy may have sampled from a larger one."""
    if size is None or max(sequence.tokens) < size:
        return sequence
    return sequence._replace(tokens=[min(token, size - 1) for token in sequence.tokens])


def pick(per_position: Tensor, index: Tensor) -> Tensor:
    """Select from a `[rows, width, features]` output, by index in the flattened positions."""
    return per_position.flatten(0, 1).index_select(0, index.to(per_position.device))


def describe_path(model: Model, dtype: torch.dtype, device: torch.device) -> str:
    """Describe, for the log, how the model's batches are laid out and which attention kernel runs in `dtype`."""
    adapter = adapter_for(model)
    if not adapter.is_fast:
        return f"padded batches, since {adapter.why_not_fast}"
    config, kind = adapter.config, adapter.config._attn_implementation
    if "flash" in kind:
        return f"one padding-free row, with {kind}"
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if kind == "sdpa" and takes_varlen(device, dtype, head_size):
        return "one padding-free row, with torch's varlen_attn"
    return f"one padding-free row, with {kind} attention sequence by sequence, since no kernel for packed rows applies"


def is_packed(model: nn.Module) -> bool:
    """Tell whether the model runs on packed rows. For a `PolicyAndValueWrapper`, both networks must."""
    parts = getattr(model, "networks", [model])
    return all(adapter_for(part).is_fast for part in parts)
