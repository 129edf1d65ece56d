"""One update, from a scored rollout to its metrics."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerState

from ..algorithm.advantages import at_last_token, discounted_returns
from ..algorithm.statistics import Moments, whiten
from ..backends.replicated import Backend
from ..config.stages import ReturnSettings
from ..modeling.critics import critic_metadata
from ..reporting.health import HealthChecks
from ..reporting.metrics import OUTSIDE, SKILL, MetricWindow, PhaseTimer, critic_metrics, rollout_metrics
from ..rewards.interruptions import charge_interruptions
from ..rewards.scores import refuse_huge_scores, scale_scores
from ..types import Experience, Rollout, RolloutEvaluation, Scores
from .calibration import Calibration, ValueHeadRule
from .objective import Hooks, Objective
from .old_outputs import RolloutEvaluator, check_per_token
from .optimizer_loop import OptimizerLoop
from .signal import is_only_rounding
from .terms import loss_terms


@dataclass
class Update:
    """Runs a PPO update on each rollout, and holds the running statistics that carry over between updates.

    Attributes:
        router_coef: The weight of a mixture of experts' balancing loss.
        score_moments: The running mean and variance of the training scores, for `normalize_scores`.
        window: The metrics of the updates since the last log line.
        has_moved_policy: Whether any update gave the policy a reason to move. From then on a small KL may be real.
        has_seen_context: Whether the critic has trained on any `critic_context`.
    """

    evaluator: RolloutEvaluator
    backend: Backend
    router_coef: float
    calibration: Calibration
    score_moments: Moments = field(default_factory=Moments)
    window: MetricWindow = field(default_factory=MetricWindow)
    timer: PhaseTimer = field(default_factory=PhaseTimer)
    health: HealthChecks = field(default_factory=HealthChecks)
    has_seen_context: bool = False
    has_moved_policy: bool = False

    def learn(
        self,
        rollout: Rollout,
        scores: Scores,
        hooks: Hooks,
        head: ValueHeadRule,
        loop: OptimizerLoop,
        state: TrainerState,
        overlap: Callable | None = None,
    ) -> dict[str, float]:
        """Evaluate the rollout, turn its scores into advantages, and optimise. Returns the update's metrics."""
        settings, ranks, rollout = loop.settings, self.backend.ranks, rollout.with_scores(scores)
        with self.timer("appraise"):
            old = self.evaluator.evaluate(rollout, settings, head.values_of)
            dtype = self.backend.compute_dtype(loop.networks.policy)
            if not self.has_moved_policy and is_only_rounding(rollout, scores, old, dtype, ranks):
                old, settings = replace(old, kl=rollout.zeros()), replace(settings, kl_loss_coef=0.0)
            rewards = self.rewards(
                rollout, self.observe(rollout, scores, settings), old, settings, hooks.compute_rewards
            )
            real_returns = discounted_returns(rewards, rollout.value_mask, self.backend.args.gamma)
            baseline = replace(old, values=head.baseline(rollout, old.values, real_returns))
            advantages, returns = hooks.compute_advantages(rollout, rewards, baseline)
            check_per_token({"compute_advantages": advantages, "compute_advantages (returns)": returns}, rollout, ranks)
            refuse_huge_scores(scores, returns, rollout, ranks)
            self.has_moved_policy |= bool(ranks.max(bool(advantages.any())) or settings.entropy_coef)
        experience = Experience(rollout, baseline, advantages, returns)

        def optimise() -> dict[str, float]:
            with self.timer("optimise"), head.training(experience, loop.weights_replaced):
                terms = loss_terms(settings, self.router_coef, loop.networks.policy, self.backend)
                return loop.run(Objective(experience, settings, hooks, terms, head.scale))

        metrics = optimise() if overlap is None else overlap(optimise)
        self._record_context(rollout)
        return self._report(replace(experience, old=old), scores, real_returns, metrics, state)

    def observe(self, rollout: Rollout, scores: Scores, settings: ReturnSettings) -> Scores:
        """Add the scores of the trained episodes to the running statistics, and return all scores scaled."""
        scores = charge_interruptions(rollout, scores, self.backend.ranks)
        if settings.normalize_scores:
            trained = scores.totals[rollout.trained[:, 0]]
            self.score_moments = self.score_moments.merge(Moments.of(trained, self.backend.ranks.sum))
        return self.scale(scores, settings)

    def scale(self, scores: Scores, settings: ReturnSettings) -> Scores:
        return scale_scores(scores, self.score_moments if settings.normalize_scores else None, settings.score_clip)

    def rewards(
        self, rollout: Rollout, scaled: Scores, old: RolloutEvaluation, settings: ReturnSettings, hook: Callable
    ) -> Tensor:
        """Return the per-token rewards that the `compute_rewards` hook gives, checked, and whitened if asked."""
        rewards, ranks = hook(rollout, scaled, old), self.backend.ranks
        check_per_token({"compute_rewards": rewards}, rollout, ranks)
        if settings.whiten_rewards:
            counted = rollout.value_mask & rollout.trained  # the critic also learns from the others, on the same scale
            rewards = whiten(rewards, rollout.value_mask, keep_mean=True, total=ranks.sum, counted=counted)
        return rewards + at_last_token(settings.gamma * old.last_values, rollout.policy_mask)

    def _record_context(self, rollout: Rollout) -> None:
        own = any(each.prompt.critic_ids is not None for each in rollout.episodes)
        self.has_seen_context |= bool(self.backend.ranks.max(own))
        critic_metadata(self.evaluator.networks.value_model)["needs_context"] = self.has_seen_context

    def _report(
        self, experience: Experience, scores: Scores, real_returns: Tensor, metrics: dict, state: TrainerState
    ) -> dict[str, float]:
        rollout, ranks, args = experience.rollout, self.backend.ranks, self.backend.args
        metrics |= rollout_metrics(experience, scores, self.evaluator.networks.processing_class.eos_token_id, ranks)
        has_signal = not Moments.of(scores.totals[scores.given], ranks.sum).is_constant
        metrics |= critic_metrics(experience, real_returns, has_signal, ranks)
        counts = [len(rollout), int(rollout.lengths.sum()), sum(len(sequence.tokens) for sequence in rollout.sequences)]
        episodes, response_tokens, tokens = ranks.sum(torch.tensor(counts)).tolist()
        state.episode += episodes
        state.num_input_tokens_seen += 0 if args.include_num_input_tokens_seen == "no" else tokens
        if self.evaluator.kl_transform is not None:
            self.evaluator.kl_transform.update(metrics["objective/kl"], episodes)
        self.health.check_ratio(metrics.get(OUTSIDE, 0))
        if args.stop_token != "none":
            self.health.check_lengths(rollout, args.response_length, ranks)
        self.health.check_tools(rollout, ranks)
        if ranks.index == 0:
            self.health.check_scores(None if has_signal or episodes == 1 else metrics.get("objective/scores"))
            self.health.check_critic(metrics.get(SKILL))
        self.timer.count(episodes, response_tokens)
        return metrics

    def finish(self, metrics: dict[str, float]) -> dict[str, float]:
        """Add the timings to the metrics of `learn`, and keep them for the next log line."""
        self.window.add(metrics := metrics | self.timer.drain())
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint keeps, as JSON values."""
        transform = self.evaluator.kl_transform
        state = {"kl_transform": transform and transform.state_dict(), "score_moments": list(self.score_moments)}
        flags = {"has_seen_context": self.has_seen_context, "has_moved_policy": self.has_moved_policy}
        return state | flags | {"calibration": self.calibration.state_dict(), "unlogged_metrics": self.window.history}

    def load_state_dict(self, state: dict[str, Any], kl_coef: float) -> None:
        """Restore what `state_dict` returned. An empty `state` starts afresh, at the config's `kl_coef`."""
        self.window.history = state.get("unlogged_metrics", {})
        if state:
            self.calibration.load_state_dict(state.get("calibration"))
        self.has_moved_policy = state.get("has_moved_policy", bool(state))
        self.has_seen_context = state.get("has_seen_context", False)
        if self.has_seen_context:
            critic_metadata(self.evaluator.networks.value_model)["needs_context"] = True
        self.score_moments = Moments(*state.get("score_moments", ()))
        if self.evaluator.kl_transform is not None:
            self.evaluator.kl_transform.load_state_dict(state.get("kl_transform") or {"coef": kl_coef})
