"""Random numbers that depend on the seed and the place in the run, and on nothing that happened before."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor
from transformers import set_seed

from ..distributed.ranks import Ranks
from .engine import Seed


class Purpose(IntEnum):
    """Keeps the random streams apart. A resumed run depends on these numbers."""

    ROLLOUT = 0
    MINIBATCHES = 1
    EVALUATION = 2
    LOADER = 3
    CRITIC_FIT = 4
    CRITIC_REPORT = 5
    VALUE_MINIBATCHES = 6


@dataclass
class EpisodeSeeds:
    """Hands out a seed for each episode, by its number among the episodes of all processes.

    Episodes are dealt to the processes in turn, `per_deal` at a time.
    """

    key: Seed
    ranks: Ranks
    first_episode: int = 0
    per_deal: int = 1
    calls: int = 0

    def number(self, row: int) -> int:
        """Return the number of this process's episode in `row`."""
        deal, place = divmod(row, self.per_deal)
        return self.first_episode + (deal * self.ranks.size + self.ranks.index) * self.per_deal + place

    def take(self, episodes: int) -> list[Seed]:
        """Return new seeds for this process's next `episodes`."""
        self.calls += 1
        return [(*self.key, self.calls, self.number(row)) for row in range(episodes)]


def uniform_noise(seed: Seed, tokens: int) -> Tensor:
    """Return the `[tokens, 2]` numbers in [0, 1) that decide a response."""
    return torch.from_numpy(np.random.default_rng(seed).random((tokens, 2), dtype=np.float32))


@contextmanager
def global_random_state_kept(device: torch.device) -> Iterator[None]:
    """Undo what users' reward and rollout functions draw from the global generators within the block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    on_cpu = device.type == "cpu"
    try:
        with torch.random.fork_rng([] if on_cpu else [device], device_type="cuda" if on_cpu else device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def global_random_state_seeded(device: torch.device, seed: Seed) -> Iterator[None]:
    """Lend the global generators to an engine that draws from them, and put them back as they were."""
    with global_random_state_kept(device):
        set_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        yield
