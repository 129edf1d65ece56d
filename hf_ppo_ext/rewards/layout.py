"""TRL's layout of a reward model's batch, in which every response starts in the same column."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..forward.packing import embeddable, pick
from ..modeling.adapter import adapter_for
from ..modeling.critics import apply_head
from ..modeling.parts import Model
from ..types import Episode, TokenSequence


class AlignedLayout(NamedTuple):
    """Prompts padded on the left to one width, and responses on the right to another. Padding has the id 0."""

    prompt_width: int
    response_width: int

    @classmethod
    def of(cls, episodes: Sequence[Episode], response_length: int) -> Self:
        """Return the widths for all of a process's episodes, however many passes they take."""
        prompts = (max(len(each.prompt.ids), each.prompt.padded_length) for each in episodes)
        return cls(max(prompts, default=1), max([response_length, *(len(each.response) for each in episodes)]))

    @property
    def width(self) -> int:
        return self.prompt_width + self.response_width

    def forward_scores(self, model: Model, sequences: Sequence[TokenSequence]) -> Tensor:
        """Compute `score(hidden states)` at the last token of each sequence, as `[sequences, labels]`."""
        adapter, device = adapter_for(model), next(model.parameters(), torch.empty(0)).device
        ids, mask = torch.zeros(2, len(sequences), self.width, dtype=torch.long)
        last = []
        for row, sequence in enumerate(sequences):
            start = self.prompt_width - (sequence.prompt_length or 0)
            end = start + len(sequence.tokens)
            ids[row, start:end] = torch.tensor(embeddable(sequence, adapter.vocabulary_size).tokens)
            mask[row, start:end] = 1
            last.append(row * self.width + end - 1)
        inputs = {"input_ids": ids, "attention_mask": mask.bool(), "position_ids": mask.cumsum(dim=1) - mask}
        scores = apply_head(model, adapter.run_backbone({name: x.to(device) for name, x in inputs.items()})[0])
        return pick(scores if scores.ndim == 3 else scores[..., None], torch.tensor(last)).float()
