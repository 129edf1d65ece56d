"""Calling reward functions, sync and async. Each gets its own copy of the inputs, and cannot exit the process."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from itertools import compress
from typing import Any

from ..data.messages import Message, reasoning_of
from ..rollout.calls import Call, Caller, Failure
from ..utils.text import quote
from ..utils.user_code import private_copy

READ_TAGS = ("think_format_reward", "reasoning_accuracy_reward")  # trl's functions that look for `<think>` tags


def call_functions(
    caller: Caller, functions: Mapping[str, Callable], per_episode: dict[str, list], extras: dict[str, Any]
) -> dict[str, Any]:
    """Return each function's output. Its keywords are `per_episode`, with one list each, and `extras`.

    If a function raises, the error names the function and the prompt.
    """
    prompts = per_episode["prompts"]
    if not prompts:
        return {name: [] for name in functions}

    def bound(name: str, rows: slice) -> Call:
        keywords = {key: values[rows] for key, values in per_episode.items()}
        return Call(f"the reward function {name}", partial(_call, functions[name], keywords, extras))

    outputs = dict(zip(functions, caller.run([bound(name, slice(None)) for name in functions]), strict=True))
    for name, failure in outputs.items():
        if isinstance(failure, Failure):
            alone = (caller.run([bound(name, slice(row, row + 1))])[0] for row in range(len(prompts)))
            culprit = next((row for row, result in enumerate(alone) if repr(result) == repr(failure)), None)
            where = "the prompt" if culprit is not None else "a batch whose first prompt is"
            raise RuntimeError(
                f"The reward function {name} raised {failure.error!r} on {where} {quote(prompts[culprit or 0])}."
            ) from failure.error
    return outputs


def _call(function: Callable, per_episode: dict[str, list], extras: dict[str, Any]) -> Any:
    """Call with private copies, and with only the keywords that a function without `**kwargs` names."""
    keywords = private_copy(_for_trl_reward(function, per_episode)) | extras
    parameters = inspect.signature(function).parameters
    # A column called `Answer` also fills a parameter called `answer`.
    keywords = {key.lower(): value for key, value in keywords.items() if key.lower() in parameters} | keywords
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        keywords = {key: value for key, value in keywords.items() if key in parameters}
    return function(**keywords)


def _for_trl_reward(function: Callable, keywords: dict[str, list]) -> dict[str, list]:
    """Adapt the keywords for a function of `trl.rewards`, which reads only the first message and counts every token.

    The function gets the last turn as its only message, and only the tokens that the policy chose.
    """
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
