"""One repo on the Hub: creating it and committing to it, with retries after transient errors."""

import glob
import json
import logging
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import parse_ratelimit_headers

from .folders import CARD, holds_other_model, is_users_card, list_files, stale_files
from .records import STATE_FILE

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

TRANSIENT_STATUSES = (408, 409, 412, 429)  # these and all 5xx statuses are retried
RETRY_WAITS = (1, 2, 4, 8)  # in seconds, unless the server says how long to wait
MAX_WAIT = 300  # the Hub counts requests in windows of five minutes


class TransientHubError(OSError):
    """A transient failure of the network or the Hub, so that a later attempt may succeed."""


def warn_of_failed_push(error: BaseException) -> None:
    outlook = " The next push, or `push_to_hub()`, will catch up." if isinstance(error, TransientHubError) else ""
    warnings.warn(f"{error}{outlook}", stacklevel=1)


def _seconds_to_wait(response: Any, default: float) -> float:
    """Return the wait that a failed response asks for in its `RateLimit` or `Retry-After` header, or `default`."""
    headers, asked = getattr(response, "headers", {}), []
    if (limit := parse_ratelimit_headers(headers)) and response.status_code == 429:  # other responses carry it too
        asked.append(limit.reset_in_seconds + 1)  # the header is rounded to whole seconds
    if (retry_after := headers.get("Retry-After", "")).isdigit():
        asked.append(int(retry_after))
    return min(max(asked, default=default), MAX_WAIT)


def _request(repo: str, action: str, send: Callable[[], Result]) -> Result:
    """Call `send`, and retry after transient errors. A failure raises an `OSError` with the repo's name and advice."""
    waits = list(RETRY_WAITS)
    while True:
        try:
            return send()
        except Exception as error:
            response = getattr(error, "response", None)
            status = getattr(response, "status_code", None)
            cause = f"Could not {action} the Hub repo {repo}: {' '.join(str(error).split())}"
            if status in (401, 403):
                raise OSError(f"{cause} Use a token with write access to it.") from error
            # The client reports a rejected card or id as a ValueError.
            is_rejected = isinstance(error, ValueError) and not isinstance(error, json.JSONDecodeError)
            if is_rejected or (status is not None and status < 500 and status not in TRANSIENT_STATUSES):
                raise OSError(f"{cause} No push can succeed until that is corrected.") from error
            if not waits:
                raise TransientHubError(f"{cause} The local files are complete. Try again.") from error
            time.sleep(_seconds_to_wait(response, default=waits.pop(0)))


def is_restricted_repo(api: HfApi, name: str) -> bool:
    """Tell whether a repo is private or gated. A repo that this token cannot see counts as private."""

    def look_up() -> bool:
        try:
            info = api.repo_info(name)
        except RepositoryNotFoundError:
            return True
        return bool(info.private or info.gated)

    return _request(name, "look up", look_up)


@dataclass
class Repo:
    """A model repo that we may write to, and the revision that pushes go to."""

    id: str
    revision: str | None
    is_private: bool
    is_gated: bool
    api: HfApi = field(repr=False)

    @classmethod
    def open(cls, api: HfApi, name: str, private: bool | None, revision: str | None) -> "Repo":
        """Create the repo if it is missing, and check write access."""

        def create() -> "Repo":
            repo = api.create_repo(name, private=private, exist_ok=True).repo_id
            api.auth_check(repo, write=True)  # `create_repo` also succeeds on a repo that is read-only
            info = api.repo_info(repo)
            return cls(repo, revision, bool(info.private), bool(info.gated), api)

        return _request(name, "write to", create)

    @property
    def is_restricted(self) -> bool:
        """Whether the repo is private or gated."""
        return self.is_private or self.is_gated

    @property
    def visibility(self) -> str:
        """The repo's visibility as error messages describe it, if it is not private."""
        return "public (its gate may approve anyone)" if self.is_gated else "public"

    def create_branch(self) -> None:
        """Create the revision's branch if it is missing. For a pull request, check that it exists."""
        revision = self.revision or "main"
        if revision.startswith("refs/"):
            _request(self.id, "write to", lambda: self.api.repo_info(self.id, revision=revision))
        elif revision != "main":
            _request(self.id, "write to", lambda: self.api.create_branch(self.id, branch=revision, exist_ok=True))

    def holds_other_model(self) -> bool:
        return _request(self.id, "write to", lambda: holds_other_model(self._list_files(), self._download))

    def upload_model(self, folder: Path, names: Iterable[str], message: str) -> Any:
        """Publish the named files of `folder` in place of the repo's model, and return the commit."""

        def upload() -> Any:
            old, new = self._list_files(), set(names)
            if CARD in old and CARD in new and not is_users_card(folder / CARD) and is_users_card(self._download(CARD)):
                logger.warning("The card of %s is kept, since it is yours. Delete it for a generated one.", self.id)
                new.remove(CARD)
            return self._commit(folder, new, stale_files(old, new), message)

        return _request(self.id, "push to", upload)

    def upload_checkpoint(self, folder: Path, path_in_repo: str, message: str) -> None:
        """Upload a checkpoint, and delete the files of any earlier checkpoint at that path."""

        def upload() -> None:
            prefix, new = f"{path_in_repo}/", list_files(folder)
            old = [path.removeprefix(prefix) for path in self._list_files() if path.startswith(prefix)]
            stale = stale_files(old, new)
            if STATE_FILE in old:
                stale.update(json.loads(self._download(prefix + STATE_FILE).read_bytes())["files"])
            self._commit(folder, new, stale, message, path_in_repo=path_in_repo)

        _request(self.id, "push to", upload)

    def _list_files(self) -> list[str]:
        return self.api.list_repo_files(self.id, revision=self.revision)

    def _download(self, path: str) -> Path:
        return Path(self.api.hf_hub_download(self.id, path, revision=self.revision))

    def _commit(self, folder: Path, names: Iterable[str], stale: Iterable[str], message: str, **options: Any) -> Any:
        # The client reads file names as glob patterns, so they are escaped.
        options["allow_patterns"] = sorted(map(glob.escape, names))
        options["delete_patterns"] = sorted(map(glob.escape, stale)) or None
        return self.api.upload_folder(
            repo_id=self.id, folder_path=folder, commit_message=message, revision=self.revision, **options
        )
