"""How a chat template writes tool calls and their results."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase
from trl import chat_template_utils

from ...data.chats import Chat
from .calls import ToolResult


class ToolTemplate:
    """Reads the assistant's turns, and writes the tokens between them. Refuses a template that cannot call tools.

    Attributes:
        keywords: For `apply_chat_template`. They name trl's training template if the model's own rewrites earlier
            turns once a tool has answered.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.keywords: dict[str, Any] = {}
        if not chat_template_utils.supports_tool_calling(tokenizer):
            raise ValueError(
                "The tokenizer's chat template cannot call tools: it must write an assistant's `tool_calls` and "
                "messages with the role `tool`. Use a model that has such a template, or set tokenizer.chat_template."
            )
        try:
            if getattr(tokenizer, "response_template", None) is None:
                chat_template_utils.add_response_schema(tokenizer)
            if not chat_template_utils.is_chat_template_prefix_preserving(tokenizer):
                self.keywords["chat_template"] = chat_template_utils.get_training_chat_template(tokenizer)
        except ValueError as error:
            raise ValueError(
                "trl does not know this chat template. To call tools with it, set tokenizer.response_template, and "
                f"see that it writes a turn alike whatever follows. {error}"
            ) from error
        tokenizer.get_response_parser(prefix="")  # or a faulty response template would look like the model's fault

    def read(self, context: list[int], turn: list[int], schemas: list[dict]) -> dict[str, Any] | None:
        """Parse the assistant's turn into a message. Returns None if a call in it is malformed."""
        try:
            message = self.tokenizer.parse_response(turn, prefix=context, tools=schemas)
            for call in message.get("tool_calls") or []:
                function = call.get("function", call)
                function["arguments"] = function.get("arguments") or {}
                if not isinstance(function["name"], str):
                    return None
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):  # the text is the model's
            return None
        content = (message.get("content") or "").removesuffix(self.tokenizer.eos_token or "")
        return {"role": "assistant", **message, "content": content}

    def answer(
        self, results: Sequence[ToolResult], last_token: int, stop_ids: Collection[int], encode: Callable
    ) -> list[int]:
        """Return the tokens from the end of a turn, whose `last_token` is given, to the start of the next.

        They are cut from a stand-in chat, so that no sampled text is tokenized again.
        """
        calls = [{"type": "function", "function": {"name": result.name, "arguments": {}}} for result in results]
        asked: Chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": calls}]
        answered = asked + [result.message for result in results]
        before, after = encode(asked, finished=True), encode(answered)
        end = len(before)
        while self.tokenizer.decode(before[end - 1]).isspace():  # the model stopped before this
            end -= 1
        if after[:end] != before[:end]:
            raise ValueError("The chat template rewrites a turn once a tool answers it. Check chat_template_kwargs.")
        # The stop token closes the turn in most templates, and opens the result in a few.
        stop = next((at for at in (end - 1, end) if after[at] in stop_ids), None)
        return after[end if stop is None else stop + (last_token in stop_ids) :]
