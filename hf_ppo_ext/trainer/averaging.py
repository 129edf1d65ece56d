"""Switching between a schedule-free optimizer's training weights and its averaged weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers import TrainerCallback


class WeightAveraging(TrainerCallback):
    """Puts the averaged weights into the models after every update. With other optimizers it does nothing.

    Each switch adds rounding error. Switching after every update makes a run independent of when it evaluates or saves.
    """

    def __init__(self, optimizer: Callable[[], Any]) -> None:
        self.optimizer, self.is_training = optimizer, False

    def switch(self, *, training: bool) -> None:
        self.is_training = training
        if callable(switch := getattr(self.optimizer(), "train" if training else "eval", None)):
            switch()

    def restart(self, weights: Iterable[Tensor]) -> None:
        """Make the optimizer continue from `weights`, which other code changed while the averages were in place."""
        states = getattr(self.optimizer(), "state", {})
        for weight in weights:
            if "z" in states.get(weight, {}):
                states[weight]["z"].copy_(weight.detach())

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.switch(training=False)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        was_training = self.is_training
        self.switch(training=False)
        try:
            yield
        finally:
            self.switch(training=was_training)
