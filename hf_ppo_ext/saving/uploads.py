"""Choosing the files of `output_dir` that go to the Hub, and uploading them on a background thread."""

import os
import shutil
import uuid
import warnings
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..modeling.critics import CRITIC_FOLDER
from ..utils.secrets import redact
from .hub import HubRepos
from .pending import PENDING_PREFIX
from .records import STATE_FILE, read_state
from .repos import warn_of_failed_push

SNAPSHOT_PREFIX = "_uploading-"
UNPUBLISHED_PREFIXES = ("_", ".", "checkpoint-")
TRACKER_FOLDERS = ("wandb", "mlruns")
MAX_SEARCHED_BYTES = 2**24  # a larger file is taken to be data, and is not searched for secrets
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


@contextmanager
def _owning(snapshot: Path) -> Iterator[None]:
    """Lock a snapshot folder, and delete it after the block. Raises `TimeoutError` if an upload holds the lock."""
    lock = snapshot.with_suffix(".lock")
    with FileLock(lock, timeout=0, thread_local=False):  # the uploading thread releases the lock
        try:
            yield
        finally:
            shutil.rmtree(snapshot, ignore_errors=True)
            with suppress(OSError):  # Windows cannot delete an open file, so `FileLock` does that there
                lock.unlink()


class Uploader:
    """Uploads from `output_dir` on one background thread, in the order of the calls."""

    def __init__(self, output_dir: Path) -> None:
        self.output_dir = output_dir
        self._worker = ThreadPoolExecutor(max_workers=1)
        self._latest: Future | None = None
        self._pending_checkpoints: dict[str, Path] = {}  # not yet uploaded, by their path in the repo

    def remove_abandoned_snapshots(self) -> None:
        """Delete the snapshots that killed processes left behind. An upload that is under way keeps its own."""
        for snapshot in {path.with_suffix("") for path in self.output_dir.glob(f"{SNAPSHOT_PREFIX}*")}:
            with suppress(OSError), _owning(snapshot):
                pass

    def wait(self) -> None:
        """Wait until all uploads have ended, whether or not they succeed."""
        if self._latest is not None:
            self._latest.exception()

    def push_checkpoint(self, repos: HubRepos, checkpoint: Path, strategy: str, always: bool, message: str) -> None:
        """Push a checkpoint in the background. A failure only warns, and the next push tries again."""
        if strategy != "every_save":
            self._pending_checkpoints["last-checkpoint" if strategy == "checkpoint" else checkpoint.name] = checkpoint
        if self._latest is None or self._latest.done() or always or strategy == "all_checkpoints":
            try:
                self._submit(repos, checkpoint, read_state(checkpoint)["exported"], message, warns=True)
            except OSError as error:  # the disk has no room for the snapshot
                warn_of_failed_push(error)

    def push_output(
        self, repos: HubRepos, exported: Collection[str], inputs: Collection[Path], message: str, *, warns: bool
    ) -> Future:
        """Push the `exported` files, the user's files other than `inputs`, and any checkpoints not yet uploaded."""
        self.wait()
        left_out = {path.resolve() for path in (*inputs, *(self.output_dir / name for name in exported))}
        names = [*exported, *_users_files(self.output_dir, left_out)]
        return self._submit(repos, self.output_dir, names, message, warns)

    def _snapshot(self, folder: Path, names: Iterable[str], cleanup: ExitStack) -> Path:
        """Hard-link files into a new folder, so that rotation or a new save cannot remove them during an upload."""
        snapshot = self.output_dir / f"{SNAPSHOT_PREFIX}{uuid.uuid4().hex}"
        cleanup.enter_context(_owning(snapshot))
        for name in names:
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(folder / name, snapshot / name)
            except OSError:  # the file system has no hard links
                shutil.copyfile(folder / name, snapshot / name)
        return snapshot

    def _submit(self, repos: HubRepos, source: Path, names: Iterable[str], message: str, warns: bool) -> Future:
        with ExitStack() as on_failure:
            export = self._snapshot(source, names, on_failure)
            checkpoints = {
                place: (folder, self._snapshot(folder, _checkpoint_files(folder), on_failure))
                for place, folder in list(self._pending_checkpoints.items())
                if folder.is_dir()
            }
            after_upload = on_failure.pop_all()

        def push() -> Any:
            try:
                commit = repos.upload_export(export, message)
                for place, (folder, snapshot) in checkpoints.items():
                    if self._pending_checkpoints.get(place) is not None:  # or an earlier push has uploaded it since
                        repos.policy.upload_checkpoint(snapshot, place, f"{message}, {folder.name}")
                    if self._pending_checkpoints.get(place) == folder:  # or a newer checkpoint waits for that place
                        del self._pending_checkpoints[place]
                return commit
            except Exception as error:
                if warns:
                    warn_of_failed_push(error)
                raise
            finally:
                after_upload.close()

        self._latest = self._worker.submit(push)
        return self._latest
