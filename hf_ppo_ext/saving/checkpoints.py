"""Writing checkpoint folders atomically, and checking them before they are loaded."""

import json
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from peft import LoraConfig
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..distributed.ranks import Ranks
from ..modeling.critics import CRITIC_FOLDER, is_stock_classifier, round_trips
from ..modeling.loading import source_name
from ..modeling.parts import Model
from .bases import adapter_settings, differing_weights, sample_base
from .card_facts import CardFacts
from .exports import Exporter, write_policy
from .folders import SETTINGS_FILE, list_files, move_aside, staged, write_errors_explained
from .origins import UNRECORDED, WeightOrigin
from .records import NEW_RUN_ADVICE, belongs_to_run, checkpoint_folders, read_state, write_record
from .weights import TENSORS_FILE, SavedWeights, write_tensors

REFERENCE_FOLDER = "_reference"
SAMPLES_FILE = "base_samples.safetensors"
MEMORY_FILE = "critic_memory.safetensors"  # the states and returns of earlier rollouts, from which a head is solved


def check_resumable(folder: Path, state: dict[str, Any], geometry: dict[str, Any]) -> None:
    """Raise if the checkpoint has no optimizer, or if its batch sizes or back end differ from `geometry`."""
    if not state["has_optimizer"]:
        raise ValueError(f"{folder} was saved with save_only_model, so it has no optimizer to resume. {NEW_RUN_ADVICE}")
    saved, now = ({"num_generations": 1} | sizes for sizes in (state["geometry"], geometry))
    changed = [f"{name}={old} (now {now[name]})" for name, old in saved.items() if now[name] != old]
    if changed:
        raise ValueError(
            f"{folder} was saved with another batch geometry: {', '.join(changed)}. Restore that: the batch size is "
            f"per_device_train_batch_size × gradient_accumulation_steps × processes. {NEW_RUN_ADVICE}"
        )


def saved_origin(state: dict[str, Any]) -> WeightOrigin:
    """Return the origin of the critic in the checkpoint whose record is `state`."""
    origin = state.get("critic_origin")
    return UNRECORDED if origin is None else WeightOrigin(tuple(origin["repos"]), origin["unknown"])


def _with_critic_metadata(folder: Path, state: dict[str, Any]) -> dict[str, Any]:
    """Return the record `state`. Up to format 3, the critic's metadata is only in its config and in the calibration."""
    if "critic_metadata" in state:
        return state
    config = folder / CRITIC_FOLDER / "config.json"
    metadata = json.loads(config.read_bytes()) if config.exists() else {}
    if calibration := state["run"].get("calibration"):
        metadata["value_offset"] = calibration["offset"]
    return state | {"critic_metadata": metadata}


def write_memory(folder: Path, tensors: dict[str, Tensor], ranks: Ranks) -> None:
    with ranks.together():
        if ranks.writes and tensors:
            save_file(tensors, folder / MEMORY_FILE)


def read_memory(folder: Path, ranks: Ranks) -> dict[str, Tensor]:
    with ranks.together():
        tensors = load_file(folder / MEMORY_FILE) if ranks.index == 0 and (folder / MEMORY_FILE).exists() else {}
    # Copies, since a product with a tensor that is mapped from a file may round differently
    return {name: tensor.clone() for name, tensor in ranks.gather(tensors)[0].items()}


class SavedNetwork(NamedTuple):
    """How to build the second network in a checkpoint, for a script that would by default get a probe.

    Attributes:
        adapter: The network's LoRA, or None if all of its weights were trained.
        learning_rate: The run's `value_learning_rate`.
    """

    adapter: LoraConfig | None
    learning_rate: float | None

    @classmethod
    def read(cls, folder: Path) -> "SavedNetwork | None":
        """Describe the critic of the checkpoint in `folder`. Returns None if that is a head on the policy."""
        tensors = folder / CRITIC_FOLDER / TENSORS_FILE
        names = list(safe_open(tensors, "pt").keys()) if tensors.exists() else []
        if "summary.weight" in names:
            return None
        layers = sorted({name.partition(".lora_A.")[0].rpartition(".")[2] for name in names if ".lora_A." in name})
        settings = read_state(folder).get("adapters", {}).get("critic", {})
        sizes = {name: settings[name] for name in ("r", "lora_alpha", "use_rslora") if name in settings}
        rate = json.loads((folder / SETTINGS_FILE).read_bytes())["value_learning_rate"]
        return cls(LoraConfig(**sizes, target_modules=layers) if layers else None, rate)


