"""Keeping a new value head calibrated, whatever the scale of the rewards.

Adam moves a weight by about the learning rate in each step, so a zero head would need thousands of steps to reach
returns near 1, and would jump past returns near 0.01. But the head is linear, so it can be solved for. After each
rollout it takes a step towards the least-squares fit, and the optimizer trains only the backbone below it.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..algorithm.ridge import cross_validated_ridge
from ..algorithm.statistics import Moments
from ..backends.replicated import Backend
from ..distributed.tensors import whole
from ..forward.runner import FILLER
from ..types import Experience, Rollout, TokenSequence
from ..wrappers.wrapper import PolicyAndValueWrapper

POSITIONS = 1024  # sampled from a rollout for the fit, which so costs the same at any response length
MIN_STEP = 1 / 3  # the head averages its first fits, and then follows a changing policy at this pace
FAR_FROM_ZERO = 4  # in standard deviations. Beyond it, a head with no bias represents the mean too coarsely.


class Sample(NamedTuple):
    """Some of an episode's valued positions, by their order in `values_at`, and the head's inputs there."""

    places: Tensor
    features: Tensor


class ValueHeadRule:
    """How a critic's head learns in an update. Here the optimizer trains it with all other weights, as in TRL."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.solved_weights: list[Tensor] = []

    @property
    def scale(self) -> float:
        """The unit of the value loss and its clip range."""
        return 1.0

    def values_of(self, networks: PolicyAndValueWrapper, sequences: Sequence[TokenSequence]) -> list[Tensor]:
        """Return the critic's values on a training rollout."""
        return self.backend.values_of(networks, sequences)

    def baseline(self, rollout: Rollout, values: Tensor, real_returns: Tensor) -> Tensor:
        """Return the values from which advantages are estimated."""
        return values

    def training(self, experience: Experience) -> AbstractContextManager:
        """Return the context in which the optimizer takes its steps on `experience`."""
        return nullcontext()


