"""Which job wrote a checkpoint, so that `resume_from_checkpoint="auto"` never takes another job's for its own."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..config import PPOConfig
from ..modeling.critics import CRITIC_FOLDER
from .card_facts import CardFacts
from .folders import SETTINGS_FILE
from .records import read_state
from .resuming import SettingChanges


class Job(NamedTuple):
    """What a run trains. An empty `model` or `datasets`, and `rewards` of None, are unknown.

    Attributes:
        model: The last part of the starting policy's id or path.
        rewards: The weight of each reward source, by name.
        datasets: The last part of each dataset's name, as it was given for the cards.
    """

    model: str
    rewards: dict[str, float] | None
    datasets: list[str]


@dataclass(frozen=True)
class SavedJob:
    """The job of the checkpoint in `folder`, its settings, and the number of updates that it had made."""

    folder: Path
    job: Job
    settings: dict[str, Any]
    step: int

    @classmethod
    def read(cls, folder: Path) -> "SavedJob":
        def read_json(name: str) -> dict[str, Any]:
            return json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}

        if stored := read_state(folder).get("job"):
            job = Job(**stored)
        else:  # earlier releases recorded only the rewards, in the critic's config
            job = Job("", read_json(f"{CRITIC_FOLDER}/config.json").get("reward_weights"), [])
        return cls(folder, job, read_json(SETTINGS_FILE), read_json("trainer_state.json")["global_step"])

    def is_finished(self, args: PPOConfig) -> bool:
        return args.num_total_batches is not None and self.step >= args.num_total_batches

    def refuse_other_job(self, job: Job, args: PPOConfig) -> None:
        """Raise if the checkpoint has another model, rewards or dataset, or has finished under other settings."""
        old, differences = self.job, []
        if old.model and job.model and old.model != job.model:
            differences.append(f"the model {old.model!r} (now {job.model!r})")
        if old.rewards is not None and old.rewards.keys() != (job.rewards or {}).keys():
            differences.append(f"the rewards {[*old.rewards]} (now {[*(job.rewards or {})]})")
        if old.datasets and job.datasets and not {*old.datasets} & {*job.datasets}:
            differences.append(f"the dataset {old.datasets} (now {job.datasets})")
        if self.is_finished(args):  # no update is left in which a new setting could apply
            names: dict[str, Any] = {}
            for saved in (None, self.settings):
                (facts := CardFacts()).take_settings(args, saved)
                names |= facts.hyperparameters
            differences += SettingChanges(self.folder, args).changed(*filter(self.settings.__contains__, names))
        if differences:
            raise ValueError(
                f"{self.folder} belongs to another job, which had {', '.join(differences)}. Choose another output_dir "
                "for a new job. To continue that one all the same, set resume_from_checkpoint=True."
            )
