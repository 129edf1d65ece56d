"""Warnings about a run that is going wrong. Each is given once."""

import warnings

import torch

from ..distributed.ranks import Ranks
from ..types import Rollout

MAX_SHARE_OUTSIDE = 0.01
MAX_SHARE_CUT_OFF = 0.9


class HealthChecks:
    def __init__(self) -> None:
        self.given: set[str] = set()

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self.given:
            self.given.add(kind)
            warnings.warn(message, stacklevel=1)

    def check_ratio(self, share_outside: float) -> None:
        """Warn if training disagrees with sampling before any optimizer step."""
        if share_outside > MAX_SHARE_OUTSIDE:
            self._warn(
                "ratio",
                f"The probability ratio of {share_outside:.1%} of the tokens is outside the clip range before the "
                "first optimizer step. Likely causes: noise or dropout that stays on in eval mode; a model whose "
                "cache, padding or positions change its output; routing that depends on the batch; weights that "
                "changed after sampling; or a model that is too sensitive for its dtype.",
            )

    def check_lengths(self, rollout: Rollout, limit: int, ranks: Ranks) -> None:
        """Warn if nearly all responses of an update are cut off."""
        own = sum(
            each.misses_eos and (len(each.response) >= limit or bool(each.transcript)) for each in rollout.episodes
        )
        cut_off, episodes = ranks.sum(torch.tensor([own, len(rollout)])).tolist()
        if cut_off >= MAX_SHARE_CUT_OFF * episodes and ranks.index == 0:
            self._warn(
                "lengths",
                f"{cut_off} of {episodes} responses were cut off at response_length={limit}, so their rewards judge "
                "unfinished text. Raise response_length, or set stop_token='none' if a fixed length is meant.",
            )
