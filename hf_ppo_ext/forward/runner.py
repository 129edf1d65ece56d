"""Passes without gradients over any number of sequences, in batches of similar length."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..modeling.parts import Model
from ..types import TokenSequence
from .modes import ppo_mode
from .packing import is_packed
from .passes import forward_policy

Item = TypeVar("Item")
Result = TypeVar("Result")

# A dummy input for a process that has run out of batches while the others still need its shards
FILLER = TokenSequence([0, 0], [0], [0], 1)


class BatchLimits(NamedTuple):
    """The size limits of one batch.

    Attributes:
        sequences: The maximum number of sequences.
        tokens: The maximum number of tokens, padding included. A longer sequence runs alone.
        fill: A batch may exceed `sequences` as long as it has at most this many tokens.
    """

    sequences: int
    tokens: int | None = None
    fill: int = 0

    def split(self, lengths: Sequence[int], *, padded: bool) -> list[list[int]]:
        """Group the indices of `lengths` into batches, the longest first."""
        batches: list[list[int]] = []
        tokens = 0
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            tokens += lengths[batches[-1][0] if padded and batches else index]
            has_room = batches and (len(batches[-1]) < self.sequences or tokens <= self.fill)
            if has_room and tokens <= (self.tokens or tokens):
                batches[-1].append(index)
            else:
                batches.append([index])
                tokens = lengths[index]
        if self.tokens and max(lengths, default=0) > self.tokens:
            warnings.warn(
                f"A sequence is longer than max_tokens_per_micro_batch={self.tokens}, and runs alone.", stacklevel=1
            )
        return batches


class Runner:
    """Runs models in one process. The distributed back ends extend it."""

    sharded = False

    def __init__(self, batch_size: int) -> None:
        self._limits = BatchLimits(batch_size)

    @property
    def limits(self) -> BatchLimits:
        return self._limits

    def autocast(self) -> AbstractContextManager:
        return nullcontext()

    def sampling(self, policy: Model) -> AbstractContextManager:
        """Return a context for the many short passes that sampling takes."""
        return nullcontext()

    def call(self, model: Model, work: Callable[[], Result]) -> Result:
        """Call `work`, a function that runs `model`. A sharded back end gathers the weights for it."""
        return work()

    def max_across_ranks(self, count: int) -> int:
        """Return the largest `count` of all processes if the weights are sharded, and otherwise `count` itself."""
        return count

    def map(
        self,
        model: Model,
        work: Callable[[list[Item]], Sequence[Result]],
        items: Sequence[Item],
        lengths: Sequence[int],
        filler: Item,
        limits: BatchLimits | None = None,
    ) -> list[Result]:
        """Call `work` on batches of `items`, and return one result per item.

        A process that has fewer batches than the others runs `filler`, so that the collectives of sharded models match.
        """
        batches = (limits or self.limits).split(lengths, padded=not is_packed(model))
        fillers = self.max_across_ranks(len(batches)) - len(batches)
        results: dict[int, Result] = {}
        with torch.no_grad(), ppo_mode(model):
            for batch in batches:
                results.update(zip(batch, self.call(model, partial(work, [items[i] for i in batch])), strict=True))
            for _ in range(fillers):
                self.call(model, partial(work, [filler]))
        return [results[index] for index in range(len(items))]

    def values(
        self,
        model: Model,
        forward: Callable[[list[TokenSequence]], Any],
        sequences: Sequence[TokenSequence],
        limits: BatchLimits | None = None,
    ) -> list[Tensor]:
        """Return what `forward` gives at each sequence's `values_at`, on the CPU."""

        def work(batch: list[TokenSequence]) -> Sequence[Tensor]:
            return forward(batch).cpu().split([len(sequence.values_at) for sequence in batch])

        with self.autocast():
            return self.map(model, work, sequences, [sequence.length for sequence in sequences], FILLER, limits)

    def logprobs(self, policy: Model, sequences: Sequence[TokenSequence], temperature: float) -> list[Tensor]:
        """Return the log-probabilities at each sequence's `logprobs_at`, on the CPU."""

        def work(batch: list[TokenSequence]) -> Sequence[Tensor]:
            logprobs: Any = forward_policy(policy, batch, temperature).logprobs
            return logprobs.cpu().split([len(sequence.logprobs_at) for sequence in batch])

        with self.autocast():
            return self.map(policy, work, sequences, [sequence.length for sequence in sequences], FILLER)
