"""The optimizer and the scheduler, which are built when a run begins, or when a script first reads them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..distributed.accelerators import accumulate_over
from ..run.load import LoadedParts
from ..utils.overrides import overriding
from .critics import WithCritics
from .schedules import UNKNOWN_LENGTH, give_critic_its_rate, needs_length, schedule_without_length
from .trl.own_train import patch_for_trls_train


class _BuiltOnFirstRead:
    """An attribute that builds the optimizer and the scheduler when a script reads it. TRL built both at once."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, trainer: "WithOptimizer | None", owner: type | None = None) -> Any:
        if trainer is None:
            return self
        if trainer._builds_on_read and not trainer._is_building:
            trainer._build_for_script()
        return vars(trainer)[self.name]

    def __set__(self, trainer: "WithOptimizer", value: Any) -> None:
        if self.name == "lr_scheduler" and not trainer._is_building:
            trainer._created_lr_scheduler = False  # otherwise Trainer would replace the user's scheduler
        trainer.__dict__[self.name] = value


class WithOptimizer(WithCritics):
    """Wraps the model for the back end, builds the optimizer and the scheduler, and takes optimizer steps."""

    optimizer: Any = _BuiltOnFirstRead()
    lr_scheduler: Any = _BuiltOnFirstRead()
    _is_building = True  # the trainer, its optimizer or its scheduler is being made
    _builds_on_read = True  # no script has read the optimizer yet, and no run has begun
    _read_schedule: tuple[Any, int] | None = None  # the optimizer and run length of the scheduler that a script read

    def __init__(self, loaded: LoadedParts, **stock: Any) -> None:
        super().__init__(loaded, **stock)
        self._is_building = False

    @contextmanager
    def _building(self) -> Iterator[None]:
        with overriding() as override:
            override(self, "_is_building", True)
            yield

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        """Make Trainer's optimizer, with the critic's weights in groups of their own if they have their own rate."""
        with self._building():
            is_new, optimizer = self.optimizer is None, super().create_optimizer(model)
        if is_new and self._run.backend.separates_critic:
            give_critic_its_rate(optimizer, self.model.value_model, self.args)
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Make Trainer's scheduler, or a constant one for a run of unknown length."""
        with self._building():
            optimizer = optimizer or self.optimizer or self.create_optimizer()
            if self.lr_scheduler is None and num_training_steps == UNKNOWN_LENGTH and needs_length(self.args):
                self.lr_scheduler, self._created_lr_scheduler = schedule_without_length(optimizer, self.args), True
            return super().create_scheduler(num_training_steps, optimizer)

    def _prepare_models(self) -> None:
        """Make the models ready to run outside `train()`."""
        self._follow_settings()
        if not self._is_prepared and self._run.backend.needs_wrapping:
            self._prepare_optimizer(self.args.num_total_batches or UNKNOWN_LENGTH)

    def _build_for_script(self) -> None:
        """Build the optimizer and the scheduler. If `train()` is overridden, also make the models behave as in TRL."""
        updates, self._builds_on_read = self.args.num_total_batches or UNKNOWN_LENGTH, False
        has_own_loop = not getattr(self.train, "__module__", "").startswith("hf_ppo_ext.")
        if has_own_loop:
            self._use_second_network("the trainer has a train() of its own")
        self._prepare_models()
        if not self._is_prepared:
            self._read_schedule = self.optimizer, updates  # keeps a scheduler that the script has already created
            self._prepare_optimizer(updates)
        self._read_schedule = None if self.state.global_step else (self.optimizer, updates)
        if has_own_loop:
            undo, frozen = self._trl.patches, [self.ref_model, self.reward_model]
            accumulate_over(undo, self.accelerator, self.args.gradient_accumulation_steps)
            patch_for_trls_train(undo, self.model_wrapped, self.model, frozen, self.stop_token_id)

    def _prepare_optimizer(self, max_steps: int) -> None:
        """Wrap the model and make the optimizer, unless both are done, and start the schedule anew."""

        def wrap() -> tuple[Any, Any, Any]:
            super(WithOptimizer, self)._prepare_for_training(max_steps, None, None)
            return self.model_wrapped, self.optimizer, self.lr_scheduler

        if not self._is_prepared:
            self._log_critic()
        self._drop_fitted_critic()
        with self._building():
            # The script may hold the scheduler, or have loaded a state into it.
            keeps = self._created_lr_scheduler and self._read_schedule == (self.optimizer, max_steps)
            self._created_lr_scheduler &= not keeps
            self.lr_scheduler = self._run.backend.wrap_with_trainer(wrap)
            self.callback_handler.lr_scheduler = self.create_scheduler(max_steps)
            self._created_lr_scheduler |= keeps
            for group in self.optimizer.param_groups:  # so that resuming can detect a changed learning rate
                group.setdefault("initial_lr", group["lr"])
        self._is_prepared, self._read_schedule = True, None
        self.callback_handler.model = self.model.view_for_callbacks()

    def _clip_grad_norm(self, model: Any) -> Any:
        norm = self._run.backend.clip_gradients(self.model, self.args.max_grad_norm)
        return super()._clip_grad_norm(model) if norm is None else norm

    def _optimizer_step(self) -> None:
        if self.args.max_grad_norm > 0:
            self._clip_grad_norm(self.model_wrapped)
        self.optimizer.step()
        self.model_wrapped.zero_grad()
