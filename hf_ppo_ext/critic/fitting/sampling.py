"""Scored episodes of a frozen policy, and further continuations of their beginnings."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from ...config import PPOConfig
from ...data.datasets import each_row, is_stream, read_row
from ...run.rollouts import Rollouts
from ...types import Episode, Rollout, Row
from ...utils.seeds import Purpose, global_random_state_seeded
from .examples import Example

BRANCH_SHARE, CUTS = 0.4, 5


class Outcome(NamedTuple):
    """A sampled episode and its `[tokens + 1]` value targets: one before each token, and one after the last."""

    episode: Episode
    targets: Tensor


def progress_bar(args: PPOConfig, description: str, total: int, unit: str) -> tqdm:
    return tqdm(desc=description, total=total, unit=unit, disable=args.disable_tqdm or args.process_index > 0)


def half_length(lengths: Iterable[int]) -> int:
    """Return how many tokens are half of the median response."""
    return max(1, int(median_low(lengths)) // 2)


def draw_rows(dataset: Any, count: int, rng: np.random.Generator) -> Iterator[Row]:
    """Yield `count` rows, and repeat no row until all have been used. A stream keeps its order."""
    if not is_stream(dataset):
        indices = np.resize(rng.permutation(len(dataset)), count if len(dataset) else 0).tolist()
        yield from ((index, read_row(dataset, index)) for index in indices)
    else:
        yield from itertools.islice(itertools.cycle(each_row(dataset)), count)


@dataclass(frozen=True)
class OutcomeSampler:
    """Samples scored episodes without affecting training. They are the same on any number of processes.

    Attributes:
        targets: Scores a rollout, and returns the `[episodes, tokens]` targets of its states. Those of an episode
            without a score are NaN.
    """

    rollouts: Rollouts
    targets: Callable[[Rollout], Tensor]
    key: tuple[Purpose, int]  # sets the sampler's random numbers
    use_context: bool = True

    @property
    def args(self) -> PPOConfig:
        return self.rollouts.args

    @property
    def _batch_size(self) -> int:
        args = self.args
        sizes = args.local_rollout_sampling_batch_size, args.local_rollout_forward_batch_size, args.local_batch_size
        return max(filter(None, sizes))

    def checked_rows(self, dataset: Any, source: str, count: int, rng: np.random.Generator) -> Iterator[Row]:
        """Draw `count` rows, and refuse a bad one now, before any is sampled."""
        rows = list(draw_rows(dataset, count, rng))
        self.rollouts.check([*dict(rows).items()], source)
        return iter(rows)

    def examples(self, dataset: Any, episodes: int, rng: np.random.Generator, *, branches: bool) -> list[Example]:
        """Sample `episodes` episodes, and return the examples of all processes.

        With `branches`, some are resampled from an early token of an episode with an unusual outcome, to find more
        such outcomes. Only the positions after the branch point are trained on, so each target is still unbiased.
        """
        ranks, rows = self.rollouts.backend.ranks, self.checked_rows(dataset, "the dataset", episodes, rng)
        count = int(episodes * BRANCH_SHARE) if branches and self.rollouts.source.can_branch else 0
        with progress_bar(self.args, "Sampling for the critic", episodes, "episode") as bar:
            outcomes = self.sample(itertools.islice(rows, episodes - count), "the dataset", 1, bar)
            seen = ranks.merge(
                {n: (len(each.episode.response), each.targets[-1].item()) for n, each in outcomes.items()}
            )
            plan = _plan_branches([*seen.values()], count, rng)
            if not plan:
                outcomes |= self.sample(rows, "the dataset", 1, bar, len(seen))
            examples = {number: Example.of(*outcome, number) for number, outcome in outcomes.items()}
            for kept in sorted({kept for _, kept in plan}):
                own = {n: old for n, (old, cut) in enumerate(plan, len(seen)) if cut == kept and old in outcomes}
                grown = self.branch([(number, outcomes[old].episode) for number, old in own.items()], kept, bar)
                examples |= {n: Example.of(*new, old, kept) for (n, old), new in zip(own.items(), grown, strict=True)}
        return [*ranks.merge(examples).values()]

    def exploring_starts(
        self, dataset: Any, episodes: int, rng: np.random.Generator, temperature: float
    ) -> list[Example]:
        """Sample `episodes` episodes, most with their first tokens at `temperature`. Returns those of all processes.

        Only the positions after those tokens are trained on, so the targets are still on-policy. Some episodes are
        on-policy throughout, so that the first positions get targets too.
        """
        ranks, rows = self.rollouts.backend.ranks, self.checked_rows(dataset, "the dataset", episodes, rng)
        shares = (itertools.islice(rows, len(range(turn, episodes, CUTS + 1))) for turn in range(CUTS + 1))
        with progress_bar(self.args, "Sampling for the critic", episodes, "episode") as bar:
            plain = self.sample(next(shares), "the dataset", 1, bar)
            examples = ranks.merge({number: Example.of(*outcome, number) for number, outcome in plain.items()})
            lengths = [each.sequence.length - len(each.sequence.prompt) for each in examples.values()]
            for tokens, share in zip(_cuts(lengths or [0]), shares, strict=True):
                explore = partial(self.rollouts.source.sampler.explore, tokens=tokens, temperature=temperature)
                outcomes = self.sample(share, "the dataset", 1, bar, len(examples), explore)
                examples |= ranks.merge({n: Example.of(*outcome, n, tokens) for n, outcome in outcomes.items()})
        return [*examples.values()]

    def sample(
        self,
        rows: Iterator[Row],
        dataset: str,
        group_size: int,
        bar: tqdm,
        first: int = 0,
        collect: Callable | None = None,
    ) -> dict[int, Outcome]:
        """Sample `group_size` responses to each row. Returns this process's groups, numbered from `first` on."""
        ranks, collect = self.rollouts.backend.ranks, collect or self.rollouts.source.collect
        outcomes: dict[int, Outcome] = {}
        while batch := list(itertools.islice(rows, max(1, self._batch_size // group_size) * ranks.size)):
            own = [row for row in batch[ranks.index :: ranks.size] for _ in range(group_size)]
            request = self.rollouts.request(own, dataset, self.key, first, group_size)
            with global_random_state_seeded(self.args.device, request.user_code_seed()):
                outcomes.update(
                    zip(map(request.seeds.number, range(len(own))), self._outcomes(collect(request)), strict=True)
                )
            first += len(batch) * group_size
            bar.update(len(batch) * group_size)
        return outcomes

    def branch(self, parents: Sequence[tuple[int, Episode]], kept: int, bar: tqdm) -> list[Outcome]:
        """Resample each parent episode after its first `kept` tokens. The number paired with it sets its seed."""
        counts, size, outcomes = self.rollouts.backend.ranks.gather(len(parents)), self._batch_size, []
        request = self.rollouts.request([], "", self.key, 0, group_size=2)  # so that equal rows share a prefill
        for first in range(0, max(counts), size):
            batch = parents[first : first + size]
            seeds = [(*request.seeds.key, 0, kept, number) for number, _ in batch]
            with global_random_state_seeded(self.args.device, (*request.user_code_seed(), kept, first)):
                branches = self.rollouts.source.sampler.branch(request, [episode for _, episode in batch], kept, seeds)
                outcomes += self._outcomes(Rollout.of(branches, self.args.response_length))
            bar.update(sum(min(size, max(0, count - first)) for count in counts))
        return outcomes

    def _outcomes(self, rollout: Rollout) -> list[Outcome]:
        plain = (replace(each, prompt=replace(each.prompt, critic_ids=None)) for each in rollout.episodes)
        rows = zip(rollout.episodes if self.use_context else plain, self.targets(rollout), strict=True)
        return [Outcome(episode, targets[: len(episode.response) + 1]) for episode, targets in rows]


def _cuts(lengths: Iterable[int]) -> list[int]:
    """Return `CUTS` evenly spaced prefix lengths, up to half of the median response length."""
    half = half_length(lengths)
    return [math.ceil(half * (turn + 1) / CUTS) for turn in range(CUTS)]


def _plan_branches(
    episodes: Sequence[tuple[int, float]], count: int, rng: np.random.Generator
) -> list[tuple[int, int]]:
    """Choose `count` of the episodes, given as length and outcome, each with how many of its tokens to keep.

    Each is drawn in proportion to its outcome's squared deviation from the mean. Returns [] if none can be drawn.
    """
    if not (episodes and count):
        return []
    lengths, outcomes = np.array(episodes).T
    is_scored = ~np.isnan(outcomes)
    outcomes = np.where(is_scored, outcomes, outcomes[is_scored].mean() if is_scored.any() else 0)
    plan = []
    for turn, kept in enumerate(_cuts(lengths.tolist())):
        chances = np.square(outcomes - outcomes.mean()) * (lengths > kept)
        if not (np.ptp(outcomes) and chances.any()):
            return []
        parents = rng.choice(len(episodes), len(range(turn, count, CUTS)), p=chances / chances.sum())
        plan += [(parent, kept) for parent in sorted(parents.tolist())]
    return plan
