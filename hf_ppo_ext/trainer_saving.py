"""Trainer's saving and Hub methods, for two networks."""

import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments
from transformers.integrations.deepspeed import deepspeed_load_checkpoint
from transformers.trainer_callback import ExportableState

from .config import PPOConfig
from .distributed.backends import Backend
from .saving.cards import CardFacts
from .saving.checkpoints import Checkpoints, check_resumable, newest_whole, read_state
from .saving.exports import Exporter
from .saving.hub import HubRepos, Publisher
from .saving.provenance import git_state

# TrainingArguments fields that belong on a card, beside our own
CARD_SETTINGS = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "optim", "weight_decay", "max_grad_norm"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "bf16", "fp16", "seed"),
)
NOT_FOR_CARDS = ("_path", "_kwargs", "completions", "generations", "value_model", "shard_size", "num_proc")


class SavingTrainer(Trainer):
    args: PPOConfig
    backend: Backend
    _checkpoints: Checkpoints | None = None

    def _set_up_saving(self, exporter: Exporter, own_reference: Any) -> None:
        exporter.refuse_own_base(self.args.output_dir)
        self._exporter = exporter
        self._checkpoints = Checkpoints(exporter, own_reference, self.backend.ranks)
        self._facts = CardFacts(git=git_state())
        self._repos: HubRepos | None = None
        self._publisher = Publisher(Path(self.args.output_dir)) if self.is_world_process_zero() else None
        if self.args.push_to_hub:
            self.init_hf_repo()

    def _run_state(self) -> dict[str, Any]:
        """What a resumed run needs beyond weights and Trainer's own files."""
        raise NotImplementedError

    # Exports

    def save_pretrained(self, save_directory: str | os.PathLike) -> None:
        """Write the plain policy and tokenizer, and with `save_value_model` the critic. Never pushes."""
        self._exporter.export(Path(save_directory), self._card_facts())
        with self.backend.ranks.together():
            if self.args.should_save:
                self._write_settings(Path(save_directory))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Like `save_pretrained`. As in Trainer, it also pushes if `push_to_hub=True`."""
        pushes = self.args.push_to_hub and not _internal_call
        folder = Path(output_dir or self.args.output_dir)
        self.save_pretrained(folder)
        if pushes:
            self._push("Model save", saved=folder.resolve() == Path(self.args.output_dir).resolve())

    def create_model_card(self, **kwargs: Any) -> None:
        """Write the cards. Keywords such as `dataset_name`, `tags` and `license` also hold for later saves."""
        self._facts.update(kwargs)
        if self.is_world_process_zero():
            self._exporter.write_cards(Path(self.args.output_dir), self._card_facts())

    def _write_settings(self, folder: Path) -> None:
        """As JSON: Trainer's pickle would hold `hub_token`."""
        text = json.dumps(self.args.to_dict(), indent=2, default=str)
        (folder / "training_args.json").write_text(text + "\n", encoding="utf-8")

    def _card_facts(self) -> CardFacts:
        settings, stock = self.args.to_dict(), {field.name for field in fields(TrainingArguments)}
        own = [name for name in settings if name not in stock and not any(part in name for part in NOT_FOR_CARDS)]
        self._facts.hyperparameters = {
            name: settings[name] for name in (*CARD_SETTINGS, *own) if settings[name] is not None
        }
        latest = {name: value for line in self.state.log_history for name, value in line.items()}
        self._facts.metrics = {
            name: value
            for name, value in latest.items()
            if name.startswith(("objective/", "rewards/", "eval_", "val/explained", "episode", "step"))
            and not name.endswith(("runtime", "per_second"))
            and isinstance(value, int | float)
        }
        return self._facts

    # The Hub

    def init_hf_repo(self, token: str | None = None, private: bool | None = None, revision: str | None = None) -> None:
        """Create the repos and check write access to them."""
        if self._checkpoints is None:  # Trainer's constructor asks before ours has checked its inputs
            return
        args, ranks = self.args, self.backend.ranks
        with ranks.together():
            if self.is_world_process_zero():
                self._repos = HubRepos.open(
                    args.hub_model_id or Path(args.output_dir).absolute().name,
                    args.save_value_model and (args.hub_value_model_id or True),
                    token=token or args.hub_token,
                    private=args.hub_private_repo if private is None else private,
                    revision=revision or args.hub_revision,
                )
        names = self._repos and (self._repos.policy, self._repos.critic, self._repos.revision)
        self._facts.policy_repo, self._facts.critic_repo, self._facts.revision = ranks.gather(names)[0]
        self._exporter.refuse_own_base(str(self._facts.policy_repo))
        self.hub_model_id = self._facts.policy_repo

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

        `kwargs` go to `create_model_card`. Returns the policy's commit, or with `blocking=False` its future.
        """
        self._facts.update(kwargs)
        return self._push(
            commit_message or "End of training", blocking, token=token, revision=revision, private=private
        )

    def _push(
        self, message: str, blocking: bool = True, *, saved: bool = False, raises: bool = True, **access: Any
    ) -> Any:
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if not saved:
            self.save_pretrained(self.args.output_dir)
        standing = self._repos, self._facts.revision
        if raises:
            self.init_hf_repo(**access)  # again: access and privacy may have changed
        try:
            with self.backend.ranks.together():
                if self._publisher is None or self._repos is None:
                    return None
                self.create_model_card()
                future = self._publisher.push_output(self._repos, message, raises=raises)
                return future.result() if blocking else future
        finally:
            if standing[0] is not None:  # this call's token and revision were for this call
                self._repos, self._facts.revision = standing

    def _finish_run(self) -> None:
        if self.args.push_to_hub:
            self._push("End of training", raises=False)

    # Checkpoints

    def _geometry(self) -> dict[str, Any]:
        sizes = {name: getattr(self.args, name) for name in ("batch_size", "world_size", "num_mini_batches")}
        return {**sizes, "backend": self.backend.name}

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        assert self._checkpoints is not None
        args, state = self.args, self.state
        folder = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        best = folder.with_name(f"checkpoint-{state.best_global_step}")
        best_checkpoint = str(best) if self.backend.ranks.gather(best == folder or best.is_dir())[0] else None
        record = {"geometry": self._geometry(), "has_optimizer": not args.save_only_model, "run": self._run_state()}
        state.best_model_checkpoint = best_checkpoint or state.best_model_checkpoint

        with self._checkpoints.writing(folder, self._card_facts(), record) as staging:
            if not args.save_only_model:
                self.backend.save_optimizer(staging, self.model_wrapped, self.optimizer)
            with self.backend.ranks.together():
                if not args.save_only_model:
                    self._save_rng_state(str(staging))
                    self._save_scaler(str(staging))
                if args.should_save:
                    self._write_trainer_files(staging)

        if args.push_to_hub and self._publisher is not None and self._repos is not None and args.hub_strategy != "end":
            self.callback_handler.on_push_begin(args, state, self.control)
            message = f"Training in progress, step {state.global_step}"
            self._publisher.push_checkpoint(self._repos, folder, args.hub_strategy, args.hub_always_push, message)
        self._checkpoints.rotate(folder, state.best_model_checkpoint, args.save_total_limit)

    def _write_trainer_files(self, folder: Path) -> None:
        stateful = [
            item for item in (*self.callback_handler.callbacks, self.control) if isinstance(item, ExportableState)
        ]
        self.state.stateful_callbacks = type(self.state)(stateful_callbacks=stateful).stateful_callbacks
        self.state.save_to_json(str(folder / "trainer_state.json"))
        self._write_settings(folder)
        if not self.args.save_only_model:
            torch.save(self.lr_scheduler.state_dict(), folder / "scheduler.pt")

    def _find_checkpoint(self, checkpoint: str | os.PathLike | bool) -> str:
        """The folder to resume from, checked before anything changes."""
        ranks, folder = self.backend.ranks, None
        with ranks.together():
            if ranks.index == 0:
                folder = newest_whole(Path(self.args.output_dir)) if checkpoint is True else Path(str(checkpoint))
                state = read_state(folder)
                check_resumable(folder, state, self._geometry())
                print(f"Resuming from {folder}, after {state['run']['episode']} episodes.")
        return str(ranks.gather(folder)[0])

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        assert self._checkpoints is not None
        self._checkpoints.load_weights(Path(resume_from_checkpoint), with_reference=True)
        self._load_deepspeed_state(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        assert self._checkpoints is not None
        self._checkpoints.load_weights(Path(self.state.best_model_checkpoint), with_reference=False)
        self._load_deepspeed_state(self.state.best_model_checkpoint)
        self.backend.ranks.gather(None)  # Trainer goes on to delete checkpoints

    def _load_deepspeed_state(self, folder: str) -> None:
        """Its optimizer holds master weights, which would undo a plain load at the next step."""
        if self.is_deepspeed_enabled:
            deepspeed_load_checkpoint(self.model_wrapped, folder, load_module_strict=False)
