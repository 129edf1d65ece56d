"""Chat messages as users write them, brought into one form: content as text or as parts, and arguments as dicts."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..utils.text import quote
from .parts import is_image_part, joined, parts_of, refuse_media

Message = dict[str, Any]
Chat = list[Message]


def has_prefill(chat: Chat) -> bool:
    """Tell whether the chat ends with an assistant message, which the model is to continue."""
    return chat[-1]["role"] == "assistant"


def message_text(message: Mapping[str, Any], image: str = "") -> str:
    """Return a message's content, which may be a list of parts, as one text. `image` stands for each image."""
    return "".join(part.get("text", image) for part in parts_of(message.get("content")))


def reasoning_of(message: Mapping[str, Any]) -> str | None:
    """Return the assistant's reasoning, under either of the keys that templates use."""
    return message.get("reasoning_content", message.get("thinking"))


def functions_of(message: Mapping[str, Any]) -> list[Any]:
    """Return the `name` and `arguments` of each of a message's tool calls."""
    return [call.get("function", call) for call in message.get("tool_calls") or []]


def transcript_text(messages: Sequence[Message]) -> str:
    """Write messages as plain text, with a line for each turn, call and result."""
    lines = []
    for message in messages:
        parts = {"thinking": reasoning_of(message), message["role"]: message_text(message, "[image] ")}
        lines += [f"{label}: {text.strip()}" for label, text in parts.items() if text and text.strip()]
        for call in functions_of(message):
            lines.append(f"call: {call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})")
    return "\n".join(lines)


def plain_chat(chat: Sequence[Mapping[str, Any]], what: str) -> Chat:
    """Check a user's chat and normalise it: each `content` becomes `Content`, and each call's `arguments` a dict."""
    refuse_media(chat, what)
    return [_plain_message(message, what) for message in chat]


def text_chat(chat: Sequence[Mapping[str, Any]], what: str) -> Chat:
    """Return a plain chat without its images, for a model that reads only text."""
    return [message | {"content": message_text(message)} for message in plain_chat(chat, what)]


def _plain_message(message: Mapping[str, Any], what: str) -> Message:
    # A `Dataset` fills in None for keys that only other messages have. Drop those, since templates test for keys.
    plain = {key: value for key, value in message.items() if value is not None}
    content = plain.get("content", "" if message["role"] == "assistant" else None)
    parts = content if isinstance(content, list) else [content]
    is_data = isinstance(content, Mapping) or not _is_text([part for part in parts if not is_image_part(part)])
    if message["role"] == "tool" and content is not None and is_data:  # a tool's result, given as data
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif is_data:
        raise ValueError(f"{what} has the message {quote(plain)}. Give it a `content` of text, or of parts.")
    plain["content"] = joined(content)
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = [_plain_call(call, what) for call in calls]
    return plain


def _is_text(parts: Sequence[Any]) -> bool:
    return all(isinstance(part.get("text") if isinstance(part, Mapping) else part, str) for part in parts)


def _plain_call(call: Any, what: str) -> dict[str, Any]:
    call = without_nulls(call)
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise ValueError(f"{what} has the tool call {quote(call)}. Give it a `function` with a `name`.")
    arguments = from_json(function.get("arguments") or {}, f"{what} has `arguments`")
    if not isinstance(arguments, Mapping):
        raise ValueError(f"{what} has a call with the arguments {quote(arguments)}. Give a dict, or its JSON.")
    extras = {key: value for key, value in call.items() if key not in ("name", "arguments")}
    return {"type": "function", **extras, "function": {"name": function["name"], "arguments": arguments}}


def from_json(value: Any, what: str) -> Any:
    """Parse a JSON list or object that is given as text, and return any other value as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} that are not valid JSON: {error}. Correct them.") from error


def without_nulls(value: Any, kept: str | None = None) -> Any:
    """Drop the None values that a `Dataset` fills in for keys that only other rows have. The key `kept` stays."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item, kept) for key, item in value.items() if item is not None or key == kept}
    return [without_nulls(item, kept) for item in value] if isinstance(value, list) else value
