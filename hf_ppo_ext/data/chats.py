"""Tokenizing prompts and chats. A chat is rejected if its template would drop a part of it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..types import Prompt
from ..utils.text import quote
from .control_tokens import ControlTokens, Escaper
from .images import ImageReader, place_images, warn_of_unread_images, with_pictures
from .messages import Chat, Message, from_json, functions_of, has_prefill, plain_chat, without_nulls
from .parts import as_images, image_column, images_in
from .tokenization import added_tokens, check_text, tokenize

PLACEHOLDER = "placeholder{}x"  # replaces a message's text, to see whether a template writes that text
REMEDY = "Change the chat or the template."


class TemplateError(ValueError):
    """A chat template raises on a chat, or leaves out a part of it."""


@dataclass(frozen=True)
class ChatFormat:
    """Renders and tokenizes chats, in the same way for the policy, reward models, tools and the published critic.

    Attributes:
        keywords: The keywords for the chat template. A row's `chat_template_kwargs` are added to them.
        has_encoder: Whether an encoder reads the prompt, so that the response does not continue it.
        images: Reads the images of a chat. By default it refuses them.
    """

    tokenizer: PreTrainedTokenizerBase
    keywords: Mapping[str, Any] = field(default_factory=dict)
    has_encoder: bool = False
    images: ImageReader = field(default_factory=ImageReader)

    @cached_property
    def control_tokens(self) -> ControlTokens:
        return ControlTokens(self.tokenizer)

    @cached_property
    def _image_tokens(self) -> frozenset[str]:
        """The tokens that stand for an image, in a rendered chat and for the model."""
        token_id = self.images.token_id
        placeholder = None if token_id is None else self.tokenizer.convert_ids_to_tokens(token_id)
        return frozenset(filter(None, [placeholder, getattr(self.images.processor, "image_token", None)]))

    @property
    def kept_as_text(self) -> frozenset[str]:
        """The control tokens that are tokenized as ordinary text where a user's message spells them."""
        return self.control_tokens.of_turns | self._image_tokens

    def read_prompt(self, row: Mapping[str, Any], what: str) -> Prompt:
        """Tokenize a row's `prompt`, which is a text or a chat, and read its images. Errors call the prompt `what`."""
        content, column = row.get("prompt"), image_column(row, what)
        columns = {name: cell for name, cell in row.items() if name != "prompt"}
        if column is not None:
            self.images.refuse_if_unable(what)
        if content is None or (isinstance(content, str | list) and not content) or str(content).isspace():
            raise ValueError(f"{what} is empty. Remove it, or give it some text.")
        if isinstance(content, str) and column is not None:
            raise ValueError(
                f"{what} is plain text, and an image needs a chat. Write it as [{{'role': 'user', 'content': text}}], "
                "or give the command --as_chat."
            )
        if isinstance(content, str):
            return Prompt(self._encode_text(check_text(content, what)), content, columns)
        if not isinstance(content, list) or not all(isinstance(m, Mapping) and m.get("role") for m in content):
            raise ValueError(f"{what} must be text or a list of chat messages, but is {quote(content)}.")
        chat = plain_chat(content, what)
        if images_in(chat):
            self.images.refuse_if_unable(what)
        beside = [] if column is None else [self.images.read(source, what) for source in as_images(row[column])]
        chat = self.images.read_chat(place_images(chat, beside, what), what)
        ids, images = self.encode(chat, row, what), images_in(chat)
        if "tools" in row_keywords(row, what) and "tool" not in str(self.tokenizer.chat_template):
            raise ValueError(f"{what} comes with `tools`, which the chat template leaves out. Remove or rename them.")
        if not images and self.images.token_id is not None:
            warn_of_unread_images(row)
        if column is not None:  # reward functions get pictures, in whichever form the dataset holds them
            pictures = [image.picture for image in beside]
            columns[column] = pictures if isinstance(row[column], list | tuple) else pictures[0]
        return Prompt(ids, with_pictures(chat) if images else content, columns, images=images)

    def encode_response(self, text: str) -> list[int]:
        """Tokenize a response that a user gives as text. An image token that the text spells stays text."""
        escaper = Escaper(text)
        return escaper.tokenize(self.tokenizer, escaper.escape(text, self._image_tokens))

    def _encode_text(self, text: str) -> list[int]:
        """Tokenize a plain-text prompt, without an EOS that the tokenizer appends to every text."""
        if any(token in text for token in self._image_tokens):
            opening, ids = added_tokens(self.tokenizer)[0], self.encode_response(text)
            return ids if ids[: len(opening)] == opening else opening + ids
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
                "or set tokenizer.chat_template. With a processor, set processor.chat_template."
            )
        keywords = {**self.keywords, **row_keywords(row, what), "tokenize": False}
        if not finished:
            keywords |= {"add_generation_prompt": not has_prefill(chat), "continue_final_message": has_prefill(chat)}

        def apply(messages: Chat, form: Callable[[Message], Message]) -> str:
            try:
                return self.tokenizer.apply_chat_template([_for_template(form(each)) for each in messages], **keywords)
            except Exception as error:
                raise TemplateError(f"{what} makes the chat template raise {quote(error)}. {REMEDY}") from error

        escaper = Escaper(chat)
        escaped = [escaper.escape(message, self._tokens_to_escape(message, finished)) for message in chat]
        text, images = check_text(apply(escaped, _lossless_format(chat, apply, what)), what), images_in(chat)
        if (expanded := self.images.expand(text, images) if images else text) is None:
            raise TemplateError(f"{what} would lose an image: the chat template leaves it out. {REMEDY}")
        return expanded, escaper

    def _tokens_to_escape(self, message: Message, finished: bool) -> frozenset[str]:
        """Return the control tokens to tokenize as ordinary text if they appear in this message."""
        # The author of a prompt writes control tokens into its assistant turns on purpose.
        if message["role"] == "assistant" and not finished:
            return self._image_tokens
        return self.kept_as_text | self.control_tokens.markup if message["role"] == "tool" else self.kept_as_text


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
    content = message["content"]
    return {**message, "content": content if isinstance(content, list) else [{"type": "text", "text": content}]}


def _for_template(message: Message) -> Message:
    """Empty the message's image parts. A template that prints a list of parts would otherwise print the images."""
    if not isinstance(message["content"], list):
        return message
    return {**message, "content": [{"type": "image"} if "image" in part else part for part in message["content"]]}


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
        if isinstance(content := message["content"], list):
            content = [part | {"text": placeholder(name)} if "text" in part else part for part in content]
        message = {**message, "content": content if isinstance(content, list) else content and placeholder(name)}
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
        faults.append(TemplateError(f"{what} would lose {missing}: the chat template leaves it out. {REMEDY}"))
    raise faults[0]