class Checkpoints:
    """Writes, loads and deletes checkpoints. Every process must call these methods, unless noted."""

    def __init__(self, exporter: Exporter, own_reference: Model, ranks: Ranks) -> None:
        self.exporter, self.ranks = exporter, ranks
        self.own_reference = own_reference  # a reference that the user passed is not saved
        self.adapters = {"policy": adapter_settings(exporter.policy), "critic": adapter_settings(exporter.value_model)}
        samples = {"policy": exporter.base_samples, "value_model": sample_base(exporter.value_model)}
        self.base_samples = {f"{part}.{name}": x for part, values in samples.items() for name, x in values.items()}

    @contextmanager
    def writing(
        self, folder: Path, facts: CardFacts, settings: str, state: dict[str, Any], is_pushed: bool
    ) -> Iterator[Path]:
        """Write the models to a staging folder, yield it for Trainer's files, and then rename it to `folder`."""
        with write_errors_explained(folder), staged(folder.with_name("_unfinished-checkpoint"), self.ranks) as staging:
            self.exporter.write(staging, facts, {SETTINGS_FILE: settings}, may_omit_backbone=not is_pushed)
            exported = sorted(list_files(staging)) if self.ranks.writes else []
            self._write_training_weights(staging, with_reference=state["has_optimizer"])
            yield staging
            self.ranks.gather(None)  # wait until every process has written its part
            with self.ranks.together():
                if self.ranks.writes:
                    if self.base_samples:
                        save_file(self.base_samples, staging / SAMPLES_FILE)
                    critic = {"critic_origin": asdict(self.exporter.critic_origin)}
                    critic["critic_metadata"] = self.exporter.critic.metadata.learnt()
                    write_record(staging, {**state, "adapters": self.adapters, "exported": exported, **critic})
                    if folder.exists() and not belongs_to_run(folder, state["run_id"]):
                        move_aside(folder, "another run")
                    _put_in_place(staging, folder)

    def _write_training_weights(self, folder: Path, *, with_reference: bool) -> None:
        """Write the weights that resuming needs and the exports lack: exact trained tensors, and the reference."""
        exporter, ranks = self.exporter, self.ranks
        if not round_trips(exporter.policy):
            write_tensors(exporter.policy, folder, ranks)
        if not is_stock_classifier(exporter.value_model) or exporter.critic_has_tower:
            write_tensors(exporter.value_model, folder / CRITIC_FOLDER, ranks)
        elif not (folder / CRITIC_FOLDER).exists():
            exporter.write_critic(folder / CRITIC_FOLDER)
        if self.own_reference is None or not with_reference:
            return
        if round_trips(self.own_reference):
            write_policy(self.own_reference, folder / REFERENCE_FOLDER, exporter.max_shard_size, ranks)
        else:
            write_tensors(self.own_reference, folder / REFERENCE_FOLDER, ranks)

    def check_adapters(self, folder: Path, state: dict[str, Any]) -> None:
        """Raise if the checkpoint's adapters had other settings or another base model. This is not a collective."""
        saved = state.get("adapters", {})
        if state["format_version"] == 1 and (folder / "adapter_config.json").exists():
            saved = {"policy": json.loads((folder / "adapter_config.json").read_bytes())}
            old_base, base = saved["policy"]["base_model_name_or_path"] or "", source_name(self.exporter.policy)
            if old_base != base:
                warnings.warn(
                    f"{folder} was trained on the base {old_base!r}, and this run's is {base!r}. "
                    "Its format cannot tell whether they have the same weights, so make sure of that.",
                    stacklevel=1,
                )
        for role, old in saved.items():
            now = self.adapters[role]
            if keys := [key for key in now if key in old and old[key] != now[key]]:
                changed = [f"{key}={old[key]!r} (now {now[key]!r})" for key in keys]
                raise ValueError(
                    f"The {role} in {folder} does not fit this run's: its adapter had {', '.join(changed)}. "
                    "Use the PEFT settings of the run that saved it."
                )
        samples = load_file(folder / SAMPLES_FILE) if SAMPLES_FILE in state["files"] else {}
        if names := differing_weights(samples, self.base_samples):
            raise ValueError(
                f"{folder} was trained on another base model: the frozen weights differ in {names[:3]}. "
                "Use the models, and their revisions, of the run that saved it."
            )

    def load_weights(self, folder: Path, *, with_reference: bool) -> None:
        """Load the networks from `folder`. All weights are read and checked before any model is changed."""
        policy, critic = self.exporter.policy, self.exporter.value_model
        parts = [(policy, folder, "policy"), (critic, folder / CRITIC_FOLDER, "critic")]
        if with_reference and self.own_reference is not None:
            if not (folder / REFERENCE_FOLDER).is_dir():
                raise ValueError(f"{folder} holds no reference, since its run had a ref_model or none. Pass ref_model.")
            parts.append((self.own_reference, folder / REFERENCE_FOLDER, "reference"))
        saved = [SavedWeights(*part, self.ranks) for part in parts]
        state = self.ranks.gather(self.ranks.index == 0 and _with_critic_metadata(folder, read_state(folder)))[0]
        self.exporter.critic_origin = saved_origin(state)
        self.exporter.critic.metadata.restore(state["critic_metadata"])
        for weights in saved:
            weights.restore()

    def rotate(self, newest: Path, best: str | None, limit: int | None, run_id: str | None) -> None:
        """Delete this run's oldest checkpoints beyond `limit`.

        transformers' `rotate_checkpoints` is not used, because it also deletes the checkpoints of other runs, a user's
        folder such as `checkpoint-9-keep`, and sometimes `newest` itself.
        """
        if not limit or limit < 0 or not self.ranks.writes:
            return
        protected = {newest.name, Path(best or newest).name}
        own = (folder for folder in checkpoint_folders(newest.parent) if belongs_to_run(folder, run_id))
        others = [folder for folder in own if folder.name not in protected]
        others.sort(key=lambda folder: -folder.stat().st_mtime_ns)
        for folder in others[max(0, limit - len(protected)) :]:
            shutil.rmtree(folder, ignore_errors=True)


def _put_in_place(staging: Path, folder: Path) -> None:
    """Rename `staging` to `folder`. An existing `folder` is deleted only after its replacement is in place."""
    aside = folder.with_name(f"_replaced-{folder.name}")
    shutil.rmtree(aside, ignore_errors=True)
    if folder.exists():
        folder.rename(aside)
    staging.rename(folder)
    shutil.rmtree(aside, ignore_errors=True)
