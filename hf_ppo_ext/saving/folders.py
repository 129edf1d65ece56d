"""The files of an export, and how one export replaces another."""

import itertools
import json
import os
import re
import shutil
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from ..distributed.ranks import Ranks
from ..modeling.critics import CRITIC_FOLDER, CRITIC_LABELS, HEAD_FILE, PAIR_FILE
from .plots import CALIBRATION_PLOT, TRAINING_CURVE
from .weights import TENSORS_FILE

CARD = "README.md"
GENERATED_CARD_MARKER = "<!-- Written by hf_ppo_ext. Remove this line, and your edits will be kept. -->"
SETTINGS_FILE = "training_args.json"
COMPLETIONS_FOLDER = "_completions"
EARLIER_FOLDER = "_earlier"  # where a save moves the folders that it must not overwrite or delete
WHOLE_WEIGHTS = re.compile(r"(model|pytorch_model)(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?")
# The optional files that a tokenizer reads, so an earlier tokenizer's must not be left behind
TOKENIZER_FILES = re.compile(
    r"chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja|(tokenizer|added_tokens|special_tokens_map)\.json"
)
# A model loads from a folder only if the folder has one of these files.
ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")


def list_files(folder: Path) -> dict[str, int]:
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def stale_files(old: Collection[str], new: Collection[str]) -> set[str]:
    """Return the paths in `old` to delete, because a loader would mistake them for part of the export in `new`."""
    own = {"adapter_model.safetensors", "adapter_model.bin", "adapter_config.json", HEAD_FILE, TENSORS_FILE}
    own |= {PAIR_FILE, SETTINGS_FILE, TRAINING_CURVE, CALIBRATION_PLOT}
    if weights := set(filter(WHOLE_WEIGHTS.fullmatch, old)):  # without weights, a config.json is the user's file
        own |= {*weights, "config.json", "generation_config.json"}
    if "tokenizer_config.json" in new:  # an export without a tokenizer leaves the old tokenizer in place
        own.update(filter(TOKENIZER_FILES.fullmatch, old))
    return own.intersection(old).difference(new)


def holds_other_model(names: Collection[str], find: Callable[[str], Path]) -> bool:
    """Tell whether the files in `names` include a model other than one of our critics. `find` gives a file's path."""
    if "config.json" in names and json.loads(find("config.json").read_bytes()).get("label2id") != CRITIC_LABELS:
        return True
    return "adapter_config.json" in names


def earlier_place(path: Path) -> Path:
    """Return an unused path for `path` in a sibling folder `_earlier/`, whose parent folder exists."""
    places = (path.parent / EARLIER_FOLDER / str(number) / path.name for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    place.parent.mkdir(parents=True, exist_ok=True)
    return place


def move_aside(path: Path, owner: str) -> None:
    """Move the folder `path` into a sibling folder `_earlier/`, and warn that it belonged to `owner`."""
    place = path.rename(earlier_place(path))
    warnings.warn(f"{path} belonged to {owner}, so it was moved to {place}.", stacklevel=1)


def is_users_card(path: Path) -> bool:
    """Tell whether `path` is a model card that the user wrote or has taken over, which we never overwrite."""
    text = path.read_bytes() if path.name == CARD and path.exists() else b""
    return bool(text) and GENERATED_CARD_MARKER.encode() not in text


def weights_stamp(folder: Path) -> list[tuple[str, int, int]]:
    """Identify the weight files of the policy and the critic in `folder`, to notice when they are replaced."""
    files = [path for place in (folder, folder / CRITIC_FOLDER) for path in sorted(place.glob("*"))]
    weights = (path for path in files if path.suffix == ".safetensors" or WHOLE_WEIGHTS.fullmatch(path.name))
    return [(path.name, path.stat().st_ino, path.stat().st_mtime_ns) for path in weights]


def write_texts(folder: Path, texts: Mapping[str, str]) -> None:
    """Write text files by name. The old files are replaced only once all new ones are complete."""
    folder.mkdir(parents=True, exist_ok=True)
    drafts = {name: folder / f"_writing-{name}" for name in texts}
    try:
        for name, draft in drafts.items():
            draft.write_text(texts[name], encoding="utf-8")
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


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
    """Yield an empty staging folder, so that a failed write damages nothing. The folder is removed afterwards."""
    try:
        with ranks.together():
            if ranks.writes:
                shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    finally:
        if ranks.writes:
            shutil.rmtree(folder, ignore_errors=True)


def replace_model(folder: Path, write: Callable[[Path], None], ranks: Ranks) -> list[str]:
    """Call `write` on a staging folder, then replace the model in `folder` with the result. Other files are kept.

    Returns:
        The files that were put in place, on the processes that write.
    """
    with write_errors_explained(folder), staged(folder / "_saving", ranks) as staging:
        write(staging)
        with ranks.together():
            if not ranks.writes:
                return []
            if (folder / CRITIC_FOLDER).exists() and not (staging / CRITIC_FOLDER).exists():
                move_aside(folder / CRITIC_FOLDER, "an earlier policy")
            names = [name for name in list_files(staging) if not is_users_card(folder / name)]
            move_in(staging, folder)
            return names


def move_in(source: Path, target: Path) -> None:
    """Move the export in `source` over the one in `target`.

    The old `ENTRY_FILES` are deleted first and the new ones are moved last. So if the process is killed in between,
    the folder fails to load, and never loads as a mix of two exports.
    """
    names = sorted(list_files(source), key=lambda name: Path(name).name in ENTRY_FILES)
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
    to_delete = []
    for inner in filter(lambda inner: (source / inner).is_dir(), ("", CRITIC_FOLDER)):
        templates = [f"{path.parent.name}/{path.name}" for path in (target / inner).glob("additional_chat_templates/*")]
        old = [*os.listdir(target / inner), *templates]
        gone = stale_files(old, list_files(source / inner)) | {*ENTRY_FILES}.intersection(old)
        to_delete += [target / inner / name for name in gone]
    to_delete.sort(key=lambda path: path.name not in ENTRY_FILES)
    steps: deque[tuple[Path | None, Path]] = deque((None, path) for path in to_delete)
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
    except KeyboardInterrupt:  # the old model may be gone, so finish the few steps that are left
        take_steps()
        raise
