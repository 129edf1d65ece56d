"""Warnings about a run that is going wrong. Each warning is given once."""

import warnings
from collections import Counter, deque
from statistics import median

import torch

from ..distributed.ranks import Ranks
from ..types import Rollout
from ..utils.secrets import redact
from ..utils.text import quote

MAX_SHARE_OUTSIDE = 0.01
MAX_SHARE_CUT_OFF = 0.9
MAX_SHARE_FAILED, MIN_CALLS = 0.9, 4
CONSTANT_UPDATES = 5
BOUNDS_SLACK = 1e-4  # for rounding, as a share of the range
CRITIC_UPDATES = 20  # the critic is judged on the later half of this many updates


class HealthChecks:
    def __init__(self) -> None:
        self.given: set[str] = set()
        self._constant_updates = 0
        self._skills: deque[float] = deque(maxlen=CRITIC_UPDATES)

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
            each.transcript.ending == "response_length"
            if each.transcript
            else each.misses_eos and len(each.response) >= limit
            for each in rollout.episodes
        )
        cut_off, episodes = ranks.sum(torch.tensor([own, len(rollout)])).tolist()
        if cut_off >= MAX_SHARE_CUT_OFF * episodes and ranks.index == 0:
            self._warn(
                "lengths",
                f"{cut_off} of {episodes} responses were cut off at response_length={limit}, so their rewards judge "
                "unfinished text. Raise response_length, or set stop_token='none' if a fixed length is meant.",
            )

    def check_tools(self, rollout: Rollout, ranks: Ranks) -> None:
        """Warn if nearly all tool calls of an update fail. Otherwise only the model would see the errors."""
        own = [(each.transcript.calls, each.transcript.errors) for each in rollout.episodes if each.transcript]
        if not ranks.max(len(own)):
            return
        episodes = [episode for process in ranks.gather(own) for episode in process]
        calls, errors = sum(count for count, _ in episodes), Counter(text for _, texts in episodes for text in texts)
        if calls >= MIN_CALLS and errors.total() >= MAX_SHARE_FAILED * calls and ranks.index == 0:
            [(commonest, count)] = errors.most_common(1)
            self._warn(
                "tools",
                f"{errors.total()} of {calls} tool calls failed, {count} of them with {quote(redact(commonest))}. "
                "Check the tools, and that the model can write their calls.",
            )

    def check_bounds(self, returns: torch.Tensor, bounds: list[float], ranks: Ranks) -> None:
        """Warn if returns lie outside `value_bounds`, where the clipped values cannot follow them."""
        lowest, highest = (
            -ranks.max(max([-bounds[0], *(-returns).tolist()])),
            ranks.max(max([bounds[1], *returns.tolist()])),
        )
        slack = BOUNDS_SLACK * (bounds[1] - bounds[0])
        if (lowest < bounds[0] - slack or highest > bounds[1] + slack) and ranks.index == 0:
            self._warn(
                "bounds",
                f"Returns reach from {lowest:.4g} to {highest:.4g}, which is outside value_bounds={bounds}. Values are "
                "clipped to those bounds, so the advantages are distorted. Widen value_bounds, or remove it.",
            )

    def check_scores(self, common_score: float | None) -> None:
        """Warn after several updates in a row with all scores equal. `common_score` is None if the scores differed."""
        self._constant_updates = 0 if common_score is None else self._constant_updates + 1
        if self._constant_updates >= CONSTANT_UPDATES:
            self._warn(
                "scores",
                f"For {CONSTANT_UPDATES} updates all episodes have had the same score, now {common_score:.4g}, so the "
                "reward teaches nothing. If the task is not solved, read the sampled completions, and check the reward "
                "or raise temperature or response_length.",
            )

    def check_critic(self, skill: float | None) -> None:
        """Warn if the critic has had time to learn, and its squared error is still no lower than a constant's."""
        self._skills.extend([] if skill is None else [skill])
        if len(self._skills) == CRITIC_UPDATES and (recent := median([*self._skills][CRITIC_UPDATES // 2 :])) <= 0:
            self._warn(
                "critic",
                f"The critic is no better than a constant: its squared error is {1 - recent:.3g} times as large. "
                "If val/mean_value lags val/mean_return, raise value_learning_rate, and if it jumps about, lower it. "
                "If they agree, the reward is hard to foresee: try larger rollouts, or a critic_context.",
            )
