"""`critic_context`: text that only the critic reads, such as the answer or a hidden state."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from ..utils.text import quote
from .chats import ChatFormat
from .control_tokens import Escaper
from .tokenization import added_tokens, check_text

CONTEXT = "critic_context"


def context_of(row: Mapping[str, Any], what: str) -> str | None:
    """Return the row's `critic_context`, or None if it has none. The column's name may be in any letter case."""
    spellings = {re.sub(r"[ -]", "_", str(name).strip().lower()): cell for name, cell in row.items()}
    context = row.get(CONTEXT, spellings.get(CONTEXT))
    if not isinstance(context, str | Real | None):
        raise ValueError(f"{what} has the {CONTEXT} {quote(context)}. Give a text.")
    is_missing = context is None or context != context  # pandas writes an empty cell as NaN
    return None if is_missing else check_text(str(context), f"The {CONTEXT} of {what[0].lower()}{what[1:]}")


def with_context(chat_format: ChatFormat, ids: list[int], context: str) -> list[int]:
    """Put the context and a blank line before a prompt's ids, but after a BOS that the tokenizer adds to every text."""
    tokenizer, escaper = chat_format.tokenizer, Escaper(context)
    own = escaper.tokenize(tokenizer, escaper.escape(f"{context}\n\n", chat_format.kept_as_text))
    start = int(added_tokens(tokenizer)[0][:1] == ids[:1])
    return ids[:start] + own + ids[start:]
