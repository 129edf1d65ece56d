"""How ragged token sequences become the inputs of one forward pass."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..modeling.adapter import adapter_for
from ..modeling.parts import Model
from ..types import TokenSequence
from .attention import lengths_mask


class PackedBatch:
    """The inputs of a pass over `sequences`: one row without padding for a fast family, else a right-padded row each.

    Attributes:
        inputs: Keywords for the model, which must be in `ppo_mode`.
        starts: Where each sequence begins, among the flattened positions.
    """

    def __init__(self, model: Model, sequences: Sequence[TokenSequence]) -> None:
        self.sequences, self.device = sequences, next(model.parameters(), torch.empty(0)).device
        lengths, packs = [sequence.length for sequence in sequences], adapter_for(model).is_fast
        widths = lengths if packs else [max(lengths)] * len(lengths)
        self.starts = list(itertools.accumulate(widths[:-1], initial=0))
        tokens, positions, rows = [], [], 1 if packs else len(sequences)
        for sequence, length, width in zip(sequences, lengths, widths, strict=True):
            tokens += sequence.tokens[:length] + [0] * (width - length)
            positions += [*range(length), *range(width - length)]
        self.inputs = {
            "input_ids": self._tensor(tokens).view(rows, -1),
            "position_ids": self._tensor(positions).view(rows, -1),
        }
        if packs:
            self.inputs["attention_mask"] = lengths_mask(lengths)
        else:
            real = torch.arange(widths[0], device=self.device) < self._tensor(lengths)[:, None]
            self.inputs["attention_mask"] = real.long()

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
    def targets(self) -> Tensor:
        return self._tensor([sequence.tokens[at + 1] for sequence in self.sequences for at in sequence.logprobs_at])


def pick(per_position: Tensor, index: Tensor) -> Tensor:
    """Select from a `[rows, width, features]` output, by index in the flattened positions."""
    return per_position.flatten(0, 1).index_select(0, index.to(per_position.device))
