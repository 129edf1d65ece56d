"""Timeouts and "still waiting" warnings for users' code, so that a run never hangs silently."""

import logging
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

PATIENCE = 300.0  # seconds after which the console says what the run waits for

logger = logging.getLogger(__name__)


class Overdue(BaseException):
    """Raised inside a function that has timed out. It is a `BaseException`, so `except Exception` does not catch it."""


def in_thread(function: Callable[[], Any]) -> Future:
    """Start `function` in a thread of its own, and return the future of its result or error."""
    future: Future = Future()

    def attempt() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()  # a pool would wait for a hung thread at exit
    return future


@contextmanager
def _every(seconds: float, action: Callable[[int], Any]) -> Iterator[None]:
    """While the block runs, call `action` every `seconds` in another thread, with the number of periods so far."""
    done = threading.Event()

    def watch() -> None:
        periods = 0
        while not done.wait(seconds):
            action(periods := periods + 1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _report(what: str, seconds: float) -> None:
    logger.warning("Still waiting for %s, after %g seconds.", what, seconds)


def watched(what: Callable[[], str]) -> Any:
    """Return a context manager that logs "Still waiting for `what()`" every `PATIENCE` seconds until it exits."""
    return _every(PATIENCE, lambda periods: _report(what(), periods * PATIENCE))


def call_within(seconds: float, function: Callable[[], Any], what: str) -> Any:
    """Call `function` in this thread, and raise `Overdue` in it after `seconds`.

    That takes a signal, so it needs the main thread of a POSIX system. Otherwise the wait is only reported.
    """
    if not hasattr(signal, "pthread_kill") or threading.current_thread() is not threading.main_thread():
        with _every(seconds, lambda periods: _report(what, periods * seconds)):
            return function()
    thread, is_due = threading.get_ident(), threading.Event()

    def guarded() -> Any:
        return function()

    def interrupt(_number: int, frame: Any) -> None:
        if is_due.is_set() and any(each.f_code is guarded.__code__ for each, _ in traceback.walk_stack(frame)):
            raise Overdue

    def remind(periods: int) -> None:
        if periods > 1:  # the function is still running: it is in compiled code, or catches everything
            _report(what, periods * seconds)
        is_due.set()
        signal.pthread_kill(thread, signal.SIGURG)

    earlier = signal.signal(signal.SIGURG, interrupt)  # not SIGALRM, which tools use for limits of their own
    try:
        with _every(seconds, remind):
            return guarded()
    finally:
        signal.signal(signal.SIGURG, earlier or signal.SIG_DFL)
