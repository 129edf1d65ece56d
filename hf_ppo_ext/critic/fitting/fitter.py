"""Fitting and measuring a run's critic while its policy stays as it is."""

import copy
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TrainerState

from ...algorithm.advantages import discounted_returns
from ...config.bounds import at_least
from ...config.checks import MIN_FIT_EPISODES
from ...data.datasets import MAX_CHECKED_ROWS, each_row, is_stream
from ...modeling.critics import returns_meaning
from ...modeling.parts import has_trainable_weights
from ...reports import CriticFit, CriticReport, Target
from ...run.build import Run
from ...run.rollouts import Rollouts
from ...types import Hooks, Rollout
from ...update.rewards import token_rewards
from ...utils.seeds import Purpose
from ...wrappers.wrapper import PolicyAndValueWrapper
from .evaluation import CriticEvaluator
from .examples import Example, scored_examples
from .learner import layers_above
from .loop import fit
from .sampling import OutcomeSampler
from .settings import DEFAULT_EPISODES, TARGET, FitSettings

PREFIXES, CONTINUATIONS = 200, 16
STEPS_BETWEEN_FITS = 2**24  # more updates than any run has, so that no two fits share a seed


@dataclass(frozen=True)
class CriticFitter:
    """Fits and measures the critic. Without a reward source, datasets hold scored responses.

    Attributes:
        state: The trainer's state, for reward functions.
        hooks: The trainer, whose `compute_rewards` the target `"returns"` needs.
    """

    run: Run
    state: TrainerState
    hooks: Hooks | None = None

    @property
    def networks(self) -> PolicyAndValueWrapper:
        return self.run.networks

    @property
    def rollouts(self) -> Rollouts:
        return self.run.rollouts

    @property
    def has_reward(self) -> bool:
        return bool(self.rollouts.scorer.sources)

    @property
    def _key(self) -> tuple[Purpose, int]:
        """The part of the seed that makes the next fit sample other episodes than earlier fits did."""
        earlier_fits = self.networks.critic.metadata.fits
        return Purpose.CRITIC_FIT, self.state.global_step + earlier_fits * STEPS_BETWEEN_FITS

    def fit(self, dataset: Any, settings: FitSettings) -> CriticFit:
        critic, backend, step = self.networks.value_model, self.rollouts.backend, self.state.global_step
        if not has_trainable_weights(critic):
            raise ValueError("The critic has no trainable weights. Call requires_grad_(True) on it.")
        if settings.layer_decay != 1 and not any(layers_above(critic).values()):
            raise ValueError("layer_decay needs a critic with transformer layers of its own. Remove it.")
        target: Target = settings.target or ("returns" if step == 0 and self.has_reward else "score")
        rng = np.random.default_rng([backend.args.seed, *self._key])
        try:
            examples = self._examples(dataset, target, settings, rng)
        finally:
            self.rollouts.world.close()
        examples = [each for each in examples if not math.isnan(each.targets[-1])]
        if len(examples) < MIN_FIT_EPISODES:
            raise ValueError(
                f"A fit needs at least {MIN_FIT_EPISODES} episodes, and the dataset gave {len(examples)} with a score."
            )
        result = fit(self.networks, self.run.solver, examples, target, settings, rng)
        metadata = self.networks.critic.metadata
        metadata.value_meaning = "score" if target == "score" else returns_meaning(backend.args.kl_coef)
        metadata.needs_context = any(each.has_context for each in examples)
        if any(each.sequence.images for each in examples):
            metadata.trained_on_images = True
        metadata.fits += 1
        return result

    def check_held_out(self, dataset: Any) -> None:
        """Raise now if `evaluate` would reject a row. `load_parts` has checked any prompts but a stream's."""
        if not self.has_reward:
            self._scored(dataset, "eval_dataset", "score", use_context=True)
        elif is_stream(dataset):
            self.rollouts.check(list(itertools.islice(each_row(dataset), MAX_CHECKED_ROWS)), "eval_dataset")

    def evaluate(
        self, dataset: Any, target: Target | None = None, prefixes: int = PREFIXES, continuations: int = CONTINUATIONS
    ) -> CriticReport:
        for name, count in (("prefixes", prefixes), ("continuations", continuations)):
            at_least(2).check(name, count)
        TARGET.check("target", target)
        evaluator = CriticEvaluator(self.networks, self.rollouts.backend)
        use_context = self.networks.critic.metadata.needs_context is not False
        if not self.has_reward:
            return evaluator.on_examples(self._scored(dataset, "eval_dataset", target or "score", use_context))
        target = target or ("score" if self.networks.critic.metadata.value_meaning == "score" else "returns")
        sampler = self.outcome_sampler(target, (Purpose.CRITIC_REPORT, 0), use_context)
        try:
            return evaluator.on_prompts(sampler, dataset, target, prefixes, continuations)
        finally:
            self.rollouts.world.close()

    def outcome_sampler(self, target: Target, key: tuple[Purpose, int], use_context: bool = True) -> OutcomeSampler:
        statistics, args = copy.copy(self.run.statistics), self.run.args  # a copy, so that training's statistics stay

        def targets(rollout: Rollout) -> Tensor:
            scores = self.rollouts.score(rollout, self.state)
            outcomes, rollout = scores.totals[:, None].expand_as(rollout.value_mask), rollout.with_scores(scores)
            if target == "returns":
                assert self.hooks is not None
                old = self.run.evaluator.evaluate(rollout, statistics.kl_coef)
                rewards = token_rewards(rollout, scores, old, statistics, self.hooks)
                returns = discounted_returns(rewards, rollout.value_mask, args.gamma)
                after_cut_off = statistics.scaled(scores).final
                outcomes = torch.where(rollout.value_mask, returns, after_cut_off[:, None])
            return torch.where(rollout.scored, outcomes, torch.nan)

        return OutcomeSampler(self.rollouts, targets, key, use_context)

    def _examples(self, dataset: Any, target: Target, settings: FitSettings, rng: np.random.Generator) -> list[Example]:
        sampler = self.outcome_sampler(target, self._key, settings.use_context)
        episodes = settings.episodes or DEFAULT_EPISODES
        if settings.exploration_temperature is not None:
            needs = {
                "a reward, to score new episodes": self.has_reward,
                "target='score', since PPO scales its rewards on the policy's own episodes": target == "score",
                "episodes without tools, an environment or a rollout_func": self.rollouts.source.can_branch,
                "a response_length of 2 or more": self.rollouts.args.response_length > 1,
            }
            if unmet := [need for need, is_met in needs.items() if not is_met]:
                raise ValueError(f"exploration_temperature needs {unmet[0]}. See to that, or remove it.")
            return sampler.exploring_starts(dataset, episodes, rng, settings.exploration_temperature)
        if self.has_reward:
            return sampler.examples(dataset, episodes, rng, branches=target == "score")
        if settings.episodes is not None:
            raise ValueError("There is no reward to score new episodes with. Remove `episodes`, or give a reward.")
        return self._scored(dataset, "the dataset", target, settings.use_context)

    def _scored(self, dataset: Any, name: str, target: Target, use_context: bool) -> list[Example]:
        if target != "score":
            raise ValueError("PPO's returns need a reward source. For scored responses, use target='score'.")
        encoder = self.rollouts.encoder
        end = self.rollouts.stops.response_end(encoder.tokenizer)
        if not (examples := scored_examples(dataset, name, encoder, end, use_context)):
            raise ValueError(f"{name} has no rows.")
        return examples


def choose_eval_set(asked: Any, own: Any) -> Any:
    """Return the dataset for `evaluate_critic`: `asked`, or the trainer's `own` set of that name, or its first."""
    names = list(own) if isinstance(own, dict) else []
    if isinstance(asked, str) and asked not in names:
        raise ValueError(f"There is no eval set {asked!r}. Pass a dataset, or one of the names {names}.")
    dataset = own[asked] if isinstance(asked, str) else own if asked is None else asked
    if dataset is None:
        raise ValueError("evaluate_critic needs held-out prompts. Pass an eval_dataset.")
    return next(iter(dataset.values())) if isinstance(dataset, dict) else dataset
