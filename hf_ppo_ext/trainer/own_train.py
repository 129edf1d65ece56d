"""What a `train()` that is written like TRL 1.12's expects of the accelerator and the models.

Each change holds until its `undo` stack is closed. A suspended generator would also undo it when it is collected,
which may be in the middle of another trainer's run.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from torch import nn

from ..modeling.generation import plain_sampling
from ..modeling.parts import Model, base_of
from ..utils.overrides import override_until


def call_through(undo: ExitStack, wrapped: nn.Module, networks: nn.Module) -> None:
    """Send calls of `networks` through its DDP module, outside of which each process keeps its gradient to itself."""
    if wrapped is not networks:
        override_until(undo, networks, "forward", partial(_through_wrapper, wrapped, networks.forward))


def _through_wrapper(wrapped: nn.Module, forward: Callable, work: Callable | None = None, **inputs: Any) -> Any:
    return wrapped(work=partial(forward, **inputs)) if work is None else forward(work)


def silence_dropout(undo: ExitStack, models: Iterable[Model | None]) -> None:
    """Turn dropout off even in train mode, in which TRL's loop runs."""
    for model in models:
        for module in () if model is None else model.modules():
            if isinstance(module, nn.Dropout):
                override_until(undo, module, "p", 0.0)


def stop_only_at(undo: ExitStack, policy: Model, stop_token_id: Any) -> None:
    """Let `generate` with a generation config stop at `stop_token_id`, and take no sampling from the checkpoint."""
    base = base_of(policy)
    override_until(undo, base, "generate", partial(_generate_until, stop_token_id, base, base.generate))


def _generate_until(stop_token_id: Any, model: Model, generate: Callable, *args: Any, **kwargs: Any) -> Any:
    with plain_sampling(model, kwargs, eos_token_id=stop_token_id) if "generation_config" in kwargs else nullcontext():
        return generate(*args, **kwargs)
