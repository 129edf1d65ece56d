"""Adapting a dataset for the trainer and the rewards: renaming columns, and turning texts into chats."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..data.datasets import read_row
from ..utils.rows import changed_row
from ..utils.text import quote


def parse_renames(given: Any) -> dict[str, str]:
    """Read `old=new` words, or a mapping from a config file."""
    if isinstance(given, Mapping):
        return {str(old): str(new) for old, new in given.items()}
    pairs = [word.partition("=")[::2] for word in given or []]
    if not all(old and new for old, new in pairs):
        raise ValueError(f"--rename_columns takes words of the form old=new, but got {quote(given)}.")
    return dict(pairs)


def renamed(columns: Iterable[str], renames: Mapping[str, str]) -> dict[str, str]:
    """Map each column's name to its name after `renames`."""
    names = {column: renames.get(column, column) for column in columns}
    if missing := [column for column in renames if column not in names]:
        raise ValueError(f"--rename_columns names {missing}, but the columns are {quote(list(names))}")
    if len(set(names.values())) < len(names):
        raise ValueError(f"--rename_columns gives two columns one name: {list(names.values())}. Rename the other too")
    return names


def as_chat(row: Mapping[str, Any], system_prompt: str | None) -> dict[str, Any]:
    """Make a row's text the user's message, and put `system_prompt` before its messages."""
    if "input_ids" in row:
        raise ValueError("--as_chat and --system_prompt cannot change a row's `input_ids`. Remove that column.")
    prompt = row.get("prompt")
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) and prompt.strip() else prompt
    if system_prompt is None or not isinstance(chat, list):  # the trainer says what is wrong with any other prompt
        return changed_row(row, {**row, "prompt": chat})
    if any(isinstance(message, Mapping) and message.get("role") == "system" for message in chat):
        raise ValueError(f"The prompt {quote(chat)} has a system message already. Remove --system_prompt.")
    return changed_row(row, {**row, "prompt": [{"role": "system", "content": system_prompt}, *chat]})


class ChatRows:
    """A dataset's rows as chats, made as they are read. `Dataset.map` would add keys that a message lacks."""

    def __init__(self, rows: Any, system_prompt: str | None) -> None:
        self.rows, self.system_prompt = rows, system_prompt

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return as_chat(read_row(self.rows, index), self.system_prompt)
