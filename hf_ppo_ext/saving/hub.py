"""The policy's and the critic's repos, and pushes to them."""

import glob
import json
import logging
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

from .exports import COMPLETIONS_FOLDER, CRITIC_FOLDER
from .folders import CARD, PAIR_FILE, is_users_card, list_files, stale_files
from .records import STATE_FILE, read_state

logger = logging.getLogger(__name__)

CRITIC_SUFFIX = "-value-model"
NEVER_UPLOADED = ["_*", "checkpoint-*", f"*/{CRITIC_FOLDER}/*", f"*/{COMPLETIONS_FOLDER}/*", "wandb/*", ".*"]
PASSING_STATUSES = (408, 409, 412, 429)  # and the server's own errors


class PassingFault(OSError):
    """A failure on the way to the Hub that may not happen again."""


@contextmanager
def _naming(repo: str, action: str) -> Iterator[None]:
    """Raise any failure as an `OSError` with the repo's name, and with advice that fits its cause."""
    try:
        yield
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"Could not {action} the Hub repo {repo}: {' '.join(str(error).split())}"
        if status in (401, 403):
            raise OSError(f"{cause} Use a token with write access to it.") from error
        # The client reports a rejected card or id as a ValueError.
        is_rejected = isinstance(error, ValueError) and not isinstance(error, json.JSONDecodeError)
        if is_rejected or (status is not None and status < 500 and status not in PASSING_STATUSES):
            raise OSError(f"{cause} No push can succeed until that is corrected.") from error
        raise PassingFault(f"{cause} Local files are whole. Try again.") from error


def refuse_shared_pull_request(revision: str | None, with_critic: bool) -> None:
    if with_critic and (revision or "").startswith("refs/"):
        raise ValueError(
            f"The revision {revision!r} belongs to the policy's repo alone, so the critic has nowhere to go. "
            "Push to a branch, which is made in both repos, or turn save_value_model off."
        )


@dataclass
class HubRepos:
    policy: str
    critic: str | None
    revision: str | None
    api: HfApi = field(repr=False)
    is_closed: bool = False  # whether the policy's repo is private or gated

    @classmethod
    def open(
        cls, policy: str, critic: str | bool | None, *, token: str | None, private: bool | None, revision: str | None
    ) -> "HubRepos":
        """Create what is missing, and make sure of write access. `critic=True` takes the default name."""
        refuse_shared_pull_request(revision, bool(critic))
        repos = cls(policy, None, revision, HfApi(token=token))
        repos.policy, info = repos._create(policy, private)
        repos.is_closed = bool(info.private or info.gated)
        advice = "Make it private on the Hub, or choose another id."
        if private and not info.private:
            raise ValueError(f"{repos.policy} exists and is {_openness(info)}. {advice}")
        if critic:
            name = critic if isinstance(critic, str) else repos.policy + CRITIC_SUFFIX
            repos.critic, critic_info = repos._create(name, repos.is_closed or private)
            if repos.critic.lower() == repos.policy.lower():
                raise ValueError(f"The policy and the critic cannot share the repo {repos.policy}. Give each its own.")
            if repos.is_closed and not critic_info.private and (info.private or not critic_info.gated):
                raise ValueError(
                    f"The critic's repo {repos.critic} is {_openness(critic_info)}, and the policy's is not. {advice}"
                )
        for repo in filter(None, (repos.policy, repos.critic)):
            with _naming(repo, "write to"):
                if revision is not None and revision.startswith("refs/"):
                    repos.api.repo_info(repo, revision=revision)  # a pull request has to exist
                elif revision not in (None, "main"):
                    repos.api.create_branch(repo, branch=str(revision), exist_ok=True)
        return repos

    def _create(self, name: str, private: bool | None) -> tuple[str, Any]:
        """Create the repo if it is missing, and return its full id and what the Hub says of it."""
        with _naming(name, "write to"):
            repo = self.api.create_repo(name, private=private, exist_ok=True).repo_id
            self.api.auth_check(repo, write=True)  # creating succeeds on any repo that can be read
            return repo, self.api.repo_info(repo)

    def upload_export(self, folder: Path, message: str, *, generated: bool = True) -> Any:
        """Publish the export in `folder`, which is a scratch copy. Returns the policy's commit.

        Args:
            generated: Whether all of it is. If not, a card there may be the user's, which replaces any other.
        """
        if self.critic is not None:  # first, so that the policy's commit can name the critic's
            commit = self._upload_model(self.critic, folder / CRITIC_FOLDER, message, generated)
            (folder / PAIR_FILE).unlink(missing_ok=True)  # it may be a link to the user's file
            (folder / PAIR_FILE).write_text(json.dumps({"repo": self.critic, "commit": commit.oid}) + "\n")
        return self._upload_model(self.policy, folder, message, generated)

    def _upload_model(self, repo: str, folder: Path, message: str, generated: bool) -> Any:
        with _naming(repo, "push to"):
            old, kept = self.api.list_repo_files(repo, revision=self.revision), []
            if CARD in old and (folder / CARD).exists() and (generated or not is_users_card(folder / CARD)):
                kept = [CARD] if is_users_card(self._download(repo, CARD)) else []
            if kept:
                logger.warning("The card of %s is kept, since it is yours. Delete it there for a generated one.", repo)
            stale = stale_files(old, os.listdir(folder))
            return self._upload(repo, folder, message, stale, ignore_patterns=[*NEVER_UPLOADED, *kept])

    def upload_checkpoint(self, folder: Path, path_in_repo: str, message: str) -> None:
        """Publish a checkpoint, in place of the files that an earlier one at that path lists as its own."""
        with _naming(self.policy, "push to"):
            paths, prefix = self.api.list_repo_files(self.policy, revision=self.revision), f"{path_in_repo}/"
            old = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
            stale = stale_files(old, os.listdir(folder))
            if STATE_FILE in old:
                stale.update(json.loads(self._download(self.policy, prefix + STATE_FILE).read_bytes())["files"])
            self._upload(self.policy, folder, message, stale, path_in_repo=path_in_repo)

    def _download(self, repo: str, path: str) -> Path:
        return Path(self.api.hf_hub_download(repo, path, revision=self.revision))

    def _upload(self, repo: str, folder: Path, message: str, stale: Iterable[str], **options: Any) -> Any:
        options["delete_patterns"] = sorted(map(glob.escape, stale)) or None  # no wildcards: `*` also matches `/`
        return self.api.upload_folder(
            repo_id=repo, folder_path=folder, commit_message=message, revision=self.revision, **options
        )


def _openness(info: Any) -> str:
    return "public (its gate may approve anyone)" if info.gated else "public"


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
                commit = repos.upload_export(export, message, generated=False)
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
        outlook = " The next push, or `push_to_hub()`, will catch up." if isinstance(error, PassingFault) else ""
        warnings.warn(f"{error}{outlook}", stacklevel=1)
        return None
