"""The statistics of a critic's values against the outcomes that followed them."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ...reports import Agreement, CalibrationBin, Interval, Ranking

RESAMPLES, BINS = 1000, 5
MIN_CLUSTERS = 30  # resampling fewer prompts than this gives no usable interval, so prefixes are resampled instead
MAX_RANKED = 1000  # prefixes of one prompt, since all of their pairs are compared
Z_95 = 1.96


class Prefix(NamedTuple):
    """The critic's value of a prefix, the outcomes of its continuations, and the keys of its prompt and text."""

    value: float
    outcomes: Sequence[float]
    prompt: Hashable
    key: Hashable = None


def measure_agreement(prefixes: Sequence[Prefix]) -> Agreement:
    """Compare the values of `prefixes` with their mean outcomes.

    The variance of those means is that of the true values plus their own noise, `s² / continuations`. So a perfect
    critic shows `ceiling = sqrt(1 − noise / variance)`.
    """
    values = np.array([prefix.value for prefix in prefixes])
    means = np.array([np.mean(prefix.outcomes) for prefix in prefixes])
    has_ceiling = all(len(prefix.outcomes) > 1 for prefix in prefixes)
    noise = np.array([np.var(each.outcomes, ddof=1) / len(each.outcomes) if has_ceiling else 0 for each in prefixes])

    def estimates(rows: np.ndarray) -> tuple[float, float, float]:
        if not np.ptp(means[rows]):
            return math.nan, 0.0, math.nan
        correlation = np.corrcoef(values[rows], means[rows])[0, 1].item() if np.ptp(values[rows]) else math.nan
        ceiling = max(0.0, 1 - (noise[rows].mean() / means[rows].var(ddof=1)).item()) ** 0.5
        return correlation, ceiling, float(np.clip(correlation / ceiling, -1, 1)) if ceiling else math.nan

    correlation, ceiling, corrected = estimates(np.arange(len(prefixes)))
    resampled = np.array([estimates(rows) for rows in _resamples(prefixes)])
    errors, is_corrected = values - means, has_ceiling and not math.isnan(corrected)
    bins = np.array_split(values.argsort(kind="stable"), min(BINS, len(prefixes)))
    return Agreement(
        prefixes=len(prefixes),
        correlation=None if math.isnan(correlation) else correlation,
        interval=None if math.isnan(correlation) else _interval(resampled[:, 0]),
        ceiling=ceiling if has_ceiling else None,
        true_correlation=corrected if is_corrected else None,
        true_interval=_interval(resampled[:, 2]) if is_corrected else None,
        mean_error=errors.mean().item(),
        mean_absolute_error=np.abs(errors).mean().item(),
        beats_constant=bool(np.ptp(values) and np.square(errors).mean() < means.var()),
        calibration=tuple(
            CalibrationBin(values[rows].mean().item(), means[rows].mean().item(), len(rows)) for rows in bins
        ),
    )


def measure_ranking(prefixes: Sequence[Prefix]) -> Ranking | None:
    """Measure how often the better of two prefixes of one prompt has the higher value. A tie of values counts half.

    A correlation over all prompts cannot show this: a critic that only knows which prompts are easy has a high one.
    """
    by_prompt: dict[Hashable, dict[Hashable, tuple[float, list[float]]]] = {}
    for each in prefixes:
        by_prompt.setdefault(each.prompt, {}).setdefault(each.key, (each.value, []))[1].extend(each.outcomes)
    shares = []
    for own in by_prompt.values():
        values, means = np.array([(value, np.mean(outcomes)) for value, outcomes in own.values()])[:MAX_RANKED].T
        is_better = (means[:, None] > means) & ~np.isclose(means[:, None], means, rtol=1e-6, atol=0)
        if is_better.any():
            shares.append((np.sign(values[:, None] - values)[is_better].mean() + 1) / 2)
    if not shares:
        return None
    accuracy, spread = float(np.mean(shares)), Z_95**2 / len(shares)
    centre, radius = accuracy + spread / 2, math.sqrt(spread * accuracy * (1 - accuracy) + spread**2 / 4)
    return Ranking(accuracy, ((centre - radius) / (1 + spread), (centre + radius) / (1 + spread)), len(shares))


def _resamples(prefixes: Sequence[Prefix]) -> list[np.ndarray]:
    """Draw the rows of each bootstrap sample. The prefixes of one prompt stay together."""
    by_prompt: dict[Hashable, list[int]] = {}
    for row, prefix in enumerate(prefixes):
        by_prompt.setdefault(prefix.prompt, []).append(row)
    clusters = [*by_prompt.values()] if len(by_prompt) >= MIN_CLUSTERS else [[row] for row in range(len(prefixes))]
    draws = np.random.default_rng(0).integers(len(clusters), size=(RESAMPLES, len(clusters))).tolist()
    return [np.array([row for cluster in draw for row in clusters[cluster]]) for draw in draws]


def _interval(estimates: np.ndarray) -> Interval:
    """Return the middle 95%. A resample in which one side is constant shows no agreement, and counts as 0."""
    low, high = np.quantile(np.nan_to_num(estimates), [0.025, 0.975]).tolist()
    return low, high
