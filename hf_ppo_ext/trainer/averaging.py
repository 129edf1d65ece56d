"""The two sets of weights of a schedule-free optimizer: those it trains at, and their average."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers import TrainerCallback


class WeightAveraging(TrainerCallback):
    """Puts the averaged weights into the models after every update. With other optimizers it does nothing.

    A switch rounds the weights. Making it after every update keeps a run the same whenever it evaluates or saves.
    """

    def __init__(self, optimizer: Callable[[], Any]) -> None:
        self.optimizer, self.is_training = optimizer, False

    def switch(self, *, training: bool) -> None:
        self.is_training = training
        if callable(switch := getattr(self.optimizer(), "train" if training else "eval", None)):
            switch()

    def restart(self, weights: Iterable[Tensor]) -> None:
        """Go on from the present values of `weights`, which were changed from outside while averaged."""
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
