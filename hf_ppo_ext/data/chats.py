"""Tokenizing prompts and chats. A chat is rejected if its template would drop a part of it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..utils.text import quote
from .control_tokens import ControlTokens, Escaper
from .messages import (
    Chat,
    Message,
    from_json,
    functions_of,
    has_prefill,
    plain_chat,
    refuse_media_columns,
    without_nulls,
)
from .tokenization import added_tokens, check_text, tokenize

PLACEHOLDER = "placeholder{}x"  # replaces a message's text, to see whether a template writes that text


class TemplateError(ValueError):
    """A chat template raises on a chat, or leaves out a part of it."""


@dataclass(frozen=True)
class ChatFormat:
    """Renders and tokenizes chats, in the same way for the policy, reward models, tools and the published critic.

    Attributes:
        keywords: The keywords for the chat template. A row's `chat_template_kwargs` are added to them.
        has_encoder: Whether an encoder reads the prompt, so that the response does not continue it.
    """

    tokenizer: PreTrainedTokenizerBase
    keywords: Mapping[str, Any] = field(default_factory=dict)
    has_encoder: bool = False

    @cached_property
    def control_tokens(self) -> ControlTokens:
        return ControlTokens(self.tokenizer)

    def encode_prompt(self, content: Any, row: Mapping[str, Any], what: str) -> list[int]:
        """Tokenize a prompt, which is a text or a chat. `what` describes the prompt in error messages."""
        refuse_media_columns(row, what)
        if content is None or (isinstance(content, str | list) and not content) or str(content).isspace():
            raise ValueError(f"{what} is empty. Remove it, or give it some text.")
        if isinstance(content, str):
            return self._encode_text(check_text(content, what))
        if not isinstance(content, list) or not all(isinstance(m, Mapping) and m.get("role") for m in content):
            raise ValueError(f"{what} must be text or a list of chat messages, but is {quote(content)}.")
        ids = self.encode(plain_chat(content, what), row, what)
        if "tools" in row_keywords(row, what) and "tool" not in str(self.tokenizer.chat_template):
            raise ValueError(f"{what} comes with `tools`, which the chat template leaves out. Remove or rename them.")
        return ids

    def _encode_text(self, text: str) -> list[int]:
        """Tokenize a plain-text prompt, without an EOS that the tokenizer appends to every text."""
        ids, eos = tokenize(self.tokenizer, text), [self.tokenizer.eos_token_id]
        if self.has_encoder or ids[-1:] != eos or added_tokens(self.tokenizer)[1][-1:] != eos:
            return ids
        was_added = len(ids) > len(tokenize(self.tokenizer, text, is_rendered=True))
        return ids[:-1] if was_added else ids  # EOS would close the text that the policy is to continue

    def encode(self, chat: Chat, row: Mapping[str, Any], what: str, *, finished: bool = False) -> list[int]:
        """Tokenize a chat from `plain_chat`. Unless it is `finished`, it is left open for the assistant to continue."""
        text, escaper = self.render(chat, row, what, finished=finished)
        return escaper.tokenize(self.tokenizer, text)

    def render(self, chat: Chat, row: Mapping[str, Any], what: str, *, finished: bool = False) -> tuple[str, Escaper]:
        """Return the text of a plain chat, and the escaper that marked any literal control tokens in its messages."""
        if self.tokenizer.chat_template is None:
            raise ValueError(
                f"{what} is a chat, but the tokenizer has no chat template. Use a model that has a chat template, "
                "or set tokenizer.chat_template."
            )
        keywords = {**self.keywords, **row_keywords(row, what), "tokenize": False}
        if not finished:
            keywords |= {"add_generation_prompt": not has_prefill(chat), "continue_final_message": has_prefill(chat)}

        def apply(messages: Chat, form: Callable[[Message], Message]) -> str:
            try:
                return self.tokenizer.apply_chat_template([form(message) for message in messages], **keywords)
            except Exception as error:
                raise TemplateError(f"{what} makes the chat template raise {quote(error)}. Change either.") from error

        escaper = Escaper(chat)
        escaped = [escaper.escape(message, self._kept_as_text(message, finished)) for message in chat]
        return check_text(apply(escaped, _lossless_format(chat, apply, what)), what), escaper

    def _kept_as_text(self, message: Message, finished: bool) -> frozenset[str]:
        """Return the control tokens to tokenize as ordinary text if they appear in this message."""
        tokens = self.control_tokens
        # The author of a prompt writes control tokens into its assistant turns on purpose.
        if message["role"] == "assistant" and not finished:
            return frozenset()
        return tokens.of_turns | tokens.markup if message["role"] == "tool" else tokens.of_turns


def row_keywords(row: Mapping[str, Any], what: str) -> dict[str, Any]:
    """Return a row's keywords for the chat template: its `chat_template_kwargs`, and the schemas in its `tools`."""
    keywords = from_json(row.get("chat_template_kwargs"), f"{what} has `chat_template_kwargs`") or {}
    if not isinstance(keywords, Mapping):
        raise ValueError(f"{what} has the `chat_template_kwargs` {quote(keywords)}. Give a dict, or its JSON.")
    keywords = {name: value for name, value in keywords.items() if value is not None}
    tools = from_json(row.get("tools"), f"{what} has `tools`")
    if tools and isinstance(tools, list) and all(isinstance(tool, Mapping) or callable(tool) for tool in tools):
        keywords["tools"] = tools if isinstance(row["tools"], str) else without_nulls(tools, kept="default")
    return keywords


def _with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    calls = [
        {**call, "function": {**function, "arguments": change(function["arguments"])}}
        for call, function in zip(message.get("tool_calls") or [], functions_of(message), strict=True)
    ]
    return {**message, "tool_calls": calls} if calls else message


def _as_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _with_json_arguments(message: Message) -> Message:
    return _with_arguments(message, lambda arguments: json.dumps(arguments, ensure_ascii=False))


def _lossless_format(chat: Chat, apply: Callable, what: str) -> Callable[[Message], Message]:
    """Find a message format for which the template renders every text and every tool call of the chat.

    The search renders placeholders in place of the real texts, which a template may legitimately trim or quote.
    """
    parts: dict[str, str] = {}

    def placeholder(part: str) -> str:
        parts[text := PLACEHOLDER.format(len(parts))] = part
        return text

    def stand_in(number: int, message: Message) -> Message:
        name = f"message {number}, whose role is {quote(message['role'])}"
        message = {**message, "content": message["content"] and placeholder(name)}
        return _with_arguments(message, lambda _: {"key": placeholder(f"a tool call of {name}")})

    stand_ins, faults = [stand_in(number, message) for number, message in enumerate(chat)], []
    for form in (dict, _with_json_arguments, _as_parts):
        try:
            text = apply(stand_ins, form)
        except TemplateError as error:
            faults.append(error)
            continue
        if (missing := next((part for mark, part in parts.items() if mark not in text), None)) is None:
            return form
        faults.append(TemplateError(f"{what} would lose {missing}: the chat template leaves it out. Change either."))
    raise faults[0]
