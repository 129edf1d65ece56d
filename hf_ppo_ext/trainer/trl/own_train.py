"""Patches that make the models behave as a custom `train()` copied from TRL 1.12 expects.

Each patch lasts until its `undo` stack is closed. They are not generator-based context managers, since garbage
collection would close those too, possibly in the middle of another trainer's run.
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
    """Make the models behave as they did in TRL's loop. `wrapped` is the DDP wrapper of `networks`, or `networks`."""
    if wrapped is not networks:  # calls must go through DDP's wrapper, or gradients are not synchronised
        override_until(undo, networks, "forward", partial(_through_wrapper, wrapped, networks.forward))
    for module in (module for model in (networks, *frozen) if model is not None for module in model.modules()):
        if isinstance(module, nn.Dropout):  # TRL's loop runs in train mode
            override_until(undo, module, "p", 0.0)
    policy = base_of(networks.policy)
    override_until(undo, policy, "generate", partial(_generate_until, stop_token_id, policy, policy.generate))


def _through_wrapper(wrapped: nn.Module, forward: Callable, work: Callable | None = None, **inputs: Any) -> Any:
    return wrapped(work=partial(forward, **inputs)) if work is None else forward(work)


def _generate_until(stop_token_id: Any, model: Model, generate: Callable, *args: Any, **kwargs: Any) -> Any:
    """Call `generate`. With a generation config, stop only at `stop_token_id` and ignore the checkpoint's defaults."""
    with plain_sampling(model, kwargs, eos_token_id=stop_token_id) if "generation_config" in kwargs else nullcontext():
        return generate(*args, **kwargs)
