"""The settings of a fit, and their checks."""

from dataclasses import dataclass

from ...config.bounds import COUNT, POSITIVE, SHARE, Bounds, at_least, one_of
from ...config.checks import MIN_FIT_EPISODES
from ...reports import TARGET_NAMES, Target

DEFAULT_EPISODES = 4096
TARGET = one_of(*TARGET_NAMES)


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
    use_context: bool = True

    def __post_init__(self) -> None:
        bounds = {
            "episodes": at_least(MIN_FIT_EPISODES),
            "batch_size": COUNT,
            "max_epochs": COUNT,
            "layer_decay": SHARE,
        }
        bounds |= {"learning_rate": POSITIVE, "exploration_temperature": POSITIVE}
        bounds |= {"held_out_share": Bounds("between 0 and 1", lambda x: 0 < x < 1), "target": TARGET}
        for name, each in bounds.items():
            each.check(name, getattr(self, name))
