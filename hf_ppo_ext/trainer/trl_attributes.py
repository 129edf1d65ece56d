"""The attributes of TRL 1.12's trainer that scripts assign, and that a subclass's own `train()` reads."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from ..distributed.accelerators import accumulate_over
from ..modeling.parts import Model
from ..rollout.collector import Collector
from ..rollout.datasets import Row, count_rows
from ..rollout.loaders import EvalLoaderRows, LoaderFeed, collate_prompts, pooled_rows, rollout_loader
from ..utils.overrides import overriding
from .bridge import TrainerBridge
from .own_train import call_through, silence_dropout, stop_only_at
from .step_loop import UNKNOWN_LENGTH


class _BuiltOnFirstUse:
    """The optimizer or the scheduler. Trainer's own code sees None until it has made one, and a user's never does."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, trainer: "TRLAttributes | None", owner: type | None = None) -> Any:
        if trainer is None:
            return self
        if not (trainer._is_building or trainer._started or trainer._lent):
            trainer._build_for_user()
        return vars(trainer)[self.name]

    def __set__(self, trainer: "TRLAttributes", value: Any) -> None:
        if self.name == "lr_scheduler" and not trainer._is_building:
            trainer._created_lr_scheduler = False  # or Trainer would replace the user's
        trainer.__dict__[self.name] = value


