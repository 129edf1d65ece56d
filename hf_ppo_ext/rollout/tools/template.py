"""How a chat template writes tool calls and their results."""

import ast
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from transformers import PreTrainedTokenizerBase
from trl import chat_template_utils

from ...data.chats import ChatFormat, TemplateError
from ...data.messages import Chat, Message, functions_of
from ...data.responses import PARSE_ERRORS, ResponseReader, whole_call
from ...utils.text import quote

QUESTION: Chat = [{"role": "user", "content": "?"}]
# Test inputs for a template's parser: arguments of each JSON type, and an answer that looks like a call
AWKWARD_ARGUMENTS: dict[str, list] = {
    "string": ["    y += 1\n", 'a "b", it\'s \\n {c} f(d), g(é)\n\n<e>', "007", "true", ""],
    "integer": [-3],
    "boolean": [False],
    "array": [[1, "a, b", {"c": [2]}]],
}
PROSE = "Well, f(x) is {1, 2}, as print(y) shows."


class ToolTemplate:
    """Reads the assistant's turns, and writes the tokens between them. Refuses a template that cannot call tools.

    Attributes:
        keywords: For `apply_chat_template`. They name trl's training template if the model's own rewrites earlier
            turns once a tool has answered.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.reader = tokenizer, ResponseReader(tokenizer)
        self.keywords: dict[str, Any] = {}
        name = f"The chat template of {tokenizer.name_or_path or 'the tokenizer'}"
        if not chat_template_utils.supports_tool_calling(tokenizer):
            raise ValueError(
                f"{name} cannot call tools: it must write an assistant's `tool_calls` and messages with the role "
                "`tool`. Use a model that has such a template, or set the chat_template of your processing_class."
            )
        if self.reader.template is None:
            raise ValueError(f"{name} is unknown to trl. To call tools with it, set tokenizer.response_template.")
        if not chat_template_utils.is_chat_template_prefix_preserving(tokenizer):
            try:
                self.keywords["chat_template"] = chat_template_utils.get_training_chat_template(tokenizer)
            except ValueError as error:
                raise ValueError(
                    f"{name} must be prefix-preserving, but a later message changes an earlier turn. {error}"
                ) from error
        tokenizer.get_response_parser(self.reader.template, prefix="")  # raises if that template is faulty
        if fault := self._round_trip_fault():
            raise ValueError(f"{name} and its parser {fault}. Set a tokenizer.response_template that reads it rightly.")

    def _round_trip_fault(self) -> str | None:
        """Write turns with the template, read them back, and describe the first that changes."""
        for kind, value in ((kind, value) for kind, values in AWKWARD_ARGUMENTS.items() for value in values):
            function = {"name": "note", "arguments": {"value": value}}
            parameters = {"type": "object", "properties": {"value": {"type": kind}}}
            schemas = [{"type": "function", "function": {"name": "note", "parameters": parameters}}]
            read = self._read_back({"content": "", "tool_calls": [{"type": "function", "function": function}]}, schemas)
            if json.dumps(read, sort_keys=True) != json.dumps([function], sort_keys=True):
                return f"turn the argument {quote(value)} into the calls {quote(read)}"
        return f"find a call in the answer {quote(PROSE)}" if self._read_back({"content": PROSE}, []) else None

    def _read_back(self, message: Message, schemas: list[dict]) -> list[Any]:
        chat_format, turn = ChatFormat(self.tokenizer, self.keywords), {"role": "assistant", **message}
        prompt, _ = chat_format.render(QUESTION, {}, "A question")
        whole, _ = chat_format.render([*QUESTION, turn], {}, "A tool call", finished=True)
        start = next((at for at, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt))
        return self.read(whole[:start], whole[start:], schemas)[1]

    def read(self, context: Any, turn: Any, schemas: list[dict]) -> tuple[Message | None, list[dict | None]]:
        """Parse a turn into its message, if any, and its calls. A malformed call is None, and not in the message."""
        try:
            message = self.reader.parse(context, turn, schemas)
            functions = [_typed(whole_call(function), schemas) for function in functions_of(message)]
        except PARSE_ERRORS:
            return None, [None]
        message.pop("tool_calls", None)
        if calls := [{"type": "function", "function": function} for function in functions if function]:
            message["tool_calls"] = calls
        return message if calls or not functions else None, functions

    def answer(
        self, results: Chat, last_token: int, stop_ids: Collection[int], chat_format: ChatFormat, row: Mapping[str, Any]
    ) -> list[int]:
        """Return the tokens from the end of a turn, whose `last_token` is given, to the start of the next.

        They are cut from a stand-in chat, so that no sampled text is tokenized again.
        """
        calls = [{"type": "function", "function": {"name": result["name"], "arguments": {}}} for result in results]
        asked: Chat = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}]
        try:
            before = chat_format.encode(asked, row, "A tool call", finished=True)
        except TemplateError:  # the template allows only one call in a turn
            del calls[1:]
            before = chat_format.encode(asked, row, "A tool call", finished=True)
        after, end = chat_format.encode(asked + results, row, "A tool's result"), len(before)
        while self.tokenizer.decode(before[end - 1]).isspace():  # the model stopped before writing this
            end -= 1
        if after[:end] != before[:end]:
            raise ValueError("The chat template rewrites a turn once a tool answers it. Check chat_template_kwargs.")
        # The stop token closes the turn in most templates, and another special one may do so too. In a few it opens
        # the result.
        if after[end - 1] in stop_ids:
            is_closed = last_token in stop_ids and not self.reader.text([last_token])
            return after[end if is_closed or last_token == after[end - 1] else end - 1 :]
        return after[end + (last_token in stop_ids and last_token == after[end]) :]


def _typed(call: dict[str, Any] | None, schemas: list[dict]) -> dict[str, Any] | None:
    """Read the lists and dicts that the parser left as text, where the tool's schema asks for one."""
    if call is None:
        return None
    schema: dict = next((each["function"] for each in schemas if each["function"]["name"] == call["name"]), {})
    for name, parameter in schema.get("parameters", {}).get("properties", {}).items():
        if parameter.get("type") in ("array", "object") and isinstance(call["arguments"].get(name), str):
            with suppress(MemoryError, SyntaxError, *PARSE_ERRORS):  # some templates write Python's form, not JSON
                call["arguments"][name] = json.loads(json.dumps(ast.literal_eval(call["arguments"][name].strip())))
    return call
