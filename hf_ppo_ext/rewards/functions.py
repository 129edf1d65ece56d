"""Calling reward functions, sync and async. Each gets its own copy of the inputs, and cannot exit the process."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ..utils.deadlines import watched
from ..utils.text import quote
from ..utils.user_code import FAILURES, EventLoop, private_copy
from .trl_rewards import for_trl_reward


class FunctionCaller:
    """Calls reward functions, the async ones at the same time, and names the function and prompt of a failure."""

    def __init__(self, loop: EventLoop) -> None:
        self.loop = loop

    def call(
        self, functions: Mapping[str, Callable], per_episode: dict[str, list], extras: dict[str, Any]
    ) -> dict[str, Any]:
        """Return each function's output. Its keywords are `per_episode`, with one list each, and `extras`."""
        prompts = per_episode["prompts"]
        if not prompts:
            return {name: [] for name in functions}
        outputs, running = {}, {}
        try:
            for name, function in functions.items():
                with watched(f"the reward function {name}"):
                    outputs[name] = _call(function, per_episode, extras)
                if inspect.isawaitable(outputs[name]):
                    running[name] = self.loop.start(outputs[name])
            for name, future in running.items():
                with watched(f"the reward function {name}"):
                    outputs[name] = future.result()
        except FAILURES as error:
            culprit = self._find_culprit(functions[name], per_episode, extras, error)
            where = "the prompt" if culprit is not None else "a batch whose first prompt is"
            raise RuntimeError(
                f"The reward function {name} raised {error!r} on {where} {quote(prompts[culprit or 0])}."
            ) from error
        return outputs

    def _find_culprit(self, function: Callable, per_episode: dict, extras: dict, error: BaseException) -> int | None:
        """Find the first episode on which the function alone fails in the same way."""
        for row in range(len(per_episode["prompts"])):
            try:
                output = _call(function, {key: values[row : row + 1] for key, values in per_episode.items()}, extras)
                if inspect.isawaitable(output):
                    self.loop.start(output).result()
            except FAILURES as again:
                if repr(again) == repr(error):
                    return row
        return None


def _call(function: Callable, per_episode: dict[str, list], extras: dict[str, Any]) -> Any:
    """Call with private copies, and with only the keywords that a function without `**kwargs` names."""
    keywords = private_copy(for_trl_reward(function, per_episode)) | extras
    parameters = inspect.signature(function).parameters
    # A column called `Answer` also fills a parameter called `answer`.
    keywords = {key.lower(): value for key, value in keywords.items() if key.lower() in parameters} | keywords
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        keywords = {key: value for key, value in keywords.items() if key in parameters}
    return function(**keywords)
