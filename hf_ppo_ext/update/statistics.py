"""The running statistics that carry over from one update to the next."""

from dataclasses import dataclass, field
from typing import Any

from ..algorithm.kl import adapt_kl_coef
from ..algorithm.statistics import Moments
from ..config import PPOConfig
from ..distributed.ranks import Ranks
from ..rewards.scores import scale_scores
from ..types import Experience, Rollout, Scores


@dataclass
class RunStatistics:
    """What a run has seen so far, on all processes.

    Attributes:
        kl_coef: The weight of the KL penalty. With `kl_target` it adapts, and so differs from the config's.
        score_moments: The mean and variance of the training scores, for `normalize_scores`.
        has_moved_policy: Whether any update gave the policy a reason to move. From then on a small KL may be real.
        has_seen_context: Whether the critic has trained on any `critic_context`.
    """

    args: PPOConfig
    ranks: Ranks
    kl_coef: float
    score_moments: Moments = field(default_factory=Moments)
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
        return {"kl_transform": {"coef": self.kl_coef}, "score_moments": list(self.score_moments), **flags}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. An empty `state` starts afresh, at the config's `kl_coef`."""
        self.kl_coef = state["kl_transform"]["coef"] if state.get("kl_transform") else self.args.kl_coef
        self.score_moments = Moments(*state.get("score_moments", ()))
        self.has_moved_policy = state.get("has_moved_policy", bool(state))
        self.has_seen_context = state.get("has_seen_context", False)
