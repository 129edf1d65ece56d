"""A request for a rollout: which rows, with which random numbers, and how to sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..config import PPOConfig
from ..data.prompts import PromptEncoder
from ..distributed.ranks import Ranks
from ..sampling.stopping import StopRules
from ..types import Row
from ..utils.seeds import Purpose, Seed


@dataclass(frozen=True)
class EpisodeSeeds:
    """Gives each episode a seed, by its number among the episodes of all processes.

    Attributes:
        key: The run's seed, the purpose of the rollout, and any further numbers that set it apart.
        first_episode: The number of the first episode.
        per_deal: Episodes are assigned to the processes round-robin, this many at a time.
    """

    key: Seed
    ranks: Ranks
    first_episode: int = 0
    per_deal: int = 1

    def number(self, row: int) -> int:
        """Return the number of this process's episode in `row`."""
        deal, place = divmod(row, self.per_deal)
        return self.first_episode + (deal * self.ranks.size + self.ranks.index) * self.per_deal + place

    def take(self, episodes: int, call: int = 1) -> list[Seed]:
        """Return the seeds of this process's `episodes`, for the first or a later `call` of the engine."""
        return [(*self.key, call, self.number(row)) for row in range(episodes)]


@dataclass(frozen=True)
class RolloutRequest:
    """All that a source needs to collect one rollout.

    Attributes:
        rows: This process's rows, each repeated for its group.
        dataset: The dataset's name, for error messages.
        temperature: The temperature to sample at, if not the policy's. 0 is greedy.
        filters: Values of `top_k`, `top_p` and `min_p` that replace those of `args`.
        keeps_states: Whether the episodes should keep the policy's hidden states, for a probe.
    """

    rows: Sequence[Row]
    dataset: str
    seeds: EpisodeSeeds
    args: PPOConfig
    encoder: PromptEncoder
    stops: StopRules
    group_size: int = 1
    temperature: float | None = None
    keeps_states: bool = False
    filters: Mapping[str, Any] = field(default_factory=dict)

    @property
    def purpose(self) -> Purpose:
        return Purpose(self.seeds.key[1])

    @property
    def is_training(self) -> bool:
        return self.purpose == Purpose.ROLLOUT

    def task_seeds(self) -> list[Seed]:
        """Return the seed from which an environment draws each row's task. The episodes of a group share it."""
        numbers = map(self.seeds.number, range(len(self.rows)))
        return [(Purpose.TASK, *self.seeds.key, number // self.group_size) for number in numbers]

    def instance_seeds(self) -> list[Seed]:
        """Return a seed for each row, in case its environment has to be built. Every episode's seed is different."""
        return [(Purpose.USER_CODE, *seed) for seed in self.seeds.take(len(self.rows))]

    def user_code_seed(self) -> Seed:
        """Return a seed for the global generators that no other rollout or process has."""
        return Purpose.USER_CODE, *self.seeds.key, self.seeds.first_episode, self.seeds.ranks.index
