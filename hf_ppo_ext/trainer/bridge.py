"""The seam to `transformers.Trainer`: how an update runs inside its loop, and how two networks pass through its saving.

Trainer draws `gradient_accumulation_steps` batches for each of its steps, and those are one rollout. The update runs
with the last of them, and leaves its final gradient in place. Trainer then steps, schedules, logs, evaluates and saves.
"""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import EarlyStoppingCallback, Trainer, TrainerControl, TrainerState, get_scheduler
from transformers.integrations.deepspeed import deepspeed_load_checkpoint
from transformers.trainer_callback import ExportableState
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import TrainOutput

from ..backends.deepspeed import DeepSpeed
from ..backends.replicated import Backend
from ..config import PPOConfig
from ..distributed.accelerators import isolated_accelerator
from ..forward.cpu import keep_freed_memory
from ..rollout.datasets import Row, count_rows, evaluation_loader, is_stream, rollouts_per_epoch, training_loader
from ..saving.publisher import warn_of_failed_push
from ..saving.records import read_state, verified_state
from ..utils.overrides import overriding
from .averaging import WeightAveraging
from .callbacks import CheckpointOnSignal, GuardedCallbacks, protect_secrets
from .checks import FixedSettings, refuse_spent_schedule
from .resuming import SettingChanges
from .step_loop import OPEN_ENDED, UNKNOWN_LENGTH, StepLoop
from .storage import Storage


