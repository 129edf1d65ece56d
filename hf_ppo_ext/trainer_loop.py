"""How updates run inside Trainer's own loop, and inside a user's.

Trainer draws `gradient_accumulation_steps` batches for each of its steps, and that is one rollout. The update runs
in the last slot and leaves its final gradient in place. Trainer then steps, schedules, logs, evaluates and saves.
"""

import copy
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader
from transformers import EarlyStoppingCallback, TrainerCallback, get_scheduler
from transformers.optimization import GreedyLR
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import TrainOutput

from .distributed.backends import DeepSpeed
from .distributed.ranks import Ranks
from .rollout.datasets import Row, count_rows, evaluation_loader, is_stream, training_loader
from .saving.checkpoints import read_state
from .trainer_saving import SavingTrainer
from .update.allocator import keep_freed_memory

UNKNOWN_LENGTH = sys.maxsize


class _CheckpointOnSignal(TrainerCallback):
    """`enable_jit_checkpoint`, but between updates, and on all processes at once."""

    def __init__(self, stock: JITCheckpointCallback, ranks: Ranks) -> None:
        self.stock, self.ranks = stock, ranks

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.ranks.max(self.stock.jit_manager.is_checkpoint_requested):
            self.stock.jit_manager.is_checkpoint_requested = False
            control.should_save = control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.stock.on_train_end(args, state, control)


