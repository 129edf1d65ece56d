"""How ragged token sequences are laid out in the rectangle of one forward pass."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .architectures import Model, base_of, fits_sliding_window, is_compiled, is_fast_family
from .packed_attention import SequenceMask

# Per token and layer, attention over a row of W tokens takes 4·W·H operations and the linear layers about 24·H².
# Attention kernels run at around half their rate, so the two take equally long at W = 3·H.
BREAK_EVEN_WIDTH_PER_HIDDEN = 3
# The mask of a row is quadratic in its width: 4 MiB at this.
MAX_ONE_ROW_WIDTH = 2048
# On a CPU, reading the weights costs a pass as much as about 80 tokens do. Beyond this, that is too little to matter.
MAX_FILLED_TOKENS = 1024


class Span(NamedTuple):
    """A token sequence, and the positions to read: next-token log-probabilities, and values."""

    tokens: list[int]
    logprobs_at: Sequence[int] = ()
    values_at: Sequence[int] = ()

    @property
    def length(self) -> int:
        """How many tokens a causal model has to see."""
        return max([*self.logprobs_at[-1:], *self.values_at[-1:]]) + 1


def pack(lengths: Sequence[int], num_rows: int) -> list[list[int]]:
    """Deal sequences into rows of nearly equal width: the longest first, each into the emptiest row."""
    rows: list[list[int]] = [[] for _ in range(num_rows)]
    widths = [(0, row) for row in range(num_rows)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        width, row = widths[0]
        rows[row].append(index)
        heapq.heapreplace(widths, (width + lengths[index], row))
    return rows


def cheapest_rows(lengths: Sequence[int], hidden_size: int) -> list[list[int]]:
    """Few wide rows waste attention, and many rows waste padding. Choose the packing that costs least."""

    def cost(rows: list[list[int]]) -> float:
        width = max(sum(lengths[index] for index in row) for row in rows)
        return len(rows) * width * (1 + width / (BREAK_EVEN_WIDTH_PER_HIDDEN * hidden_size))

    most_full_rows = math.ceil(sum(lengths) / max(lengths))
    return min((pack(lengths, count) for count in (len(lengths), *range(1, most_full_rows + 1))), key=cost)


def _suits_one_row(model: Model, lengths: Sequence[int]) -> bool:
    """Whether to put ragged sequences in one row, with no padding at all, and attend to each on its own."""
    is_ragged = min(lengths) < max(lengths)
    return is_ragged and sum(lengths) <= MAX_ONE_ROW_WIDTH and _attends_by_sequence(model, max(lengths))


def _attends_by_sequence(model: Model, longest: int) -> bool:
    return (
        is_fast_family(model)
        and base_of(model).config._attn_implementation == "sdpa"
        and fits_sliding_window(model, longest)
        and not is_compiled(model)
    )


def room_in_micro_batch(model: Model, size: int, longest: int) -> int:
    """How many tokens a CPU's micro-batch may be filled to: those it would hold with padding. 0 if it cannot be."""
    return min(size * longest, MAX_FILLED_TOKENS) if _attends_by_sequence(model, longest) else 0


class Layout:
    """The inputs of one pass over `spans`: packed for a fast family, else one right-padded row each."""

    def __init__(self, model: Model, spans: Sequence[Span], *, may_pack: bool = True) -> None:
        self.spans = spans
        self.device = next(model.parameters(), torch.empty(0)).device
        lengths = [span.length for span in spans]
        packs = may_pack and is_fast_family(model)
        one_row = packs and self.device.type == "cpu" and _suits_one_row(model, lengths)
        if one_row:
            rows = [list(range(len(spans)))]
        elif packs:
            rows = cheapest_rows(lengths, base_of(model).config.hidden_size)
        else:
            rows = [[index] for index in range(len(spans))]
        width = max(sum(lengths[index] for index in row) for row in rows)

        self.starts = [0] * len(spans)  # in the flattened rectangle
        tokens: list[int] = []
        positions: list[int] = []
        for number, row in enumerate(rows, start=1):
            for index in row:
                self.starts[index] = len(tokens)
                tokens += spans[index].tokens[: lengths[index]]
                positions += range(lengths[index])
            padding = number * width - len(tokens)
            tokens += [0] * padding
            positions += range(padding)

        self.inputs = {
            "input_ids": self._tensor(tokens).view(-1, width),
            "position_ids": self._tensor(positions).view(-1, width),
        }
        # With no mask and no cache, transformers keeps packed sequences apart where `position_ids` restart.
        if one_row:
            self.inputs["attention_mask"] = SequenceMask.of(self.inputs["position_ids"], lengths)
        elif not packs:
            real = torch.arange(width, device=self.device) < self._tensor(lengths)[:, None]
            self.inputs["attention_mask"] = real.long()

    def _tensor(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long, device=self.device)

    def _index(self, positions: list[Sequence[int]]) -> Tensor:
        return self._tensor([start + at for start, ats in zip(self.starts, positions, strict=True) for at in ats])

    @property
    def logprob_index(self) -> Tensor:
        return self._index([span.logprobs_at for span in self.spans])

    @property
    def value_index(self) -> Tensor:
        return self._index([span.values_at for span in self.spans])

    @property
    def read_index(self) -> Tensor:
        return self._index([sorted({*span.logprobs_at, *span.values_at}) for span in self.spans])

    @property
    def targets(self) -> Tensor:
        return self._tensor([span.tokens[at + 1] for span in self.spans for at in span.logprobs_at])


def pick(per_position: Tensor, index: Tensor) -> Tensor:
    """Rows of a `[rows, width, features]` output, by their index in the flattened rectangle."""
    return per_position.flatten(0, 1).index_select(0, index.to(per_position.device))
