"""`train()`: PPO inside Trainer's own loop, so that every frequency and callback works.

One step of Trainer is one update. Trainer asks for `gradient_accumulation_steps` batches in each step, and gets empty
ones, since the update draws its own rows. The update runs with the last batch, and leaves its final gradient in place.
Trainer then takes the optimizer step, schedules, logs, evaluates and saves.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers.trainer_utils import TrainOutput

from ..data.datasets import count_rows, is_stream, rollouts_per_epoch, training_loader
from ..forward.cpu import freed_memory_kept
from ..utils.overrides import overriding
from .callbacks import choose_best_metric
from .evaluation import WithEvaluation


class WithTrainLoop(WithEvaluation):
    """Runs updates as the steps of Trainer's loop."""

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None
    ) -> TrainOutput:
        """Run the whole job.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the newest whole one in `output_dir`.
                `"auto"` is that too, but starts afresh if there is none.
            trial: As in Trainer.
            ignore_keys_for_eval: As in Trainer.

        Returns:
            The number of updates, the mean loss and the run's speed.
        """
        if not self._run.rollouts.scorer.sources:
            raise ValueError("train() needs a reward_model or reward_funcs. Without one, pass scores to step().")
        if not self._has_prompts:
            raise ValueError("train() needs a train_dataset. Without one, call generate() and step() yourself.")
        self._leave_step_loop()
        self._follow_settings()
        if self.args.num_total_batches is None:
            raise ValueError("The length of train_dataset is unknown. Set total_episodes or max_steps.")
        checkpoint = resume_from_checkpoint
        if checkpoint is None:
            checkpoint = self._resumed_from or (None if self._has_started else self.args.resume_from_checkpoint)
        checkpoint = self._find_checkpoint(checkpoint) if checkpoint else None
        choose_best_metric(self.args, self.callback_handler.callbacks, self.eval_dataset)
        self._averaging.switch(training=False)  # checkpoints hold the weights in this mode
        self._run.backend.before_training()
        try:
            with freed_memory_kept(self.args.device):
                output = super().train(checkpoint, trial, ignore_keys_for_eval)
        finally:
            self.is_in_train = False
            self._run.rollouts.world.close(also_training=True)
        self._finish_run()
        return output

    @property
    def _has_prompts(self) -> bool:
        return self.train_dataset is not None or self._trl.assigned_loader is not None

    def get_train_dataloader(self) -> DataLoader:
        """Return this process's loader of training rows."""
        return training_loader(self.train_dataset, self.args, self._run.backend.ranks)

    def set_initial_training_values(self, args: Any, dataloader: DataLoader) -> tuple[int, ...]:
        """Compute the run's epochs and steps. An epoch is as many whole rollouts as the prompts fill."""
        updates, rows = args.num_total_batches, count_rows(self.train_dataset)
        per_epoch = updates if rows is None or is_stream(self.train_dataset) else rollouts_per_epoch(rows, args)
        episodes = updates * args.batch_size
        batches = per_epoch * args.gradient_accumulation_steps
        return math.ceil(updates / per_epoch), per_epoch, rows or episodes, episodes, args.batch_size, batches, updates

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> tuple[list, None]:
        """Return `num_batches` empty batches. The last tells `training_step` to run the update."""
        if self.state.global_step >= self.state.max_steps:  # resumed from the last checkpoint
            self.control.should_training_stop = True
            return [], None
        nothing = torch.zeros(0, dtype=torch.long)  # for Trainer's count of input tokens, which we keep ourselves
        batch = {"input_ids": nothing, "attention_mask": nothing}
        return [{**batch, "is_last": number == num_batches - 1} for number in range(num_batches)], None

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Run the update if `inputs` is the last batch of Trainer's step, and return its loss."""
        return torch.tensor(self._guarded_update()["loss"] if inputs["is_last"] else 0.0, device=self.args.device)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log as Trainer does, and add PPO's metrics to its line for the latest updates."""
        if "learning_rate" in logs and "loss" in logs:
            logs.update(self._run.reporter.window.drain(), lr=logs["learning_rate"], episode=self.state.episode)
        super().log(logs, start_time)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> TrainOutput:
        with overriding() as override:  # at a limit of 1, Trainer would delete every other run's checkpoints too
            override(self.args, "save_total_limit", None)
            output = super()._finalize_training(*args, **kwargs)
        if self.args.save_total_limit == 1 and (best := self.state.best_model_checkpoint):
            self._storage.checkpoints.rotate(Path(self.args.output_dir, Path(best).name), best, 1, self._storage.run_id)
        return output

    def _finish_run(self) -> None:
        is_signalled = any(getattr(callback, "has_stopped_run", False) for callback in self.callback_handler.callbacks)
        if self.args.final_value_episodes and not is_signalled:  # a signal leaves no time for a fit
            with overriding() as override:
                override(self, "is_in_train", True)  # so that a failed push does not end the fit
                self._final_fit()
        if self.args.push_to_hub:
            self.push_to_hub("End of training")
