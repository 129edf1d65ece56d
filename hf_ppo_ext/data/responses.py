"""From the tokens that the policy sampled to the message that it wrote."""

import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedTokenizerBase
from trl import chat_template_utils

from .control_tokens import ControlTokens
from .messages import Message, functions_of, reasoning_of
from .tokenization import valid_unicode

# The errors that a response parser raises when the model's text is malformed
PARSE_ERRORS = (AttributeError, KeyError, RecursionError, TypeError, ValueError)
OPEN_THOUGHT = re.compile(r"<think>\s*$")
THOUGHT_TOKENS = 16  # how many of a prompt's last tokens to search for that tag, enough even at one byte each

# Parts of the patterns in response templates that misread what models write, and what to put in their place
REPAIRS = {
    r"\s*(?P<value>.*?)\s*": r"\n?(?P<value>.*?)\n?",  # keep a value's spaces, except one newline on each side
    r"<\|channel\|>commentary\s+json<\|message\|>": r"(?:(?:\s|<\|c).*?)?<\|message\|>",  # the header's order varies
    r"<\|eot_id\|>": r"<\|eo[tm]_id\|>",  # `eom_id` ends a turn that waits for a tool's result
}


def response_template(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any] | None:
    """Return the template for parsing the assistant's turn: the tokenizer's, or else trl's, or else None."""
    owner = SimpleNamespace(chat_template=tokenizer.chat_template)
    owner.response_template = getattr(tokenizer, "response_template", None)
    try:
        template = owner.response_template or chat_template_utils.add_response_schema(owner).response_template
    except ValueError:
        return None
    template = _repaired(template)  # this also copies it, so the changes below do not reach the tokenizer
    # Join a text that comes in several pieces. By default the parser keeps only the last piece.
    for field in template.get("fields", {}).values():
        if field.get("content", "text") == "text" and not field.get("repeats") and "transform" not in field:
            field.update(repeats=True, join="\n" if field.get("content_args", {}).get("strip", True) else "")
    calls = template.get("fields", {}).get("tool_calls", {})
    if calls.get("content") == "json":  # leave a malformed call as text, and still parse the other calls
        calls.setdefault("content_args", {})["allow_non_json"] = True
    elif calls.get("content") == "xml-inline":
        _keep_whole_values(calls["content_args"])
    return template


def _repaired(value: Any, key: str = "") -> Any:
    """Return a copy of a response template, with `REPAIRS` applied to each of its patterns."""
    if isinstance(value, dict):
        return {name: _repaired(item, name) for name, item in value.items()}
    for old, new in REPAIRS.items() if key.endswith("_pattern") else ():
        value = value.replace(old, new)
    return value


def _keep_whole_values(settings: dict[str, Any]) -> None:
    """Change the parser to keep the spaces around an argument's value, and to allow its closing tag inside it."""
    if settings.get("value_parser", {}).get("name") == "text":
        settings["value_parser"]["args"] = {"strip": False}
    opening, found, _ = settings["tag_pattern"].partition("(?P<key>")
    if found and opening.startswith("<"):
        settings["tag_pattern"] += rf"(?=\s*(?:{opening}|</\w+>\s*(?:<[^<>]*>)?\Z|(?:<[^<>]*>)?\Z))"


def whole_call(function: Any) -> dict[str, Any] | None:
    """Return a parsed call's name and arguments, or None if it lacks either or has a lone surrogate."""
    if not isinstance(function, Mapping):
        return None
    call = {"name": function.get("name"), "arguments": function.get("arguments") or {}}
    text = json.dumps(call, ensure_ascii=False)
    is_whole = isinstance(call["name"], str) and isinstance(call["arguments"], dict) and valid_unicode(text) == text
    return call if is_whole else None


class ResponseReader:
    """Turns a sampled response into text or a chat message. Reasoning stays in its tags, or gets its own field."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self._control_tokens = tokenizer, ControlTokens(tokenizer)

    @cached_property
    def template(self) -> dict[str, Any] | None:
        return response_template(self.tokenizer)

    @cached_property
    def _needs_parser(self) -> bool:
        """Whether the model writes its reasoning in a separate channel, which only the parser can separate out."""
        fields = (self.template or {}).get("fields", {})
        return bool({"reasoning_content", "thinking"} & {*fields}) and "think>" not in json.dumps(fields)

    @property
    def _strips_content(self) -> bool:
        return (self.template or {})["fields"].get("content", {}).get("join") == "\n"

    @cached_property
    def _hidden_ids(self) -> frozenset[int]:
        """The ids to leave out of decoded text: special tokens, except markup such as reasoning and tool-call tags."""
        tokens = self._control_tokens
        return frozenset(self.tokenizer.convert_tokens_to_ids([*tokens.special - tokens.markup]))

    def parse(self, context: Any, turn: Any, schemas: list[dict] | None = None) -> Message:
        """Parse a turn that follows `context`. Both are ids, or both are text. Raises one of `PARSE_ERRORS`."""
        message = self.tokenizer.parse_response(turn, self.template, prefix=context, tools=schemas)
        content = message.get("content") or ""
        content = content.strip() if self._strips_content else content
        if not isinstance(turn, str) and turn[-1] in self._hidden_ids:  # a stop token that the parser does not know
            content = content.removesuffix(self.tokenizer.decode(turn[-1]))
        if reasoning_of(message) is None and "</think>" in (
            turn if isinstance(turn, str) else self.tokenizer.decode(turn)
        ):
            message["reasoning_content"] = ""  # the parser leaves out reasoning that is empty
        return {"role": "assistant", **message, "content": content}

    def message(self, context: list[int], turn: list[int], stop_ids: Collection[int] = ()) -> Message:
        """Return the assistant's message. Tagged reasoning stays in its content, and a final stop token is dropped."""
        if self._needs_parser and (message := self._parse_channels(context, turn)):
            return message
        turn = turn[:-1] if turn[-1] in stop_ids else turn
        text = self.tokenizer.decode([token for token in turn if token not in self._hidden_ids])
        opened = OPEN_THOUGHT.search(self.tokenizer.decode(context[-THOUGHT_TOKENS:]))
        return {"role": "assistant", "content": opened[0] + text if opened else text}

    def _parse_channels(self, context: list[int], turn: list[int]) -> Message | None:
        """Parse a turn, and remove any prefill from its content. Returns None for an empty turn or a malformed call."""
        try:
            message = self.parse(context, turn)
            prefill = self.tokenizer.parse_response("", self.template, prefix=self.tokenizer.decode(context))
            are_whole = all(map(whole_call, functions_of(message)))
        except PARSE_ERRORS:
            return None
        message["content"] = message["content"].removeprefix(prefill.get("content") or "")
        return message if are_whole and (message["content"] or message.keys() - {"role", "content"}) else None

    def text(self, response: list[int]) -> str:
        """Decode the response to a plain-text prompt."""
        return self.tokenizer.decode(response, skip_special_tokens=True)
