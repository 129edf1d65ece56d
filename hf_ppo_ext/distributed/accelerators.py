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

CREATED_BY_US = "made_by_hf_ppo_ext"


def isolated_accelerator(build: Callable[[], Accelerator], mixed_precision: str | None) -> Accelerator:
    """Call `build`, and give the accelerator that it returns a private copy of accelerate's state.

    An existing state is inherited only if the user created it and its mixed precision matches.
    """
    shared = AcceleratorState._shared_state
    if shared.get(CREATED_BY_US) or mixed_precision not in (None, shared.get("_mixed_precision", mixed_precision)):
        AcceleratorState._shared_state = {}  # not cleared in place, since other accelerators still use the old dict
    is_new = "_mixed_precision" not in AcceleratorState._shared_state
    accelerator = build()
    accelerator.state.__dict__ = own = dict(vars(accelerator.state))
    AcceleratorState._shared_state[CREATED_BY_US] = is_new
    # These three read the process-wide state, so this accelerator's state is swapped in while they run.
    accelerator.prepare = partial(_prepare, own, accelerator.prepare)
    accelerator.autocast = partial(_autocast, own, accelerator.autocast)
    accelerator.rng_types = _RngTypes(accelerator.rng_types, own)
    return accelerator


@contextmanager
def _as_shared_state(state: dict[str, Any]) -> Iterator[None]:
    shared, AcceleratorState._shared_state = AcceleratorState._shared_state, state
    try:
        yield
    finally:
        AcceleratorState._shared_state = shared


def _prepare(state: dict[str, Any], prepare: Callable, *args: Any, **kwargs: Any) -> Any:
    with _as_shared_state(state):
        prepared = prepare(*args, **kwargs)
    for part in prepared if isinstance(prepared, tuple) else [prepared]:
        if isinstance(part, AcceleratedScheduler):
            part.step = _as_shared_state(state)(part.step)
    return prepared


@contextmanager
def _autocast(state: dict[str, Any], autocast: Callable, *args: Any, **kwargs: Any) -> Iterator[None]:
    with ExitStack() as stack:
        with _as_shared_state(state):
            stack.enter_context(autocast(*args, **kwargs))
        yield


class _RngTypes(list):
    """The names of the random generators that a prepared loader synchronises when it starts.

    The loader reads the process-wide state while it iterates over these names. So this list swaps in the accelerator's
    own state for as long as the iteration lasts.
    """

    def __init__(self, names: list[str], state: dict[str, Any]) -> None:
        super().__init__(names)
        self.state = state

    def copy(self) -> "_RngTypes":
        return _RngTypes(self[:], self.state)

    def __iter__(self) -> Iterator[str]:
        with _as_shared_state(self.state):
            yield from super().__iter__()


def accumulate_over(undo: ExitStack, accelerator: Accelerator, steps: int) -> None:
    """Set the accelerator's gradient accumulation to `steps` micro-batches, until `undo` is closed."""
    state, settings = accelerator.gradient_state, {"num_steps": steps, "sync_with_dataloader": False}
    override_until(undo, state, "plugin_kwargs", state.plugin_kwargs | settings)
