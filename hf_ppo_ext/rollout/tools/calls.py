"""A model's calls of tools, and their results. A failure becomes a message to the model."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...data.images import ImageReader, ImagesRefused
from ...data.messages import Message
from ...data.parts import Content, as_content
from ...utils.seeds import Seed
from ...utils.user_code import FAILURES, private_copy
from ..calls import Call, Caller, Failure

UNKNOWN = "unknown"  # the name under which a call is answered that names no tool. Templates write it unquoted.


class ToolCall(NamedTuple):
    """What a model asked for, and the tools that its episode has. `function` is None if the call is malformed."""

    function: Mapping[str, Any] | None
    tools: Mapping[str, Callable]
    seed: Seed


class ToolResult(NamedTuple):
    """The answer to a call. `error` says why it failed, and `timed_out` that it did not finish."""

    name: str
    content: Content
    error: str | None = None
    timed_out: bool = False

    @classmethod
    def failed(cls, name: str, reason: str, timed_out: bool = False) -> "ToolResult":
        return cls(name, str({"error": reason}), reason, timed_out)

    @property
    def message(self) -> Message:
        return {"role": "tool", "name": self.name, "content": self.content}


def run_tools(caller: Caller, calls: Sequence[Sequence[ToolCall]], images: ImageReader) -> list[list[ToolResult]]:
    """Return the results of each episode's calls, which run in their order."""
    results: list[list[ToolResult]] = [[] for _ in calls]
    for place in range(max(map(len, calls), default=0)):
        due: dict[int, tuple[str, Call]] = {}
        for row, (function, tools, seed) in ((row, own[place]) for row, own in enumerate(calls) if place < len(own)):
            if function is None:
                reason = "The tool call is malformed. Give a tool's name and its arguments."
            elif (name := function["name"]) not in tools:
                reason = f"There is no tool {name!r}. The tools are {list(tools)}."
            else:
                due[row] = (
                    name,
                    Call(f"the tool {name}", partial(tools[name], **private_copy(function["arguments"])), seed),
                )
                continue
            results[row].append(ToolResult.failed(UNKNOWN, reason))
        for (row, (name, _)), output in zip(due.items(), caller.run([call for _, call in due.values()]), strict=True):
            results[row].append(_result(name, output, caller.timeout, images))
    return results


def _result(name: str, output: Any, timeout: float | None, images: ImageReader) -> ToolResult:
    if not isinstance(output, Failure):
        try:
            content = as_content(output)
            return ToolResult(
                name, images.read_content(str(output) if content is None else content, f"{name}'s result")
            )
        except ImagesRefused:  # no call could ever succeed, so the user has to know
            raise
        except FAILURES as error:
            output = Failure(error)
    if output.error is None:
        return ToolResult.failed(name, f"{name} timed out after {timeout} seconds.", timed_out=True)
    return ToolResult.failed(name, f"{type(output.error).__name__}: {output.error}")
