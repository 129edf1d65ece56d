"""Calls of tools, sync and async, whose failures become messages to the model."""

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple

from ...data.chats import message_text, refuse_media
from ...utils.user_code import FAILURES, EventLoop, private_copy


class ToolCall(NamedTuple):
    """What a model asked for, and the tools that its episode has."""

    name: str
    arguments: Any
    tools: Mapping[str, Callable]


class ToolResult(NamedTuple):
    """The answer to a call. `timed_out` says that the tool may still be running."""

    name: str
    content: str
    failed: bool = False
    timed_out: bool = False

    @classmethod
    def error(cls, name: str, reason: str, timed_out: bool = False) -> "ToolResult":
        return cls(name, str({"error": reason}), True, timed_out)

    @property
    def message(self) -> dict[str, str]:
        return {"role": "tool", "name": self.name, "content": self.content}


class ToolCaller:
    """Runs the calls of one episode in order, and those of different episodes at the same time."""

    def __init__(self, loop: EventLoop, timeout: float | None, in_threads: bool) -> None:
        self.loop, self.timeout, self.in_threads = loop, timeout, in_threads

    def run(self, calls: Sequence[Sequence[ToolCall]]) -> list[list[ToolResult]]:
        """Return the results of each episode's calls."""
        results: list[list[ToolResult]] = [[] for _ in calls]
        for place in range(max(map(len, calls), default=0)):
            started = {row: self._start(own[place]) for row, own in enumerate(calls) if place < len(own)}
            done, _ = futures.wait(started.values(), self.timeout)
            for row, future in started.items():
                results[row].append(future.result() if future in done else self._late(calls[row][place]))
        return results

    def _late(self, call: ToolCall) -> ToolResult:
        return ToolResult.error(call.name, f"{call.name} timed out after {self.timeout} seconds.", timed_out=True)

    def _start(self, call: ToolCall) -> futures.Future:
        future: futures.Future = futures.Future()
        if self.in_threads or inspect.iscoroutinefunction(call.tools.get(call.name)):
            # A pool's threads would be joined at exit, which a tool that hangs would block.
            threading.Thread(target=lambda: future.set_result(self._attempt(call)), daemon=True).start()
        else:
            future.set_result(self._attempt(call))
        return future

    def _attempt(self, call: ToolCall) -> ToolResult:
        if call.name not in call.tools:
            return ToolResult.error(call.name, f"There is no tool {call.name!r}. The tools are {list(call.tools)}.")
        try:
            output = call.tools[call.name](**private_copy(call.arguments))
            if inspect.isawaitable(output):
                running = self.loop.start(output)
                if futures.wait([running], self.timeout).not_done:
                    running.cancel()
                    return self._late(call)
                output = running.result()
            return ToolResult(call.name, _as_text(output))
        except FAILURES as error:
            return ToolResult.error(call.name, f"{type(error).__name__}: {error}")


def _as_text(output: Any) -> str:
    """Write a tool's output as text that a tokenizer can read. A list of content parts gives their texts."""
    parts = output if isinstance(output, list) else []
    if parts and all(isinstance(p, Mapping) and p.get("type") in ("text", "image") and p["type"] in p for p in parts):
        refuse_media([{"content": parts}], "The tool's output")
        output = message_text({"content": parts})
    return str(output).encode(errors="replace").decode()
