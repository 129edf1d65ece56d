"""Chats: how their messages and a row's tools reach a template."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..utils.text import quote
from .tokenization import tokenize

Chat = list[dict[str, Any]]
MEDIA = ("image", "video", "audio")


def has_prefill(chat: Chat) -> bool:
    """Tell whether the chat ends in the start of the assistant's answer."""
    return chat[-1]["role"] == "assistant"


def message_text(message: Mapping[str, Any]) -> str:
    """Return a message's content, which may be a list of parts, as one text."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def refuse_media(chat: Sequence[Any], what: str) -> None:
    contents = (message.get("content") for message in chat if isinstance(message, Mapping))
    parts = (part for content in contents if isinstance(content, list) for part in content if isinstance(part, Mapping))
    for part in parts:
        names = [str(part.get("type")), *(key for key, value in part.items() if value is not None)]
        if medium := next((medium for medium in MEDIA for name in names if medium in name), None):
            raise ValueError(
                f"{what} has {medium} content in a message, and the policy reads only text. Remove it, or move it to "
                "a column of its own if it is for the reward functions."
            )


def _row_keywords(row: Mapping[str, Any], what: str) -> dict[str, Any]:
    """Return what a row has for the chat template: its `chat_template_kwargs`, and the schemas in its `tools`."""
    keywords = _parsed(row, "chat_template_kwargs", what) or {}
    keywords = {name: value for name, value in keywords.items() if value is not None}
    tools = _parsed(row, "tools", what)
    if tools and isinstance(tools, list) and all(isinstance(tool, Mapping) or callable(tool) for tool in tools):
        keywords["tools"] = tools if isinstance(row["tools"], str) else _without_nulls(tools)
    return keywords


def _parsed(row: Mapping[str, Any], column: str, what: str) -> Any:
    value = row.get(column)
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} has `{column}` that are not valid JSON: {error}. Correct them.") from error


def _without_nulls(schema: Any) -> Any:
    """Drop the keys that a `Dataset` adds to each row's schemas because another row has them."""
    if isinstance(schema, Mapping):
        return {key: _without_nulls(value) for key, value in schema.items() if value is not None or key == "default"}
    return [_without_nulls(item) for item in schema] if isinstance(schema, list) else schema


@dataclass(frozen=True)
class ChatFormat:
    """The one way from a chat to tokens: for the policy, reward models, tools and the published critic.

    Attributes:
        keywords: For the template. A row's own are added to them.
    """

    tokenizer: PreTrainedTokenizerBase
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def encode(self, chat: Chat, row: Mapping[str, Any], what: str, *, finished: bool = False) -> list[int]:
        """Tokenize a chat that is `finished`, or else so that the assistant can answer or go on with its prefill."""
        refuse_media(chat, what)
        if self.tokenizer.chat_template is None:
            raise ValueError(f"{what} is a chat, but the tokenizer has no chat template. Set one, or use plain text.")
        # A `Dataset` gives every message the keys of all others, and templates ask whether a key is there.
        chat = [{key: value for key, value in each.items() if value is not None or key == "content"} for each in chat]
        keywords = {**self.keywords, **_row_keywords(row, what)}
        if not finished:
            keywords |= {"add_generation_prompt": not has_prefill(chat), "continue_final_message": has_prefill(chat)}
        text = self.tokenizer.apply_chat_template(chat, tokenize=False, **keywords)
        return tokenize(self.tokenizer, text, is_rendered=True)

    def encode_prompt(self, content: Any, row: Mapping[str, Any], what: str) -> list[int]:
        """Tokenize a prompt, which is a text or a chat. Errors name `what`."""
        if content is None or (isinstance(content, str | list) and not content) or str(content).isspace():
            raise ValueError(f"{what} is empty. Remove it, or give it some text.")
        if isinstance(content, str):
            return tokenize(self.tokenizer, content)
        if not isinstance(content, list) or not all(isinstance(m, Mapping) and "role" in m for m in content):
            raise ValueError(f"{what} must be text or a list of chat messages, but is {quote(content)}.")
        return self.encode(content, row, what)