class TrainerBridge(Trainer):
    """A Trainer whose every step is one on-policy update.

    A subclass calls `attach`, and supplies the five methods that raise. It shares no private state.
    """

    args: PPOConfig
    callback_handler: Any
    control: TrainerControl
    lr_scheduler: Any
    backend: Backend
    storage: Storage
    _prepared = False  # the model is wrapped, and there is an optimizer
    _started = False  # a run has begun, by `train` or by `step`
    _has_final_fit_ahead = False
    _resumed_from: str | None = None  # what `resume` loaded, until an update moves on from it

    def attach(self, backend: Backend, storage: Storage) -> None:
        """Finish the construction, with the parts that need Trainer's accelerator."""
        self.backend, self.storage, self.step_loop = backend, storage, StepLoop(self)
        self.state.episode, self._fixed_settings = 0, FixedSettings(self.args)
        storage.optimizer_class = None if self.optimizer is None else type(self.optimizer).__name__
        protect_secrets(self.args)
        use_cache = getattr(self.model.policy.config, "use_cache", True)
        self.callback_handler = GuardedCallbacks(self.callback_handler, storage.is_private, use_cache)
        self.averaging = WeightAveraging(lambda: vars(self)["optimizer"])  # which builds none
        self.add_callback(self.averaging)
        self.callback_handler.model = self.model.view_for_callbacks()
        if stock := self.pop_callback(JITCheckpointCallback):
            self.add_callback(CheckpointOnSignal(stock, backend.ranks))
        if self.args.gradient_checkpointing:  # here too, since a user's loop never calls train()
            settings = dict(self.args.gradient_checkpointing_kwargs or {})
            options = {name: settings.pop(name) for name in ("every_n_layers", "offload") if name in settings}
            self.model.activation_checkpointing_enable(settings, **options)
        if self.args.push_to_hub:
            self.init_hf_repo()

    def create_accelerator_and_postprocess(self) -> None:
        """Build Trainer's accelerator, with a state that no other config or accelerator can reset."""
        create = super().create_accelerator_and_postprocess
        isolated_accelerator(lambda: create() or self.accelerator, self.args.mixed_precision)

    def run_update(self, rows: list[Row]) -> Mapping[str, float]:
        """Train on the prompts in `rows`, but for the last optimizer step. Returns metrics that include `loss`."""
        raise NotImplementedError

    def after_training(self) -> None:
        """Do what is left between the last update and the last push."""
        raise NotImplementedError

    def _follow_settings(self) -> None:
        """Take up the settings that a callback or a script has changed, or refuse them."""
        self._fixed_settings.check(self.args)

    def weights_changed(self) -> None:
        """Take note that other weights were loaded."""
        raise NotImplementedError

    def run_state(self) -> dict[str, Any]:
        """Return what a resumed run needs beyond weights and Trainer's own files."""
        raise NotImplementedError

    def load_run_state(self, state: dict[str, Any] | None) -> None:
        """Take up what `run_state` returned, or with None start afresh."""
        raise NotImplementedError

    # Trainer's loop

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None
    ) -> TrainOutput:
        """Run Trainer's loop, with our own search for a checkpoint before it and the last push after it."""
        if not self._has_prompts:
            raise ValueError("train() needs a train_dataset. Without one, call generate() and step() yourself.")
        self.args._derive(count_rows(self.train_dataset))  # the script may have changed the settings since
        if self.args.num_total_batches is None:
            raise ValueError("The length of train_dataset is unknown. Set total_episodes or max_steps.")
        checkpoint = resume_from_checkpoint
        if checkpoint is None:
            checkpoint = self._resumed_from or self._pending_checkpoint()
        checkpoint = self.storage.find_checkpoint(checkpoint) if checkpoint else None
        self._choose_best_metric()
        self.averaging.switch(training=False)  # as a checkpoint has the weights
        self.step_loop.is_open = False
        if self.is_deepspeed_enabled and self._prepared:
            self.accelerator.deepspeed_engine_wrapped = None  # or Trainer would destroy the engine
        keep_freed_memory(self.args.device, True)
        try:
            output = super().train(checkpoint, trial, ignore_keys_for_eval)
        finally:
            self.is_in_train = False
            keep_freed_memory(self.args.device, False)
        self._finish_run()
        return output

    @property
    def _has_prompts(self) -> bool:
        return self.train_dataset is not None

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
        """Return this process's loader of training rows."""
        return training_loader(self.train_dataset, self.args, self.backend.ranks)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        """Return this process's loader of `eval_dataset`: a set, the name of one, or by default the trainer's."""
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise ValueError("Evaluation needs an eval_dataset.")
        return evaluation_loader(dataset, self.args._eval_prompts_per_batch, self.backend.ranks)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """Evaluate as Trainer does, with a schedule-free optimizer's averaged weights."""
        self.prepare_models()
        with self.averaging.averaged():
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Raise, since PPO has no labels."""
        raise NotImplementedError("PPO has no labels to predict. Use generate() or evaluate().")

    def set_initial_training_values(self, args: Any, dataloader: DataLoader) -> tuple[int, ...]:
        """Size the run. An epoch is as many whole rollouts as the prompts fill."""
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
        rows = self._draw_rows(epoch_iterator, num_batches)
        nothing = torch.zeros(0, dtype=torch.long)  # for Trainer's count of input tokens, which we keep ourselves
        batches = [{"input_ids": nothing, "attention_mask": nothing} for _ in range(num_batches)]
        return [*batches[:-1], {**batches[-1], "rows": rows}], None

    def _draw_rows(self, epoch_iterator: Iterator, num_batches: int) -> list[Row]:
        return [row for _ in range(num_batches) for row in next(epoch_iterator)]

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Run the update if `inputs` has the rollout's rows, and return its loss."""
        loss = self._guarded(lambda: self.run_update(inputs["rows"]))["loss"] if "rows" in inputs else 0.0
        return torch.tensor(loss, device=self.args.device)

    def _guarded(self, update: Callable[[], Mapping[str, float]]) -> Mapping[str, float]:
        """Run an update, and leave no gradient behind if it fails."""
        refuse_spent_schedule(self.lr_scheduler)
        self._follow_settings()
        self.averaging.switch(training=True)
        self._resumed_from = None
        self.storage.networks_changed()
        try:
            metrics = update()
        except BaseException:
            self.model.zero_grad()
            raise
        if self.args.torch_empty_cache_steps and self.state.global_step % self.args.torch_empty_cache_steps == 0:
            clear_device_cache()
        return metrics

    def optimizer_step(self) -> None:
        """Take one of the optimizer steps inside an update."""
        if self.args.max_grad_norm > 0:
            self._clip_grad_norm(self.model_wrapped)
        self.optimizer.step()
        self.model_wrapped.zero_grad()

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> tuple:
        self._prepare(max_steps)
        self._started = True
        self.storage.begin_run(resume_from_checkpoint)
        self.load_run_state(self._restore(Path(resume_from_checkpoint), max_steps) if resume_from_checkpoint else None)
        self.callback_handler.train_dataloader = train_dataloader
        return self.model_wrapped, train_dataloader

    def _restore(self, folder: Path, max_steps: int) -> dict[str, Any]:
        """Load the optimizer and the schedule under this run's settings, and return the saved `run_state`."""
        changes = SettingChanges(folder, self.args)
        with changes.keeping_settings(self.optimizer, self.lr_scheduler):
            if self.is_deepspeed_enabled or self.is_fsdp_enabled:  # Trainer has loaded the others already
                self._load_from_checkpoint(str(folder))
            self.backend.load_optimizer(folder, self.optimizer)
            self.lr_scheduler.load_state_dict(torch.load(folder / "scheduler.pt", weights_only=True))
        self._load_scaler(str(folder))
        self.averaging.is_training = False  # the models now hold what was saved
        if self.storage.facts.critic_fit is not None:
            self.averaging.restart(self.model.value_model.parameters())
        self.state.compute_steps(self.args, max_steps)  # Trainer would keep the saved logging, eval and save steps
        return changes.run_state(read_state(folder)["run"])

    def _prepare(self, max_steps: int) -> None:
        """Wrap the model and make the optimizer, if that is still to do, and start the schedule anew."""
        if self._prepared and isinstance(self.backend, DeepSpeed):
            self.lr_scheduler = self.backend.restart(self.optimizer, self.lr_scheduler)
            self.create_scheduler(max_steps)
        else:
            super()._prepare_for_training(max_steps, None, None)
            if isinstance(self.backend, DeepSpeed):
                self.lr_scheduler = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)
                self.backend.start(self.model_wrapped, self.optimizer, self.lr_scheduler)
        for group in self.optimizer.param_groups:  # most schedulers do this. It shows a changed rate on resuming.
            group.setdefault("initial_lr", group["lr"])
        self._prepared = True
        self.callback_handler.model = self.model.view_for_callbacks()
        self.callback_handler.lr_scheduler = self.lr_scheduler

    def prepare_models(self) -> None:
        """Make the models ready to run outside `train()`: resume if the config says so, and shard them."""
        self._follow_settings()
        if not self.is_in_train and (checkpoint := self._pending_checkpoint()):
            self.resume(checkpoint)
        elif not self._prepared and (self.is_deepspeed_enabled or self.is_fsdp_enabled):
            self._prepare(self.args.num_total_batches or UNKNOWN_LENGTH)

    def resume(self, checkpoint: str | os.PathLike | bool = True) -> None:
        """Take up a loop of `generate` and `step` where a checkpoint left it.

        Args:
            checkpoint: Its folder, or True for the newest whole one in `output_dir`. `"auto"` is that too, but starts
                afresh if there is none.
        """
        folder, self._resumed_from = self.storage.find_checkpoint(checkpoint), None
        self.step_loop.start_run(folder)
        self._resumed_from = folder

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        """Make Trainer's optimizer, with the critic's weights in groups of their own if they have their own rate."""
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

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Make Trainer's scheduler, or a constant one for a run of unknown length."""
        kind = self.args.lr_scheduler_type.value
        if self.lr_scheduler is not None or num_training_steps != UNKNOWN_LENGTH or kind.startswith(OPEN_ENDED):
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

    # Trainer's saving

    def save_pretrained(self, save_directory: str | os.PathLike) -> None:
        """Write the policy, its tokenizer and card, and with `save_value_model` the critic. Never pushes.

        Args:
            save_directory: The folder. The critic goes to `_value_model/` inside it.
        """
        self._follow_settings()
        with self.averaging.averaged():
            self.storage.export(Path(save_directory), self.state)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save as `save_pretrained` does. As in Trainer, also push if `push_to_hub=True`.

        Args:
            output_dir: The folder. Default: the config's.
        """
        folder = Path(output_dir or self.args.output_dir)
        self.save_pretrained(folder)
        if self.args.push_to_hub and not _internal_call:
            self._push("Model save", saved=folder.resolve() == Path(self.args.output_dir).resolve())

    def create_model_card(self, **kwargs: Any) -> None:
        """Write the cards of the policy and the critic to `output_dir`.

        Args:
            kwargs: Such as `dataset_name`, `tags`, `license` and `language`. They also hold for later saves.
        """
        self.storage.facts.update(kwargs)
        if self.is_world_process_zero():
            self.storage.exporter.write_cards(Path(self.args.output_dir), self.storage.card_facts(self.state))

    def init_hf_repo(self, token: str | None = None, private: bool | None = None, revision: str | None = None) -> None:
        """Create the repos, and check write access to them.

        Args:
            token: Default: `hub_token`.
            private: Whether new repos are private. Default: `hub_private_repo`.
            revision: The branch. Default: `hub_revision`.
        """
        if hasattr(self, "storage"):  # Trainer's constructor asks before ours has checked its inputs
            self.hub_model_id = self.storage.open_repos(token, private, revision)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Save to `output_dir` and publish the policy, and with `save_value_model` the critic to its own repo.

        Args:
            commit_message: The message of both commits.
            blocking: Whether to wait for the upload.
            token: For this push. Default: `hub_token`.
            revision: The branch, for this push. Default: `hub_revision`.
            private: Whether new repos are private. Default: `hub_private_repo`.
            kwargs: As for `create_model_card`.

        Returns:
            The policy's commit, or with `blocking=False` its future. None on all but the first process.
        """
        self.storage.facts.update(kwargs)
        return self._push(
            commit_message or "End of training", blocking, token=token, revision=revision, private=private
        )

    def _push(self, message: str, blocking: bool = True, *, saved: bool = False, **access: Any) -> Any:
        if not saved:
            self.save_pretrained(self.args.output_dir)
        raises = not (self.is_in_train or self._has_final_fit_ahead)  # a failure of the Hub must not end a run
        with self.storage.keeping_repos():
            try:
                self.init_hf_repo(**access)  # again: access and privacy may have changed
            except (OSError, RuntimeError) as error:  # the second is how the other processes hear of it
                if raises:
                    raise
                warn_of_failed_push(error)
                return None
            self._announce_push()  # only now is it known whether the run is private
            return self.storage.push(message, self.create_model_card, blocking=blocking, raises=raises)

    def _announce_push(self) -> None:
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.storage.facts.update({"tags": getattr(self.callback_handler.model, "model_tags", None)})

    def _finish_run(self) -> None:
        """Fit the critic if that is asked for, and push. Each result is saved before work that could fail."""
        is_signalled = any(getattr(callback, "has_stopped_run", False) for callback in self.callback_handler.callbacks)
        if self.args.final_value_episodes and not is_signalled:  # a signal leaves no time for it
            with overriding() as override:
                override(self, "_has_final_fit_ahead", True)
                self.after_training()
        if self.args.push_to_hub:
            self._push("End of training")
        elif self.args.final_value_episodes:
            self.save_pretrained(self.args.output_dir)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> TrainOutput:
        with overriding() as override:  # at a limit of 1, Trainer would delete every other run's checkpoints too
            override(self.args, "save_total_limit", None)
            output = super()._finalize_training(*args, **kwargs)
        if self.args.save_total_limit == 1 and (best := self.state.best_model_checkpoint):
            self.storage.checkpoints.rotate(Path(self.args.output_dir, Path(best).name), best, 1, self.storage.run_id)
        return output

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        stateful = [
            item for item in (*self.callback_handler.callbacks, self.control) if isinstance(item, ExportableState)
        ]
        self.state.stateful_callbacks = TrainerState(stateful_callbacks=stateful).stateful_callbacks
        with self.storage.saving_checkpoint(self.state, self.run_state(), self._announce_push) as folder:
            if not self.args.save_only_model:
                self.backend.save_optimizer(folder, self.model_wrapped, self.optimizer)
                with self.backend.ranks.together():
                    self._save_rng_state(str(folder))
                    self._save_scaler(str(folder))
                    if self.args.should_save:
                        torch.save(self.lr_scheduler.state_dict(), folder / "scheduler.pt")

    def _load_from_checkpoint(
        self, resume_from_checkpoint: str, model: Any = None, with_reference: bool = True
    ) -> None:
        if with_reference and self._resumed_from and os.path.samefile(self._resumed_from, resume_from_checkpoint):
            return  # `resume` has loaded these weights, and the critic may have been fitted since
        self.storage.checkpoints.load_weights(Path(resume_from_checkpoint), with_reference=with_reference)
        self.storage.networks_changed()
        self.weights_changed()
        if self.is_deepspeed_enabled:  # its optimizer holds master weights, which would undo that at the next step
            deepspeed_load_checkpoint(self.model_wrapped, resume_from_checkpoint, load_module_strict=False)

    def _load_best_model(self) -> None:
        with self.backend.ranks.together():
            if self.backend.ranks.index == 0:
                verified_state(Path(self.state.best_model_checkpoint))
        self._load_from_checkpoint(self.state.best_model_checkpoint, with_reference=False)
        self.storage.best_model_loaded(self.state)
        self.backend.ranks.gather(None)  # Trainer goes on to delete checkpoints
