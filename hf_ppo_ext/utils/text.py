"""Users' text, made safe to show."""

import re
from typing import Any

QUOTED_CHARACTERS = 200
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|#&!~$]")


def for_console(text: str) -> str:
    """Escape control characters, so that a terminal prints them and does not act on them."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def for_markdown(value: object) -> str:
    """Write `value` as one line in which no character is markup."""
    return _MARKDOWN.sub(lambda match: f"&#{ord(match[0])};", " ".join(for_console(str(value)).split()))


def as_code(value: object) -> str:
    """Write `value` as a code span that is safe in a table cell."""
    text = " ".join(for_console(str(value)).split())
    return f"<code>{for_markdown(text)}</code>" if re.search(r"[`|<]", text) else f"`{text}`"


def markdown_table(table: list[list[str]]) -> str:
    """Write rows of cells as a table. The first is its header."""
    header, *rows = table
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def quote(value: Any) -> str:
    """Shorten the `repr` of a user's prompt or result for an error message."""
    text = repr(value)
    return text if len(text) <= QUOTED_CHARACTERS else text[:QUOTED_CHARACTERS] + "…"
