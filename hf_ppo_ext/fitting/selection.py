"""Which examples a fit holds out, and on which it spends its steps."""

import math
from collections.abc import Sequence

import numpy as np

from .examples import Example

MIN_PROMPTS = 100  # with fewer, a held-out prompt would be missed in the fit, so episodes are held out instead
MIN_CHANCE = 0.25

Weighted = tuple[Example, float]


def split(examples: Sequence[Example], share: float, rng: np.random.Generator) -> tuple[list[Example], list[Example]]:
    """Return the examples to train on, and the held-out ones. Those of one origin, or of one prompt, stay together."""
    by_prompt = len({each.prompt for each in examples}) >= MIN_PROMPTS
    keys = [each.prompt if by_prompt else each.origin for each in examples]
    distinct = list(dict.fromkeys(keys))
    count = min(math.ceil(len(distinct) * share), len(distinct) - 1)
    held = {distinct[index] for index in rng.permutation(len(distinct))[:count]}
    pairs = list(zip(examples, keys, strict=True))
    return [each for each, key in pairs if key not in held], [each for each, key in pairs if key in held]


def surprises(targets: Sequence[float], among: Sequence[float]) -> np.ndarray:
    """Return how many standard deviations each target is from the mean of those `among`."""
    deviation = np.std(among)
    return np.abs(np.subtract(targets, np.mean(among))) / deviation if deviation else np.ones(len(targets))


def thinned(examples: Sequence[Example], among: Sequence[Example], rng: np.random.Generator) -> list[Weighted]:
    """Shuffle the examples, and keep those of an ordinary outcome only by chance.

    Under a trained policy most episodes succeed, and teach little. The weight of one that is kept makes up for those
    that are not, so the loss has the same minimum.
    """
    chances = surprises(*([each.targets[0] for each in part] for part in (examples, among))).clip(MIN_CHANCE, 1)
    order = rng.permutation(len(examples))
    counts = np.floor(chances[order].cumsum() + rng.random())  # which keeps as many as expected, give or take one
    kept = order[np.diff(counts, prepend=0) > 0]
    return [(examples[row], 1 / chances[row].item()) for row in (kept if len(kept) else order[:1])]
