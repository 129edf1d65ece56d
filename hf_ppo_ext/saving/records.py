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
from .folders import CARD, list_files
from .pending import PENDING_PREFIX

FORMAT_VERSION = 3
STATE_FILE = "ppo_state.json"
FRESH_START = "To start a new run from its weights, pass the folder as `model`."


class Incomplete(ValueError):
    """A checkpoint lacks a file, or has a damaged one."""


def _checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def _sync(path: Path) -> None:
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


def seal(folder: Path, state: dict[str, Any]) -> None:
    """Write the record, with `state` and each file's size and checksum, and flush all files to disk."""
    sizes = list_files(folder)
    with ThreadPoolExecutor(max_workers=1) as pool:  # the checksums are taken while the disk is busy
        synced = pool.map(_sync, [folder / name for name in sizes])
        checksums = {name: _checksum(folder / name) for name in sizes}
        list(synced)
    record = {"format_version": FORMAT_VERSION, "saved_at": time.time(), **state}
    text = json.dumps(record | {"files": sizes, "checksums": checksums}, indent=2)
    (folder / STATE_FILE).write_text(text + "\n", encoding="utf-8")
    _sync(folder / STATE_FILE)


def read_state(folder: Path) -> dict[str, Any]:
    """Return a checkpoint's record, with neutral values for the fields that format 1 lacks."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no checkpoint folder {folder}.")
    is_ours = (folder / STATE_FILE).exists() or (folder / CRITIC_FOLDER).exists()
    if not is_ours and any(folder.glob("*.safetensors")):
        raise Incomplete(f"{folder} holds no critic, as TRL's checkpoints do not, so it cannot resume. {FRESH_START}")
    try:
        state = json.loads((folder / STATE_FILE).read_bytes())
    except (OSError, ValueError):
        raise Incomplete(f"{folder} is incomplete: {STATE_FILE} is missing or cut short.") from None
    return {"run_id": None, "saved_at": 0, "checksums": {}, **state}


def verified_state(folder: Path) -> dict[str, Any]:
    """Return a checkpoint's record, after checking the size and checksum of every file that it lists."""
    state = read_state(folder)
    if state["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {state['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade hf_ppo_ext."
        )
    sizes, checksums = list_files(folder), state["checksums"]
    for name, size in state["files"].items():
        if name.endswith(CARD) or (name.startswith(PENDING_PREFIX) and name not in sizes):  # editable, and optional
            continue
        if sizes.get(name) != size or (name in checksums and checksums[name] != _checksum(folder / name)):
            part = "its critic's " if name.startswith(CRITIC_FOLDER) else ""
            raise Incomplete(f"{folder} is incomplete: {part}{name} is missing or has changed. {FRESH_START}")
    return state


def numbered(output_dir: Path) -> list[Path]:
    """List the checkpoint folders, the latest step first."""
    folders = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(filter(Path.is_dir, folders), key=lambda path: -int(path.name.split("-")[1]))


def is_of_run(folder: Path, run_id: str | None) -> bool:
    try:
        return read_state(folder)["run_id"] == run_id
    except (FileNotFoundError, Incomplete):
        return False


def has_checkpoint(output_dir: Path) -> bool:
    """Tell whether any save in `output_dir` has finished."""
    return bool(numbered(output_dir)) or any(output_dir.glob("_replaced-checkpoint-*"))


def newest_whole(output_dir: Path) -> tuple[Path, dict[str, Any]]:
    """Return the newest undamaged checkpoint of the run that saved most recently, and its record."""
    for aside in output_dir.glob("_replaced-checkpoint-*"):  # left if the process was killed between two renames
        if not (original := output_dir / aside.name.removeprefix("_replaced-")).exists():
            aside.rename(original)
    states, faults = {}, []
    for folder in numbered(output_dir):
        try:
            states[folder] = read_state(folder)
        except Incomplete as fault:
            faults.append(str(fault))
    if (output_dir / "_unfinished-checkpoint").exists():
        faults.append("A later save did not finish.")
    folders = sorted(states, key=lambda folder: -states[folder]["saved_at"])
    for folder in folders:
        if states[folder]["run_id"] != states[folders[0]]["run_id"]:
            faults.append(f"{folder} is an earlier run's. Name it to resume that run.")
            continue
        try:
            state = verified_state(folder)
        except Incomplete as fault:
            faults.append(str(fault))
            continue
        if faults:
            warnings.warn(f"Resuming from {folder}, the newest whole checkpoint. {' '.join(faults)}", stacklevel=1)
        return folder, state
    raise ValueError(" ".join([f"There is no whole checkpoint in {output_dir} to resume from.", *faults]))
