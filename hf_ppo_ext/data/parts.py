"""Where users put images: in the parts of a message's content, or in a column of a row."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils._pytree import tree_leaves

from ..utils.pictures import is_picture
from ..utils.text import quote

Content = str | list[dict[str, Any]]  # a text, or parts of the types "text" and "image" if there is an image
REFUSED_MEDIA = ("video", "audio")
IMAGE_KEYS = ("image", "image_url", "url", "path")  # where a part may hold its image


def is_image_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return is_picture(part)
    return "image" in str(part.get("type")) or any(part.get(key) is not None for key in IMAGE_KEYS[:2])


def _plain_part(part: Any) -> dict[str, Any]:
    if not is_image_part(part):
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
    """Tell a content part from other data. A search result with a `type`, a `url` and a title is no part."""
    kind = item.get("type") if isinstance(item, Mapping) else None
    if kind in ("image", "image_url"):
        return is_picture(item.get("image")) or (len(item) == 2 and not item.keys().isdisjoint(IMAGE_KEYS))
    return is_picture(item) or (kind in ("text", *REFUSED_MEDIA) and kind in item)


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


def _parts_in(chat: Sequence[Any]) -> Iterator[Any]:
    """Yield the parts of each message whose content is a list. The chat need not have been checked."""
    contents = (message.get("content") for message in chat if isinstance(message, Mapping))
    return (part for content in contents if isinstance(content, list) for part in content)


def images_in(chat: Sequence[Any]) -> list[Any]:
    """Return what each image part of a chat holds."""
    return [_plain_part(part)["image"] for part in _parts_in(chat) if is_image_part(part)]


def with_images(chat: list[dict[str, Any]], change: Callable[[Any], Any]) -> list[dict[str, Any]]:
    """Return a plain chat in which each image is replaced by `change(image)`."""

    def changed(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [part | {"image": change(part["image"])} if "image" in part else part for part in parts]

    return [m | {"content": changed(m["content"])} if isinstance(m["content"], list) else m for m in chat]


def refuse_media(chat: Sequence[Any], what: str) -> None:
    """Raise if a message holds video or audio."""
    for part in (each for each in _parts_in(chat) if isinstance(each, Mapping)):
        names = [str(part.get("type")), *(key for key, value in part.items() if value is not None)]
        if medium := next((medium for medium in REFUSED_MEDIA for name in names if medium in name), None):
            raise ValueError(f"{what} has {medium} content, and only text and images are supported. Remove it.")


def medium_of(column: Any) -> str:
    """Return a column's name in the singular and in lower case, such as "image" for `Images`."""
    return str(column).strip().lower().removesuffix("s")


def image_cells(row: Any) -> dict[str, Any]:
    """Return the cells of a row's `image` and `images` columns, even empty cells. A row that is no mapping has none."""
    cells = row.items() if isinstance(row, Mapping) else ()
    return {column: cell for column, cell in cells if medium_of(column) == "image"}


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
    return bool(in_chat) or any(map(as_images, image_cells(row).values()))
