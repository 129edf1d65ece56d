"""Random numbers that depend on the seed and the place in the run, and on nothing that happened before."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor
from transformers import set_seed

Seed = tuple[int, ...]  # identifies one episode's random numbers


class Purpose(IntEnum):
    """Keeps the random streams apart. A resumed run depends on these numbers."""

    ROLLOUT = 0
    MINIBATCHES = 1
    EVALUATION = 2
    LOADER = 3
    CRITIC_FIT = 4
    CRITIC_REPORT = 5
    VALUE_MINIBATCHES = 6
    TASK = 7
    USER_CODE = 8


def uniform_noise(seed: Seed, tokens: int) -> Tensor:
    """Return the `[tokens, 2]` uniform numbers in [0, 1) from which a response's tokens are sampled."""
    return torch.from_numpy(np.random.default_rng(seed).random((tokens, 2), dtype=np.float32))


@contextmanager
def global_random_state_kept(device: torch.device) -> Iterator[None]:
    """Restore the global random states of Python, NumPy and torch when the block ends."""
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
    """Seed the global generators for an engine or for users' code, and put them back afterwards."""
    with global_random_state_kept(device):
        set_seed(as_integer(seed))
        yield


def seed_host(seed: Seed) -> None:
    """Seed the global generators of Python, of NumPy and of torch on the CPU."""
    number = as_integer(seed)
    random.seed(number)
    np.random.seed(number)
    torch.default_generator.manual_seed(number)


def as_integer(seed: Seed) -> int:
    """Return 32 bits that depend on all of `seed`."""
    return int(np.random.SeedSequence(seed).generate_state(1)[0])
