"""Accelerators that do not disturb each other.

accelerate keeps one state for the whole process. A new `TrainingArguments` erases it, and a new `Accelerator` inherits
its precision or overwrites its gradient accumulation.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from accelerate import Accelerator
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import AcceleratorState

from ..utils.overrides import override_until

OURS = "made_by_hf_ppo_ext"


def isolated_accelerator(build: Callable[[], Accelerator], mixed_precision: str | None) -> Accelerator:
    """Call `build`, and give its accelerator a state of its own. It inherits only a user's, if that fits."""
    shared = AcceleratorState._shared_state
    if shared.get(OURS) or mixed_precision not in (None, shared.get("_mixed_precision", mixed_precision)):
        AcceleratorState._shared_state = {}  # a new dict, since other accelerators hold the old one
    is_new = "_mixed_precision" not in AcceleratorState._shared_state
    accelerator = build()
    accelerator.state.__dict__ = own = dict(vars(accelerator.state))
    AcceleratorState._shared_state[OURS] = is_new
    # These read the process's state, and not the accelerator's.
    accelerator.prepare = partial(_prepare, own, accelerator.prepare)
    accelerator.autocast = partial(_autocast, own, accelerator.autocast)
    accelerator.rng_types = _RngTypes(accelerator.rng_types, own)
    return accelerator


@contextmanager
def _installed(state: dict[str, Any]) -> Iterator[None]:
    shared, AcceleratorState._shared_state = AcceleratorState._shared_state, state
    try:
        yield
    finally:
        AcceleratorState._shared_state = shared


def _prepare(state: dict[str, Any], prepare: Callable, *args: Any, **kwargs: Any) -> Any:
    with _installed(state):
        prepared = prepare(*args, **kwargs)
    for part in prepared if isinstance(prepared, tuple) else [prepared]:
        if isinstance(part, AcceleratedScheduler):
            part.step = _installed(state)(part.step)
    return prepared


@contextmanager
def _autocast(state: dict[str, Any], autocast: Callable, *args: Any, **kwargs: Any) -> Iterator[None]:
    with ExitStack() as stack:
        with _installed(state):
            stack.enter_context(autocast(*args, **kwargs))
        yield


class _RngTypes(list):
    """The generators that a prepared loader syncs as it starts. It reads the process's state meanwhile."""

    def __init__(self, names: list[str], state: dict[str, Any]) -> None:
        super().__init__(names)
        self.state = state

    def copy(self) -> "_RngTypes":
        return _RngTypes(self[:], self.state)

    def __iter__(self) -> Iterator[str]:
        with _installed(self.state):
            yield from super().__iter__()


def accumulate_over(undo: ExitStack, accelerator: Accelerator, steps: int) -> None:
    """Have `accelerator.accumulate` and `backward` count `steps` micro-batches, until `undo` is closed."""
    state, settings = accelerator.gradient_state, {"num_steps": steps, "sync_with_dataloader": False}
    override_until(undo, state, "plugin_kwargs", state.plugin_kwargs | settings)
