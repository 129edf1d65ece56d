"""Fitting and measuring a run's critic between its updates."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..algorithm.advantages import generalized_advantages
from ..config_checks import MIN_FIT_EPISODES
from ..fitting.evaluation import CriticEvaluator
from ..fitting.examples import Example, scored_examples
from ..fitting.loop import fit
from ..fitting.sampling import OutcomeSampler
from ..fitting.settings import FitSettings
from ..reports import CriticFit, CriticReport, Target
from ..rewards.scores import ScoreScaler
from ..rollout.datasets import MAX_CHECKED_ROWS, each_row, is_stream
from ..rollout.randomness import Purpose
from ..types import Rollout, RolloutEvaluation, Scores
from .evaluator import RolloutEvaluator
from .held_out import HeldOutSampler

DEFAULT_EPISODES = 4096


@dataclass(frozen=True)
class CriticWork:
    """Joins `fitting/` to a run's sampler and rewards. Without a reward source, datasets hold scored responses.

    Attributes:
        rewards: Gives PPO's per-token rewards for a rollout, its scaled scores and its evaluation.
        state: The trainer's state, for reward functions.
    """

    held_out: HeldOutSampler
    evaluator: RolloutEvaluator
    rewards: Callable[[Rollout, Scores, RolloutEvaluation], Tensor]
    scaler: ScoreScaler
    state: Any

    @property
    def has_reward(self) -> bool:
        return bool(self.held_out.scorer.sources)

    def fit(self, dataset: Any, target: Target, settings: FitSettings) -> CriticFit:
        backend, key = self.held_out.backend, (Purpose.CRITIC_FIT, self.state.global_step)
        rng = np.random.default_rng([backend.args.seed, *key])
        sampler, episodes = self._sampler(target, key), settings.episodes or DEFAULT_EPISODES
        if settings.exploration_temperature is not None:
            self._check_exploration(sampler, target)
            examples = sampler.exploring_starts(dataset, episodes, rng, settings.exploration_temperature)
        elif self.has_reward:
            examples = sampler.examples(dataset, episodes, rng, branches=target == "score")
        elif settings.episodes is None:
            examples = self._scored(dataset, "the dataset", target)
        else:
            raise ValueError("There is no reward to score new episodes with. Remove `episodes`, or give a reward.")
        if len(examples) < MIN_FIT_EPISODES:
            raise ValueError(f"A fit needs at least {MIN_FIT_EPISODES} episodes, and the dataset gave {len(examples)}.")
        return fit(self.evaluator.networks, backend, examples, target, settings, rng)

    def check_held_out(self, dataset: Any) -> None:
        """Raise if `evaluate` would refuse a row."""
        if not self.has_reward:
            self._scored(dataset, "eval_dataset", "score")
        elif is_stream(dataset):
            self.held_out.collector.check(list(itertools.islice(each_row(dataset), MAX_CHECKED_ROWS)), "eval_dataset")

    def evaluate(self, dataset: Any, target: Target, prefixes: int, continuations: int) -> CriticReport:
        evaluator = CriticEvaluator(self.evaluator.networks, self.held_out.backend)
        if not self.has_reward:
            return evaluator.on_examples(self._scored(dataset, "eval_dataset", target))
        sampler = self._sampler(target, (Purpose.CRITIC_REPORT, 0))
        return evaluator.on_prompts(sampler, dataset, target, prefixes, continuations)

    def _check_exploration(self, sampler: OutcomeSampler, target: Target) -> None:
        needs = {
            "a reward, to score new episodes": self.has_reward,
            "target='score', since PPO scales its rewards on the policy's own episodes": target == "score",
            "episodes without tools, an environment or a rollout_func": sampler.can_branch,
            "a response_length of 2 or more": sampler.args.response_length > 1,
        }
        for need, is_met in needs.items():
            if not is_met:
                raise ValueError(f"exploration_temperature needs {need}. See to that, or remove it.")

    def _scored(self, dataset: Any, name: str, target: Target) -> list[Example]:
        if target != "score":
            raise ValueError("PPO's returns need a reward source. For scored responses, use target='score'.")
        encoder, stops = self.held_out.collector.encoder, self.held_out.collector.stops
        examples = scored_examples(dataset, name, encoder, stops.response_end(encoder.tokenizer))
        if not examples:
            raise ValueError(f"{name} has no rows.")
        return examples

    def _sampler(self, target: Target, key: tuple[Purpose, int]) -> OutcomeSampler:
        held_out, scaler = self.held_out, copy.copy(self.scaler)  # whose running moments stay training's
        args, backend = held_out.args, held_out.backend

        def targets(rollout: Rollout) -> Tensor:
            scores = held_out.scorer.score(rollout, self.state, backend)
            if target == "score":
                return scores.totals[:, None].expand_as(rollout.value_mask)
            scaler.observe(scores, backend.ranks.sum)
            scores = scaler.scale(scores)
            rewards = self.rewards(rollout, scores, self.evaluator.evaluate(rollout))
            returns = generalized_advantages(rewards, rollout.zeros(), rollout.value_mask, args.gamma, 1.0)
            return torch.where(rollout.value_mask, returns, scores.final[:, None])  # after a response that was cut off

        return OutcomeSampler(held_out.collector, targets, args, key)