class OnPolicyTrainer(SavingTrainer):
    control: Any
    lr_scheduler: Any
    _prepared = False  # the model is wrapped, and there is an optimizer
    _started = False  # a run has begun, in either kind of loop
    _own_loop_open = False
    _resumed_from: str | None = None  # what `resume` loaded, until an update moves on from it

    def _set_up_loop(self) -> None:
        args = self.args
        self.state.episode = 0
        self.callback_handler.model = self.model.view_for_callbacks()
        if stock := self.pop_callback(JITCheckpointCallback):
            self.add_callback(_CheckpointOnSignal(stock, self.backend.ranks))
        if args.gradient_checkpointing:  # here too, since a user's loop never calls train()
            settings = dict(args.gradient_checkpointing_kwargs or {})
            options = {name: settings.pop(name) for name in ("every_n_layers", "offload") if name in settings}
            self.model.activation_checkpointing_enable(settings, **options)

    def _update_on(self, rows: list[Row]) -> tuple[float, int]:
        """One rollout and its optimisation, but for the last optimizer step. Returns the loss and the tokens seen."""
        raise NotImplementedError

    def _restore_run_state(self, state: dict[str, Any] | None) -> None:
        """Take up what `_run_state` returned, or with None start afresh."""
        raise NotImplementedError

    # Trainer's loop

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None
    ) -> TrainOutput:
        if self.train_dataset is None:
            raise ValueError("train() needs a train_dataset. Without one, call generate() and step() yourself.")
        self.args._derive(count_rows(self.train_dataset))  # the script may have changed the settings since
        if self.args.num_total_batches is None:
            raise ValueError("The length of train_dataset is unknown. Set total_episodes or max_steps.")
        checkpoint = resume_from_checkpoint
        if checkpoint is None:
            checkpoint = self._resumed_from or self._pending_checkpoint()
        checkpoint = self._find_checkpoint(checkpoint) if checkpoint else None
        self._choose_best_metric()
        self._own_loop_open = False
        if self.is_deepspeed_enabled and self._prepared:  # or Trainer would destroy the engine
            self._engine_wrapper, self.accelerator.deepspeed_engine_wrapped = (
                self.accelerator.deepspeed_engine_wrapped,
                None,
            )
        keep_freed_memory(self.args.device, True)
        try:
            output = super().train(checkpoint, trial, ignore_keys_for_eval)
        finally:
            self.is_in_train = False
            keep_freed_memory(self.args.device, False)
        self._finish_run()
        return output

    def _pending_checkpoint(self) -> str | None:
        return None if self._started else self.args.resume_from_checkpoint

    def _choose_best_metric(self) -> None:
        args = self.args
        stops_early = any(isinstance(callback, EarlyStoppingCallback) for callback in self.callback_handler.callbacks)
        if stops_early and args.metric_for_best_model is None:
            args.metric_for_best_model, args.greater_is_better = "eval_score", args.greater_is_better is not False
        if isinstance(self.eval_dataset, dict) and args.metric_for_best_model in ("score", "eval_score"):
            args.metric_for_best_model = f"eval_{next(iter(self.eval_dataset))}_score"

    def get_train_dataloader(self) -> DataLoader:
        return training_loader(self.train_dataset, self.args, self.backend.ranks)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise ValueError("Evaluation needs an eval_dataset.")
        return evaluation_loader(dataset, self.args.per_device_eval_batch_size, self.backend.ranks)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("PPO has no labels to predict. Use generate() or evaluate().")

    def set_initial_training_values(self, args: Any, dataloader: DataLoader) -> tuple[int, ...]:
        """An epoch is as many whole rollouts as the prompts fill."""
        updates, rows = args.num_total_batches, count_rows(self.train_dataset)
        per_epoch = updates if rows is None or is_stream(self.train_dataset) else max(1, rows // args.batch_size)
        episodes = updates * args.batch_size
        slots = per_epoch * args.gradient_accumulation_steps
        return math.ceil(updates / per_epoch), per_epoch, rows or episodes, episodes, args.batch_size, slots, updates

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> tuple[list, None]:
        if self.state.global_step >= self.state.max_steps:  # resumed from the last checkpoint
            self.control.should_training_stop = True
            return [], None
        rows = [row for _ in range(num_batches) for row in next(epoch_iterator)]
        nothing = torch.zeros(0, dtype=torch.long)  # for Trainer's count of input tokens, which we keep ourselves
        slots = [{"input_ids": nothing, "attention_mask": nothing} for _ in range(num_batches)]
        return [*slots[:-1], {**slots[-1], "rows": rows}], None

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        loss = self._run_update(lambda: self._update_on(inputs["rows"])) if "rows" in inputs else 0.0
        return torch.tensor(loss, device=self.args.device)

    def _run_update(self, update: Callable[[], tuple[float, int]]) -> float:
        if callable(getattr(self.optimizer, "train", None)):  # schedule-free optimizers
            self.optimizer.train()
        self._resumed_from = None
        try:
            loss, tokens = update()
        except BaseException:
            self.model.zero_grad()
            raise
        if self.args.include_num_input_tokens_seen != "no":
            self.state.num_input_tokens_seen += tokens
        if self.args.torch_empty_cache_steps and self.state.global_step % self.args.torch_empty_cache_steps == 0:
            clear_device_cache()
        return loss

    def _optimizer_step(self) -> None:
        """One of the steps inside an update."""
        if self.args.max_grad_norm > 0:
            self._clip_grad_norm(self.model_wrapped)
        self.optimizer.step()
        self.model_wrapped.zero_grad()

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> tuple:
        self._prepare(max_steps)
        self._started = True
        run_state = None
        if resume_from_checkpoint is not None:
            if self.is_deepspeed_enabled or self.is_fsdp_enabled:  # Trainer has loaded the others already
                self._load_from_checkpoint(resume_from_checkpoint)
            folder = Path(resume_from_checkpoint)
            self.backend.load_optimizer(folder, self.optimizer)
            self.lr_scheduler.load_state_dict(torch.load(folder / "scheduler.pt", weights_only=True))
            self._load_scaler(resume_from_checkpoint)
            run_state = read_state(folder)["run"]
        self._restore_run_state(run_state)
        self.callback_handler.train_dataloader = train_dataloader
        return self.model_wrapped, train_dataloader

    def _prepare(self, max_steps: int) -> None:
        """Wrap the model and make the optimizer, if that is still to do, and start the schedule anew."""
        if not isinstance(self.backend, DeepSpeed):
            super()._prepare_for_training(max_steps, None, None)
        elif not self._prepared:
            super()._prepare_for_training(max_steps, None, None)
            self.backend.place_waiting_models(self.model_wrapped)
            self._engine_wrapper = self.accelerator.deepspeed_engine_wrapped
            # The engine would step its scheduler on every minibatch. Trainer does so once per update.
            self.model_wrapped.lr_scheduler = None
            self.lr_scheduler = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)
            rates = [group["lr"] for group in self.optimizer.param_groups]
            self._schedule_start = copy.deepcopy(self.lr_scheduler.state_dict()), rates
        else:
            self.accelerator.deepspeed_engine_wrapped = self._engine_wrapper
            for group, rate in zip(self.optimizer.param_groups, self._schedule_start[1], strict=True):
                group["lr"] = rate
            if "scheduler" in self.backend.config:
                self.lr_scheduler.load_state_dict(self._schedule_start[0])
            else:  # it is ours, and the run's length may have changed
                self.lr_scheduler = None
                self.create_scheduler(max_steps)
        self._prepared = True
        self.callback_handler.model = self.model.view_for_callbacks()
        self.callback_handler.lr_scheduler = self.lr_scheduler

    def _ready_to_run(self) -> None:
        """Before sampling or evaluating outside `train()`."""
        if not self.is_in_train and (checkpoint := self._pending_checkpoint()):
            self.resume(checkpoint)
        elif not self._prepared and (self.is_deepspeed_enabled or self.is_fsdp_enabled):
            self._prepare(self.args.num_total_batches or UNKNOWN_LENGTH)

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(model)
        if is_new and self.args.value_learning_rate is not None:
            critic = {id(weight) for weight in self.model.value_model.parameters()}
            groups, optimizer.param_groups = optimizer.param_groups, []
            for in_critic, rate in ((False, self.args.learning_rate), (True, self.args.value_learning_rate)):
                for group in groups:
                    if weights := [weight for weight in group["params"] if (id(weight) in critic) == in_critic]:
                        optimizer.add_param_group({**group, "params": weights, "lr": rate})
        return optimizer

    # A user's loop

    def resume(self, checkpoint: Any = True) -> None:
        """Take up a loop of `generate` and `step` from a checkpoint folder, by default the newest whole one."""
        folder = self._find_checkpoint(checkpoint)
        self._start_own_run(folder)
        self._resumed_from, self._own_loop_open = folder, False

    def _start_own_run(self, checkpoint: str | None) -> None:
        if checkpoint is not None and not (self.is_deepspeed_enabled or self.is_fsdp_enabled):
            self._load_from_checkpoint(checkpoint)
        updates = self.args.num_total_batches or UNKNOWN_LENGTH
        self._init_training_state(updates, updates, 1, checkpoint, None)
        self._prepare_for_training(updates, None, checkpoint)
        self._load_rng_state(checkpoint)

    def _open_own_loop(self) -> None:
        args = self.args
        self._check_own_loop_schedule()
        self._choose_best_metric()
        if not self._started:
            self._start_own_run(None)
        if self.state.global_step >= self.state.max_steps:
            if "constant" not in args.lr_scheduler_type.value:
                warnings.warn(
                    f"The learning-rate schedule ended after {self.state.max_steps} updates, so further steps may "
                    "change nothing. Raise max_steps, or set lr_scheduler_type='constant'.",
                    stacklevel=1,
                )
            self.state.max_steps = UNKNOWN_LENGTH
        self._own_loop_start = time.time()
        self._tr_loss, self._total_loss_scalar = torch.tensor(0.0, device=args.device), 0.0
        self._globalstep_last_logged = self.state.global_step
        self._initial_num_input_tokens_seen = self.state.num_input_tokens_seen
        self._own_loop_open = True
        keep_freed_memory(args.device, True)
        planned = self.state.max_steps
        self.state.max_steps = 0 if planned == UNKNOWN_LENGTH else planned  # the progress bar's total
        self.control = self.callback_handler.on_train_begin(args, self.state, self.control)
        self.state.max_steps = planned
        if args.eval_on_start:
            self._evaluate(None, None, skip_scheduler=True)

    def _check_own_loop_schedule(self) -> None:
        args = self.args
        for name in ("logging", "eval", "save", "generate_completions"):
            if getattr(args, f"{name}_strategy") == "epoch":
                raise ValueError(f"A loop of step() calls has no epochs. Set {name}_strategy='steps'.")
        if args.num_total_batches is None:
            for name in ("logging", "eval", "save", "generate_completions", "warmup"):
                if 0 < (getattr(args, f"{name}_steps") or 0) < 1:
                    raise ValueError(f"{name}_steps is a ratio of a run of unknown length. Set max_steps.")

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        kind = self.args.lr_scheduler_type.value
        is_open_ended = kind.startswith(("constant", "inverse_sqrt", "reduce", "greedy"))
        if self.lr_scheduler is not None or num_training_steps != UNKNOWN_LENGTH or is_open_ended:
            return super().create_scheduler(num_training_steps, optimizer)
        if kind != "linear":
            raise ValueError(f"lr_scheduler_type={kind!r} needs the length of the run. Set max_steps.")
        warnings.warn(
            "The learning rate stays constant, since the run has no length. Set max_steps to decay it.", stacklevel=1
        )
        self.lr_scheduler = get_scheduler(
            "constant_with_warmup", optimizer or self.optimizer, int(self.args.warmup_steps)
        )
        self._created_lr_scheduler = True
        return self.lr_scheduler

    def _enter_own_loop(self) -> None:
        if self.is_in_train:
            raise RuntimeError("step() cannot run inside train().")
        self._ready_to_run()
        if not self._own_loop_open:
            self._open_own_loop()

    def _own_step(self, update: Callable[[], tuple[float, int]]) -> dict[str, float]:
        """What Trainer's loop does around `training_step`."""
        args, handler, model = self.args, self.callback_handler, self.model_wrapped
        self.control = handler.on_step_begin(args, self.state, self.control)
        self._tr_loss += self._run_update(update)
        grad_norm = self._get_grad_norm(model, self._clip_grad_norm(model) if args.max_grad_norm > 0 else None)
        self.control = handler.on_pre_optimizer_step(args, self.state, self.control)
        self.optimizer.step()
        self.control = handler.on_optimizer_step(args, self.state, self.control)
        rate = self._get_learning_rate()
        if not (
            self.accelerator.optimizer_step_was_skipped or isinstance(self.lr_scheduler, ReduceLROnPlateau | GreedyLR)
        ):
            self.lr_scheduler.step()
        model.zero_grad()
        self.state.global_step += 1
        self.control = handler.on_step_end(args, self.state, self.control)
        self._maybe_log_save_evaluate(self._tr_loss, grad_norm, model, None, 0, None, self._own_loop_start, rate)
        if self.control.should_training_stop:
            if args.load_best_model_at_end and self.state.best_model_checkpoint is not None:
                self._load_best_model()
            self.control = handler.on_train_end(args, self.state, self.control)
            self._own_loop_open = False
            keep_freed_memory(args.device, False)
            self._finish_run()
        return {"lr": rate, "learning_rate": rate} | ({} if grad_norm is None else {"grad_norm": float(grad_norm)})
