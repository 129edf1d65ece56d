"""The bridge to `transformers.Trainer`: it runs PPO updates in Trainer's loop, and checkpoints both networks.

Trainer draws `gradient_accumulation_steps` batches for each of its steps, and those are one rollout. The update runs
with the last of them, and leaves its final gradient in place. Trainer then steps, schedules, logs, evaluates and saves.
"""

import math
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerControl, TrainerState
from transformers.optimization import GreedyLR
from transformers.trainer_callback import ExportableState
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import TrainOutput

from ..config import PPOConfig
from ..data.datasets import count_rows, evaluation_loader, is_stream, rollout_rows, rollouts_per_epoch, training_loader
from ..distributed.accelerators import accumulate_over, isolated_accelerator
from ..forward.cpu import freed_memory_kept
from ..reporting.trackers import Trackers
from ..run.ahead import DrawRows
from ..run.build import Run
from ..saving.pending import read_pending, write_pending
from ..saving.records import read_state, verified_state
from ..saving.resuming import SettingChanges
from ..saving.storage import Storage
from ..types import PendingRollout, Row
from ..utils.overrides import overriding
from ..wrappers.wrapper import PolicyAndValueWrapper
from .averaging import WeightAveraging
from .callbacks import CheckpointOnSignal, GuardedCallbacks, choose_best_metric, protect_secrets
from .checks import check_optimizer, check_step_loop
from .schedules import (
    UNKNOWN_LENGTH,
    give_critic_its_rate,
    needs_length,
    refuse_spent_schedule,
    schedule_without_length,
)
from .trl.attributes import TRLAttributes
from .trl.own_train import patch_for_trls_train

Metrics = Mapping[str, float]  # of an update, with its `loss`


class TrainerParts(NamedTuple):
    """What the bridge shares with its subclass.

    Attributes:
        prepare_models: Makes the models ready to run outside `train()`.
        take_step: Runs an update for `step()`, with Trainer's callbacks, optimizer step, logging and saving.
        optimizer_step: Takes one of the optimizer steps inside an update.
        announce_push: Tells the callbacks that a push begins.
    """

    run: Run
    storage: Storage
    trl: TRLAttributes
    averaging: WeightAveraging
    trackers: Trackers
    prepare_models: Callable[[], None]
    take_step: Callable[[Callable[[], Metrics]], dict[str, float]]
    optimizer_step: Callable[[], None]
    announce_push: Callable[[], None]


