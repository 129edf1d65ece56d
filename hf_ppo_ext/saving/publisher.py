"""Pushing a trainer's `output_dir` to the Hub: choosing the files, and uploading them on a background thread."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..modeling.critics import CRITIC_FOLDER
from ..utils.secrets import redact
from .hub import HubRepos
from .pending import PENDING_PREFIX
from .records import STATE_FILE, read_state
from .repos import PassingFault

UNPUBLISHED_PREFIXES, TRACKER_FOLDERS = ("_", ".", "checkpoint-"), ("wandb", "mlruns")
MAX_SEARCHED_BYTES = 2**24  # a larger file is data, and not searched for secrets
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".gguf", ".onnx", ".h5", ".msgpack")


def _users_files(output_dir: Path, left_out: Collection[Path]) -> list[str]:
    """List the user's files that are pushed with the export. Other models and secrets are skipped, with a warning."""
    names = []
    for place, folders, files in os.walk(output_dir):
        folder = Path(place)
        if folder not in (output_dir, output_dir / CRITIC_FOLDER) and any(
            name.endswith(WEIGHT_SUFFIXES) for name in files
        ):
            warnings.warn(f"{folder} holds another model, so it is not uploaded.", stacklevel=1)
            folders.clear()
            continue
        kept = [name for name in folders if not name.startswith(UNPUBLISHED_PREFIXES) and name not in TRACKER_FOLDERS]
        folders[:] = kept + ([CRITIC_FOLDER] if folder == output_dir and CRITIC_FOLDER in folders else [])
        for path in (folder / name for name in files if not name.startswith(UNPUBLISHED_PREFIXES)):
            if path.resolve() in left_out or not path.is_file():
                continue
            if reason := _why_not_uploaded(path):
                warnings.warn(f"{path} {reason}, so it is not uploaded.", stacklevel=1)
            else:
                names.append(path.relative_to(output_dir).as_posix())
    return names


def _why_not_uploaded(path: Path) -> str | None:
    if path.name.endswith(WEIGHT_SUFFIXES):
        return "may hold the weights of another model"
    text = path.read_bytes().decode(errors="replace") if path.stat().st_size <= MAX_SEARCHED_BYTES else ""
    return None if redact(text) == text else "holds a token or a password"


def _checkpoint_files(folder: Path) -> list[str]:
    return [STATE_FILE, *(name for name in read_state(folder)["files"] if not name.startswith(PENDING_PREFIX))]


def _snapshot(folder: Path, names: Iterable[str], beside: Path) -> Path:
    """Hard-link files into a new folder, so that rotation or a new save cannot remove them during an upload."""
    snapshot = Path(tempfile.mkdtemp(prefix="_uploading-", dir=beside))
    for name in names:
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(folder / name, snapshot / name)
        except OSError:  # a file system without links
            shutil.copyfile(folder / name, snapshot / name)
    return snapshot


def warn_of_failed_push(error: BaseException | None) -> None:
    if error is not None:
        outlook = " The next push, or `push_to_hub()`, will catch up." if isinstance(error, PassingFault) else ""
        warnings.warn(f"{error}{outlook}", stacklevel=1)


class Publisher:
    """Pushes in order on one background thread. Only the first process has one.

    Attributes:
        inputs: Files that the job read, such as its prompts. They are not pushed, even from inside `output_dir`.
    """

    def __init__(self, output_dir: Path) -> None:
        self.output_dir = output_dir
        self.inputs: list[Path] = []
        self._worker = ThreadPoolExecutor(max_workers=1)
        self._latest: Future | None = None
        self._pending_checkpoints: dict[str, Path] = {}  # not yet uploaded, by their path in the repo
        for leftover in output_dir.glob("_uploading-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def wait(self) -> None:
        if self._latest is not None:
            self._latest.exception()

    def push_checkpoint(self, repos: HubRepos, checkpoint: Path, strategy: str, always: bool, message: str) -> None:
        """Push a checkpoint in the background. A failure only warns, and the next push tries again."""
        if strategy != "every_save":
            self._pending_checkpoints["last-checkpoint" if strategy == "checkpoint" else checkpoint.name] = checkpoint
        if self._latest is None or self._latest.done() or always or strategy == "all_checkpoints":
            try:
                self._submit(repos, checkpoint, read_state(checkpoint)["exported"], message, warns=True)
            except OSError as error:  # no room for the snapshot
                warn_of_failed_push(error)

    def push_output(self, repos: HubRepos, exported: Collection[str], message: str, *, warns: bool) -> Future:
        """Push the `exported` files of `output_dir`, the user's own files, and any checkpoints not yet uploaded."""
        self.wait()
        left_out = {path.resolve() for path in (*self.inputs, *(self.output_dir / name for name in exported))}
        names = [*exported, *_users_files(self.output_dir, left_out)]
        return self._submit(repos, self.output_dir, names, message, warns)

    def _submit(self, repos: HubRepos, source: Path, names: Iterable[str], message: str, warns: bool) -> Future:
        export = _snapshot(source, names, self.output_dir)
        checkpoints = {
            place: (folder, _snapshot(folder, _checkpoint_files(folder), self.output_dir))
            for place, folder in list(self._pending_checkpoints.items())
            if folder.is_dir()
        }

        def push() -> Any:
            try:
                commit = repos.upload_export(export, message)
                for place, (folder, snapshot) in checkpoints.items():
                    if self._pending_checkpoints.get(place) is not None:
                        repos.policy.upload_checkpoint(snapshot, place, f"{message}, {folder.name}")
                    if self._pending_checkpoints.get(place) == folder:
                        del self._pending_checkpoints[place]
                return commit
            except Exception as error:
                if warns:
                    warn_of_failed_push(error)
                raise
            finally:
                for snapshot in (export, *(snapshot for _, snapshot in checkpoints.values())):
                    shutil.rmtree(snapshot, ignore_errors=True)

        self._latest = self._worker.submit(push)
        return self._latest
