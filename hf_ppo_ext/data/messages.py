"""Chat messages as users write them, brought into one form: content as text or as parts, and arguments as dicts."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.utils._pytree import tree_leaves

from ..utils.pictures import is_picture
from ..utils.text import quote

Message = dict[str, Any]
Chat = list[Message]
Content = str | list[dict[str, Any]]  # a text, or parts of the types "text" and "image" if there is an image
REFUSED_MEDIA = ("video", "audio")
IMAGE_KEYS = ("image", "image_url", "url", "path")  # where a part may hold its image


def has_prefill(chat: Chat) -> bool:
    """Tell whether the chat ends with an assistant message, which the model is to continue."""
    return chat[-1]["role"] == "assistant"


def _is_image_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return is_picture(part)
    return "image" in str(part.get("type")) or any(part.get(key) is not None for key in IMAGE_KEYS[:2])


def _plain_part(part: Any) -> dict[str, Any]:
    if not _is_image_part(part):
        return {"type": "text", "text": part.get("text") or "" if isinstance(part, Mapping) else str(part)}
    if isinstance(part, Mapping):
        inline = part.get("base64") and f"data:,{part['base64']}"
        part = next((part[key] for key in IMAGE_KEYS if part.get(key) is not None), inline)
    return {"type": "image", "image": part.get("url", part) if isinstance(part, Mapping) else part}


def parts_of(content: Any) -> list[dict[str, Any]]:
    """Return a message's content as parts. The `image` of an image part is None if a column is to fill it."""
    return [*map(_plain_part, content if isinstance(content, list) else [content] if content else [])]


def joined(*contents: Any, separator: str = "") -> Content:
    """Put the contents of messages one after another. Without an image, the result is one text."""
    parts: list[dict[str, Any]] = []
    for own in map(parts_of, contents):
        for place, part in enumerate(each for each in own if each.get("text") != ""):
            if "text" in part and parts and "text" in parts[-1]:
                parts[-1]["text"] += ("" if place else separator) + part["text"]
            else:
                parts.append(part)
    return parts if any("image" in part for part in parts) else "".join(part["text"] for part in parts)


def _is_part(item: Any) -> bool:
    """Tell a content part from other data in a list. A part has a `type`, and holds its medium under a usual key."""
    kind = item.get("type") if isinstance(item, Mapping) else None
    keys = IMAGE_KEYS if kind in ("image", "image_url") else [kind] if kind in ("text", *REFUSED_MEDIA) else []
    return is_picture(item) or any(key in item for key in keys)


def as_content(output: Any) -> Content | None:
    """Return what a tool or an environment gave as a message's content, or None unless it is text, images or parts."""
    if isinstance(output, str) or is_picture(output):
        return joined(output)
    items = output if isinstance(output, list) else []
    if any(map(_is_part, items)) and all(isinstance(item, str) or _is_part(item) for item in items):
        refuse_media([{"content": items}], "The output")
        return joined(items)
    if any(map(is_picture, tree_leaves(output))):
        raise ValueError(f"{quote(output)} holds an image among other data. Return a list of images and texts.")
    return None


def images_in(chat: Sequence[Any]) -> list[Any]:
    """Return what each image part of a chat holds."""
    contents = (message.get("content") for message in chat if isinstance(message, Mapping))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [_plain_part(part)["image"] for part in parts if _is_image_part(part)]


def with_images(chat: Chat, change: Callable[[Any], Any]) -> Chat:
    """Return a plain chat in which each image is replaced by `change(image)`."""

    def changed(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [part | {"image": change(part["image"])} if "image" in part else part for part in parts]

    return [m | {"content": changed(m["content"])} if isinstance(m["content"], list) else m for m in chat]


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


def refuse_media(chat: Sequence[Any], what: str) -> None:
    """Raise if a message holds video or audio."""
    contents = (message.get("content") for message in chat if isinstance(message, Mapping))
    parts = (part for content in contents if isinstance(content, list) for part in content if isinstance(part, Mapping))
    for part in parts:
        names = [str(part.get("type")), *(key for key, value in part.items() if value is not None)]
        if medium := next((medium for medium in REFUSED_MEDIA for name in names if medium in name), None):
            raise ValueError(f"{what} has {medium} content, and only text and images are supported. Remove it.")


def medium_of(column: Any) -> str:
    """Return a column's name in the singular and in lower case, such as "image" for `Images`."""
    return str(column).strip().lower().removesuffix("s")


def image_column(row: Mapping[str, Any], what: str) -> str | None:
    """Return the name of the row's column that holds images, if any. Raises if a column holds video or audio."""
    found = []
    for column, cell in row.items():
        if (medium := medium_of(column)) not in ("image", *REFUSED_MEDIA) or not as_images(cell):
            continue
        if medium in REFUSED_MEDIA:
            raise ValueError(
                f"{what} comes with the column `{column}`, and {medium} is not supported. Remove the column, or "
                "rename it if the prompt can be answered without it."
            )
        found.append(column)
    if len(found) > 1:
        raise ValueError(f"{what} has images in the columns {found}. Put them in one column.")
    return found[0] if found else None


def as_images(cell: Any) -> list[Any]:
    """Return the images in a cell, which may hold one, several or none. pandas writes an empty cell as NaN."""
    items = cell if isinstance(cell, list | tuple) else [cell]
    return [each for each in items if each is not None and not (isinstance(each, str | float) and _is_blank(each))]


def _is_blank(cell: str | float) -> bool:
    return not cell.strip() if isinstance(cell, str) else math.isnan(cell)


def has_images(row: Any) -> bool:
    """Tell whether a dataset's row has an image, in a column or in its chat."""
    if not isinstance(row, Mapping):
        return False
    in_chat = isinstance(row.get("prompt"), list) and images_in(row["prompt"])
    return bool(in_chat) or any(medium_of(column) == "image" and as_images(cell) for column, cell in row.items())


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
    is_data = isinstance(content, Mapping) or not _is_text([part for part in parts if not _is_image_part(part)])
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
