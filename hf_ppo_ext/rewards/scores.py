"""Checking what reward sources return, and normalising and clipping those scores."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..algorithm.statistics import WHITENING_EPSILON, Moments
from ..distributed.ranks import Ranks
from ..types import Rollout, Scores
from ..utils.text import quote

MAX_RETURN = 1e15  # the value loss and Adam square a score, in fp32


def _to_python(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def _fault(numbers: Sequence[Any], expected: int) -> str | None:
    if not all(isinstance(number, Real) for number in numbers):
        return "Return a number, a list of numbers, or None"
    if not all(abs(number) <= torch.finfo(torch.float32).max for number in numbers):
        return "Rewards must be finite. Return None to abstain"
    if len(numbers) != expected:
        return f"Per-token rewards need one number for each of the {expected} tokens"
    return None


def check_scores(output: Any, rollout: Rollout, source: str) -> Scores:
    """Check that `output` has, for each episode, a finite number, one for each response token, or None."""
    output = list(output) if isinstance(output, Tensor) and output.ndim else _to_python(output)
    if not isinstance(output, list | tuple) or len(output) != len(rollout):
        got = f"{len(output)} rewards" if isinstance(output, list | tuple) else quote(output)
        first = f" The first prompt is {quote(rollout.episodes[0].prompt.content)}." if len(rollout) else ""
        raise ValueError(f"{source} gave {got} for {len(rollout)} prompts. Return a list with one each.{first}")
    scores = Scores(torch.zeros(len(rollout)), rollout.zeros(), torch.ones(len(rollout), dtype=torch.bool))
    for row, (given, episode) in enumerate(zip(output, rollout.episodes, strict=True)):
        reward: Any = given.item() if isinstance(given, Tensor) and given.numel() == 1 else _to_python(given)
        if reward is None:
            scores.given[row] = False
            continue
        per_token = isinstance(reward, list | tuple)
        numbers = list(map(_to_python, reward)) if per_token else [reward]
        if fault := _fault(numbers, len(episode.response) if per_token else 1):
            raise ValueError(f"{source} gave {quote(reward)} for the prompt {quote(episode.prompt.content)}. {fault}.")
        if per_token:
            scores.per_token[row, : len(numbers)] = torch.tensor(numbers)
        else:
            scores.final[row] = float(reward)
    return scores


def refuse_huge_scores(scores: Scores, returns: Tensor, rollout: Rollout, ranks: Ranks) -> None:
    """Raise on all processes if a score is so large that its `returns` would overflow the value loss."""
    with ranks.together():
        sizes = scores.final.abs() + scores.per_token.abs().sum(dim=1)
        if (returns.abs() > MAX_RETURN).any() and sizes.max() > MAX_RETURN:
            row = int(sizes.argmax())
            largest = max(scores.by_source, key=lambda name: abs(scores.by_source[name][row]), default=None)
            raise ValueError(
                f"{f'The reward source {largest}' if largest else '`scores`'} gave a reward of size {sizes[row]:.3g} "
                f"for the prompt {quote(rollout.episodes[row].prompt.content)}, which would overflow the critic's "
                "loss. Scale it down, or set score_clip or normalize_scores."
            )


def scale_scores(scores: Scores, moments: Moments | None, clip: float | None) -> Scores:
    """Standardise each episode's total by `moments`, and then clip it. A shift or a clip goes into the final score."""
    if moments is None and clip is None:
        return scores
    moments = moments or Moments()
    deviation = math.sqrt(moments.variance + WHITENING_EPSILON) if moments.variance > 0 else 1.0
    totals, per_token = (scores.totals - moments.mean) / deviation, scores.per_token / deviation
    totals = totals if clip is None else totals.clamp(-clip, clip)
    return replace(scores, final=totals - per_token.sum(dim=1), per_token=per_token)
