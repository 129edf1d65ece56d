"""`ppo_state.json`, a checkpoint's record: verifying the files that it lists, and choosing where to resume from."""

import hashlib
import json
import os
import re
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from ..modeling.critics import CRITIC_FOLDER
from ..utils.version import VERSION
from .folders import CARD, list_files
from .pending import PENDING_PREFIX

FORMAT_VERSION = 4
STATE_FILE = "ppo_state.json"
NEW_RUN_ADVICE = "To start a new run from its weights, pass the folder as `model`."


class IncompleteCheckpointError(ValueError):
    """A checkpoint lacks a file, or one of its files is damaged."""


def _checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def _sync(path: Path) -> None:
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


def write_record(folder: Path, state: dict[str, Any]) -> None:
    """Write the record, with `state` and each file's size and checksum, and flush all files to disk."""
    sizes = list_files(folder)
    with ThreadPoolExecutor(max_workers=1) as pool:  # the checksums are taken while the disk is busy
        synced = pool.map(_sync, [folder / name for name in sizes])
        checksums = {name: _checksum(folder / name) for name in sizes}
        list(synced)
    record = {"format_version": FORMAT_VERSION, "hf_ppo_ext_version": VERSION, "saved_at": time.time(), **state}
    text = json.dumps(record | {"files": sizes, "checksums": checksums}, indent=2)
    (folder / STATE_FILE).write_text(text + "\n", encoding="utf-8")
    _sync(folder / STATE_FILE)


def read_state(folder: Path) -> dict[str, Any]:
    """Return a checkpoint's record, with defaults for the fields that format 1 lacks."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no checkpoint folder {folder}.")
    has_our_files = (folder / STATE_FILE).exists() or (folder / CRITIC_FOLDER).exists()
    if not has_our_files and any(folder.glob("*.safetensors")):
        raise IncompleteCheckpointError(
            f"{folder} holds no critic, as TRL's checkpoints do not, so it cannot resume. {NEW_RUN_ADVICE}"
        )
    try:
        state = json.loads((folder / STATE_FILE).read_bytes())
    except (OSError, ValueError):
        raise IncompleteCheckpointError(f"{folder} is incomplete: {STATE_FILE} is missing or cut short.") from None
    return {"run_id": None, "saved_at": 0, "checksums": {}, **state}


def verified_state(folder: Path) -> dict[str, Any]:
    """Return a checkpoint's record, after checking the size and checksum of every file that it lists."""
    state = read_state(folder)
    if state["format_version"] > FORMAT_VERSION:
        writer = state["hf_ppo_ext_version"]  # every release with a later format records it
        raise ValueError(
            f"{folder} was written by hf_ppo_ext {writer} in format {state['format_version']}, and the installed "
            f"{VERSION} reads formats up to {FORMAT_VERSION}. Upgrade hf_ppo_ext to {writer} or later."
        )
    sizes, checksums = list_files(folder), state["checksums"]
    for name, size in state["files"].items():
        # Users may edit a card, and a pending rollout is never uploaded.
        if name.endswith(CARD) or (name.startswith(PENDING_PREFIX) and name not in sizes):
            continue
        if sizes.get(name) != size or (name in checksums and checksums[name] != _checksum(folder / name)):
            part = "its critic's " if name.startswith(CRITIC_FOLDER) else ""
            raise IncompleteCheckpointError(
                f"{folder} is incomplete: {part}{name} is missing or has changed. {NEW_RUN_ADVICE}"
            )
    return state


def checkpoint_folders(output_dir: Path) -> list[Path]:
    """List the checkpoint folders, the latest step first."""
    folders = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(filter(Path.is_dir, folders), key=lambda path: -int(path.name.split("-")[1]))


def belongs_to_run(folder: Path, run_id: str | None) -> bool:
    try:
        return read_state(folder)["run_id"] == run_id
    except (FileNotFoundError, IncompleteCheckpointError):
        return False


def has_checkpoint(output_dir: Path) -> bool:
    """Tell whether `output_dir` holds a checkpoint whose save has finished."""
    return bool(checkpoint_folders(output_dir)) or any(output_dir.glob("_replaced-checkpoint-*"))


def newest_complete_checkpoint(output_dir: Path) -> tuple[Path, dict[str, Any]]:
    """Return the newest undamaged checkpoint of the run that saved most recently, and its record."""
    for aside in output_dir.glob("_replaced-checkpoint-*"):  # left if the process was killed between two renames
        if not (original := output_dir / aside.name.removeprefix("_replaced-")).exists():
            aside.rename(original)
    states, problems = {}, []
    for folder in checkpoint_folders(output_dir):
        try:
            states[folder] = read_state(folder)
        except IncompleteCheckpointError as error:
            problems.append(str(error))
    if (output_dir / "_unfinished-checkpoint").exists():
        problems.append("A later save did not finish.")
    folders = sorted(states, key=lambda folder: -states[folder]["saved_at"])
    for folder in folders:
        if states[folder]["run_id"] != states[folders[0]]["run_id"]:
            problems.append(f"{folder} is an earlier run's. Name it to resume that run.")
            continue
        try:
            state = verified_state(folder)
        except IncompleteCheckpointError as error:
            problems.append(str(error))
            continue
        if problems:
            warnings.warn(f"Resuming from {folder}, the newest whole checkpoint. {' '.join(problems)}", stacklevel=1)
        return folder, state
    raise ValueError(" ".join([f"There is no whole checkpoint in {output_dir} to resume from.", *problems]))
