"""Keeps a text that spells a control token, such as `<|im_end|>`, from being read as that token."""

import itertools
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from .tokenization import tokenize, tokenize_inner

FIRST_PRIVATE_CHARACTER = 0xF0000
THREE_TURNS = [{"role": role, "content": "?"} for role in ("user", "assistant", "user")]


@dataclass(frozen=True)
class ControlTokens:
    """The added tokens of a tokenizer, grouped by how its chat template uses them."""

    tokenizer: PreTrainedTokenizerBase

    @cached_property
    def _added(self) -> list[Any]:
        return [token for token in self.tokenizer.added_tokens_decoder.values() if token.content.strip()]

    @cached_property
    def _three_turns(self) -> str:
        with suppress(Exception):  # there is no template, or it demands another kind of chat
            return self.tokenizer.apply_chat_template(THREE_TURNS, tokenize=False)
        return ""

    @cached_property
    def special(self) -> frozenset[str]:
        """The special tokens, which `skip_special_tokens` leaves out of decoded text."""
        return frozenset(token.content for token in self._added if token.special)

    @cached_property
    def of_turns(self) -> frozenset[str]:
        """The special tokens, and any other added tokens that open or close a turn."""
        return self.special | {token.content for token in self._added if token.content in self._three_turns}

    @cached_property
    def markup(self) -> frozenset[str]:
        """The added tokens that the template writes only inside a turn, such as reasoning and tool-call tags."""
        source, others = str(self.tokenizer.chat_template), {self.tokenizer.eos_token, self.tokenizer.pad_token}
        tokens = (token.content for token in self._added if token.content not in others)
        return frozenset(token for token in tokens if token in source and token not in self._three_turns)


class Escaper:
    """Makes the tokenizer read a control token that a text spells out as ordinary text.

    `escape` inserts a marker after the first character of each such token. `tokenize` splits the text at the markers
    and tokenizes the pieces separately, so the tokenizer never sees the whole token.

    Args:
        content: Everything that will be escaped. The marker is a character that does not occur in it.
    """

    def __init__(self, content: Any) -> None:
        self._text = "".join(_texts(content))
        self.mark = next(chr(code) for code in itertools.count(FIRST_PRIVATE_CHARACTER) if chr(code) not in self._text)

    def escape(self, value: Any, tokens: Iterable[str]) -> Any:
        """Insert the marker into each of `tokens` in a text, or in all texts of nested lists and dicts."""
        spelled = [re.escape(token) for token in tokens if token in self._text]
        return self._marked(value, re.compile(f"(?s)(?={'|'.join(spelled)}).")) if spelled else value

    def _marked(self, value: Any, first_characters: re.Pattern) -> Any:
        if isinstance(value, Mapping):
            return dict(self._marked([list(item) for item in value.items()], first_characters))
        if isinstance(value, list):
            return [self._marked(item, first_characters) for item in value]
        return first_characters.sub(rf"\g<0>{self.mark}", value) if isinstance(value, str) else value

    def tokenize(self, tokenizer: PreTrainedTokenizerBase, text: str, *, is_inner: bool = False) -> list[int]:
        """Tokenize a marked text without adding special tokens. Set `is_inner` if earlier tokens precede the text."""
        first, *others = text.split(self.mark)
        ids = tokenize_inner(tokenizer, first) if is_inner else tokenize(tokenizer, first, is_rendered=True)
        pieces = {piece: tokenize_inner(tokenizer, piece) for piece in set(others)}
        return ids + [token for piece in others for token in pieces[piece]]


def _texts(value: Any) -> Iterable[str]:
    if isinstance(value, Mapping):
        value = [*value.keys(), *value.values()]
    if isinstance(value, list):
        return (text for item in value for text in _texts(item))
    return [value] if isinstance(value, str) else []
