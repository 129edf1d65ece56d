"""Publishing a trainer's exports and checkpoints as its settings say."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from ..config import PPOConfig
from .card_facts import CardFacts
from .exports import Exporter
from .hub import HubAccess, HubRepos, refuse_shared_pull_request
from .origins import WeightOrigin
from .repos import warn_of_failed_push
from .uploads import Uploader


class _Opened(NamedTuple):
    repos: Any  # the `HubRepos` on the first process, and None on the others
    succeeded: bool  # the same on all processes


class Publisher:
    """Opens a trainer's repos and pushes to them. Every process must call each method, and the first one uploads.

    Attributes:
        inputs: Files that the job read, such as its prompts. They are not pushed, even from inside `output_dir`.
    """

    def __init__(self, args: PPOConfig, exporter: Exporter, facts: CardFacts) -> None:
        refuse_shared_pull_request(args.hub_revision, args.save_value_model)
        self.args, self.exporter, self.facts, self.ranks = args, exporter, facts, exporter.ranks
        self.inputs: list[Path] = []
        self.uploader = Uploader(Path(args.output_dir))
        if self.ranks.index == 0:
            self.uploader.remove_abandoned_snapshots()
        self._repos: Any = None  # the `HubRepos` that checkpoints go to, on the first process
        # The critic's origin when those repos were checked, and whether they were checked for holding checkpoints
        self._checked_for: tuple[WeightOrigin, bool] | None = None
        self._has_restricted_repo = False
        self._refuse_public_space()

    def is_private(self) -> bool:
        """Tell whether the run is set to be private, or has a private or gated repo. Any one process may call this."""
        return bool(self.args.hub_private_repo) or self._has_restricted_repo

    def open_repos(self, token: str | None = None, private: bool | None = None, revision: str | None = None) -> str:
        """Create the run's repos, check them, and return the policy's id. Arguments of None default to `args`."""
        self._keep_for_checkpoints(self._open(token, private, revision))
        return str(self.facts.policy_repo)

    def check_repos_again(self, *, raises: bool = True) -> bool:
        """Check the run's repos again if the critic has a new source, or if `hub_strategy` now sends checkpoints.

        Returns:
            Whether there are repos that checkpoints may be pushed to.
        """
        if not self.args.push_to_hub or self._checked_for is None:
            return False
        origin, with_checkpoints = self._checked_for
        has_new_source = origin | self.exporter.critic_origin != origin
        if not self.ranks.gather(has_new_source or (self._pushes_checkpoints() and not with_checkpoints))[0]:
            return True
        opened = self._open(revision=self.facts.revision, raises=raises)
        if opened.succeeded:
            self._keep_for_checkpoints(opened)
        return opened.succeeded

    def push_checkpoint(self, checkpoint: Path, message: str, before_upload: Callable[[], Any]) -> None:
        """Start to push a checkpoint in the background, if the settings ask for that."""
        args = self.args
        if args.hub_strategy != "end" and self.check_repos_again(raises=False) and self.ranks.index == 0:
            before_upload()
            self.uploader.push_checkpoint(self._repos, checkpoint, args.hub_strategy, args.hub_always_push, message)

    def push_output(
        self,
        exported: Collection[str],
        message: str,
        before_upload: Callable[[], Any],
        *,
        blocking: bool,
        raises: bool,
        **access: Any,
    ) -> Any:
        """Publish the export in `output_dir`, and return the policy's commit or its future on the first process.

        Args:
            exported: The names of the export's files.
            message: The commit message.
            before_upload: Called once the repos are known, so that the cards can link to them.
            blocking: Whether to wait for the upload.
            raises: Whether a failure of the Hub raises. Otherwise it gives a warning, and the result is None.
            access: A `token`, `private` or `revision` that applies to this push alone.
        """
        revision_of_run = self.facts.revision
        repos, succeeded = self._open(**access, raises=raises)  # every time, since access and privacy may change
        if not succeeded:
            return None

        def upload() -> Any:
            future = self.uploader.push_output(repos, exported, self.inputs, message, warns=not (raises and blocking))
            if not blocking:
                return future
            return future.result() if raises or future.exception() is None else None

        try:
            with self.ranks.together():
                before_upload()
            return self.ranks.run_on_first(upload)
        finally:
            if self._checked_for is not None:
                self.facts.revision = revision_of_run

    def _open(
        self, token: str | None = None, private: bool | None = None, revision: str | None = None, raises: bool = True
    ) -> _Opened:
        """Create and check the repos, and name them on the cards. Without `raises`, a failure of the Hub only warns."""
        args = self.args
        access = HubAccess(
            token or args.hub_token,
            args.hub_private_repo if private is None else private,
            revision or args.hub_revision,
            private_setting="hub_private_repo",
            critic_setting="hub_value_model_id",
        )
        name = args.hub_model_id or Path(args.output_dir).absolute().name
        critic = args.save_value_model and (args.hub_value_model_id or True)

        def open_repos() -> HubRepos | None:
            try:
                return HubRepos.open(name, critic, self.exporter.critic_origin, access, self._pushes_checkpoints())
            except OSError as error:
                if raises:
                    raise
                warn_of_failed_push(error)
                return None

        repos = self.ranks.run_on_first(open_repos)
        found = self.ranks.gather(repos and (repos.policy.id, repos.critic_id, repos.policy.is_restricted))[0]
        if found is None:
            return _Opened(None, False)
        self.facts.policy_repo, self.facts.critic_repo, is_restricted = found
        self.facts.revision = access.revision
        self._has_restricted_repo |= is_restricted
        self._refuse_public_space()
        self.exporter.refuse_own_base(str(self.facts.policy_repo))
        return _Opened(repos, True)

    def _keep_for_checkpoints(self, opened: _Opened) -> None:
        self._repos = opened.repos
        self._checked_for = self.exporter.critic_origin, self._pushes_checkpoints()

    def _pushes_checkpoints(self) -> bool:
        return self.args.push_to_hub and self.args.hub_strategy in ("checkpoint", "all_checkpoints")

    def _refuse_public_space(self) -> None:
        if self.is_private() and getattr(self.args, "trackio_static_space_id", None):
            raise ValueError(
                "The run is private, and a static Space is always public. "
                "Remove trackio_static_space_id, and set trackio_space_id for a private dashboard."
            )
