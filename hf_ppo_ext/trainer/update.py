"""One PPO update, from sampling to the log. Start reading at `_ppo_update`."""

from collections.abc import Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from accelerate.utils.memory import clear_device_cache
from torch import Tensor

from ..algorithm.advantages import discounted_returns
from ..distributed.accelerators import accumulate_over
from ..rewards.scores import refuse_huge_scores
from ..types import Experience, Rollout, RolloutEvaluation, Row, Scores
from ..update.minibatches import MinibatchGradients, mean_over_steps
from ..update.objective import Objective, is_default_value_loss
from ..update.old_outputs import check_per_token
from ..update.rewards import token_rewards
from ..update.signal import without_rounding_kl
from ..update.terms import loss_terms
from ..utils.seeds import Purpose
from .checkpoints import WithCheckpoints
from .schedules import refuse_spent_schedule

Metrics = dict[str, float]


class WithUpdate(WithCheckpoints):
    """Runs the update that both loops call. `PPOTrainer` has the four `compute_*` hooks that the stages call."""

    _has_solved_head = False  # whether this update has solved for the critic's head
    _checked_value_loss: tuple[Any, bool] = (None, True)  # an overridden hook, and whether it gives the default loss

    def _ppo_update(self, given: tuple[Rollout, Scores] | None) -> Metrics:
        """Run one update, and leave the gradient of its last optimizer step in place for the loop to apply.

        `given` is a scored rollout from `step()`, or one that was collected during the update before.
        """
        rollout = given[0] if given else self._sample_rollout()
        scores = given[1] if given else self._score_rollout(rollout)
        rollout = rollout.with_scores(scores)
        with self._run.timer("appraise"):
            old = self._compute_old_outputs(rollout, scores)
            rewards = self._compute_token_rewards(rollout, scores, old)
            old, start_values = self._solve_critic_head(rollout, rewards, old)
            experience = self._estimate_advantages(rollout, scores, rewards, old, start_values)
        losses = self._optimise(experience)
        self._advance_run(experience)
        step = self.state.global_step + 1
        return self._run.reporter.report(
            experience, scores, rewards, losses, step=step, is_solved=self._has_solved_head
        )

    def _guarded_update(self, given: tuple[Rollout, Scores] | None = None) -> Metrics:
        """Get ready for an update, run it, and leave no gradient behind if it fails."""
        refuse_spent_schedule(self.lr_scheduler)
        self._drop_fitted_critic()
        self._follow_settings()
        self._trl.patches.close()
        self._averaging.switch(training=True)
        self._storage.networks_changed()
        self._run.reporter.movement.check(self.model.policy, self._run.backend)
        self._resumed_from, step = None, self.state.global_step
        if given is None:
            self._run.rollouts.begin_update(step)
            given = self._run.ahead.take(self._training_rows(step) if self._run.ahead.needs_rows else None)
        with ExitStack() as undo:
            accumulate_over(undo, self.accelerator, 1)  # the update accumulates its gradients itself
            try:
                metrics = self._ppo_update(given)
            except BaseException:
                self.model.zero_grad()
                raise
        if self.args.torch_empty_cache_steps and step % self.args.torch_empty_cache_steps == 0:
            clear_device_cache()
        return metrics

    # The stages, in order

    def _training_rows(self, step: int) -> list[Row]:
        """Return this process's rows for the update that follows `step` updates. Call it once for each, in order."""
        if self._trl.assigned_loader is not None:
            return self._trl.draw(self._trl.assigned_loader, step)
        feed = self._run.feed
        if feed.dataset is not self.train_dataset:
            self._run.check_training_rows(self.train_dataset)
            feed.begin(self.train_dataset, self.get_train_dataloader(), step)
        return feed.draw()

    def _sample_rollout(self) -> Rollout:
        rollouts, rows = self._run.rollouts, self._training_rows(self.state.global_step)
        with self._run.timer("sample"):
            return rollouts.source.collect(rollouts.training_request(rows))

    def _score_rollout(self, rollout: Rollout) -> Scores:
        with self._run.timer("score"):
            return self._run.rollouts.score(rollout, self.state)

    def _compute_old_outputs(self, rollout: Rollout, scores: Scores) -> RolloutEvaluation:
        """Return the log-probabilities, the KL and the values from before this update."""
        run = self._run
        old = run.evaluator.evaluate(rollout, run.statistics.kl_coef, for_solver=run.solves_head)
        if run.statistics.has_moved_policy:
            return old
        return without_rounding_kl(
            old, rollout, scores, run.backend.compute_dtype(self.model.policy), run.backend.ranks
        )

    def _compute_token_rewards(self, rollout: Rollout, scores: Scores, old: RolloutEvaluation) -> Tensor:
        return token_rewards(rollout, scores, old, self._run.statistics, hooks=self)

    def _solve_critic_head(
        self, rollout: Rollout, rewards: Tensor, old: RolloutEvaluation
    ) -> tuple[RolloutEvaluation, Tensor]:
        """Solve for a new head. Returns `old` with values that no episode's own return has shaped, and the head's."""
        run, returns = self._run, discounted_returns(rewards, rollout.value_mask, self.args.gamma)
        self._has_solved_head = run.solves_head and self._keeps_default_value_loss(rollout, returns)
        if not self._has_solved_head:
            return replace(old, states=()), old.values
        rows = zip(rollout.episodes, returns, rollout.value_mask, strict=True)
        targets = [own[mask] if episode.is_scored else None for episode, own, mask in rows]
        held_out, from_head = run.solver.fit(rollout.critic_sequences, old.states, targets)
        self._averaging.restart([self.model.critic.head.weight])
        values, start_values = (rollout.scatter(each, rollout.value_mask) for each in (held_out, from_head))
        return replace(old, values=values, states=()), start_values

    def _keeps_default_value_loss(self, rollout: Rollout, returns: Tensor) -> bool:
        """Tell whether `compute_value_loss` is ours, or an override that gives the same loss. That is tried once."""
        if not self._overrides_value_loss:
            return True
        if self._checked_value_loss[0] != self.compute_value_loss:
            is_default = is_default_value_loss(self, rollout, returns, self.args)
            self._checked_value_loss = self.compute_value_loss, all(self._run.backend.ranks.gather(is_default))
        return self._checked_value_loss[1]

    def _estimate_advantages(
        self, rollout: Rollout, scores: Scores, rewards: Tensor, old: RolloutEvaluation, start_values: Tensor
    ) -> Experience:
        ranks = self._run.backend.ranks
        advantages, returns = self.compute_advantages(rollout, rewards, old)
        check_per_token({"compute_advantages": advantages, "compute_advantages (returns)": returns}, rollout, ranks)
        refuse_huge_scores(scores, returns, rollout, ranks)
        return Experience(rollout, old, advantages, returns, start_values)

    def _optimise(self, experience: Experience) -> Metrics:
        """Run the epochs. With `max_staleness=1`, collect the next rollout meanwhile."""
        next_step = self.state.global_step + 1
        if not self.args.max_staleness or next_step >= self.state.max_steps:
            return self._run_epochs(experience)
        next_rows = partial(self._training_rows, next_step)
        return self._run.ahead.collect_during(partial(self._run_epochs, experience), next_rows, self.state)

    def _run_epochs(self, experience: Experience) -> Metrics:
        """Take one optimizer step for each minibatch of each epoch, except the last. Returns the mean losses."""
        run, args, step, critic = self._run, self.args, self.state.global_step, self.model.critic
        steps: list[Metrics] = []
        holds_head = self._has_solved_head and critic.is_trained
        with run.timer("optimise"), critic.head_held() if holds_head else nullcontext():
            objective = self._objective(experience, run.solver.spread if holds_head else 1.0)
            with MinibatchGradients(self.model, self.model_wrapped, run.backend, objective) as gradients:
                for_critic, for_both = self._minibatches(gradients)
                # The critic's extra epochs come first, so that the last step, which the loop takes, trains both.
                for minibatch in for_critic:
                    with run.backend.policy_held():
                        gradients.accumulate(minibatch, critic_alone=True)
                        self._optimizer_step()
                for minibatch in for_both:
                    if steps:
                        self._optimizer_step()
                    steps.append(gradients.accumulate(minibatch, critic_alone=step < args.value_warmup_steps))
                    if args.max_approx_kl and steps[-1].get("policy/approxkl_avg", 0) > args.max_approx_kl:
                        break
        return mean_over_steps(steps)

    def _objective(self, experience: Experience, value_scale: float) -> Objective:
        terms = loss_terms(self.args, experience.old, self._run.router_coef, self.model.policy, self._run.backend)
        return Objective(experience, self.args, self, terms, value_scale)

    def _minibatches(self, gradients: MinibatchGradients) -> tuple[Iterable[Tensor], Iterable[Tensor]]:
        """Return the minibatches that train the critic alone, and those that train both networks."""
        args, step = self.args, self.state.global_step
        for_critic = gradients.minibatches(args.extra_value_epochs, (Purpose.VALUE_MINIBATCHES, step))
        return for_critic, gradients.minibatches(args.num_ppo_epochs, (Purpose.MINIBATCHES, step))

    def _advance_run(self, experience: Experience) -> None:
        """Count the update's episodes and tokens, adapt the KL coefficient, and move on to the next update's seeds."""
        run, rollout, ranks = self._run, experience.rollout, self._run.backend.ranks
        self.state.episode += ranks.count(len(rollout))
        if self.args.include_num_input_tokens_seen != "no":
            self.state.num_input_tokens_seen += ranks.count(sum(len(each.tokens) for each in rollout.sequences))
        run.statistics.add_update(experience)
        self.model.critic.metadata.needs_context = run.statistics.has_seen_context
        run.rollouts.begin_update(self.state.global_step + 1)
