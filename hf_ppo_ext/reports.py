"""The results of fitting and of evaluating a critic. Its model card shows both."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

Target = Literal["score", "returns"]
Interval = tuple[float, float]

TARGET_NAMES = {"score": "the final score, without the KL penalty", "returns": "PPO's return"}


def kept_step(errors: Mapping[int, float]) -> int:
    """Return the step to keep: the last whose held-out error is within 10% of the lowest, and no worse than step 0.

    A smaller gap is within the noise of the held-out set, and later weights have settled at a lower learning rate.
    """
    limit = min(1.1 * min(errors.values()), errors[0])
    return max(step for step, error in errors.items() if error <= limit)


@dataclass(frozen=True)
class CriticFit:
    """The result of `fit_critic`. Errors are mean squared ones, on the held-out share of the episodes.

    Attributes:
        target: What the critic now estimates: the final `"score"`, or PPO's `"returns"`.
        episodes: How many were sampled or given, the held-out ones included.
        errors: The optimizer step and the error at each check. The first is from before the fit.
        constant_error: The error of the best constant.
    """

    target: Target
    episodes: int
    errors: tuple[tuple[int, float], ...]
    constant_error: float

    @property
    def error(self) -> float:
        """The error of the weights that were kept."""
        return dict(self.errors)[kept_step(dict(self.errors))]

    def __str__(self) -> str:
        return (
            f"Fitted to {TARGET_NAMES[self.target]}, on {self.episodes:,} episodes. The held-out squared error went "
            f"from {self.errors[0][1]:.3g} to {self.error:.3g}, and a constant's is {self.constant_error:.3g}."
        )


class CalibrationBin(NamedTuple):
    """Some prefixes of similar value: their mean value, and the mean outcome that followed."""

    value: float
    outcome: float
    prefixes: int


class Ranking(NamedTuple):
    """How well the critic orders different responses to the same prompt.

    Attributes:
        accuracy: Of the pairs whose outcomes differ, the share in which the better response has the higher value.
            Each prompt has the same weight, and guessing gives 0.5.
        interval: The 95% Wilson interval of `accuracy`, which counts each prompt as one trial.
        prompts: How many prompts had such a pair.
    """

    accuracy: float
    interval: Interval
    prompts: int

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.accuracy:.0%} of pairs (95% interval {low:.0%} to {high:.0%}, from {self.prompts:,} prompts)"


@dataclass(frozen=True)
class Agreement:
    """How the values of some prefixes agree with their outcomes, each the mean over the prefix's continuations.

    Attributes:
        prefixes: How many there were.
        correlation: Pearson's r, or None if either side is constant.
        interval: Its 95% bootstrap interval.
        ceiling: The r that a perfect critic would show, given the noise that is left in the outcomes. None without
            several continuations of each prefix.
        true_correlation: `correlation / ceiling`, which estimates r with the true values. None without a ceiling.
        true_interval: Its 95% bootstrap interval.
        mean_error: The mean of value − outcome.
        mean_absolute_error: The mean of |value − outcome|.
        beats_constant: Whether the squared error is below that of the best constant.
        calibration: The prefixes in up to five bins, from low values to high.
        ranking: How well the values order prefixes of the same prompt. None if no prompt had two prefixes with
            different outcomes, as at the start, and for episodes of several turns.
    """

    prefixes: int
    correlation: float | None
    interval: Interval | None
    ceiling: float | None
    true_correlation: float | None
    true_interval: Interval | None
    mean_error: float
    mean_absolute_error: float
    beats_constant: bool
    calibration: tuple[CalibrationBin, ...]
    ranking: Ranking | None = None


@dataclass(frozen=True)
class CriticReport:
    """The result of `evaluate_critic`. Printed, it is a table.

    Attributes:
        target: What the outcomes are: the final `"score"`, or PPO's `"returns"`.
        continuations: How many were sampled from each prefix. None if the responses came with their scores.
        middle_tokens: The response tokens in a prefix of `middle`.
        start: After the prompt.
        middle: After half of the median response. None if no episode could be continued from there.
        end: After a response's last token.
    """

    target: Target
    continuations: int | None
    middle_tokens: int
    start: Agreement
    middle: Agreement | None
    end: Agreement

    @property
    def places(self) -> dict[str, Agreement]:
        """The places that were measured, by name."""
        return {name: place for name in ("start", "middle", "end") if (place := getattr(self, name))}

    @property
    def warning(self) -> str | None:
        """A sentence that names the places where the critic is no better than a constant, if there are any."""
        names = " and the ".join(name for name, place in self.places.items() if not place.beats_constant)
        return f"At the {names} of a response, this critic is no better than a constant." if names else None

    def table(self) -> list[list[str]]:
        """Return the figures as rows of cells, under a header."""
        rows = [["place", "prefixes", "correlation (95%)", "ceiling", "without noise", "mean error", "absolute error"]]
        for name, place in self.places.items():
            rows.append(
                [
                    f"{name} ({self.middle_tokens} tokens)" if name == "middle" else name,
                    str(place.prefixes),
                    _estimate(place.correlation, place.interval),
                    _estimate(place.ceiling),
                    _estimate(place.true_correlation, place.true_interval),
                    f"{place.mean_error:+.3f}",
                    f"{place.mean_absolute_error:.3f}",
                ]
            )
        return rows

    def calibration_table(self) -> list[list[str]]:
        """Return each place's bins as a row of `value → outcome` cells, under a header."""
        width = max(len(place.calibration) for place in self.places.values())
        rows = [["value → outcome", *(f"bin {number}" for number in range(1, width + 1))]]
        for name, place in self.places.items():
            cells = [f"{each.value:.3g} → {each.outcome:.3g}" for each in place.calibration]
            rows.append([name, *cells, *[""] * (width - len(cells))])
        return rows

    def __str__(self) -> str:
        rankings = "\n".join(
            f"At the {name}, the critic prefers the better of two responses to a prompt in {place.ranking}."
            for name, place in self.places.items()
            if place.ranking
        )
        parts = _aligned(self.table()), _aligned(self.calibration_table()), rankings, self.warning
        return "\n\n".join(filter(None, parts))


def _estimate(number: float | None, interval: Interval | None = None) -> str:
    return "-" if number is None else f"{number:.2f}" + (" ({:.2f} to {:.2f})".format(*interval) if interval else "")


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
