"""What a `train()` that is written like TRL 1.12's expects of the accelerator and the models.

Each change holds until its `undo` stack is closed. A suspended generator would also undo it when it is collected,
which may be in the middle of another trainer's run.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from torch import nn

from ...modeling.generation import plain_sampling
from ...modeling.parts import Model, base_of
from ...utils.overrides import override_until


def patch_for_trls_train(undo: ExitStack, wrapped: nn.Module, networks: Any, frozen: list, stop_token_id: Any) -> None:
    """Make the models behave as they did in TRL's loop. `wrapped` is `networks` inside any DDP module."""
    if wrapped is not networks:  # outside DDP's module, each process would keep its gradient to itself
        override_until(undo, networks, "forward", partial(_through_wrapper, wrapped, networks.forward))
    for module in (module for model in (networks, *frozen) if model is not None for module in model.modules()):
        if isinstance(module, nn.Dropout):  # TRL's loop runs in train mode
            override_until(undo, module, "p", 0.0)
    policy = base_of(networks.policy)
    override_until(undo, policy, "generate", partial(_generate_until, stop_token_id, policy, policy.generate))


def _through_wrapper(wrapped: nn.Module, forward: Callable, work: Callable | None = None, **inputs: Any) -> Any:
    return wrapped(work=partial(forward, **inputs)) if work is None else forward(work)


def _generate_until(stop_token_id: Any, model: Model, generate: Callable, *args: Any, **kwargs: Any) -> Any:
    """Given a generation config, stop only at `stop_token_id`, and take no sampling from the checkpoint."""
    with plain_sampling(model, kwargs, eos_token_id=stop_token_id) if "generation_config" in kwargs else nullcontext():
        return generate(*args, **kwargs)
