"""What the policy acts on: nothing, tools and their environments, or an environment that answers each turn."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..types import Rollout, Row
from ..utils.user_code import EventLoop
from .environments import EnvironmentPool
from .sampler import Sampler
from .sources import EpisodeSource

EMPTY_PROMPT = [{"role": "user", "content": ""}]  # the environment's observation fills this empty prompt


class World:
    """The single-turn case, where one response is the whole episode. Subclasses reply to the policy's turns.

    Attributes:
        loop: Where all of the user's async code runs.
        pool: The environments, if there are any.
        reward_sources: The names and functions of their rewards.
        template_keywords: What the chat template needs for every prompt.
        schemas: The tools that every prompt lists, if all list the same.
        settings: The fields of the config that act only in this kind of world.
    """

    takes_turns = False
    settings: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.loop = EventLoop()
        self.pool: EnvironmentPool | None = None
        self.reward_sources: list[tuple[str, Callable]] = []
        self.template_keywords: Mapping[str, Any] = {}
        self.schemas: list[dict] = []

    def shown_rows(self, rows: Sequence[Row], dataset: str) -> Sequence[Row]:
        """Check rows, and return them as the model would see them before any observation."""
        return rows

    def source(self, sampler: Sampler) -> EpisodeSource:
        """Build the source of this world's episodes."""
        return EpisodeSource(sampler)

    def release(self, rollout: Rollout) -> None:
        """Return a scored rollout's environments to the pool."""
        if self.pool is not None:
            self.pool.release([each.prompt.columns["environments"] for each in rollout.episodes])

    def close(self, *, also_training: bool = False) -> None:
        """Close the environments used for evaluation and critic fitting, or with `also_training` all of them."""
        if self.pool is not None:
            self.pool.close(also_training=also_training)
