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
from ..modeling.critics import critic_metadata, returns_meaning
from ..modeling.parts import Model
from .card_facts import CardFacts
from .checkpoints import Checkpoints, check_resumable, saved_origin
from .exports import Exporter
from .folders import SETTINGS_FILE
from .hub import HubAccess, HubRepos, refuse_shared_pull_request
from .origins import WeightOrigin
from .provenance import git_state
from .publisher import Publisher
from .records import has_checkpoint, is_of_run, newest_whole, numbered, read_state, verified_state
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
        refuse_shared_pull_request(args.hub_revision, args.save_value_model)
        self.args, self.exporter, self.backend, self.ranks = args, exporter, backend, exporter.ranks
        self.checkpoints = Checkpoints(exporter, own_reference, self.ranks)
        self.facts = CardFacts(git=git_state())
        self.repos: HubRepos | None = None
        self.publisher = Publisher(Path(args.output_dir)) if self.ranks.index == 0 else None
        self.run_id: str | None = None
        self.optimizer_class: str | None = None  # of an optimizer that the user passed
        self._repo_is_closed = False
        self._checked: tuple[WeightOrigin, bool] | None = None  # what `repos` were last found fit to receive
        self._exported: list[str] = []  # the files of the latest export
        # Once the best checkpoint is loaded: its step, and the length of the log at that time.
        self._best_loaded_at: tuple[int, int] | None = None
        self._refuse_public_space()

    def is_private(self) -> bool:
        """Tell whether the run is set to be private, or has a private or gated repo. This is not a collective."""
        return bool(self.args.hub_private_repo) or self._repo_is_closed

    def _refuse_public_space(self) -> None:
        if self.is_private() and getattr(self.args, "trackio_static_space_id", None):
            raise ValueError(
                "The run is private, and a static Space is always public. "
                "Remove trackio_static_space_id, and set trackio_space_id for a private dashboard."
            )

    def begin_run(self, checkpoint: str | None) -> None:
        """Take over the run id that is stored in `checkpoint`, or create a new id if that is None."""
        if checkpoint is not None:
            self.run_id = read_state(Path(checkpoint))["run_id"]
            return
        self.run_id = self.ranks.gather(uuid.uuid4().hex)[0]
        if self.ranks.index == 0 and (earlier := numbered(Path(self.args.output_dir))):
            warnings.warn(
                f"A new run starts beside an earlier run's checkpoints, such as {earlier[0]}. They are kept. "
                "Until it has saved one, resume_from_checkpoint=True continues the earlier run.",
                stacklevel=1,
            )

    def export(self, folder: Path, state: TrainerState) -> None:
        """Write the models, their cards and the settings to `folder`. The settings are JSON, not Trainer's pickle."""
        self._exported = self.exporter.export(folder, self.card_facts(state), {SETTINGS_FILE: settings_text(self.args)})

    def card_facts(self, state: TrainerState) -> CardFacts:
        """Return the facts for the cards, with the current settings and metrics. This is not a collective."""
        self.facts.take_settings(self.args)
        step, history = self._history_of_weights(state)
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
        """Drop the critic's outdated fit and report from its card, and record that it now estimates returns."""
        self.facts.critic_fit = self.facts.critic_report = self._best_loaded_at = None
        critic_metadata(self.exporter.value_model)["value_meaning"] = returns_meaning(self.args.kl_coef)

    def best_model_loaded(self, state: TrainerState) -> None:
        """Have the cards describe the best checkpoint, and not the last update."""
        self._best_loaded_at = state.best_global_step, len(state.log_history)

    def open_repos(self, token: str | None, private: bool | None, revision: str | None) -> str:
        """Create the repos, check write access, and return the policy's id. Arguments of None default to `args`."""
        args = self.args
        with self.ranks.together():
            if self.ranks.index == 0:
                private = args.hub_private_repo if private is None else private
                names = "hub_private_repo", "hub_value_model_id"
                self.repos = HubRepos.open(
                    args.hub_model_id or Path(args.output_dir).absolute().name,
                    args.save_value_model and (args.hub_value_model_id or True),
                    self.exporter.critic_origin,
                    HubAccess(token or args.hub_token, private, revision or args.hub_revision, *names),
                    with_checkpoints=self._pushes_checkpoints(),
                )
        policy = self.repos and self.repos.policy
        found = self.repos and policy and (policy.id, self.repos.critic_id, policy.revision, policy.is_closed)
        self.facts.policy_repo, self.facts.critic_repo, self.facts.revision, is_closed = self.ranks.gather(found)[0]
        self._repo_is_closed |= is_closed
        self._checked = self.exporter.critic_origin, self._pushes_checkpoints()
        self._refuse_public_space()
        self.exporter.refuse_own_base(str(self.facts.policy_repo))
        return str(self.facts.policy_repo)

    def _pushes_checkpoints(self) -> bool:
        return self.args.push_to_hub and self.args.hub_strategy in ("checkpoint", "all_checkpoints")

    def _check_repos_again(self) -> None:
        """Check the repos again if the critic has a new source, or if `hub_strategy` now sends checkpoints."""
        if not self.args.push_to_hub or self._checked is None:
            return
        origin, with_checkpoints = self._checked
        has_new_source = origin | self.exporter.critic_origin != origin
        if self.ranks.gather(has_new_source or (self._pushes_checkpoints() and not with_checkpoints))[0]:
            self.open_repos(None, None, self.facts.revision)

    def push(self, message: str, write_cards: Callable[[], None], *, blocking: bool, raises: bool) -> Any:
        """Publish the latest export, which is in `output_dir`. Returns the policy's commit or its future, or None."""
        with self.ranks.together():
            if self.publisher is None or self.repos is None:
                return None
            write_cards()
            future = self.publisher.push_output(self.repos, self._exported, message, warns=not (raises and blocking))
            if not blocking:
                return future
            return future.result() if raises or future.exception() is None else None

    @contextmanager
    def keeping_repos(self) -> Iterator[None]:
        """Restore the repos afterwards, so that a token or revision given within the block applies only there."""
        repos, revision, checked = self.repos, self.facts.revision, self._checked
        try:
            yield
        finally:
            if repos is not None:
                self.repos, self.facts.revision, self._checked = repos, revision, checked

    def _geometry(self) -> dict[str, Any]:
        sizes = {name: getattr(self.args, name) for name in ("batch_size", "world_size", "num_mini_batches")}
        if self.args.num_generations > 1:  # it decides which prompts an update has seen
            sizes["num_generations"] = self.args.num_generations
        return {**sizes, "backend": self.backend}

    @contextmanager
    def saving_checkpoint(self, state: TrainerState, run: dict[str, Any], on_push: Callable[[], Any]) -> Iterator[Path]:
        """Write the models, yield the folder for the optimizer's files, then push it and delete old checkpoints."""
        args, folder = self.args, Path(self.args.output_dir) / f"checkpoint-{state.global_step}"
        best = folder.with_name(f"checkpoint-{state.best_global_step}")
        if self.ranks.gather(best == folder or is_of_run(best, self.run_id))[0]:
            state.best_model_checkpoint = str(best)
        record = {"geometry": self._geometry(), "has_optimizer": not args.save_only_model, "run": run}
        record |= {"run_id": self.run_id, "optimizer_class": self.optimizer_class}
        with self.checkpoints.writing(folder, self.card_facts(state), settings_text(args), record) as staging:
            yield staging
            with self.ranks.together():
                if args.should_save:
                    state.save_to_json(str(staging / "trainer_state.json"))
        self._check_repos_again()
        if args.push_to_hub and self.publisher is not None and self.repos is not None and args.hub_strategy != "end":
            on_push()
            message = f"Training in progress, step {state.global_step}"
            self.publisher.push_checkpoint(self.repos, folder, args.hub_strategy, args.hub_always_push, message)
        self.checkpoints.rotate(folder, state.best_model_checkpoint, args.save_total_limit, self.run_id)

    def find_checkpoint(self, checkpoint: str | os.PathLike | bool) -> str | None:
        """Return the checkpoint folder to resume from, after checking that this run can resume from it.

        True picks the newest undamaged checkpoint. So does `"auto"`, which returns None if nothing was saved yet.
        """
        folder = None
        with self.ranks.together():
            if self.ranks.index == 0 and (checkpoint != "auto" or has_checkpoint(Path(self.args.output_dir))):
                if checkpoint in (True, "auto"):
                    folder, state = newest_whole(Path(self.args.output_dir))
                else:
                    folder, state = Path(str(checkpoint)), verified_state(Path(str(checkpoint)))
                check_resumable(folder, state, self._geometry())
                old_class = state.get("optimizer_class", self.optimizer_class)  # format 1 does not say
                SettingChanges(folder, self.args).refuse_unfit(old_class, self.optimizer_class)
                self.checkpoints.check_adapters(folder, state)
                logger.warning("Resuming from %s, after %d episodes.", folder, state["run"]["episode"])
        name, origin = self.ranks.gather((str(folder), saved_origin(state)) if folder else (None, None))[0]
        if origin is not None:  # so that a public repo is refused now, and not at the first push
            self.exporter.critic_origin |= origin
            self._check_repos_again()
        return name
