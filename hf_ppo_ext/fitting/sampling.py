"""Scored episodes of a frozen policy, and further continuations of their beginnings."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from ..config import PPOConfig
from ..rollout.collector import Collector
from ..rollout.datasets import Row, is_stream
from ..rollout.randomness import Purpose
from ..types import Episode, Rollout


class Outcome(NamedTuple):
    """A sampled episode, and `[tokens + 1]` targets: what followed the state before each token, and the last state."""

    episode: Episode
    targets: Tensor


def progress_bar(args: PPOConfig, description: str, total: int, unit: str) -> tqdm:
    return tqdm(desc=description, total=total, unit=unit, disable=args.disable_tqdm or args.process_index > 0)


def draw_rows(dataset: Any, count: int, rng: np.random.Generator) -> Iterator[Row]:
    """Yield `count` rows, each once before any comes again. A stream keeps its order."""
    if not is_stream(dataset):
        indices = np.resize(rng.permutation(len(dataset)), count if len(dataset) else 0).tolist()
        yield from ((index, dataset[index]) for index in indices)
    else:
        yield from itertools.islice(itertools.cycle(enumerate(dataset)), count)


@dataclass(frozen=True)
class OutcomeSampler:
    """Samples without a trace in training. The episodes are the same on any number of processes.

    Attributes:
        targets: Scores a rollout, and returns the `[episodes, tokens]` targets of its states.
    """

    collector: Collector
    targets: Callable[[Rollout], Tensor]
    args: PPOConfig
    key: tuple[Purpose, int]  # of its random numbers

    @property
    def can_branch(self) -> bool:
        """Whether an episode can go on from its middle. A tool's, an environment's or a user's state cannot."""
        return self.collector.rollout_func is None and self.collector.toolbox.is_empty

    @property
    def _batch_size(self) -> int:
        args = self.args
        return max(
            args.local_rollout_sampling_batch_size or 0,
            args.local_rollout_forward_batch_size,
            args.local_batch_size or 0,
        )

    def sample(self, rows: Iterator[Row], source: str, group_size: int, bar: tqdm) -> dict[int, Outcome]:
        """Sample `group_size` responses to each row. Returns this process's groups, by each episode's number."""
        ranks, first = self.collector.ranks, 0
        outcomes: dict[int, Outcome] = {}
        while batch := list(itertools.islice(rows, max(1, self._batch_size // group_size) * ranks.size)):
            with self.collector.evaluating(first, self.args.temperature, group_size, self.key):
                own = [row for row in batch[ranks.index :: ranks.size] for _ in range(group_size)]
                numbers = [self.collector.seeds.number(row) for row in range(len(own))]
                outcomes.update(zip(numbers, self._outcomes(self.collector.collect(own, source)), strict=True))
            first += len(batch) * group_size
            bar.update(len(batch) * group_size)
        return outcomes

    def branch(self, parents: Sequence[tuple[int, Episode]], kept: int, bar: tqdm) -> list[Outcome]:
        """Sample anew all but the first `kept` tokens of each of this process's episodes. Its number seeds each."""
        counts, size, outcomes = self.collector.ranks.gather(len(parents)), self._batch_size, []
        for first in range(0, max(counts), size):
            batch = parents[first : first + size]
            seeds = [(self.args.seed, *self.key, 0, kept, number) for number, _ in batch]
            with self.collector.evaluating(0, self.args.temperature, 2, self.key):  # 2 lets equal rows share a prefill
                outcomes += self._outcomes(self.collector.branch([episode for _, episode in batch], kept, seeds))
            bar.update(sum(min(size, max(0, count - first)) for count in counts))
        return outcomes

    def _outcomes(self, rollout: Rollout) -> list[Outcome]:
        rows = zip(rollout.episodes, self.targets(rollout), strict=True)
        return [Outcome(episode, targets[: len(episode.response) + 1]) for episode, targets in rows]
