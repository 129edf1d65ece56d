"""Adapting inputs for the functions in `trl.rewards`, which read only the first message and count every token."""

from collections.abc import Callable
from itertools import compress

from ..data.messages import Message, reasoning_of

READ_TAGS = ("think_format_reward", "reasoning_accuracy_reward")


def for_trl_reward(function: Callable, keywords: dict[str, list]) -> dict[str, list]:
    """Give one of trl's functions the last turn as the only message, and only the tokens that the policy chose."""
    function = getattr(function, "func", function)  # inside a `partial`
    if not str(getattr(function, "__module__", "")).startswith("trl.rewards"):
        return keywords
    reads_tags = getattr(function, "__name__", None) in READ_TAGS

    def last_turn(completion: str | list[Message]) -> list[Message]:
        if isinstance(completion, str):
            return [{"role": "assistant", "content": completion}]
        message, reasoning = completion[-1], reasoning_of(completion[-1])
        if reasoning is None or not reads_tags:
            return [message]
        # A turn without an answer may have been cut off in its reasoning.
        return [{**message, "content": f"<think>{reasoning}{message['content'] and '</think>'}{message['content']}"}]

    ids = [list(compress(*pair)) for pair in zip(keywords["completion_ids"], keywords["completion_mask"], strict=True)]
    return keywords | {"completions": [last_turn(each) for each in keywords["completions"]], "completion_ids": ids}
