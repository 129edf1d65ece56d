"""The settings of a fit, and their checks."""

import math
from dataclasses import dataclass
from typing import Any

from ..config_checks import MIN_FIT_EPISODES, is_count
from ..reports import TARGET_NAMES, Target


@dataclass(frozen=True)
class FitSettings:
    """The arguments of `PPOTrainer.fit_critic`, whose docstring explains them."""

    episodes: int | None = None
    target: Target | None = None
    learning_rate: float | None = None
    batch_size: int = 16
    max_epochs: int = 2
    held_out_share: float = 0.05
    exploration_temperature: float | None = None
    layer_decay: float = 1.0

    def __post_init__(self) -> None:
        check_counts({"batch_size": self.batch_size, "max_epochs": self.max_epochs}, 1)
        check_counts({} if self.episodes is None else {"episodes": self.episodes}, MIN_FIT_EPISODES)
        check_target(self.target)
        if not 0 < self.held_out_share < 1:
            raise ValueError(f"held_out_share must be between 0 and 1, but is {self.held_out_share!r}.")
        if not 0 < self.layer_decay <= 1:
            raise ValueError(f"layer_decay must be above 0 and at most 1, but is {self.layer_decay!r}.")
        for name in ("learning_rate", "exploration_temperature"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be above 0, but is {value!r}.")


def check_counts(counts: dict[str, Any], least: int) -> None:
    for name, count in counts.items():
        if not is_count(count) or count < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, but is {count!r}.")


def check_target(target: Any) -> None:
    if target not in (None, *TARGET_NAMES):
        raise ValueError(f"target must be 'score' or 'returns', but is {target!r}.")
