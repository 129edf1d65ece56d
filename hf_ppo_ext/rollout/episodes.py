"""The record of a rollout."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..models.layout import Span

QUOTED_CHARACTERS = 200


def quote(value: Any) -> str:
    """A user's prompt or result, short enough for an error message."""
    text = repr(value)
    return text if len(text) <= QUOTED_CHARACTERS else text[:QUOTED_CHARACTERS] + "…"


def one_mask_each(queries: Sequence[Any], responses: Sequence[Any], masks: Sequence[Any] | None) -> Sequence[Any]:
    masks = [None] * len(queries) if masks is None else masks
    if not len(queries) == len(responses) == len(masks):
        raise ValueError(f"Got {len(queries)} queries, {len(responses)} responses and {len(masks)} masks.")
    return masks


def read_mask(mask: Any, length: int, what: str) -> list[bool] | None:
    if mask is None:
        return None
    flags = torch.as_tensor(mask)
    if flags.shape != (length,) or not ((flags == 0) | (flags == 1)).all() or not flags.any():
        raise ValueError(f"{what} needs a 0 or 1 for each of the {length} response tokens, and at least one 1.")
    return flags.bool().tolist()


@dataclass
class Prompt:
    ids: list[int]
    content: str | list[dict[str, Any]]  # the text or chat messages
    columns: dict[str, Any] = field(default_factory=dict)  # the rest of the row, for reward functions
    truncated: bool = False
    is_decoded: bool = False  # it came as ids, and `content` is only their text


@dataclass
class Episode:
    prompt: Prompt
    response: list[int]
    stopped: bool = False
    actions: list[bool] | None = None  # False at tokens that the policy did not choose. None is all True.
    logprobs: Tensor | None = None  # the policy's own, one per response token, where sampling gave them
    sampler_logprobs: Tensor | None = None  # an outside sampler's
    notes: dict[str, Any] = field(default_factory=dict)  # from reward functions, for the table of completions


class Episodes(Sequence[Episode]):
    """Episodes, and the `[episodes, slots]` grid that holds their per-token numbers.

    Slot `t` is the state before response token `t`. `policy_mask` keeps the slots where the policy acted.
    `value_mask` also keeps the slot after a response that is shorter than `response_length`.
    """

    def __init__(self, episodes: Sequence[Episode], response_length: int) -> None:
        self._episodes = list(episodes)
        self.lengths = torch.tensor([len(episode.response) for episode in episodes], dtype=torch.long)
        slots = torch.arange(max((len(episode.response) for episode in episodes), default=0) + 1)
        self.policy_mask = slots < self.lengths[:, None]
        for row, episode in enumerate(episodes):
            if episode.actions is not None:
                self.policy_mask[row, : len(episode.actions)] = torch.tensor(episode.actions)
        ends_early = self.lengths[:, None] < response_length
        self.value_mask = self.policy_mask | (ends_early & (slots == self.lengths[:, None]))
        self.spans = [self._span(row) for row in range(len(episodes))]

    def _span(self, row: int) -> Span:
        episode = self._episodes[row]
        first = len(episode.prompt.ids) - 1
        logprobs_at, values_at = (mask[row].nonzero()[:, 0] + first for mask in (self.policy_mask, self.value_mask))
        return Span(episode.prompt.ids + episode.response, logprobs_at.tolist(), values_at.tolist())

    def __len__(self) -> int:
        return len(self._episodes)

    def __getitem__(self, row: Any) -> Any:
        return self._episodes[row]

    def counts(self) -> Tensor:
        """The episodes, their response tokens, and all their tokens."""
        return torch.tensor([len(self), int(self.lengths.sum()), sum(len(span.tokens) for span in self.spans)])

    def zeros(self) -> Tensor:
        return torch.zeros(self.policy_mask.shape)

    def from_slots(self, rows: Sequence[Tensor], mask: Tensor) -> Tensor:
        """The grid of rows that have one number for each slot that `mask` keeps."""
        return self.zeros().masked_scatter_(mask, torch.cat([torch.zeros(0), *rows]))

    def from_tokens(self, rows: Sequence[Tensor]) -> Tensor:
        """The grid of rows that have one number for each response token."""
        return pad_sequence([torch.zeros(self.policy_mask.shape[1]), *rows], batch_first=True)[1:]
