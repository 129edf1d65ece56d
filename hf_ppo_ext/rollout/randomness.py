"""Random numbers that depend on the seed and the place in the run, and on nothing that happened before."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from ..distributed.ranks import Ranks


class Purpose(IntEnum):
    ROLLOUT = 0
    MINIBATCHES = 1
    WATCHING = 2


@dataclass
class Dice:
    """The noise for sampling. Each episode has its own, so batching and the number of processes change no sample."""

    key: tuple[int, ...]
    ranks: Ranks
    first_episode: int = 0
    throws: int = 0

    def throw(self, episodes: int, length: int) -> list[Tensor]:
        """For each episode, `[length, 2]` numbers in [0, 1)."""
        self.throws += 1
        numbers = (self.first_episode + row * self.ranks.size + self.ranks.index for row in range(episodes))
        generators = (np.random.default_rng([*self.key, self.throws, number]) for number in numbers)
        return [torch.from_numpy(generator.random((length, 2), dtype=np.float32)) for generator in generators]


@contextmanager
def global_random_state_kept(device: torch.device) -> Iterator[None]:
    """Users' reward and rollout functions may draw from the global generators, also while we only watch."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    on_cpu = device.type == "cpu"
    try:
        with torch.random.fork_rng([] if on_cpu else [device], device_type="cuda" if on_cpu else device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
