"""Solving for a critic's new head, in place of training it.

Adam moves a weight by about the learning rate in each step, so a zero head would need thousands of steps to reach
returns near 1, and would jump past returns near 0.01. But the head is linear, so ridge regression can solve for it on
every rollout. An episode's values come from earlier rollouts and from the other episodes of its own rollout.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..algorithm.ridge import PENALTIES, RidgeFit, Samples, fit_held_out
from ..backends.replicated import Backend
from ..distributed.tensors import full_shape, whole
from ..types import STATE_WIDTH, TokenSequence
from ..wrappers.wrapper import PolicyAndValueWrapper

FOLDS = 8
# These bound the solver's time and memory, whatever the size of a rollout.
MAX_ROWS, MAX_NEW_ROWS, MAX_ROWS_PER_EPISODE = 1024, 512, 16
HALF_LIFE = 64  # in episodes, but at least one rollout. After so many, a remembered row counts half.
# A stock classifier has no bias. So a head gets an offset only if the returns are this many deviations away from 0.
OFFSET_DEVIATIONS = 4


class HeadSolver:
    """Fits the head to each rollout, and remembers a sample of earlier rollouts. Every process calls each method.

    Attributes:
        is_new: Whether the head started this run at zero. Only such a head is solved for.
        spread: The standard deviation of the recent returns, or 1 if they were all equal.
    """

    def __init__(self, networks: PolicyAndValueWrapper, backend: Backend, may_be_new: bool) -> None:
        self.networks, self.backend = networks, backend
        self.is_new = may_be_new and networks.critic.head is not None and self.is_blank()
        self.forget()

    def is_blank(self) -> bool:
        """Tell whether all of the head's weights are 0."""
        head: Any = self.networks.critic.head
        is_zero = all([not whole(weight).any() for weight in head.parameters()])  # noqa: C419 (each is a collective)
        return self.backend.ranks.gather(is_zero)[0]  # only the first process may have loaded its weights yet

    def forget(self) -> None:
        """Drop the remembered rows. The next fit then corrects the head as it is, which keeps any pre-training."""
        self._memory: Samples | None = None
        self._base: Tensor | None = None  # the weights that each solution is added to, unless they are 0
        self._errors, self._fits, self.spread, self._widest_spread = torch.zeros_like(PENALTIES), 0, 1.0, 0.0

    def begin_rollout(self) -> None:
        """Get ready for `states_of`."""
        if self._memory is None:
            head: Any = self.networks.critic.head
            weight = whole(head.weight, clone=True)[0].float()
            self._base = weight if weight.any() else None

    def states_of(self, features: Tensor) -> Tensor:
        """Return what `fit` needs of an episode's features, on the CPU. With a base, the last column is its output."""
        states = features[:, :STATE_WIDTH]
        if self._base is not None:
            from_base = features.float() @ self._base[: features.shape[1]].to(features.device)
            states = torch.cat([states.float(), from_base[:, None]], dim=1)
        return states.contiguous().cpu()  # contiguous, since a view would keep the other features in memory too

    def fit(
        self, inputs: Sequence[TokenSequence], states: Sequence[Tensor], targets: Sequence[Tensor | None]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Solve for the head on this process's episodes and on those of the others.

        Args:
            inputs: The critic's input for each episode.
            states: What `states_of` returned for each episode.
            targets: Each episode's returns, or None for an episode that has no score.

        Returns:
            For each episode, the values from a fit that has not seen the episode, and the values of the new head.
        """
        from_base = [torch.zeros(len(each)) if self._base is None else each[:, -1] for each in states]
        states = [each if self._base is None else each[:, :-1] for each in states]
        places, count = self._places(inputs, targets)
        if not count:
            return from_base, from_base
        remaining = [None if own is None else own - base for own, base in zip(targets, from_base, strict=True)]
        new, folds = self._sample(inputs, states, remaining, places, count)
        decay = max(0.5, 0.5 ** (count / HALF_LIFE))
        samples = new if self._memory is None else self._thinned(self._memory, decay, len(folds)).join(new)
        folds = torch.cat([torch.full([len(samples.targets) - len(folds)], -1), folds])
        result = fit_held_out(samples, folds, FOLDS, self._errors * decay)
        self._memory, self._errors, self._fits = samples, result.errors, self._fits + 1
        self.spread = result.spread if result.spread > 1e-6 * abs(result.offset) else 1.0
        self._widest_spread = max(self._widest_spread, result.spread)
        if abs(result.mean) <= OFFSET_DEVIATIONS * self._widest_spread:
            result = result.without_offset()
        self._set_head(result)
        episodes = list(zip(states, from_base, places, strict=True))
        held_out = [base + result.held_out_values(own, place % FOLDS) for own, base, place in episodes]
        return held_out, [base + (own.double() @ result.head + result.offset).float() for own, base, _ in episodes]

    def _places(self, inputs: Sequence[TokenSequence], targets: Sequence[Tensor | None]) -> tuple[list[int], int]:
        """Number the scored episodes of all processes. Returns the numbers of this process's episodes, and the count.

        The order depends on the episodes alone, and not on how they are spread over processes. Responses to one prompt
        get consecutive numbers, so they fall into different folds, and inform each other.
        """
        ranks = self.backend.ranks
        own = {
            (ranks.index, row): (_digest(each.prompt_key), _digest(each.key), round(float(returns[0]), 3))
            for row, (each, returns) in enumerate(zip(inputs, targets, strict=True))
            if returns is not None
        }
        keys = {episode: key for share in ranks.gather(own) for episode, key in share.items()}
        places = {episode: place for place, episode in enumerate(sorted(keys, key=keys.__getitem__))}
        return [places.get((ranks.index, row), 0) for row in range(len(inputs))], len(places)

    def _sample(
        self,
        inputs: Sequence[TokenSequence],
        states: Sequence[Tensor],
        targets: Sequence[Tensor | None],
        places: Sequence[int],
        count: int,
    ) -> tuple[Samples, Tensor]:
        """Return up to `MAX_NEW_ROWS` positions from the episodes of all processes, and the fold of each."""
        quota, share = min(MAX_ROWS_PER_EPISODE, max(1, MAX_NEW_ROWS // count)), min(1.0, MAX_NEW_ROWS / count)
        own = {}
        for sequence, episode, returns, place in zip(inputs, states, targets, places, strict=True):
            if returns is not None and int(place * share) != int((place + 1) * share):
                rows = _spread_over(sequence, quota)
                numbers = [torch.full([len(rows)], each) for each in (len(returns) / len(rows), place % FOLDS)]
                own[place] = episode[rows].float(), episode[rows * 0].float(), returns[rows], *numbers
        episodes = self.backend.ranks.merge(own).values()
        *columns, weights, folds = (torch.cat(column) for column in zip(*episodes, strict=True))
        # A single episode cannot give the mean of its own rollout, so it shares the block before it.
        block = int(self._memory.blocks.max()) + (count > 1) if self._memory is not None else 0
        blocks = torch.full([len(folds)], block)
        return Samples(*columns, weights * len(episodes) / weights.sum(), blocks), folds  # type: ignore[call-arg]

    def _thinned(self, memory: Samples, decay: float, new_rows: int) -> Samples:
        """Lower the weights of the remembered rows, and make room for `new_rows`. Heavier rows are likelier to stay."""
        luck = torch.rand(len(memory.weights), generator=torch.Generator().manual_seed(self._fits))
        kept = (memory.weights / luck).argsort(descending=True, stable=True)[: MAX_ROWS - new_rows]
        return memory._replace(weights=memory.weights * decay).select(kept.sort().values)

    def _set_head(self, result: RidgeFit) -> None:
        critic: Any = self.networks.critic
        weight = torch.zeros(full_shape(critic.head.weight)[1]) if self._base is None else self._base.clone()
        weight[: len(result.head)] += result.head
        self.backend.overwrite(critic.head.weight, weight[None])
        critic.set_offset(result.offset, self.backend.overwrite)

    def tensors(self) -> dict[str, Tensor]:
        """Return what the solver remembers, for a checkpoint."""
        if self._memory is None:
            return {}
        numbers = {"errors": self._errors, "fits": torch.tensor(self._fits)}
        numbers["widest_spread"] = torch.tensor(self._widest_spread, dtype=torch.float64)
        return self._memory._asdict() | numbers | ({} if self._base is None else {"base": self._base})

    def load_tensors(self, stored: dict[str, Tensor]) -> None:
        """Restore what `tensors` returned."""
        self.forget()
        if stored:
            self._memory = Samples(*(stored[name] for name in Samples._fields))
            self._errors, self._fits, self._base = stored["errors"], int(stored["fits"]), stored.get("base")
            self._widest_spread = float(stored["widest_spread"])


def _digest(key: Any) -> int:
    return zlib.crc32(repr(key).encode())


def _spread_over(sequence: TokenSequence, quota: int) -> Tensor:
    """Choose up to `quota` evenly spaced positions. Hash the tokens to choose the first position."""
    size, start = len(sequence.values_at), _digest(sequence.key) / 2**32
    count = min(size, quota)
    return ((torch.arange(count, dtype=torch.float64) + start) * size / count).long()
