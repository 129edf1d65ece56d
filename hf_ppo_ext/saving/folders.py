"""The files of an export, and how one export replaces another."""

import os
import re
import shutil
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from ..distributed.ranks import Ranks
from ..modeling.critics import HEAD_FILE
from .cards import MARKER
from .plots import CALIBRATION_PLOT, TRAINING_CURVE
from .weights import TENSORS_FILE

CARD = "README.md"
PAIR_FILE = "value_model.json"  # in the policy's repo: the repo and commit of the critic that was pushed with it
WHOLE_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
# No model loads from a folder that has none of these.
ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")


def list_files(folder: Path) -> dict[str, int]:
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def stale_files(old: Collection[str], new: Collection[str]) -> set[str]:
    """Pick the paths in `old` that a loader would take for part of the model in `new`. None is in a subfolder."""
    own = {"adapter_model.safetensors", "adapter_config.json", HEAD_FILE, TENSORS_FILE, PAIR_FILE}
    own |= {TRAINING_CURVE, CALIBRATION_PLOT}
    if weights := set(filter(WHOLE_WEIGHTS.fullmatch, old)):  # beside no weights, a config is not a model's
        own |= {*weights, "config.json", "generation_config.json"}
    return own.intersection(old).difference(new)


def is_users_card(path: Path) -> bool:
    return path.name == CARD and path.exists() and MARKER.encode() not in path.read_bytes()


@contextmanager
def write_errors_explained(folder: Path) -> Iterator[None]:
    """Turn each library's way of reporting a full disk into one `OSError`."""
    try:
        yield
    except Exception as error:
        from_torch = isinstance(error, RuntimeError) and any(word in str(error) for word in ("unexpected pos", "write"))
        if not (isinstance(error, OSError | SafetensorError) or from_torch or "os error" in str(error)):
            raise
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        free = shutil.disk_usage(existing).free / 2**20
        raise OSError(
            f"Could not write {folder}: {error}. Its disk has {free:,.0f} MiB free. "
            "If the disk is full, free some space or lower save_total_limit. What was saved before is untouched."
        ) from error


@contextmanager
def staged(folder: Path, ranks: Ranks) -> Iterator[Path]:
    """Yield an empty folder to write in first, so that a failure spoils nothing. It is removed afterwards."""
    try:
        with ranks.together():
            if ranks.writes:
                shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    finally:
        if ranks.writes:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def replacing_model(folder: Path, ranks: Ranks) -> Iterator[Path]:
    """Yield a folder to write an export in, which then replaces the model in `folder` and nothing else."""
    with write_errors_explained(folder), staged(folder / "_saving", ranks) as staging:
        yield staging
        with ranks.together():
            if ranks.writes:
                move_in(staging, folder)


def move_in(source: Path, target: Path) -> None:
    """Move an export over another. The entry files go first and come last, so that a mix of the two never loads."""
    names = sorted(list_files(source), key=lambda name: Path(name).name in ENTRY_FILES)
    doomed = []
    for inner in sorted({Path(name).parent for name in names}):
        (target / inner).mkdir(parents=True, exist_ok=True)
        old = os.listdir(target / inner)
        gone = stale_files(old, os.listdir(source / inner)) | {*ENTRY_FILES}.intersection(old)
        doomed += [target / inner / name for name in gone]
    doomed.sort(key=lambda path: path.name not in ENTRY_FILES)
    steps: deque[tuple[Path | None, Path]] = deque((None, path) for path in doomed)
    steps += ((source / name, target / name) for name in names if not is_users_card(target / name))

    def take_steps() -> None:
        while steps:
            new, place = steps[0]
            if new is None:
                place.unlink(missing_ok=True)
            elif new.exists():
                os.replace(new, place)
            steps.popleft()

    try:
        take_steps()
    except KeyboardInterrupt:  # the old model is gone, and the rest takes a moment
        take_steps()
        raise
