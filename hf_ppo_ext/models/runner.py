"""Passes without gradients over any number of sequences, in batches of similar length."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from .architectures import Model
from .forward import read_policy
from .layout import Span
from .modes import ppo_mode

Item = TypeVar("Item")
Result = TypeVar("Result")

FILLER_SPAN = Span([0, 0], [0], [0])


def batches_by_length(lengths: Sequence[int], batch_size: int, room: int = 0) -> list[list[int]]:
    """The longest first. A batch takes more than `batch_size` sequences only while it stays within `room` tokens."""
    batches: list[list[int]] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        tokens += lengths[index]
        if batches and (len(batches[-1]) < batch_size or tokens <= room):
            batches[-1].append(index)
        else:
            batches.append([index])
            tokens = lengths[index]
    return batches


class Runner:
    """Runs models in one process. The distributed back ends extend it."""

    sharded = False

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size

    def autocast(self) -> AbstractContextManager:
        return nullcontext()

    def sampling(self, policy: Model) -> AbstractContextManager:
        """Around the many short passes that sampling takes."""
        return nullcontext()

    def call(self, model: Model, work: Callable[[], Result]) -> Result:
        """Do `work`, which uses `model`."""
        return work()

    def most(self, count: int) -> int:
        """How often to run a model that this process needs `count` times. Sharded weights need all to take part."""
        return count

    def map(
        self,
        model: Model,
        work: Callable[[list[Item]], Sequence[Result]],
        items: Sequence[Item],
        lengths: Sequence[int],
        filler: Item,
    ) -> list[Result]:
        """One result per item, in the items' order."""
        batches = batches_by_length(lengths, self.batch_size)
        fillers = self.most(len(batches)) - len(batches)
        results: dict[int, Result] = {}
        with torch.no_grad(), ppo_mode(model):
            for batch in batches:
                results.update(zip(batch, self.call(model, partial(work, [items[i] for i in batch])), strict=True))
            for _ in range(fillers):
                self.call(model, partial(work, [filler]))
        return [results[index] for index in range(len(items))]

    def read(
        self, model: Model, reader: Callable[[list[Span]], Any], spans: Sequence[Span], positions: str
    ) -> list[Tensor]:
        """Split a reader's flat output into one CPU tensor per span, by the span field `positions`."""

        def work(batch: list[Span]) -> Sequence[Tensor]:
            return reader(batch).cpu().split([len(getattr(span, positions)) for span in batch])

        return self.map(model, work, spans, [span.length for span in spans], FILLER_SPAN)

    def logprobs(self, policy: Model, spans: Sequence[Span], temperature: float) -> list[Tensor]:
        with self.autocast():
            return self.read(
                policy, lambda batch: read_policy(policy, batch, temperature).logprobs, spans, "logprobs_at"
            )
