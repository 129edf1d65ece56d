"""Scores: what reward sources return, checked, and what is done to them before they become rewards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..algorithm.statistics import WHITENING_EPSILON, Moments, Total
from ..rollout.episodes import Episodes, quote


@dataclass
class Scores:
    final: Tensor  # [episodes], earned at the end
    per_token: Tensor  # [episodes, slots]
    given: Tensor  # [episodes], False where the source abstained
    logged: dict[str, list[float]] = field(default_factory=dict)  # samples of further metrics, by name

    @property
    def totals(self) -> Tensor:
        return self.final + self.per_token.sum(dim=1)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def _fault(numbers: Sequence[Any], expected: int) -> str | None:
    if not all(isinstance(number, Real) for number in numbers):
        return "Return a number, a list of numbers, or None"
    if not all(abs(number) <= torch.finfo(torch.float32).max for number in numbers):
        return "Rewards must be finite. Return None to abstain"
    if len(numbers) != expected:
        return f"Per-token rewards need one number for each of the {expected} tokens"
    return None


def check_scores(output: Any, episodes: Episodes, source: str) -> Scores:
    """Check that `output` has, for each episode, a finite number, one for each response token, or None."""
    output = list(output) if isinstance(output, Tensor) and output.ndim else _plain(output)
    if not isinstance(output, list | tuple) or len(output) != len(episodes):
        got = f"{len(output)} rewards" if isinstance(output, list | tuple) else quote(output)
        first = f" The first prompt is {quote(episodes[0].prompt.content)}." if len(episodes) else ""
        raise ValueError(f"{source} gave {got} for {len(episodes)} prompts. Return a list with one each.{first}")
    scores = Scores(torch.zeros(len(episodes)), episodes.zeros(), torch.ones(len(episodes), dtype=torch.bool))
    for row, (given, episode) in enumerate(zip(output, episodes, strict=True)):
        reward: Any = given.item() if isinstance(given, Tensor) and given.numel() == 1 else _plain(given)
        if reward is None:
            scores.given[row] = False
            continue
        per_token = isinstance(reward, list | tuple)
        numbers = list(map(_plain, reward)) if per_token else [reward]
        if fault := _fault(numbers, len(episode.response) if per_token else 1):
            raise ValueError(f"{source} gave {quote(reward)} for the prompt {quote(episode.prompt.content)}. {fault}.")
        if per_token:
            scores.per_token[row, : len(numbers)] = torch.tensor(numbers)
        else:
            scores.final[row] = float(reward)
    return scores


class ScoreScaler:
    """Running normalisation, then clipping, of each episode's total score."""

    def __init__(self, normalize: bool, clip: float | None) -> None:
        self.normalize, self.clip = normalize, clip
        self.moments = Moments()

    def observe(self, scores: Scores, total: Total) -> None:
        if self.normalize:
            self.moments = self.moments.merge(Moments.of(scores.totals, total))

    def scale(self, scores: Scores) -> tuple[Tensor, Tensor]:
        """The final and per-token scores. A shift or a clip of the total goes into the final one."""
        if not self.normalize and self.clip is None:
            return scores.final, scores.per_token
        variance = self.moments.variance
        deviation = math.sqrt(variance + WHITENING_EPSILON) if variance > 0 else 1.0
        totals, per_token = (scores.totals - self.moments.mean) / deviation, scores.per_token / deviation
        if self.clip is not None:
            totals = totals.clamp(-self.clip, self.clip)
        return totals - per_token.sum(dim=1), per_token