class Calibration(ValueHeadRule):
    """Fits a new head to each rollout, and tracks the spread of the returns, in which the value loss is measured.

    Attributes:
        is_on: Whether the head was new when its run began.
        returns: The running moments of the critic's targets.
        fits: How many fits the head has taken.
    """

    def __init__(self, networks: PolicyAndValueWrapper, backend: Backend, may_be_new: bool) -> None:
        self.networks, self.backend = networks, backend
        self.head: Any = networks.critic.head
        self.is_on = may_be_new and self.head is not None and self._is_blank(with_bias=True)
        self.returns, self.fits, self.solved_weights = Moments(), 0, [self.head.weight] if self.head else []
        self._samples: list[Sample] = []

    @property
    def scale(self) -> float:
        """The standard deviation of the targets so far, or 1 if there is none."""
        return 1.0 if self.returns.is_constant else self.returns.variance**0.5

    def values_of(self, networks: PolicyAndValueWrapper, sequences: Sequence[TokenSequence]) -> list[Tensor]:
        """Return the critic's values, and keep a sample of the head's inputs."""
        quota = max(1, POSITIONS // int(self.backend.ranks.sum(torch.tensor(len(sequences)))))

        def work(batch: list[TokenSequence]) -> list[tuple[Tensor, Sample]]:
            hidden = networks.critic.features(batch)
            values = networks.critic.values_from(hidden)[:, 0]
            sizes, places = [len(each.values_at) for each in batch], [_spread_over(each, quota) for each in batch]
            samples = [
                Sample(own, features[own.to(features.device)].float().cpu())
                for own, features in zip(places, hidden.split(sizes), strict=True)
            ]
            return list(zip(values.cpu().split(sizes), samples, strict=True))

        with self.backend.autocast():
            results = self.backend.map(networks, work, sequences, [each.length for each in sequences], FILLER)
        self._samples = [sample for _, sample in results]
        return [values for values, _ in results]

    def baseline(self, rollout: Rollout, values: Tensor, real_returns: Tensor) -> Tensor:
        """Return `values`, or the rollout's mean return everywhere if the head has learnt nothing yet."""
        if not self._is_blank():
            return values
        mean = Moments.of(real_returns[rollout.value_mask & rollout.scored], self.backend.ranks.sum).mean
        return mean * rollout.value_mask.float()

    def start(self, sequences: Sequence[TokenSequence], targets: Sequence[Tensor], groups: Sequence[int]) -> None:
        """Solve for a head that is still blank on this process's `sequences`, so that a fit starts at their scale."""
        if self.is_on and self._is_blank():
            self.values_of(self.networks, sequences)
            self._fit(targets, groups)

    def _fit(self, all_targets: Sequence[Tensor], all_groups: Sequence[int]) -> None:
        """Move the head towards the targets of the sequences that `values_of` last saw. Empty ones are left out."""
        latest = Moments.of(torch.cat([torch.zeros(0), *all_targets]), self.backend.ranks.sum)
        self.returns = moments = self.returns.merge(latest)
        if not latest.size:
            return
        if self._is_blank():
            is_far = abs(moments.mean) > FAR_FROM_ZERO * moments.variance**0.5
            self.networks.critic.set_offset(moments.mean if is_far else 0.0, self.backend.overwrite)
        weight, (features, targets, shares, groups) = (
            whole(self.head.weight).double(),
            self._gather(all_targets, all_groups),
        )
        residuals = targets - features @ weight[0] - self.networks.critic.offset()
        if self.returns.is_constant and self.networks.critic.offset():  # the residuals are only rounding
            return
        self.fits += 1
        data = features * shares[:, None].sqrt(), residuals * shares.sqrt()
        change = cross_validated_ridge(*data, groups)
        if not (weight.any() or change.any()):  # through a head of zeros the backbone would never learn
            change = cross_validated_ridge(*data, torch.zeros_like(groups))
        self.backend.overwrite(self.head.weight, (weight + max(MIN_STEP, 1 / self.fits) * change).float())

    @contextmanager
    def training(self, experience: Experience) -> Iterator[None]:
        """Fit the head, and hold it while the optimizer trains the backbone."""
        rollout, ranks = experience.rollout, self.backend.ranks
        targets = [row[mask] for row, mask in zip(experience.returns, rollout.value_mask & rollout.scored, strict=True)]
        alone = (-1 - row * ranks.size - ranks.index for row in range(len(rollout)))
        self._fit(
            targets,
            [own if each.group is None else each.group for each, own in zip(rollout.episodes, alone, strict=True)],
        )
        with self.networks.critic.head_held():
            yield

    def state_dict(self) -> dict[str, Any] | None:
        state = {"returns": list(self.returns), "fits": self.fits}
        return state if self.is_on else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Restore what `state_dict` returned. A run whose head the optimizer trained goes on in that way."""
        self.is_on = state is not None and self.head is not None
        if state is not None:
            self.returns, self.fits = Moments(*state["returns"]), state["fits"]

    def _is_blank(self, with_bias: bool = False) -> bool:
        tensors = self.head.parameters() if with_bias else [self.head.weight]
        is_zero = [not whole(tensor).any() for tensor in tensors]
        return self.backend.ranks.gather(all(is_zero))[0]  # only the first process may have its weights yet

    def _gather(self, all_targets: Sequence[Tensor], groups: Sequence[int]) -> list[Tensor]:
        """Return all processes' samples: features, targets, how many positions each stands for, and their groups."""
        ranks, own = self.backend.ranks, []
        for (places, features), targets, group in zip(self._samples, all_targets, groups, strict=True):
            columns = [torch.full([len(places)], each) for each in (len(targets) / len(places), group)]
            own += [(features, targets[places], *columns)] if len(targets) else []
        self._samples = []
        pooled = [episode for process in ranks.gather(own) for episode in process]
        return [torch.cat(column).double() for column in zip(*pooled, strict=True)]


def _spread_over(sequence: TokenSequence, quota: int) -> Tensor:
    """Choose evenly spaced positions. The tokens decide the first, so that the split over processes plays no part."""
    size, start = len(sequence.values_at), zlib.crc32(repr(sequence.tokens).encode()) / 2**32
    count = min(size, quota)
    return ((torch.arange(count, dtype=torch.float64) + start) * size / count).long()
