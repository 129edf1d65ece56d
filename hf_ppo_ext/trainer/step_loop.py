"""The loop that a user drives with `step`. It does around each update what Trainer's own loop would."""

import sys
import time
import warnings
from collections.abc import Callable, Mapping

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import Trainer
from transformers.optimization import GreedyLR

from ..config import PPOConfig
from ..forward.cpu import keep_freed_memory

UNKNOWN_LENGTH = sys.maxsize
OPEN_ENDED = ("constant", "inverse_sqrt", "reduce", "greedy")  # the learning-rate schedules that need no length
SCHEDULES = ("logging", "eval", "save", "generate_completions")


class StepLoop:
    """Stands in for the loop of `trainer`, a `TrainerBridge`, and so is the one helper that holds a trainer."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.is_open = trainer, False

    def start_run(self, checkpoint: str | None) -> None:
        """Make the optimizer and the state of a run, afresh or from the folder `checkpoint`."""
        trainer, self.is_open = self.trainer, False
        if checkpoint is not None and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
            trainer._load_from_checkpoint(checkpoint)
        updates = trainer.args.num_total_batches or UNKNOWN_LENGTH
        trainer._init_training_state(updates, updates, 1, checkpoint, None)
        trainer._prepare_for_training(updates, None, checkpoint)
        trainer._load_rng_state(checkpoint)
        trainer.averaging.switch(training=True)

    def step(self, update: Callable[[], Mapping[str, float]]) -> dict[str, float]:
        """Run `update`, take its last optimizer step, and log, evaluate and save if due. Returns its metrics."""
        trainer = self.trainer
        if trainer.is_in_train:
            raise RuntimeError("step() cannot run inside train().")
        if not self.is_open:
            self._open()
        self._renew_schedule()
        model, scheduler = trainer.model_wrapped, trainer.lr_scheduler
        self._notify("on_step_begin")
        metrics = trainer._guarded(update)
        trainer._tr_loss += metrics["loss"]
        grad_norm = trainer._get_grad_norm(
            model, trainer._clip_grad_norm(model) if trainer.args.max_grad_norm > 0 else None
        )
        self._notify("on_pre_optimizer_step")
        trainer.optimizer.step()
        self._notify("on_optimizer_step")
        rate = trainer._get_learning_rate()
        if not (trainer.accelerator.optimizer_step_was_skipped or isinstance(scheduler, ReduceLROnPlateau | GreedyLR)):
            scheduler.step()
        model.zero_grad()
        trainer.state.global_step += 1
        self._notify("on_step_end")
        trainer._maybe_log_save_evaluate(trainer._tr_loss, grad_norm, model, None, 0, None, self.start_time, rate)
        if trainer.control.should_training_stop:
            self._close()
        else:
            trainer.averaging.switch(training=True)  # `generate` has to sample from the weights that will be trained
        return {**metrics, "lr": rate, "learning_rate": rate} | (
            {} if grad_norm is None else {"grad_norm": float(grad_norm)}
        )

    def _renew_schedule(self) -> None:
        """Start a schedule that has run out again, as a second `train()` does. Most end at a rate of 0."""
        trainer, length = self.trainer, self.trainer.args.num_total_batches
        has_ended = length and getattr(trainer.lr_scheduler, "last_epoch", 0) >= length
        if (
            has_ended
            and trainer._created_lr_scheduler
            and not trainer.args.lr_scheduler_type.value.startswith(OPEN_ENDED)
        ):
            warnings.warn(f"The learning-rate schedule ended after {length} updates, and starts again.", stacklevel=1)
            trainer.lr_scheduler = None
            trainer.callback_handler.lr_scheduler = trainer.create_scheduler(length)

    def _notify(self, event: str) -> None:
        trainer = self.trainer
        trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)

    def _open(self) -> None:
        trainer, args = self.trainer, self.trainer.args
        _check_schedules(args)
        if args.final_value_episodes and not trainer._has_prompts:
            raise ValueError("final_value_episodes needs prompts. Pass a train_dataset.")
        trainer._choose_best_metric()
        if not trainer._started:
            self.start_run(None)
        state = trainer.state
        if state.global_step >= state.max_steps:
            state.max_steps = UNKNOWN_LENGTH
        self.start_time, self.is_open = time.time(), True
        trainer._tr_loss, trainer._total_loss_scalar = torch.tensor(0.0, device=args.device), 0.0
        trainer._globalstep_last_logged = state.global_step
        trainer._initial_num_input_tokens_seen = state.num_input_tokens_seen
        keep_freed_memory(args.device, True)
        planned = state.max_steps
        state.max_steps = 0 if planned == UNKNOWN_LENGTH else planned  # the progress bar's total
        self._notify("on_train_begin")
        state.max_steps = planned
        if args.eval_on_start:
            trainer._evaluate(None, None, skip_scheduler=True)

    def _close(self) -> None:
        trainer, self.is_open = self.trainer, False
        if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint is not None:
            trainer._load_best_model()
        self._notify("on_train_end")
        keep_freed_memory(trainer.args.device, False)
        trainer._finish_run()


def _check_schedules(args: PPOConfig) -> None:
    for name in SCHEDULES:
        if getattr(args, f"{name}_strategy") == "epoch":
            raise ValueError(f"A loop of step() calls has no epochs. Set {name}_strategy='steps'.")
    for name in (*SCHEDULES, "warmup"):
        if args.num_total_batches is None and 0 < (getattr(args, f"{name}_steps") or 0) < 1:
            raise ValueError(f"{name}_steps is a ratio of a run of unknown length. Set max_steps.")
