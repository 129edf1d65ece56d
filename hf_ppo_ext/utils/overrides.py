"""Temporary changes to an object's attributes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any


def override_until(undo: ExitStack, owner: object, name: str, value: Any) -> None:
    """Set an attribute of `owner` until `undo` is closed."""
    attributes = vars(owner)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name)
    attributes[name] = value


@contextmanager
def overriding() -> Iterator[Callable[[object, str, Any], None]]:
    """Set attributes of objects until the block ends."""
    with ExitStack() as undo:
        yield partial(override_until, undo)
