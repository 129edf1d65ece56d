"""Helpers that isolate the run from a user's reward function, tool, rollout function or collator."""

import asyncio
import copy
import threading
import weakref
from collections.abc import Awaitable
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from .pictures import is_picture

FAILURES = (Exception, SystemExit, asyncio.CancelledError)  # generated code that a function runs may call `exit`


def as_list(value: Any) -> list[Any]:
    """Return as a list what a user may give as None, as one item or as several."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def private_copy(value: Any) -> Any:
    """Copy nested containers, arrays and images. Other objects, such as clients and environments, are not copied."""
    if isinstance(value, dict):
        copied = copy.copy(value)
        copied.update({key: private_copy(item) for key, item in value.items()})
        return copied
    if type(value) in (list, tuple, set):
        return type(value)(item if type(item) is int else private_copy(item) for item in value)
    if isinstance(value, Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) or is_picture(value) else value


class EventLoop:
    """An asyncio event loop for users' async code.

    It lasts for the whole run, since async clients bind to one loop. It has its own thread, since a notebook already
    runs a loop in the main thread.
    """

    def start(self, awaitable: Awaitable) -> Future:
        async def wait() -> Any:
            return await awaitable

        return asyncio.run_coroutine_threadsafe(wait(), self._loop)

    def replace_if_blocked(self, seconds: float) -> bool:
        """Replace the loop if a coroutine keeps it from responding within `seconds`. Returns whether it did."""
        answered = threading.Event()
        self._loop.call_soon_threadsafe(answered.set)
        if answered.wait(seconds):
            return False
        del self._loop
        return True

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        threading.Thread(target=_serve, args=[loop], daemon=True).start()
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
        return loop


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # these stop the loop before their task's result is handed on
            return loop.run_forever()
