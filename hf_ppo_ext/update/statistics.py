"""The running statistics that carry over from one update to the next."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..algorithm.kl import adapt_kl_coef
from ..algorithm.statistics import ROUNDING, Moments
from ..config import PPOConfig
from ..distributed.ranks import Ranks
from ..rewards.scores import scale_scores
from ..types import Experience, Rollout, Scores

SCALE_HORIZON = 100  # the running scale of the advantages is a mean over about this many rollouts
MAX_SCALE_JUMP = 100  # one rollout counts with at most this many times the running variance, so an outlier soon fades


@dataclass
class RunStatistics:
    """What a run has seen so far, on all processes.

    Attributes:
        kl_coef: The weight of the KL penalty. With `kl_target` it adapts, and so differs from the config's.
        score_moments: The mean and variance of the training scores, for `normalize_scores`.
        advantage_power: The running mean square of the advantages of a solved head.
        scaled_rollouts: How many rollouts that mean is over.
        has_moved_policy: Whether any update gave the policy a reason to move. From then on a small KL may be real.
        has_seen_context: Whether the critic has trained on any `critic_context`.
    """

    args: PPOConfig
    ranks: Ranks
    kl_coef: float
    score_moments: Moments = field(default_factory=Moments)
    advantage_power: float = 0.0
    scaled_rollouts: int = 0
    has_moved_policy: bool = False
    has_seen_context: bool = False

    def add_scores(self, rollout: Rollout, scores: Scores) -> None:
        """Count the scores of the episodes that the policy trains on."""
        if self.args.normalize_scores:
            trained = scores.totals[rollout.trained[:, 0]]
            self.score_moments = self.score_moments.merge(Moments.of(trained, self.ranks.sum))

    def scaled(self, scores: Scores) -> Scores:
        """Return the scores after `normalize_scores` and `score_clip`."""
        return scale_scores(scores, self.score_moments if self.args.normalize_scores else None, self.args.score_clip)

    def on_running_scale(self, advantages: Tensor, returns: Tensor, mask: Tensor) -> Tensor:
        """Divide held-out advantages by their root mean square: this rollout's, or the run's if that is larger.

        Whitening each rollout by itself would make a rollout of near-equal returns as loud as a breakthrough. The
        advantages are not centred, since their values are already centred on the other episodes.
        """
        power, size = (Moments.of(each[mask].double().square(), self.ranks.sum).mean for each in (advantages, returns))
        if power <= ROUNDING**2 * size:
            return torch.zeros_like(advantages)
        self.scaled_rollouts = min(self.scaled_rollouts + 1, SCALE_HORIZON)
        counted = min(power, MAX_SCALE_JUMP * self.advantage_power) if self.advantage_power else power
        self.advantage_power += (counted - self.advantage_power) / self.scaled_rollouts
        return advantages * mask * max(power, self.advantage_power) ** -0.5

    def add_update(self, experience: Experience) -> None:
        """Take note of a finished update, and adapt the KL coefficient if there is a `kl_target`."""
        args, ranks, episodes = self.args, self.ranks, experience.rollout.episodes
        self.has_moved_policy |= bool(ranks.max(bool(experience.advantages.any())) or args.entropy_coef)
        self.has_seen_context |= bool(ranks.max(any(each.prompt.critic_ids is not None for each in episodes)))
        if args.kl_target is not None:
            kl = Moments.of(experience.old.kl.sum(dim=1), ranks.sum)
            self.kl_coef = adapt_kl_coef(self.kl_coef, kl.mean, args.kl_target, int(kl.size), args.kl_horizon)

    def state_dict(self) -> dict[str, Any]:
        flags = {"has_seen_context": self.has_seen_context, "has_moved_policy": self.has_moved_policy}
        scales = {"score_moments": list(self.score_moments), "advantages": [self.advantage_power, self.scaled_rollouts]}
        return {"kl_transform": {"coef": self.kl_coef}, **scales, **flags}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. An empty `state` starts afresh, at the config's `kl_coef`."""
        self.kl_coef = state["kl_transform"]["coef"] if state.get("kl_transform") else self.args.kl_coef
        self.score_moments = Moments(*state.get("score_moments", ()))
        self.advantage_power, self.scaled_rollouts = state.get("advantages", (0.0, 0))
        self.has_moved_policy = state.get("has_moved_policy", bool(state))
        self.has_seen_context = state.get("has_seen_context", False)
