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
from ...config.stages import ReturnSettings
from ...data.datasets import MAX_CHECKED_ROWS, each_row, is_stream
from ...modeling.critics import critic_metadata, recorded, returns_meaning, value_meaning
from ...modeling.parts import has_trainable_weights
from ...reports import CriticFit, CriticReport, Target
from ...run.rollouts import Rollouts
from ...types import Rollout
from ...update.update import Update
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
        compute_rewards: The trainer's hook, which the target `"returns"` needs.
    """

    networks: PolicyAndValueWrapper
    rollouts: Rollouts
    update: Update
    state: TrainerState
    compute_rewards: Any = None

    @property
    def has_reward(self) -> bool:
        return bool(self.rollouts.scorer.sources)

    @property
    def _key(self) -> tuple[Purpose, int]:
        """What sets the random numbers of the next fit apart from those of the critic's earlier fits."""
        earlier_fits = recorded(self.networks.value_model, "fits") or 0
        return Purpose.CRITIC_FIT, self.state.global_step + earlier_fits * STEPS_BETWEEN_FITS

    def fit(self, dataset: Any, settings: FitSettings) -> CriticFit:
        critic, backend, step = self.networks.value_model, self.rollouts.backend, self.state.global_step
        if not has_trainable_weights(critic):
            raise ValueError("The critic has no trainable weights. Call requires_grad_(True) on it.")
        if settings.layer_decay != 1 and (self.networks.shares_backbone or not any(layers_above(critic).values())):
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
        result = fit(self.networks, self.update.calibration, examples, target, settings, rng)
        critic_metadata(critic)["value_meaning"] = (
            "score" if target == "score" else returns_meaning(backend.args.kl_coef)
        )
        critic_metadata(critic)["fits"] = (recorded(critic, "fits") or 0) + 1
        critic_metadata(critic)["needs_context"] = any(each.has_context for each in examples)
        return result

    def check_held_out(self, dataset: Any) -> None:
        """Raise now if `evaluate` would reject a row. `build_run` has checked the prompts, unless they are a stream."""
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
        use_context = recorded(self.networks.value_model, "needs_context") is not False
        if not self.has_reward:
            return evaluator.on_examples(self._scored(dataset, "eval_dataset", target or "score", use_context))
        target = target or ("score" if value_meaning(self.networks.value_model) == "score" else "returns")
        sampler = self.outcome_sampler(target, (Purpose.CRITIC_REPORT, 0), use_context)
        try:
            return evaluator.on_prompts(sampler, dataset, target, prefixes, continuations)
        finally:
            self.rollouts.world.close()

    def outcome_sampler(self, target: Target, key: tuple[Purpose, int], use_context: bool = True) -> OutcomeSampler:
        update, args = copy.copy(self.update), self.rollouts.args  # a copy, so that training's statistics stay

        def targets(rollout: Rollout) -> Tensor:
            scores, settings = self.rollouts.score(rollout, self.state), ReturnSettings.of(args)
            outcomes, rollout = scores.totals[:, None].expand_as(rollout.value_mask), rollout.with_scores(scores)
            if target == "returns":
                scores, old = update.observe(rollout, scores, settings), update.evaluator.evaluate(rollout, settings)
                rewards = update.rewards(rollout, scores, old, settings, self.compute_rewards)
                returns = discounted_returns(rewards, rollout.value_mask, args.gamma)
                outcomes = torch.where(rollout.value_mask, returns, scores.final[:, None])  # after a cut-off response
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
