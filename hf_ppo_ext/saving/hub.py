"""The Hub repos of a policy and its critic, and the checks that keep a critic from being published by accident."""

import json
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..modeling.critics import CRITIC_FOLDER, PAIR_FILE
from .card_facts import CardFacts
from .exports import Exporter
from .folders import list_files
from .origins import WeightOrigin, origin_beside_policy, origin_of
from .repos import Repo, is_restricted_repo

logger = logging.getLogger(__name__)

CRITIC_SUFFIX = "-value-model"
MAKE_PRIVATE_ADVICE = "Make it private on the Hub, or choose another id."


@dataclass(frozen=True)
class HubAccess:
    """The settings of a push.

    Attributes:
        private: Whether new repos are private. False also allows a public critic that is not known to be public.
        private_setting: The name of the user's setting for `private`, for error messages.
        critic_setting: The name of the user's setting for the critic's repo, for error messages.
    """

    token: str | None
    private: bool | None
    revision: str | None
    private_setting: str = "private"
    critic_setting: str = "repo_id"


def refuse_shared_pull_request(revision: str | None, with_critic: bool) -> None:
    """Raise if both repos are to be pushed to a pull request, which can only belong to one of them."""
    if with_critic and (revision or "").startswith("refs/"):
        raise ValueError(
            f"The revision {revision!r} belongs to the policy's repo alone, so the critic has nowhere to go. "
            "Push to a branch, which is made in both repos, or turn save_value_model off."
        )


def check_critic_name(name: str, setting: str) -> None:
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise ValueError(f"The critic's repo cannot have this name. {error} Choose another with {setting}.") from None


def _source_not_known_public(origin: WeightOrigin, api: HfApi) -> str | None:
    """Describe a source of the weights that is not known to be public now, or return None if there is none."""
    return origin.unknown or next((repo for repo in origin.repos if is_restricted_repo(api, repo)), None)


def _open_repo(name: str, access: HubAccess, origin: WeightOrigin | None, private: bool = False) -> Repo:
    """Create or open a repo. `origin` is that of the critic that the repo will get, or None if it gets no critic."""
    api = HfApi(token=access.token)
    source = _source_not_known_public(origin, api) if origin and access.private is None else None
    repo = Repo.open(api, name, bool(source) or private or access.private, access.revision)
    if access.private and not repo.is_private:
        raise ValueError(f"{repo.id} exists and is {repo.visibility}. {MAKE_PRIVATE_ADVICE}")
    if source is not None:
        reason = f"its critic has weights from {source}, which is not known to be public"
        override = f"To publish those weights, set {access.private_setting}=False."
        if not repo.is_private:
            raise ValueError(f"{repo.id} is {repo.visibility}, and {reason}. {MAKE_PRIVATE_ADVICE} {override}")
        logger.warning("%s is private, since %s. %s", repo.id, reason, override)
    return repo


def open_critic_repo(name: str, origin: WeightOrigin, access: HubAccess, policy: Repo | None = None) -> Repo:
    """Create or open a critic's repo, which must not be more public than the `origin` of its weights or `policy`."""
    check_critic_name(name, access.critic_setting)
    repo = _open_repo(name, access, origin, private=policy is not None and policy.is_restricted)
    if policy is not None:
        if repo.id.lower() == policy.id.lower():
            raise ValueError(f"The policy and the critic cannot share the repo {repo.id}. Give each its own.")
        is_more_public = policy.is_restricted and not repo.is_private and (policy.is_private or not repo.is_gated)
        if is_more_public and access.private is not False:
            raise ValueError(
                f"The critic's repo {repo.id} is {repo.visibility}, and the policy's is not. {MAKE_PRIVATE_ADVICE}"
            )
    repo.create_branch()
    if repo.holds_other_model():
        raise ValueError(
            f"The critic would replace another model in {repo.id}. Give it its own repo with {access.critic_setting}."
        )
    return repo


@dataclass(frozen=True)
class HubRepos:
    """The policy's repo, and the critic's repo if the critic is published."""

    policy: Repo
    critic: Repo | None

    @classmethod
    def open(
        cls, name: str, critic: str | bool, origin: WeightOrigin, access: HubAccess, with_checkpoints: bool = False
    ) -> "HubRepos":
        """Create the repos and branches that are missing, and check write access.

        Args:
            name: The policy's repo.
            critic: The critic's repo. True means the default name, and False that the critic is not published.
            origin: Where the critic's weights came from.
            access: The settings.
            with_checkpoints: Whether the policy's repo gets checkpoints, which hold the critic.
        """
        refuse_shared_pull_request(access.revision, bool(critic))
        if critic:  # so that a bad name is refused before any repo is created
            check_critic_name(name + CRITIC_SUFFIX if critic is True else critic, access.critic_setting)
        policy = _open_repo(name, access, origin if with_checkpoints else None)
        critic = policy.id + CRITIC_SUFFIX if critic is True else critic
        repos = cls(policy, open_critic_repo(critic, origin, access, policy) if critic else None)
        policy.create_branch()
        return repos

    @property
    def critic_id(self) -> str | None:
        return None if self.critic is None else self.critic.id

    def upload_export(self, folder: Path, message: str) -> Any:
        """Publish all of `folder`, which is a scratch copy of an export. Returns the policy's commit."""
        names = {name for name in list_files(folder) if not name.startswith(f"{CRITIC_FOLDER}/")} - {PAIR_FILE}
        if self.critic is not None:  # the critic goes first, so that the policy's commit can record its commit
            commit = self.critic.upload_model(folder / CRITIC_FOLDER, list_files(folder / CRITIC_FOLDER), message)
            (folder / PAIR_FILE).unlink(missing_ok=True)  # it may be a hard link to the user's file
            (folder / PAIR_FILE).write_text(json.dumps({"repo": self.critic.id, "commit": commit.oid}) + "\n")
            names.add(PAIR_FILE)
        return self.policy.upload_model(folder, names, message)


def push_without_trainer(
    exporter: Exporter, facts: CardFacts, name: str, critic: str | bool, message: str, **settings: Any
) -> Any:
    """Export to a temporary folder and publish that. Returns the policy's commit on the first process.

    `name` and `critic` are as for `HubRepos.open`, and `settings` are the `token`, `private` and `revision`.
    """
    access, ranks = HubAccess(**settings, critic_setting="value_repo_id"), exporter.ranks
    origin = WeightOrigin()
    if critic and not exporter.with_head:  # a head that is saved with the policy is published with the policy
        origin |= origin_of(exporter.value_model)
    if critic and not exporter.critic.own_networks:
        origin |= origin_beside_policy(exporter.policy)

    def open_repos() -> HubRepos:
        repos = HubRepos.open(name, critic, origin, access)
        exporter.refuse_own_base(repos.policy.id)
        facts.policy_repo, facts.critic_repo, facts.revision = repos.policy.id, repos.critic_id, access.revision
        return repos

    repos = ranks.run_on_first(open_repos)
    with tempfile.TemporaryDirectory() as folder:
        exporter.export(Path(folder), facts)
        return ranks.run_on_first(lambda: repos.upload_export(Path(folder), message))
