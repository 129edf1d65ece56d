"""Counting as GRPO does: one step of Trainer's loop is one optimizer step, and a rollout lasts for several of them.

The first step of a rollout runs the main trainer's update with a single minibatch. Each later step takes the next
minibatch. So schedules, logs, callbacks and checkpoints count as they do in trl, and nothing has to be converted.
"""

import json
import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from ..data.datasets import count_rows, is_stream, rollouts_per_epoch, training_loader
from ..reporting.metrics import DEVIATION, OUTSIDE
from ..saving.folders import SETTINGS_FILE
from ..trainer import ppo
from ..trainer.update import Metrics
from ..types import Experience, Rollout, RolloutEvaluation, Row, Scores
from ..update.minibatches import MinibatchGradients
from ..utils.seeds import Purpose
from .config import PPOConfig


class _GRPOShuffle:
    """Gives trl's order of the rows: one generator draws a permutation for each epoch in turn."""

    def __init__(self) -> None:
        self.generator, self.drawn = torch.Generator(), math.inf

    def __call__(self, num_rows: int, seed: int, epoch: int) -> np.ndarray:
        if epoch < self.drawn:
            self.generator.manual_seed(seed)
            self.drawn = 0
        while self.drawn <= epoch:
            order = torch.randperm(num_rows, generator=self.generator)
            self.drawn += 1
        return order.numpy()


class WithOptimizerSteps(ppo.PPOTrainer):
    """Spreads each update over as many of Trainer's steps as it has optimizer steps."""

    args: PPOConfig
    _experience: Experience | None = None  # of the rollout that has steps left

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        """Run the whole job. The arguments are those of `hf_ppo_ext.PPOTrainer.train`."""
        try:
            return super().train(*arguments, **keywords)
        finally:
            self._experience = None

    def set_initial_training_values(self, args: Any, dataloader: DataLoader) -> tuple[int, ...]:
        """Compute the run's epochs and optimizer steps. An epoch is as many whole rollouts as the prompts fill."""
        steps, rows, episodes = args.num_total_batches, count_rows(self.train_dataset), args.total_episodes
        per_epoch = steps
        if rows is not None and not is_stream(self.train_dataset):
            per_epoch = rollouts_per_epoch(rows, args) * args.steps_per_rollout
        batches = per_epoch * args.gradient_accumulation_steps
        return math.ceil(steps / per_epoch), per_epoch, rows or episodes, episodes, args.mini_batch_size, batches, steps

    def get_train_dataloader(self) -> DataLoader:
        """Return this process's loader of training rows, in trl's order."""
        args, dataset = self.args, self.train_dataset
        if isinstance(dataset, datasets.IterableDataset) and args.train_sampling_strategy == "random":
            dataset = dataset.shuffle(seed=args.seed if args.data_seed is None else args.data_seed)
        return training_loader(dataset, args, self._run.backend.ranks, _GRPOShuffle())

    @property
    def _finished_rollouts(self) -> int:
        return self.state.global_step // self.args.steps_per_rollout

    def _training_rows(self, step: int) -> list[Row]:
        return super()._training_rows(step // self.args.steps_per_rollout)

    @property
    def _place(self) -> int:
        """How many optimizer steps the present rollout has had."""
        return self.state.global_step % self.args.steps_per_rollout

    @property
    def _ends_rollout(self) -> bool:
        """Whether this step is the last of its rollout. A call of `step()` takes all of a rollout's steps at once."""
        return not self.is_in_train or self._place == self.args.steps_per_rollout - 1

    def _ppo_update(self, given: tuple[Rollout, Scores] | None) -> Metrics:
        if self._experience is None:  # also after resuming in the middle of a rollout, which is then sampled again
            metrics = super()._ppo_update(given)
        else:
            losses = self._optimise(self._experience)
            # The two checks of the ratio hold only before the policy has moved.
            metrics = {name: value for name, value in losses.items() if name not in (DEVIATION, OUTSIDE)}
            self._run.rollouts.begin_update(self.state.global_step + 1)
        if self._ends_rollout:
            self._experience = None
        return metrics

    def _estimate_advantages(
        self, rollout: Rollout, scores: Scores, rewards: Tensor, old: RolloutEvaluation, start_values: Tensor
    ) -> Experience:
        experience = super()._estimate_advantages(rollout, scores, rewards, old, start_values)
        # GRPO's loss has the episodes without a score, so whatever a hook gave them has to go.
        self._experience = replace(experience, advantages=experience.advantages * rollout.scored)
        return self._experience

    def _optimise(self, experience: Experience) -> Metrics:
        """Take this step. With `max_staleness=1`, the next rollout is collected during the last step of this one."""
        return super()._optimise(experience) if self._ends_rollout else self._run_epochs(experience)

    def _minibatches(self, gradients: MinibatchGradients) -> tuple[Iterable[Tensor], Iterable[Tensor]]:
        """Return this step's minibatch. As in trl, all passes over a rollout have the same minibatches."""
        for_critic, for_both = super()._minibatches(gradients)
        if not self.is_in_train:
            return for_critic, for_both
        one_pass = list(gradients.minibatches(1, (Purpose.MINIBATCHES, self._finished_rollouts)))
        return () if self._place else for_critic, [one_pass[self._place % len(one_pass)]]

    def _restore(self, folder: Path, max_steps: int) -> dict[str, Any]:
        """Also open the checkpoints that count rollouts. Their settings have a `rollout_minibatches`."""
        saved, settings = super()._restore(folder, max_steps), json.loads((folder / SETTINGS_FILE).read_bytes())
        if minibatches := settings.get("rollout_minibatches"):
            state, scheduler, steps = self.state, self.lr_scheduler, minibatches * settings["num_iterations"]
            state.global_step *= steps
            state.log_history = [line | {"step": line["step"] * steps} for line in state.log_history]
            if isinstance(scheduler, LambdaLR):
                scheduler.last_epoch = state.global_step - 1
                with warnings.catch_warnings(action="ignore"):  # torch warns of a step before the optimizer's first
                    scheduler.step()
        return saved