class _BuiltOnFirstUse:
    """Builds the optimizer and the scheduler when a script first reads one. TRL's constructor built them at once."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, trainer: "TrainerBridge | None", owner: type | None = None) -> Any:
        if trainer is not None and not (trainer._is_building or trainer._started or trainer._was_read):
            trainer._build_for_script()
        return self if trainer is None else vars(trainer)[self.name]

    def __set__(self, trainer: "TrainerBridge", value: Any) -> None:
        if self.name == "lr_scheduler" and not trainer._is_building:
            trainer._created_lr_scheduler = False  # or Trainer would replace the user's
        trainer.__dict__[self.name] = value


class TrainerBridge(Trainer):
    """A Trainer whose every step is one on-policy update.

    Args:
        args: The settings.
        build: Builds the run, given a `start_trainer` as for `build_run`.
        update: Runs an update on the rows that it draws, except for its last optimizer step.
        final_fit: Fits the critic when training has ended.
        stock: For Trainer's constructor.
    """

    args: PPOConfig
    callback_handler: Any
    control: TrainerControl
    optimizer: Any = _BuiltOnFirstUse()
    lr_scheduler: Any = _BuiltOnFirstUse()
    _is_building = True  # the trainer, its optimizer or its scheduler is being made
    _was_read = False  # a script has read the optimizer or the scheduler before any run
    _read_schedule: tuple[Any, int] | None = None  # the optimizer and run length of the scheduler a script read
    _prepared = False  # the model is wrapped, and there is an optimizer
    _started = False  # a run has begun, by `train` or by `step`
    _feed: Iterator[list[Row]] | None = None  # the rows of this run, where they are drawn ahead of Trainer
    _resumed_from: str | None = None  # the checkpoint that `resume` loaded, until the next update

    def __init__(
        self, args: PPOConfig, build: Callable[..., Run], update: Callable, final_fit: Callable, **stock: Any
    ) -> None:
        def start_trainer(networks: PolicyAndValueWrapper) -> Accelerator:
            check_optimizer(stock["optimizers"][0], networks, args)
            super(TrainerBridge, self).__init__(networks, args, processing_class=networks.processing_class, **stock)
            return self.accelerator

        run = build(start_trainer=start_trainer)
        self.train_dataset = run.train_dataset  # set late: Trainer would demand max_steps for a stream
        self.state.episode, self._run_update, self._run_final_fit = 0, update, final_fit
        self._step_loop: ExitStack | None = None  # while a user's loop of `step` calls is under way
        storage = Storage(args, run.exporter, run.reference if run.owns_reference else None, run.backend.name)
        storage.optimizer_class = None if self.optimizer is None else type(self.optimizer).__name__
        protect_secrets(args)
        use_cache = getattr(run.networks.policy.config, "use_cache", True)
        self.callback_handler = GuardedCallbacks(self.callback_handler, storage.is_private, use_cache)
        self.callback_handler.model = self.model.view_for_callbacks()
        self.add_callback(averaging := WeightAveraging(lambda: vars(self)["optimizer"]))
        if on_signal := self.pop_callback(JITCheckpointCallback):
            self.add_callback(CheckpointOnSignal(on_signal, run.backend.ranks))
        self.add_callback(trackers := Trackers(self.callback_handler, storage.facts.git))
        services = self._prepare_models, self._take_step, self._optimizer_step, self._announce_push
        self.parts = TrainerParts(run, storage, TRLAttributes(run.rollouts), averaging, trackers, *services)
        if args.push_to_hub:
            self.init_hf_repo()
        self._is_building = False

    def create_accelerator_and_postprocess(self) -> None:
        """Build Trainer's accelerator, with a state that no other config or accelerator can reset."""
        create = super().create_accelerator_and_postprocess
        isolated_accelerator(lambda: create() or self.accelerator, self.args.mixed_precision)

    # Trainer's loop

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
        if not self.parts.run.rollouts.scorer.sources:
            raise ValueError("train() needs a reward_model or reward_funcs. Without one, pass scores to step().")
        if not self._has_prompts:
            raise ValueError("train() needs a train_dataset. Without one, call generate() and step() yourself.")
        self.args.derive_sizes(count_rows(self.train_dataset))  # the script may have changed the settings since
        if self.args.num_total_batches is None:
            raise ValueError("The length of train_dataset is unknown. Set total_episodes or max_steps.")
        checkpoint = resume_from_checkpoint
        if checkpoint is None:
            checkpoint = self._resumed_from or (None if self._started else self.args.resume_from_checkpoint)
        checkpoint = self.parts.storage.find_checkpoint(checkpoint) if checkpoint else None
        choose_best_metric(self.args, self.callback_handler.callbacks, self.eval_dataset)
        self.parts.averaging.switch(training=False)  # checkpoints hold the weights in this mode
        self._leave_step_loop()
        self.parts.run.backend.before_training()
        try:
            with freed_memory_kept(self.args.device):
                output = super().train(checkpoint, trial, ignore_keys_for_eval)
        finally:
            self.is_in_train = False
            self.parts.run.rollouts.world.close(also_training=True)
        self._finish_run()
        return output

    @property
    def _has_prompts(self) -> bool:
        return self.train_dataset is not None or self.parts.trl.assigned_loader is not None

    def get_train_dataloader(self) -> DataLoader:
        """Return this process's loader of training rows."""
        return training_loader(self.train_dataset, self.args, self.parts.run.backend.ranks)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        """Return this process's loader of `eval_dataset`: a set, the name of one, or by default the trainer's."""
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise ValueError("Evaluation needs an eval_dataset.")
        prompts = max(1, self.args.per_device_eval_batch_size // self.args.eval_group_size)
        return evaluation_loader(dataset, prompts, self.parts.run.backend.ranks)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """Evaluate on `eval_dataset`. Default: an assigned `eval_dataloader`, or else the trainer's eval set."""
        self._prepare_models()
        with self.parts.averaging.averaged():
            rows = self.parts.trl.eval_rows(None) if eval_dataset is None else eval_dataset
            metrics = super().evaluate(rows, ignore_keys, metric_key_prefix)
        if eval_dataset is None:
            self.parts.storage.facts.take_evaluation(
                metrics,
                [*self.eval_dataset] if rows is None and isinstance(self.eval_dataset, dict) else [],
                not self.state.episode,
            )
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log as Trainer does, and add PPO's metrics to its line for the latest updates."""
        if "learning_rate" in logs and "loss" in logs:
            logs.update(self.parts.run.update.window.drain(), lr=logs["learning_rate"], episode=self.state.episode)
        super().log(logs, start_time)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Raise, since PPO has no labels."""
        raise NotImplementedError("PPO has no labels to predict. Use generate() or evaluate().")

    def set_initial_training_values(self, args: Any, dataloader: DataLoader) -> tuple[int, ...]:
        """Compute the run's epochs and steps. An epoch is as many whole rollouts as the prompts fill."""
        updates, rows = args.num_total_batches, count_rows(self.train_dataset)
        per_epoch = updates if rows is None or is_stream(self.train_dataset) else rollouts_per_epoch(rows, args)
        episodes = updates * args.batch_size
        batches = per_epoch * args.gradient_accumulation_steps
        return math.ceil(updates / per_epoch), per_epoch, rows or episodes, episodes, args.batch_size, batches, updates

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> tuple[list, None]:
        """Draw one rollout's rows, and hand them all to the last of Trainer's `num_batches` batches."""
        if self.state.global_step >= self.state.max_steps:  # resumed from the last checkpoint
            self.control.should_training_stop = True
            return [], None
        if (loader := self.parts.trl.assigned_loader) is not None:
            draw: DrawRows = partial(self.parts.trl.draw, loader)
        elif self.args.max_staleness:  # Trainer's iterator ends with the epoch, so it cannot be read ahead
            draw = self._rows_ahead
        else:
            draw = {self.state.global_step: [row for _ in range(num_batches) for row in next(epoch_iterator)]}.pop
        nothing = torch.zeros(0, dtype=torch.long)  # for Trainer's count of input tokens, which we keep ourselves
        batches = [{"input_ids": nothing, "attention_mask": nothing} for _ in range(num_batches)]
        return [*batches[:-1], {**batches[-1], "draw": draw}], None

    def _rows_ahead(self, step: int) -> list[Row]:
        if self._feed is None:
            skipped = 0 if self.args.ignore_data_skip else step
            self._feed = rollout_rows(self.get_train_dataloader(), self.args.gradient_accumulation_steps, skipped)
        return next(self._feed)

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Run the update if `inputs` can draw the rollout's rows, and return its loss."""
        loss = self._guarded(lambda: self._run_update(inputs["draw"]))["loss"] if "draw" in inputs else 0.0
        return torch.tensor(loss, device=self.args.device)

    def _guarded(self, update: Callable[[], Metrics]) -> Metrics:
        """Run an update, and leave no gradient behind if it fails."""
        refuse_spent_schedule(self.lr_scheduler)
        self.parts.run.follow_settings()
        self.parts.trl.patches.close()
        self.parts.averaging.switch(training=True)
        self.parts.storage.networks_changed()
        self._resumed_from = None
        with ExitStack() as undo:
            accumulate_over(undo, self.accelerator, 1)  # the update accumulates by itself
            try:
                metrics = update()
            except BaseException:
                self.model.zero_grad()
                raise
        if self.args.torch_empty_cache_steps and self.state.global_step % self.args.torch_empty_cache_steps == 0:
            clear_device_cache()
        return metrics

    def _clip_grad_norm(self, model: Any) -> Any:
        norm = self.parts.run.backend.clip_gradients(self.model, self.args.max_grad_norm)
        return super()._clip_grad_norm(model) if norm is None else norm

    def _optimizer_step(self) -> None:
        if self.args.max_grad_norm > 0:
            self._clip_grad_norm(self.model_wrapped)
        self.optimizer.step()
        self.model_wrapped.zero_grad()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> TrainOutput:
        with overriding() as override:  # at a limit of 1, Trainer would delete every other run's checkpoints too
            override(self.args, "save_total_limit", None)
            output = super()._finalize_training(*args, **kwargs)
        if self.args.save_total_limit == 1 and (best := self.state.best_model_checkpoint):
            self.parts.storage.checkpoints.rotate(
                Path(self.args.output_dir, Path(best).name), best, 1, self.parts.storage.run_id
            )
        return output

    def _finish_run(self) -> None:
        is_signalled = any(getattr(callback, "has_stopped_run", False) for callback in self.callback_handler.callbacks)
        if self.args.final_value_episodes and not is_signalled:  # a signal leaves no time for it
            with overriding() as override:
                override(self, "is_in_train", True)  # so that a failed push does not end it
                self._run_final_fit()
        if self.args.push_to_hub:
            self.push_to_hub("End of training")

    def _announce_push(self) -> None:
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.parts.storage.facts.update({"tags": getattr(self.callback_handler.model, "model_tags", None)})

    # A user's loop

    def resume(self, checkpoint: str | os.PathLike | bool = True) -> None:
        """Resume a loop of `generate` and `step` calls from a checkpoint.

        Args:
            checkpoint: Its folder, or True for the newest whole one in `output_dir`. `"auto"` is that too, but starts
                afresh if there is none.
        """
        folder, self._resumed_from = self.parts.storage.find_checkpoint(checkpoint), None
        self._start_run(folder)
        self._resumed_from = folder

    def _prepare_models(self) -> None:
        self.parts.run.follow_settings()
        if not (self.is_in_train or self._started) and self.args.resume_from_checkpoint:
            self.resume(self.args.resume_from_checkpoint)
        elif not self._prepared and self.parts.run.backend.needs_wrapping:
            self._prepare(self.args.num_total_batches or UNKNOWN_LENGTH)

    def _start_run(self, checkpoint: str | None) -> None:
        """Do what `train()` does before its first step."""
        self._leave_step_loop()
        if checkpoint is not None and not self.parts.run.backend.needs_wrapping:
            self._load_from_checkpoint(checkpoint)
        updates = self.args.num_total_batches or UNKNOWN_LENGTH
        self._init_training_state(updates, updates, 1, checkpoint, None)
        self._prepare_for_training(updates, None, checkpoint)
        self._load_rng_state(checkpoint)
        self.parts.averaging.switch(training=True)

    def _take_step(self, update: Callable[[], Metrics]) -> dict[str, float]:
        if self.is_in_train:
            raise RuntimeError("step() cannot run inside train().")
        if self._step_loop is None:
            self._enter_step_loop()
        length, model = self.args.num_total_batches, self.model_wrapped
        if length and self._created_lr_scheduler and needs_length(self.args) and self.lr_scheduler.last_epoch >= length:
            warnings.warn(f"The learning-rate schedule ended after {length} updates, and starts again.", stacklevel=1)
            self.lr_scheduler = None
            self.callback_handler.lr_scheduler = self.create_scheduler(length)
        self._notify("on_step_begin")
        metrics = dict(self._guarded(update))
        self._tr_loss += metrics["loss"]
        grad_norm = self._get_grad_norm(model, self._clip_grad_norm(model) if self.args.max_grad_norm > 0 else None)
        self._notify("on_pre_optimizer_step")
        self.optimizer.step()
        self._notify("on_optimizer_step")
        rate = metrics["lr"] = metrics["learning_rate"] = self._get_learning_rate()
        if not (
            self.accelerator.optimizer_step_was_skipped or isinstance(self.lr_scheduler, ReduceLROnPlateau | GreedyLR)
        ):
            self.lr_scheduler.step()
        model.zero_grad()
        self.state.global_step += 1
        self._notify("on_step_end")
        self._maybe_log_save_evaluate(self._tr_loss, grad_norm, model, None, 0, None, self._start_time, rate)
        if self.control.should_training_stop:
            self._leave_step_loop()
            if self.args.load_best_model_at_end and self.state.best_model_checkpoint is not None:
                self._load_best_model()
            self._notify("on_train_end")
            self._finish_run()
        else:
            self.parts.averaging.switch(training=True)  # `generate` has to sample from the weights that will be trained
        return metrics if grad_norm is None else metrics | {"grad_norm": float(grad_norm)}

    def _enter_step_loop(self) -> None:
        check_step_loop(self.args, self._has_prompts)
        choose_best_metric(self.args, self.callback_handler.callbacks, self.eval_dataset)
        if not self._started:
            self._start_run(None)
        state, self._start_time, self._step_loop = self.state, time.time(), ExitStack()
        self._step_loop.enter_context(freed_memory_kept(self.args.device))
        self._tr_loss, self._total_loss_scalar = torch.tensor(0.0, device=self.args.device), 0.0
        self._globalstep_last_logged, self._initial_num_input_tokens_seen = (
            state.global_step,
            state.num_input_tokens_seen,
        )
        planned = state.max_steps if state.global_step < state.max_steps else UNKNOWN_LENGTH
        state.max_steps = 0 if planned == UNKNOWN_LENGTH else planned  # the progress bar's total
        self._notify("on_train_begin")
        state.max_steps = planned
        if self.args.eval_on_start:
            self._evaluate(None, None, skip_scheduler=True)

    def _leave_step_loop(self) -> None:
        if self._step_loop is not None:
            self._step_loop.close()
            self._step_loop = None

    def _notify(self, event: str) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control)

    # The optimizer and the scheduler

    @contextmanager
    def _building(self) -> Iterator[None]:
        with overriding() as override:
            override(self, "_is_building", True)
            yield

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        """Make Trainer's optimizer, with the critic's weights in groups of their own if they have their own rate."""
        with self._building():
            is_new, optimizer = self.optimizer is None, super().create_optimizer(model)
        if is_new and self.parts.run.backend.separates_critic:
            give_critic_its_rate(optimizer, self.model.value_model, self.args)
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Make Trainer's scheduler, or a constant one for a run of unknown length."""
        with self._building():
            optimizer = optimizer or self.optimizer or self.create_optimizer()
            if self.lr_scheduler is None and num_training_steps == UNKNOWN_LENGTH and needs_length(self.args):
                self.lr_scheduler, self._created_lr_scheduler = schedule_without_length(optimizer, self.args), True
            return super().create_scheduler(num_training_steps, optimizer)

    def _build_for_script(self) -> None:
        """Build the optimizer and scheduler for a script. If `train()` is overridden, also apply TRL's behaviour."""
        updates, self._was_read = self.args.num_total_batches or UNKNOWN_LENGTH, True
        self._prepare_models()
        if not self._prepared:
            self._read_schedule = self.optimizer, updates  # keeps a scheduler that the script already created
            self._prepare(updates)
        self._read_schedule = None if self._started else (self.optimizer, updates)
        if getattr(self.train, "__func__", None) is not TrainerBridge.train:
            undo, frozen = self.parts.trl.patches, [self.ref_model, self.reward_model]
            accumulate_over(undo, self.accelerator, self.args.gradient_accumulation_steps)
            patch_for_trls_train(undo, self.model_wrapped, self.model, frozen, self.stop_token_id)

    def _prepare(self, max_steps: int) -> None:
        """Wrap the model and make the optimizer, if that is still to do, and start the schedule anew."""

        def wrap() -> tuple[Any, Any, Any]:
            super(TrainerBridge, self)._prepare_for_training(max_steps, None, None)
            return self.model_wrapped, self.optimizer, self.lr_scheduler

        with self._building():
            # The script may hold the scheduler, or have loaded a state into it.
            keeps = self._created_lr_scheduler and self._read_schedule == (self.optimizer, max_steps)
            self._created_lr_scheduler &= not keeps
            self.lr_scheduler = self.parts.run.backend.wrap_with_trainer(wrap)
            self.callback_handler.lr_scheduler = self.create_scheduler(max_steps)
            self._created_lr_scheduler |= keeps
            for group in self.optimizer.param_groups:  # so that resuming can detect a changed learning rate
                group.setdefault("initial_lr", group["lr"])
        self._prepared, self._read_schedule = True, None
        self.callback_handler.model = self.model.view_for_callbacks()

    # Checkpoints

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> tuple:
        self.parts.trl.begin_run(self.state.global_step)
        self._feed = self.parts.run.ahead.pending = None
        self._prepare(max_steps)
        self._started = True
        self.parts.storage.begin_run(resume_from_checkpoint)
        saved = self._restore(Path(resume_from_checkpoint), max_steps) if resume_from_checkpoint else {}
        self.state.episode = saved.get("episode", 0)
        self.parts.storage.facts.scores_before |= saved.get("scores_before", {})
        self.parts.run.update.load_state_dict(saved, self.args.kl_coef)
        self.callback_handler.train_dataloader = train_dataloader
        return self.model_wrapped, train_dataloader

    def _restore(self, folder: Path, max_steps: int) -> dict[str, Any]:
        """Load the optimizer and the schedule under this run's settings, and return the saved statistics."""
        changes, run, averaging = SettingChanges(folder, self.args), self.parts.run, self.parts.averaging
        with changes.keeping_settings(self.optimizer, self.lr_scheduler):
            if run.backend.needs_wrapping:  # elsewhere the weights are loaded by now
                self._load_from_checkpoint(str(folder))
            run.backend.load_optimizer(folder, self.optimizer)
            self.lr_scheduler.load_state_dict(torch.load(folder / "scheduler.pt", weights_only=True))
        self._load_scaler(str(folder))
        averaging.is_training = False  # the models now hold what was saved
        if self.parts.storage.facts.critic_fit is not None:
            averaging.restart(self.model.value_model.parameters())
        self.state.compute_steps(self.args, max_steps)  # Trainer would keep the saved logging, eval and save steps
        run.rollouts.begin_update(self.state.global_step)
        record = read_state(folder)
        if self.args.max_staleness:
            run.ahead.pending = read_pending(folder, record["files"], run.backend.ranks)
        return changes.run_state(record["run"])

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run, owners = self.parts.run, (*self.callback_handler.callbacks, self.control)
        stateful = [each for each in owners if isinstance(each, ExportableState)]
        self.state.stateful_callbacks = TrainerState(stateful_callbacks=stateful).stateful_callbacks
        statistics = {"episode": self.state.episode, **run.update.state_dict()}
        statistics["scores_before"] = self.parts.storage.facts.scores_before
        with self.parts.storage.saving_checkpoint(self.state, statistics, self._announce_push) as folder:
            if not self.args.save_only_model:
                run.backend.save_optimizer(folder, self.model_wrapped, self.optimizer)
                with run.backend.ranks.together():
                    self._save_rng_state(str(folder))
                    self._save_scaler(str(folder))
                    if isinstance(run.ahead.pending, PendingRollout):
                        write_pending(folder, run.ahead.pending, run.backend.ranks)
                    if self.args.should_save:
                        torch.save(self.lr_scheduler.state_dict(), folder / "scheduler.pt")

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None, resumes: bool = True) -> None:
        if resumes and self._resumed_from and os.path.samefile(self._resumed_from, resume_from_checkpoint):
            return  # `resume` has loaded these weights, and the critic may have been fitted since
        self.parts.storage.checkpoints.load_weights(Path(resume_from_checkpoint), with_reference=resumes)
        self.parts.storage.networks_changed()
        self.parts.run.rollouts.weights_changed()
        self.parts.run.backend.weights_loaded(self.model_wrapped, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        with (ranks := self.parts.run.backend.ranks).together():
            if ranks.index == 0:
                verified_state(Path(self.state.best_model_checkpoint))
        self._load_from_checkpoint(self.state.best_model_checkpoint, resumes=False)
        self.parts.run.update.calibration.load_state_dict(
            read_state(Path(self.state.best_model_checkpoint))["run"].get("calibration")
        )
        self.parts.storage.best_model_loaded(self.state)
        ranks.gather(None)  # a barrier, since the first process goes on to delete checkpoints
