"""Beginning a run, afresh or from a checkpoint, and saving the checkpoints of both networks."""

import logging
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from ..reports import CriticFit, Target
from ..saving.checkpoints import read_memory, write_memory
from ..saving.pending import read_pending, write_pending
from ..saving.records import read_state, verified_state
from ..saving.resuming import SettingChanges
from ..types import PendingRollout
from .optimizer import WithOptimizer
from .schedules import UNKNOWN_LENGTH

logger = logging.getLogger(__name__)


class WithCheckpoints(WithOptimizer):
    """Replaces Trainer's saving and loading, which know of one model and no rollouts."""

    _has_started = False  # a run has begun, through `train`, `step` or `resume`
    _resumed_from: str | None = None  # the checkpoint that `resume` loaded, until the next update
    _pretraining: CriticFit | None = None  # the fit before the run's first update

    @property
    def _finished_rollouts(self) -> int:
        """How many rollouts the run has trained on, which decides where it is in its dataset."""
        return self.state.global_step

    def resume(self, checkpoint: str | os.PathLike | bool = True) -> None:
        """Resume a loop of `generate` and `step` calls from a checkpoint.

        Args:
            checkpoint: Its folder, or True for the newest whole one in `output_dir`. `"auto"` is that too, but starts
                afresh if there is none.
        """
        folder, self._resumed_from = self._find_checkpoint(checkpoint), None
        self._start_run(folder)
        self._resumed_from = folder

    def _find_checkpoint(self, checkpoint: str | os.PathLike | bool) -> str | None:
        """Return the folder to resume from, after giving the run the kind of critic that the checkpoint has."""
        if (folder := self._storage.locate_checkpoint(checkpoint)) is None:
            return None
        if self._has_probe and (saved := self._storage.saved_network(folder)) is not None:
            if saved.learning_rate is not None and not self._is_prepared:  # it decides the optimizer's groups
                self.args.value_learning_rate = saved.learning_rate
            self._use_second_network("the checkpoint holds one", saved.adapter)
        self._storage.check_checkpoint(folder, is_automatic=checkpoint == "auto")
        return folder

    def _prepare_for_fit(self, target: Target | None) -> None:
        """Before the first update, let the network that is about to be fitted become the run's critic."""
        wanted = self.args.resume_from_checkpoint
        resumes = wanted and not self._has_started and self._storage.locate_checkpoint(wanted) is not None
        if not (resumes or self.state.global_step) and not (self._is_prepared and target == "score"):
            self._use_second_network("fit_critic() pre-trains it")
        self._prepare_models()

    def _resumed_pretraining(self, target: Target | None) -> CriticFit | None:
        """Return the fit that a restarted script is repeating, if its checkpoint already builds on that fit."""
        is_restart = self._resumed_from is not None and self.args.resume_from_checkpoint == "auto"
        if not is_restart or self._pretraining is None or target not in (None, self._pretraining.target):
            return None
        logger.warning("The critic in %s has been pre-trained already, so it is not fitted again.", self._resumed_from)
        return self._pretraining

    def _prepare_models(self) -> None:
        if self.args.resume_from_checkpoint and not (self.is_in_train or self._has_started):
            self._follow_settings()
            self.resume(self.args.resume_from_checkpoint)
        super()._prepare_models()

    def _start_run(self, checkpoint: str | None) -> None:
        """Do what `train()` does before its first step."""
        if checkpoint is not None and not self._run.backend.needs_wrapping:
            self._load_from_checkpoint(checkpoint)
        updates = self.args.num_total_batches or UNKNOWN_LENGTH
        self._init_training_state(updates, updates, 1, checkpoint, None)
        self._prepare_for_training(updates, None, checkpoint)
        self._load_rng_state(checkpoint)
        self._averaging.switch(training=True)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> tuple:
        run = self._run
        self._trl.begin_run(self._finished_rollouts)
        run.ahead.pending = None
        self._prepare_optimizer(max_steps)
        self._has_started, self._builds_on_read = True, False
        self._storage.begin_run(resume_from_checkpoint)
        saved = self._restore(Path(resume_from_checkpoint), max_steps) if resume_from_checkpoint else {}
        self.state.episode = saved.get("episode", 0)
        self._storage.facts.scores_before |= saved.get("scores_before", {})
        run.load_state_dict(saved)
        run.reporter.begin_run(self._storage.run_id, self.state.global_step)
        if fit := saved.get("pretraining"):
            self._pretraining = CriticFit(**fit | {"errors": tuple(map(tuple, fit["errors"]))})
        self.callback_handler.train_dataloader = train_dataloader
        return self.model_wrapped, train_dataloader

    def _restore(self, folder: Path, max_steps: int) -> dict[str, Any]:
        """Load the optimizer and the schedule under this run's settings, and return the saved statistics."""
        changes, run, averaging = SettingChanges(folder, self.args), self._run, self._averaging
        with changes.keeping_settings(self.optimizer, self.lr_scheduler):
            if run.backend.needs_wrapping:  # elsewhere the weights are loaded by now
                self._load_from_checkpoint(str(folder))
            run.backend.load_optimizer(folder, self.optimizer)
            self.lr_scheduler.load_state_dict(torch.load(folder / "scheduler.pt", weights_only=True))
        self._load_scaler(str(folder))
        averaging.is_training = False  # the models now hold what was saved
        if self._storage.facts.critic_fit is not None:
            averaging.restart(self.model.value_model.parameters())
        self.state.compute_steps(self.args, max_steps)  # Trainer would keep the saved logging, eval and save steps
        run.rollouts.begin_update(self.state.global_step)
        record = read_state(folder)
        if self.args.max_staleness:
            run.ahead.pending = read_pending(folder, record["files"], run.backend.ranks)
        return changes.run_state(record["run"])

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._run.describe_for_exports()  # the latest rollout may have brought the first chat or image
        run, owners = self._run, (*self.callback_handler.callbacks, self.control)
        stateful = [each for each in owners if isinstance(each, ExportableState)]
        self.state.stateful_callbacks = TrainerState(stateful_callbacks=stateful).stateful_callbacks
        statistics = {"episode": self.state.episode, **run.state_dict(self._finished_rollouts, self.train_dataset)}
        statistics["scores_before"] = self._storage.facts.scores_before
        statistics["pretraining"] = self._pretraining and asdict(self._pretraining)
        saving = self._storage.saving_checkpoint(self.state, statistics, self._announce_push)
        with self._with_ppos_critic(), saving as folder:
            write_memory(folder, run.solver.tensors(), run.backend.ranks)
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
        self._drop_fitted_critic()
        self._storage.checkpoints.load_weights(Path(resume_from_checkpoint), with_reference=resumes)
        self._run.solver.load_tensors(read_memory(Path(resume_from_checkpoint), self._run.backend.ranks))
        self._storage.networks_changed()
        self._run.rollouts.weights_changed()
        self._run.backend.weights_loaded(self.model_wrapped, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        with (ranks := self._run.backend.ranks).together():
            if ranks.index == 0:
                verified_state(Path(self.state.best_model_checkpoint))
        self._load_from_checkpoint(self.state.best_model_checkpoint, resumes=False)
        self._storage.best_model_loaded(self.state)
        ranks.gather(None)  # a barrier, since the first process goes on to delete checkpoints
