"""The loop behind `step()`. It does around a user's update what Trainer's loop does around each of its steps."""

import time
import warnings
from contextlib import ExitStack

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR

from ..forward.cpu import freed_memory_kept
from ..types import Rollout, Scores
from .callbacks import choose_best_metric
from .checks import check_step_loop
from .schedules import UNKNOWN_LENGTH, needs_length
from .train_loop import WithTrainLoop
from .update import Metrics


class WithStepLoop(WithTrainLoop):
    """Runs updates one at a time, with Trainer's callbacks, optimizer step, logging and saving."""

    _step_loop: ExitStack | None = None  # set while a user's loop of `step` calls is under way

    @property
    def _is_running(self) -> bool:
        return super()._is_running or self._step_loop is not None

    def _start_run(self, checkpoint: str | None) -> None:
        self._leave_step_loop()
        super()._start_run(checkpoint)

    def _take_step(self, rollout: Rollout, scores: Scores) -> Metrics:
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
        metrics = dict(self._guarded_update((rollout, scores)))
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
            self._averaging.switch(training=True)  # `generate` has to sample from the weights that will be trained
        return metrics if grad_norm is None else metrics | {"grad_norm": float(grad_norm)}

    def _enter_step_loop(self) -> None:
        check_step_loop(self.args, self._has_prompts)
        choose_best_metric(self.args, self.callback_handler.callbacks, self.eval_dataset)
        if not self._has_started:
            self._start_run(None)
        state, self._start_time, self._step_loop = self.state, time.time(), ExitStack()
        self._step_loop.enter_context(freed_memory_kept(self.args.device))
        self._tr_loss, self._total_loss_scalar = torch.tensor(0.0, device=self.args.device), 0.0
        self._globalstep_last_logged = state.global_step
        self._initial_num_input_tokens_seen = state.num_input_tokens_seen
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
