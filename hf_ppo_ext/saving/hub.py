"""The policy's and the critic's repos, and pushes to them."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from .checkpoints import list_files, read_state
from .exports import COMPLETIONS_FOLDER, CRITIC_FOLDER, MODEL_FILES

CRITIC_SUFFIX = "-value-model"
NEVER_UPLOADED = ["_*", "checkpoint-*", f"*/{CRITIC_FOLDER}/*", f"*/{COMPLETIONS_FOLDER}/*", "wandb/*", ".*"]


@contextmanager
def _naming(repo: str, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        advice = "Use a token with write access to it" if status in (401, 403) else "Local files are whole. Try again"
        raise OSError(f"Could not {action} the Hub repo {repo}: {' '.join(str(error).split())} {advice}.") from error


@dataclass
class HubRepos:
    policy: str
    critic: str | None
    revision: str | None
    api: HfApi = field(repr=False)

    @classmethod
    def open(
        cls, policy: str, critic: str | bool | None, *, token: str | None, private: bool | None, revision: str | None
    ) -> "HubRepos":
        """Create what is missing, and make sure of write access. `critic=True` takes the default name."""
        repos = cls(policy, None, revision, HfApi(token=token))
        repos.policy, hidden = repos._prepare(policy, private)
        if private and not hidden:
            raise ValueError(f"{repos.policy} exists and is public. Make it private on the Hub, or choose another id.")
        if critic:
            name = critic if isinstance(critic, str) else repos.policy + CRITIC_SUFFIX
            repos.critic, critic_hidden = repos._prepare(name, hidden or private)
            if repos.critic.lower() == repos.policy.lower():
                raise ValueError(f"The policy and the critic cannot share the repo {repos.policy}. Give each its own.")
            if hidden and not critic_hidden:
                raise ValueError(
                    f"The critic's repo {repos.critic} is public, and the policy's is not. "
                    "Make it private on the Hub, or choose another id."
                )
        return repos

    def _prepare(self, name: str, private: bool | None) -> tuple[str, bool]:
        """Create the repo, and return its full id and whether it is closed to the public."""
        with _naming(name, "write to"):
            repo = self.api.create_repo(name, private=private, exist_ok=True).repo_id
            self.api.auth_check(repo, write=True)  # creating succeeds on any repo that can be read
            if self.revision not in (None, "main") and not self.revision.startswith("refs/"):
                self.api.create_branch(repo, branch=self.revision, exist_ok=True)
            info = self.api.repo_info(repo)
        return repo, bool(info.private or info.gated)

    def _upload(self, repo: str, folder: Path, message: str, **options: Any) -> Any:
        with _naming(repo, "push to"):
            return self.api.upload_folder(
                repo_id=repo, folder_path=folder, commit_message=message, revision=self.revision, **options
            )

    def upload_export(self, folder: Path, message: str) -> Any:
        options = {"ignore_patterns": NEVER_UPLOADED, "delete_patterns": list(MODEL_FILES)}
        commit = self._upload(self.policy, folder, message, **options)
        if self.critic is not None:
            self._upload(self.critic, folder / CRITIC_FOLDER, message, **options)
        return commit

    def upload_checkpoint(self, folder: Path, path_in_repo: str, message: str) -> None:
        self._upload(self.policy, folder, message, path_in_repo=path_in_repo, delete_patterns="*")


def _snapshot(folder: Path, names: Iterable[str], beside: Path) -> Path:
    """Hard-link files into a new folder, so that rotation or a new save cannot pull them from under an upload."""
    snapshot = Path(tempfile.mkdtemp(prefix="_uploading-", dir=beside))
    for name in names:
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(folder / name, snapshot / name)
        except OSError:  # a file system without links
            shutil.copyfile(folder / name, snapshot / name)
    return snapshot


class Publisher:
    """Pushes in order on one background thread. Only the first process has one."""

    def __init__(self, output_dir: Path) -> None:
        self.output_dir = output_dir
        self._worker = ThreadPoolExecutor(max_workers=1)
        self._latest: Future | None = None
        self._owed: dict[str, Path] = {}  # checkpoints that should be on the Hub, by their path there
        for leftover in output_dir.glob("_uploading-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def wait(self) -> None:
        if self._latest is not None:
            self._latest.exception()

    def push_checkpoint(self, repos: HubRepos, checkpoint: Path, strategy: str, always: bool, message: str) -> None:
        """Push a checkpoint in the background. A failure warns, and a later push makes up for it."""
        if strategy != "every_save":
            self._owed["last-checkpoint" if strategy == "checkpoint" else checkpoint.name] = checkpoint
        if self._latest is None or self._latest.done() or always or strategy == "all_checkpoints":
            export = _snapshot(checkpoint, read_state(checkpoint)["exported"], self.output_dir)
            self._submit(repos, export, message, _or_warn)

    def push_output(self, repos: HubRepos, message: str, *, raises: bool) -> Future:
        """Push the export in `output_dir` after all earlier pushes, with any checkpoints that those left out."""
        self.wait()
        skipped = ("_", "checkpoint-", ".")
        tops = [
            path
            for path in self.output_dir.iterdir()
            if path.name == CRITIC_FOLDER or not path.name.startswith(skipped)
        ]
        names = [f"{top.name}/{name}" for top in tops if top.is_dir() for name in list_files(top)]
        export = _snapshot(self.output_dir, names + [top.name for top in tops if top.is_file()], self.output_dir)
        return self._submit(repos, export, message, (lambda push: push()) if raises else _or_warn)

    def _submit(self, repos: HubRepos, export: Path, message: str, attempt: Callable) -> Future:
        checkpoints = {
            place: (folder, _snapshot(folder, list_files(folder), self.output_dir))
            for place, folder in list(self._owed.items())
            if folder.is_dir()
        }

        def push() -> Any:
            try:
                commit = repos.upload_export(export, message)
                for place, (folder, snapshot) in checkpoints.items():
                    if self._owed.get(place) is not None:
                        repos.upload_checkpoint(snapshot, place, f"{message}, {folder.name}")
                    if self._owed.get(place) == folder:
                        del self._owed[place]
                return commit
            finally:
                for snapshot in (export, *(snapshot for _, snapshot in checkpoints.values())):
                    shutil.rmtree(snapshot, ignore_errors=True)

        self._latest = self._worker.submit(attempt, push)
        return self._latest


def _or_warn(push: Callable[[], Any]) -> Any:
    try:
        return push()
    except OSError as error:
        warnings.warn(f"{error} The next push, or `push_to_hub()`, will catch up.", stacklevel=1)
        return None
