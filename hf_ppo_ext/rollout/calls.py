"""Calls of users' rewards, tools and environments: sync or async, with their own random numbers and a timeout."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from concurrent import futures
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..utils.deadlines import Overdue, call_within, in_thread, watched
from ..utils.seeds import Seed, global_random_state_kept, seed_host
from ..utils.user_code import FAILURES, EventLoop


class Call(NamedTuple):
    """A function with its arguments bound.

    Attributes:
        name: Its name in error messages and warnings.
        seed: For the global generators while it runs.
    """

    name: str
    function: Callable[[], Any]
    seed: Seed | None = None


class Failure(NamedTuple):
    """Takes the place of a call's result. Without an `error` the call timed out, and may still be running."""

    error: BaseException | None = None


@dataclass(frozen=True)
class Caller:
    """Runs users' functions: async ones concurrently, and sync ones in order or, with `in_threads`, a thread each.

    Attributes:
        timeout: In seconds. Calls that run at the same time may wait for each other, so their clock starts anew
            whenever one of them returns.
    """

    loop: EventLoop
    timeout: float | None = None
    in_threads: bool = False

    def run(self, calls: Sequence[Call]) -> list[Any]:
        """Return the result of each call, or its `Failure`."""
        if not calls:
            return []
        # Threads share the generators, so they cannot be seeded apart. Unseeded calls go on in the run's own stream.
        calls = [call._replace(seed=None) for call in calls] if self.in_threads else calls
        is_seeded = any(call.seed is not None for call in calls)
        results: list[Any] = []

        def awaited() -> str:
            """Name the call that the run waits for: the first unfinished call, or else the first async call."""
            waiting = [call for call, result in zip(calls, results, strict=False) if inspect.isawaitable(result)]
            return [*calls[len(results) :], *waiting, calls[-1]][0].name

        with global_random_state_kept(torch.device("cpu")) if is_seeded else nullcontext(), watched(awaited):
            if self.in_threads:
                results += self._wait([in_thread(call.function) for call in calls])
            else:
                for call in calls:
                    results.append(self._in_this_thread(call))
            rows = [row for row, result in enumerate(results) if inspect.isawaitable(result)]
            for row, result in zip(rows, self._await([(results[row], calls[row].seed) for row in rows]), strict=True):
                results[row] = result
        return results

    def results(self, calls: Sequence[Call]) -> list[Any]:
        """Like `run`, but an exception in a call is raised with the call's name. Only a timeout gives a `Failure`."""
        results = self.run(calls)
        for call, result in zip(calls, results, strict=True):
            if isinstance(result, Failure) and result.error is not None:
                raise RuntimeError(f"{call.name} raised {result.error!r}.") from result.error
        return results

    def _in_this_thread(self, call: Call) -> Any:
        if call.seed is not None:
            seed_host(call.seed)
        try:
            return call_within(self.timeout, call.function, call.name) if self.timeout else call.function()
        except Overdue:
            return Failure()
        except FAILURES as error:
            return Failure(error)

    def _await(self, awaitables: Sequence[tuple[Awaitable, Seed | None]]) -> list[Any]:
        unstarted = dict(enumerate(awaitables))
        # Set directly, since a task's own future would wait for another turn of a loop that may be blocked by then
        outcomes: list[futures.Future] = [futures.Future() for _ in awaitables]

        async def finish(row: int) -> None:
            awaitable, seed = unstarted.pop(row, (None, None))
            if awaitable is None:  # the call was retried on another loop
                return
            if seed is not None:
                seed_host(seed)
            try:
                outcomes[row].set_result(await awaitable)
            except FAILURES as error:
                outcomes[row].set_result(Failure(error))

        rows, results = list(unstarted), dict[int, Any]()
        while rows:
            with ExitStack() as at_end:  # Ctrl-C reaches this path too
                for row in rows:
                    at_end.callback(self.loop.start(finish(row)).cancel)
                results.update(zip(rows, self._wait([outcomes[row] for row in rows]), strict=True))
                is_late = not all(outcomes[row].done() for row in rows)
                # Calls that never started, because another coroutine blocked the loop, are retried on a new loop.
                is_blocked = is_late and self.timeout and self.loop.replace_if_blocked(min(self.timeout, 1.0))
                rows = list(unstarted) if is_blocked else []
        return [results[row] for row in range(len(awaitables))]

    def _wait(self, running: Sequence[futures.Future]) -> list[Any]:
        pending = set(running)
        while pending:
            done, pending = futures.wait(pending, self.timeout, futures.FIRST_COMPLETED)
            if not done:
                break
        return [Failure() if future in pending else _outcome(future) for future in running]


def _outcome(future: futures.Future) -> Any:
    error = future.exception()
    return future.result() if error is None else Failure(error)
