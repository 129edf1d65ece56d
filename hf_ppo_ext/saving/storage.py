"""Saving a run: its exports, model cards, checkpoints and pushes to the Hub."""

import logging
import os
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerState

from ..config import PPOConfig
from ..modeling.critics import returns_meaning
from ..modeling.loading import source_name
from ..modeling.parts import Model
from .card_facts import CardFacts
from .checkpoints import Checkpoints, SavedNetwork, check_resumable, saved_origin
from .exports import Exporter
from .folders import SETTINGS_FILE, weights_stamp, write_errors_explained
from .git import git_state
from .jobs import Job, SavedJob
from .publisher import Publisher
from .records import (
    belongs_to_run,
    checkpoint_folders,
    has_checkpoint,
    newest_complete_checkpoint,
    read_state,
    verified_state,
)
from .resuming import SettingChanges, settings_text

logger = logging.getLogger(__name__)

CURVES = ("objective/scores", "val/skill")


class Storage:
    """Saves and publishes the two networks as `args` says. Every process must call each method, unless noted.

    Args:
        own_reference: The reference model if the trainer created it, in which case checkpoints include it.
        backend: The back end's name, which a resumed run has to match.
    """

    def __init__(self, args: PPOConfig, exporter: Exporter, own_reference: Model | None, backend: str) -> None:
        exporter.refuse_own_base(args.output_dir)
        self.args, self.exporter, self.backend, self.ranks = args, exporter, backend, exporter.ranks
        self.checkpoints = Checkpoints(exporter, own_reference, self.ranks)
        self.facts = CardFacts(git=git_state())
        self.publisher = Publisher(args, exporter, self.facts)
        self.run_id: str | None = None
        self.optimizer_class: str | None = None  # the class name of the optimizer, if the user passed one
        self._exported: list[str] = []  # the files of the latest export to `output_dir`
        self._export_stamp: Any = None  # identifies that export, until the networks change
        self._resumed: SavedJob | None = None  # the job of the checkpoint that this run resumed from
        # Once the best checkpoint is loaded: its step, and the length of the log at that time.
        self._best_loaded_at: tuple[int, int] | None = None

    def is_private(self) -> bool:
        """Tell whether the run is set to be private, or has a private or gated repo. Any one process may call this."""
        return self.publisher.is_private()

    def begin_run(self, checkpoint: str | None) -> None:
        """Take over the run id that is stored in `checkpoint`, or create a new id if that is None."""
        self._resumed = None if checkpoint is None else SavedJob.read(Path(checkpoint))
        if checkpoint is not None:
            self.run_id = read_state(Path(checkpoint))["run_id"]
            return
        self.run_id = self.ranks.gather(uuid.uuid4().hex)[0]
        if self.ranks.index == 0 and (earlier := checkpoint_folders(Path(self.args.output_dir))):
            warnings.warn(
                f"A new run starts beside an earlier run's checkpoints, such as {earlier[0]}. They are kept. "
                "Until it has saved one, resume_from_checkpoint=True continues the earlier run.",
                stacklevel=1,
            )

    def export(self, folder: Path, state: TrainerState) -> None:
        """Write the models, their cards and the settings to `folder`. The settings are JSON, not Trainer's pickle."""
        names = self.exporter.export(folder, self.card_facts(state), {SETTINGS_FILE: settings_text(self.args)})
        if self.is_output_dir(folder):
            self._exported, self._export_stamp = names, (weights_stamp(folder), self.facts.critic_fit)

    def is_output_dir(self, folder: Path) -> bool:
        return folder.resolve() == Path(self.args.output_dir).resolve()

    def write_cards(self, state: TrainerState) -> None:
        """Write the cards to `output_dir`, unless it holds other weights. Only the first process needs to call this."""
        folder = Path(self.args.output_dir)
        if self.ranks.index != 0:
            return
        if (stamp := weights_stamp(folder)) and (stamp, self.facts.critic_fit) != self._export_stamp:
            logger.warning("%s holds other weights than the trainer's, so the next save will write the cards.", folder)
            return
        with write_errors_explained(folder):
            self.exporter.write_cards(folder, self.card_facts(state))

    def card_facts(self, state: TrainerState) -> CardFacts:
        """Return the facts for the cards, with the settings and metrics of the weights. This is not a collective."""
        step, history = self._history_of_weights(state)
        resumed = self._resumed if self._resumed and step <= self._resumed.step else None
        self.facts.take_settings(self.args, resumed.settings if resumed else None)
        self.facts.resumed_rewards = (resumed.job.rewards or {}) if resumed else None
        if resumed and self.facts.critic_fit is None:
            self.exporter.critic.metadata.reward_weights = self.facts.resumed_rewards
        self.facts.curves = {name: [(line["step"], line[name]) for line in history if name in line] for name in CURVES}
        trained: dict[str, Any] = next((line for line in reversed(history) if "objective/scores" in line), {})
        evaluated = [line for line in history if line["step"] == step and "objective/scores" not in line]
        left_out = ["runtime", "per_second"]
        if self.facts.critic_fit:  # these describe the critic as it was before the fit
            left_out += ["val/", "_value_"]
        self.facts.logged_step = trained.get("step", 0)
        self.facts.metrics = {
            name: value
            for line in (trained, *evaluated)
            for name, value in line.items()
            if name.startswith(
                ("objective/", "rewards/", "eval_", "val/error", "val/constant_error", "val/skill", "episode", "step")
            )
            and not any(part in name for part in left_out)
            and isinstance(value, int | float)
        }
        if self._best_loaded_at is None and step:
            self.facts.metrics["episode"] = state.episode
        return self.facts

    def _history_of_weights(self, state: TrainerState) -> tuple[int, list[dict[str, Any]]]:
        """Return the step that the current weights are from, and the log without any updates after that step."""
        if self._best_loaded_at is None:
            return state.global_step, state.log_history
        step, length = self._best_loaded_at
        before, after = state.log_history[:length], state.log_history[length:]
        return step, [line for line in before if line["step"] <= step] + [line | {"step": step} for line in after]

    def networks_changed(self) -> None:
        """Forget the critic's fit and report, which are now outdated, and record that the critic estimates returns."""
        self.facts.critic_fit = self.facts.critic_report = self._best_loaded_at = self._export_stamp = None
        self.exporter.critic.metadata.value_meaning = returns_meaning(self.args.kl_coef)

    def best_model_loaded(self, state: TrainerState) -> None:
        """Make the cards describe the best checkpoint, and not the last update."""
        self._best_loaded_at = state.best_global_step, len(state.log_history)

    def push(self, message: str, before_upload: Callable[[], Any], **options: Any) -> Any:
        """Publish the export that was just written to `output_dir`. `Publisher.push_output` has the arguments."""
        return self.publisher.push_output(self._exported, message, before_upload, **options)

    def _job(self) -> Job:
        model = os.path.basename(source_name(self.exporter.policy).rstrip("/"))  # a folder may be mounted elsewhere
        datasets = [os.path.basename(name.rstrip("/")) for name in self.facts.datasets]
        return Job(model, self.exporter.critic.metadata.reward_weights, datasets)

    def _geometry(self) -> dict[str, Any]:
        """Return the batch sizes and the back end, which a resumed run has to match."""
        sizes = {name: getattr(self.args, name) for name in ("batch_size", "world_size", "num_mini_batches")}
        if self.args.num_generations > 1:  # the group size decides how many prompts each update has used
            sizes["num_generations"] = self.args.num_generations
        return {**sizes, "backend": self.backend}

    @contextmanager
    def saving_checkpoint(self, state: TrainerState, run: dict[str, Any], on_push: Callable[[], Any]) -> Iterator[Path]:
        """Write the models, yield the folder for the optimizer's files, then push and delete old checkpoints."""
        args, folder = self.args, Path(self.args.output_dir) / f"checkpoint-{state.global_step}"
        best = folder.with_name(f"checkpoint-{state.best_global_step}")
        if self.ranks.gather(best == folder or belongs_to_run(best, self.run_id))[0]:
            state.best_model_checkpoint = str(best)
        record = {"geometry": self._geometry(), "has_optimizer": not args.save_only_model, "run": run}
        record |= {"run_id": self.run_id, "optimizer_class": self.optimizer_class, "job": self._job()._asdict()}
        is_pushed = args.push_to_hub and args.hub_strategy != "end"
        with self.checkpoints.writing(
            folder, self.card_facts(state), settings_text(args), record, is_pushed
        ) as staging:
            yield staging
            with self.ranks.together():
                if args.should_save:
                    state.save_to_json(str(staging / "trainer_state.json"))
        self.publisher.push_checkpoint(folder, f"Training in progress, step {state.global_step}", on_push)
        self.checkpoints.rotate(folder, state.best_model_checkpoint, args.save_total_limit, self.run_id)

    def critic_replaced(self) -> None:
        """Take note that the run has another critic from now on."""
        self.checkpoints = Checkpoints(self.exporter, self.checkpoints.own_reference, self.ranks)

    def locate_checkpoint(self, checkpoint: str | os.PathLike | bool) -> str | None:
        """Return the folder of an undamaged checkpoint.

        True picks the newest. So does `"auto"`, which returns None if nothing was saved yet.
        """
        folder, output_dir = None, Path(self.args.output_dir)
        with self.ranks.together():
            if self.ranks.index == 0 and checkpoint not in (True, "auto"):
                verified_state(folder := Path(str(checkpoint)))
            elif self.ranks.index == 0 and (checkpoint != "auto" or has_checkpoint(output_dir)):
                folder, _ = newest_complete_checkpoint(output_dir)
        return self.ranks.gather(folder and str(folder))[0]

    def saved_network(self, folder: str) -> SavedNetwork | None:
        """Describe the second network in a checkpoint. Returns None if its critic is only a head."""
        with self.ranks.together():
            network = SavedNetwork.read(Path(folder)) if self.ranks.index == 0 else None
        return self.ranks.gather(network)[0]

    def check_checkpoint(self, name: str, *, is_automatic: bool) -> None:
        """Raise unless this run can resume from the folder `name`. An automatic resume must also be of the same job."""
        folder, origin = Path(name), None
        with self.ranks.together():
            if self.ranks.index == 0:
                state, saved = read_state(folder), SavedJob.read(folder)
                check_resumable(folder, state, self._geometry())
                old_class = state.get("optimizer_class", self.optimizer_class)  # format 1 does not record it
                SettingChanges(folder, self.args).refuse_incompatible(old_class, self.optimizer_class)
                self.checkpoints.check_adapters(folder, state)
                if is_automatic:
                    saved.refuse_other_job(self._job(), self.args)
                if saved.is_finished(self.args):
                    logger.warning("%s has made all %d updates, so nothing is left to train.", folder, saved.step)
                logger.warning("Resuming from %s, after %d episodes.", folder, state["run"]["episode"])
                origin = saved_origin(state)
        self.exporter.critic_origin |= self.ranks.gather(origin)[0]
        self.publisher.check_repos_again()  # so that a public repo is refused now, and not at the first push