class TRLAttributes(TrainerBridge):
    """Adds what TRL's constructor builds at once. Here each is built on first use, and our own loop needs none."""

    collector: Collector
    policy_model: Model
    ref_model: Model | None
    reward_model: Model | None
    stop_token_id: Any
    optimizer = _BuiltOnFirstUse()
    lr_scheduler = _BuiltOnFirstUse()
    _is_building = True  # the trainer, its optimizer or its scheduler is being made
    _lent: ExitStack | None = None  # undoes what was changed for a user's loop
    _lent_schedule: tuple[Any, int] | None = None  # the optimizer and the updates that the scheduler was made for
    _feed: LoaderFeed | None = None
    _own_loader: Iterable[Any] | None = None
    _own_eval_loader: Iterable[Any] | None = None
    _built_loader: tuple[Any, DataLoader] | None = None  # with the dataset that it reads

    # The optimizer and the scheduler

    @contextmanager
    def _building(self) -> Iterator[None]:
        with overriding() as override:
            override(self, "_is_building", True)
            yield

    def create_optimizer(self, model: Any = None) -> Any:
        """Make the optimizer, unless there is one."""
        with self._building():
            return super().create_optimizer(model)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Make the scheduler, unless there is one."""
        with self._building():
            if optimizer is None and self.optimizer is None:
                self.create_optimizer()
            return super().create_scheduler(num_training_steps, optimizer)

    def _build_for_user(self) -> None:
        """Prepare as `train()` would, and set things up for a loop like TRL's until one of ours begins."""
        updates = self.args.num_total_batches or UNKNOWN_LENGTH
        with self._building():
            self.prepare_models()
            if not self._prepared:
                self._lent_schedule = self.optimizer, updates  # one that the user asked `create_scheduler` for stays
                self._prepare(updates)
            self._lent_schedule = None if self._started else (self.optimizer, updates)
        self._lent = lent = ExitStack()
        accumulate_over(lent, self.accelerator, self.args.gradient_accumulation_steps)
        call_through(lent, self.model_wrapped, self.model)
        if getattr(self.train, "__module__", "").rpartition(".")[0] != __package__:  # a mere look changes no model
            silence_dropout(lent, (self.model, self.ref_model, self.reward_model))
            stop_only_at(lent, self.policy_model, self.stop_token_id)

    def _prepare(self, max_steps: int) -> None:
        with self._building():
            # The user may hold the scheduler, or have loaded a state into it.
            keeps = self._created_lr_scheduler and self._lent_schedule == (self.optimizer, max_steps)
            self._created_lr_scheduler &= not keeps
            super()._prepare(max_steps)
            self._created_lr_scheduler |= keeps
        self._lent_schedule = None

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> tuple:
        self._feed, self._first_update = None, self.state.global_step
        self._take_back()
        return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)

    def _guarded(self, update: Any) -> Any:
        self._take_back()  # a `step` after `resume` does not prepare again
        with ExitStack() as undo:
            accumulate_over(undo, self.accelerator, 1)  # all trainers in a process share this setting
            return super()._guarded(update)

    def _take_back(self) -> None:
        if self._lent is not None:
            self._lent.close()

    # Loaders

    @property
    def dataloader(self) -> Any:
        """Padded batches of `local_batch_size` prompts. Assign a loader, and `train()` takes its prompts from that."""
        if self._own_loader is not None or self.train_dataset is None:
            return self._own_loader
        if self._built_loader is None or self._built_loader[0] is not self.train_dataset:
            loader = rollout_loader(self.train_dataset, self.collector.encoder, self.args, self.backend.ranks)
            self._built_loader = self.train_dataset, loader
        return self._built_loader[1]

    @dataloader.setter
    def dataloader(self, loader: Iterable[Any] | None) -> None:
        self._own_loader = None if self._built_loader and loader is self._built_loader[1] else loader

    @property
    def eval_dataloader(self) -> Any:
        """Padded batches of the eval set. Assign a loader, and evaluation and sampled completions read that."""
        if self._own_eval_loader is not None or self.eval_dataset is None:
            return self._own_eval_loader
        if isinstance(self.eval_dataset, dict):
            raise AttributeError("A dict of eval sets has no one eval_dataloader. Build a DataLoader for each.")
        collate = partial(collate_prompts, self.collector.encoder, "eval_dataset")
        loader = DataLoader(self.eval_dataset, self.args.per_device_eval_batch_size, collate_fn=collate)
        return self.accelerator.prepare_data_loader(loader)

    @eval_dataloader.setter
    def eval_dataloader(self, loader: Iterable[Any] | None) -> None:
        self._own_eval_loader = loader

    @property
    def _has_prompts(self) -> bool:
        return self.train_dataset is not None or self._own_loader is not None

    @property
    def _eval_rows(self) -> Any:
        loader = self._own_eval_loader
        return self.eval_dataset if loader is None else EvalLoaderRows(loader, self.args.device)

    def _training_rows(self, count: int) -> Any:
        """Return the training set, or else up to `count` rows of an assigned `dataloader`."""
        if self._own_loader is None:
            return self.train_dataset
        return pooled_rows(self._own_loader, "trainer.dataloader", count, self.args, self.backend.ranks)

    def _all_eval_rows(self) -> Any:
        if self._own_eval_loader is None:
            return self.eval_dataset
        return pooled_rows(self._own_eval_loader, "trainer.eval_dataloader", None, self.args, self.backend.ranks)

    def _draw_rows(self, epoch_iterator: Iterator, num_batches: int) -> list[Row]:
        if self._own_loader is None:
            return super()._draw_rows(epoch_iterator, num_batches)
        if self._feed is None or self._feed.loader is not self._own_loader:
            is_resumed = self.state.global_step == self._first_update and not self.args.ignore_data_skip
            skipped = self.state.global_step if is_resumed else 0
            self._feed = LoaderFeed(self._own_loader, self.args, self.backend.ranks, skipped)
        return self._feed.draw()

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """Evaluate on `eval_dataset`. Default: an assigned `eval_dataloader`, or else the trainer's eval set."""
        if eval_dataset is None and self._own_eval_loader is not None:
            eval_dataset = self._eval_rows
        return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    # What else the body of TRL's `train()` reads

    @contextmanager
    def null_ref_context(self) -> Iterator[None]:
        """Let a PEFT policy stand in for the reference: with `ref_adapter_name` active, or else with no adapter."""
        policy, name = self.policy_model, self.args.ref_adapter_name
        with ExitStack() as undo:
            if name is not None:
                undo.callback(policy.set_adapter, policy.active_adapter)
                policy.set_adapter(name)
            elif hasattr(policy, "disable_adapter"):
                undo.enter_context(policy.disable_adapter())
            yield

    def _finish_construction(self) -> None:
        args, self._is_building = self.args, False
        if args.data_seed is None:  # or `accelerator.prepare` would share out a different shuffle on each process
            self.accelerator.dataloader_config.data_seed = args.seed
        self.train_dataset_len = count_rows(self.train_dataset)
        self.local_dataloader_batch_size = args.local_batch_size
        self.model_adapter_name, self.ref_adapter_name = args.model_adapter_name, args.ref_adapter_name
        self.sample_generations_freq = max(1, (args.num_total_batches or 0) // max(1, args.num_sample_generations))
