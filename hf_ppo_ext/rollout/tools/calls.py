"""A model's calls of tools, and their results. A failure becomes a message to the model."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...data.messages import message_text, refuse_media
from ...data.tokenization import valid_unicode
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
    content: str
    error: str | None = None
    timed_out: bool = False

    @classmethod
    def failed(cls, name: str, reason: str, timed_out: bool = False) -> "ToolResult":
        return cls(name, str({"error": reason}), reason, timed_out)

    @property
    def message(self) -> dict[str, str]:
        return {"role": "tool", "name": self.name, "content": self.content}


def run_tools(caller: Caller, calls: Sequence[Sequence[ToolCall]]) -> list[list[ToolResult]]:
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
            results[row].append(_result(name, output, caller.timeout))
    return results


def _result(name: str, output: Any, timeout: float | None) -> ToolResult:
    if not isinstance(output, Failure):
        try:
            return ToolResult(name, _as_text(output))
        except FAILURES as error:
            output = Failure(error)
    if output.error is None:
        return ToolResult.failed(name, f"{name} timed out after {timeout} seconds.", timed_out=True)
    return ToolResult.failed(name, f"{type(output.error).__name__}: {output.error}")


def _as_text(output: Any) -> str:
    """Write a tool's output as text that a tokenizer can read. A list of content parts gives their texts."""
    parts = output if isinstance(output, list) else []
    if parts and all(isinstance(p, Mapping) and p.get("type") in ("text", "image") and p["type"] in p for p in parts):
        refuse_media([{"content": parts}], "The tool's output")
        output = message_text({"content": parts})
    return valid_unicode(str(output))
