"""Checkpoint folders: written whole or not at all, and checked before they are used."""

import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..distributed.ranks import Ranks
from ..modeling.parts import Model
from .cards import CardFacts
from .exports import (
    CRITIC_FOLDER,
    Exporter,
    gather_weights,
    is_stock_classifier,
    round_trips,
    staged,
    write_errors_explained,
    write_policy,
)
from .weights import SavedWeights, write_tensors

FORMAT_VERSION = 1
STATE_FILE = "ppo_state.json"
REFERENCE_FOLDER = "_reference"
FRESH_START = "To start a new run from its weights, pass the folder as `model`."


def list_files(folder: Path) -> dict[str, int]:
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def _numbered(output_dir: Path) -> list[Path]:
    """List the checkpoint folders, the latest step first."""
    folders = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(folders, key=lambda path: -int(path.name.split("-")[1]))


class Incomplete(ValueError):
    """A checkpoint lacks a file, or has a damaged one."""


def read_state(folder: Path) -> dict[str, Any]:
    """Return a checkpoint's own record, once every file that it lists is found whole."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no checkpoint folder {folder}.")
    if (
        not (folder / STATE_FILE).exists()
        and not (folder / CRITIC_FOLDER).exists()
        and any(folder.glob("*.safetensors"))
    ):
        raise Incomplete(f"{folder} holds no critic, as TRL's checkpoints do not, so it cannot resume. {FRESH_START}")
    try:
        state = json.loads((folder / STATE_FILE).read_bytes())
    except (OSError, ValueError):
        raise Incomplete(f"{folder} is incomplete: {STATE_FILE} is missing or cut short.") from None
    if state["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {state['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade hf_ppo_ext."
        )
    sizes = list_files(folder)
    for name, size in state["files"].items():
        if sizes.get(name) != size and not name.endswith("README.md"):
            part = "its critic's " if name.startswith(CRITIC_FOLDER) else ""
            raise Incomplete(f"{folder} is incomplete: {part}{name} is missing or has changed. {FRESH_START}")
    return state


def newest_whole(output_dir: Path) -> Path:
    faults = []
    for aside in output_dir.glob("_replaced-checkpoint-*"):  # left by a kill between two renames
        if not (original := output_dir / aside.name.removeprefix("_replaced-")).exists():
            aside.rename(original)
    for folder in _numbered(output_dir):
        try:
            read_state(folder)
        except Incomplete as fault:
            faults.append(str(fault))
            continue
        if (output_dir / "_unfinished-checkpoint").exists():
            faults.append("A later save did not finish.")
        if faults:
            warnings.warn(f"Resuming from {folder}, the newest whole checkpoint. {' '.join(faults)}", stacklevel=1)
        return folder
    raise ValueError(" ".join([f"There is no whole checkpoint in {output_dir} to resume from.", *faults]))


def check_resumable(folder: Path, state: dict[str, Any], geometry: dict[str, Any]) -> None:
    if not state["has_optimizer"]:
        raise ValueError(f"{folder} was saved with save_only_model, so it has no optimizer to resume. {FRESH_START}")
    changed = [
        f"{name}={old} (now {geometry[name]})" for name, old in state["geometry"].items() if geometry[name] != old
    ]
    if changed:
        raise ValueError(
            f"{folder} was saved with another batch geometry: {', '.join(changed)}. Restore that: the batch size is "
            f"per_device_train_batch_size × gradient_accumulation_steps × processes. {FRESH_START}"
        )


class Checkpoints:
    """Writes, loads and deletes checkpoints. Every process calls these methods."""

    def __init__(self, exporter: Exporter, own_reference: Model, ranks: Ranks) -> None:
        self.exporter, self.ranks = exporter, ranks
        self.own_reference = own_reference  # our snapshot. A reference that the user passes is theirs to keep.

    @contextmanager
    def writing(self, folder: Path, facts: CardFacts, state: dict[str, Any]) -> Iterator[Path]:
        """Write the models, let the caller add Trainer's files, and only then give the folder its name."""
        with write_errors_explained(folder), staged(folder.with_name("_unfinished-checkpoint"), self.ranks) as staging:
            self.exporter.write(staging, facts)
            exported = sorted(list_files(staging)) if self.ranks.writes else []
            self._write_what_exports_lack(staging, with_reference=state["has_optimizer"])
            yield staging
            self.ranks.gather(None)  # every process has written its part
            with self.ranks.together():
                if self.ranks.writes:
                    record = {"format_version": FORMAT_VERSION, **state, "exported": exported}
                    record["files"] = list_files(staging)
                    (staging / STATE_FILE).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
                    _put_in_place(staging, folder)

    def _write_what_exports_lack(self, folder: Path, *, with_reference: bool) -> None:
        exporter, ranks = self.exporter, self.ranks
        if not round_trips(exporter.policy):
            write_tensors(exporter.policy, folder, ranks)
        if not is_stock_classifier(exporter.value_model):
            write_tensors(exporter.value_model, folder / CRITIC_FOLDER, ranks)
        elif not exporter.with_critic:
            exporter.write_critic(folder / CRITIC_FOLDER)
        if self.own_reference is None or not with_reference:
            return
        if not round_trips(self.own_reference):
            write_tensors(self.own_reference, folder / REFERENCE_FOLDER, ranks)
            return
        state = gather_weights(self.own_reference, keep=ranks.writes)
        with ranks.together():
            if ranks.writes:
                write_policy(self.own_reference, folder / REFERENCE_FOLDER, exporter.max_shard_size, state)

    def load_weights(self, folder: Path, *, with_reference: bool) -> None:
        """Load the networks from `folder`. All are read and checked before any changes."""
        parts = [
            (self.exporter.policy, folder, "policy"),
            (self.exporter.value_model, folder / CRITIC_FOLDER, "critic"),
        ]
        if with_reference and self.own_reference is not None:
            if not (folder / REFERENCE_FOLDER).is_dir():
                raise ValueError(f"{folder} holds no reference, since its run had a ref_model or none. Pass ref_model.")
            parts.append((self.own_reference, folder / REFERENCE_FOLDER, "reference"))
        for weights in [SavedWeights(*part, self.ranks) for part in parts]:
            weights.restore()

    def rotate(self, newest: Path, best: str | None, limit: int | None) -> None:
        """Delete the oldest checkpoints beyond `limit`.

        transformers' `rotate_checkpoints` would also delete a user's `checkpoint-9-keep`, and may delete `newest`.
        """
        if not limit or limit < 0 or not self.ranks.writes:
            return
        protected = {newest.name, Path(best or newest).name}
        others = [folder for folder in _numbered(newest.parent) if folder.name not in protected]
        others.sort(key=lambda folder: -folder.stat().st_mtime_ns)
        for folder in others[max(0, limit - len(protected)) :]:
            shutil.rmtree(folder, ignore_errors=True)


def _put_in_place(staging: Path, folder: Path) -> None:
    for name in list_files(staging):  # on the disk before an older checkpoint is deleted
        with open(staging / name, "rb+") as file:
            os.fsync(file.fileno())
    aside = folder.with_name(f"_replaced-{folder.name}")
    shutil.rmtree(aside, ignore_errors=True)
    if folder.exists():
        folder.rename(aside)
    staging.rename(folder)
    shutil.rmtree(aside, ignore_errors=True)
