"""Environments that answer each turn, with Gymnasium's `reset` and `step` on text and images."""

import math
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..data.chats import PLACEHOLDER, ChatFormat
from ..data.context import CONTEXT
from ..data.control_tokens import THREE_TURNS
from ..data.messages import Chat, message_text
from ..data.parts import Content, as_content, images_in, joined, refuse_media
from ..data.responses import ResponseReader
from ..data.tokenization import MAX_CHARACTERS
from ..types import Ending, Prompt, Row
from ..utils.rows import changed_row, place_of
from ..utils.seeds import Purpose, Seed, as_integer
from ..utils.text import quote
from ..utils.user_code import private_copy
from .calls import Call, Caller, Failure
from .environments import EnvironmentPool
from .request import RolloutRequest
from .sampler import Sampler
from .turns import Dialogue, TurnSource
from .worlds import World

RESULTS = {"reset": ("observation", "info"), "step": ("observation", "reward", "terminated", "truncated", "info")}
PURPOSE_BITS = 4


class Gym(World):
    """Holds the environments that `gym_factory` builds."""

    takes_turns = True
    settings = ("max_turns", "max_turn_length", "tool_timeout")
    pool: EnvironmentPool

    def __init__(self, factory: Any, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__()
        ChatFormat(tokenizer).render(THREE_TURNS, {}, "An episode of gym_factory")  # raises if it cannot render turns
        # A placeholder observation for checking rows. Some tokenizers cannot read arbitrary text.
        words = (tokenizer.decode([index], skip_special_tokens=True) for index in range(len(tokenizer)))
        self._any_word = next(filter(str.isalnum, words), "?")
        self.reader = ResponseReader(tokenizer)
        self.pool = EnvironmentPool({None: factory}, Caller(self.loop), "gym_factory", list(RESULTS))
        self.reward_sources = [(type(self.pool.examples[None]).__name__, lambda step_rewards: step_rewards)]

    def source(self, sampler: Sampler) -> "GymSource":
        return GymSource(sampler, self.pool, self.reader)

    def shown_rows(self, rows: Sequence[Row], dataset: str) -> Sequence[Row]:
        return [
            (n, changed_row(row, {**row, "prompt": _first_chat(n, row, dataset, self._any_word)})) for n, row in rows
        ]


class GymSource(TurnSource):
    """Hands each turn to the episode's environment as an action, and its observation back as the user's message."""

    def __init__(self, sampler: Sampler, pool: EnvironmentPool, reader: ResponseReader) -> None:
        super().__init__(sampler)
        self.pool, self.reader = pool, reader

    def _begin(self, request: RolloutRequest) -> list[Prompt]:
        seeds = request.task_seeds()
        environments, calls = self.pool.lease([None] * len(seeds), request.instance_seeds(), request.is_training), []
        for place, ((_, row), environment, seed) in enumerate(zip(request.rows, environments, seeds, strict=True)):
            options = private_copy({column: cell for column, cell in row.items() if column != "prompt"}) or None
            number = _gym_seed(seed, request.purpose)
            name = f"{type(environment).__name__}.reset, in episode {request.seeds.number(place)} with seed={number},"
            calls.append(Call(name, partial(environment.reset, seed=number, options=options), seed))
        rows, results = [], self._run("reset", calls, environments, request)
        for (index, row), environment, call, result in zip(request.rows, environments, calls, results, strict=True):
            if result is None:
                raise TimeoutError(f"{call.name} did not return. {_timeout_advice(request)}")
            observation, info = result
            chat = _first_chat(index, row, request.dataset, _observed(request, observation, call.name))
            hidden = {CONTEXT: info[CONTEXT]} if CONTEXT in (info or {}) else {}
            rows.append((index, changed_row(row, {**row, **hidden, "prompt": chat, "environments": environment})))
        return request.encoder.encode(rows, request.dataset)

    def _replies(self, request: RolloutRequest, dialogues: Sequence[Dialogue]) -> list[Chat]:
        calls, stop_ids = [], request.stops.ids(True)
        for each in dialogues:
            turn, environment = each.turn, each.prompt.columns["environments"]
            each.messages.append(self.reader.message(each.lead, turn, stop_ids))
            action = each.messages[-1]["content"]
            name = f"{type(environment).__name__}.step({quote(action)}), at turn {each.turns} of episode {each.number},"
            calls.append(Call(name, partial(environment.step, action), each.seed_for(0)))
        results = self._run("step", calls, [each.prompt.columns["environments"] for each in dialogues], request)
        return [self._take_result(request, *step) for step in zip(dialogues, calls, results, strict=True)]

    def _take_result(self, request: RolloutRequest, dialogue: Dialogue, call: Call, result: Any) -> Chat:
        """Record what `step` returned. Returns the observation as a message, or nothing if the episode has ended."""
        if result is None:
            name = type(dialogue.prompt.columns["environments"]).__name__
            warnings.warn(f"{name}.step did not return, so its episode ends. {_timeout_advice(request)}", stacklevel=1)
            dialogue.end("timeout", is_interrupted=True)
            return []
        observation, reward, terminated, truncated, info = result
        dialogue.info = _numbers_in(info or {})
        dialogue.rewards[len(dialogue.tokens) - 1] = _checked_reward(reward, call.name)
        terminated = _checked_flag(terminated, "terminated", call.name)
        truncated = _checked_flag(truncated, "truncated", call.name) and not terminated
        if truncated and request.args.gamma < 1:
            self._keep_last_reply(request, dialogue, _observed(request, observation, call.name))
        if ending := _ending(request, dialogue, terminated, truncated):
            dialogue.end(ending, is_interrupted=not (terminated or truncated))
            return []
        return [{"role": "user", "content": _observed(request, observation, call.name)}]

    def _keep_last_reply(self, request: RolloutRequest, dialogue: Dialogue, observation: Content) -> None:
        """Keep the tokens of a truncated episode's last observation, or as much of its end as the model can read."""
        window = request.encoder.context_window or sys.maxsize
        room = window - len(dialogue.prompt.for_critic) - len(dialogue.tokens)
        reply = [{"role": "user", "content": observation}]
        if (images := images_in(reply)) and len(tokens := self._reply_tokens(request, dialogue, reply)) <= room:
            dialogue.last_reply, dialogue.images = tokens, dialogue.images + images
            return
        text = message_text(reply[0])[-(MAX_CHARACTERS // 8) :]  # escaping can lengthen the text
        tokens = self._reply_tokens(request, dialogue, [{"role": "user", "content": text}])
        dialogue.last_reply = tokens[max(0, len(tokens) - room) :]

    def _reply_tokens(self, request: RolloutRequest, dialogue: Dialogue, reply: Chat) -> list[int]:
        tokenizer = request.encoder.tokenizer
        tokens = _next_message(request.encoder.chat_format, reply, dialogue.prompt.columns)
        # The template's first token, or its first after a space, may be the one that the policy stopped with.
        stop = int(tokenizer.decode(tokens[:1]).isspace())
        is_written = dialogue.has_stopped and tokens[stop : stop + 1] == dialogue.tokens[-1:]
        return tokens[stop + 1 :] if is_written else tokens

    def _run(self, method: str, calls: Sequence[Call], environments: Sequence[Any], request: RolloutRequest) -> list:
        """Call `reset` or `step` on each environment. A call that times out gives None."""
        caller = replace(self.pool.caller, timeout=request.args.tool_timeout or None)
        results = caller.results(calls)
        for call, environment, result in zip(calls, environments, results, strict=True):
            if isinstance(result, Failure):
                self.pool.lease_of(environment).timeout = caller.timeout
            elif not isinstance(result, tuple | list) or len(result) != len(RESULTS[method]):
                raise ValueError(f"{call.name} gave {quote(result)}. Return ({', '.join(RESULTS[method])}).")
            elif not isinstance(result[-1], Mapping | None):
                raise ValueError(f"{call.name} gave the info {quote(result[-1])}. Return a dict as the last item.")
        return [None if isinstance(result, Failure) else result for result in results]


def _ending(request: RolloutRequest, dialogue: Dialogue, terminated: bool, truncated: bool) -> Ending | None:
    """Tell why the episode ends with its latest turn. Returns None if it goes on."""
    args = request.args
    if not dialogue.has_stopped and len(dialogue.turn) != args.max_turn_length:
        return "response_length"
    if terminated or truncated:
        return "finished" if terminated else "truncated"
    return "turn_limit" if dialogue.turns == args.max_turns else None


def _timeout_advice(request: RolloutRequest) -> str:
    return f"If it needs more than {request.args.tool_timeout:g} seconds, raise tool_timeout, or set it to 0."


def _gym_seed(seed: Seed, purpose: Purpose) -> int:
    """Return a seed below 2³¹ whose last bits are the purpose, so training, evaluation and fits get different seeds."""
    return as_integer(seed) >> (PURPOSE_BITS + 1) << PURPOSE_BITS | int(purpose)


def _observed(request: RolloutRequest, observation: Any, call: str) -> Content:
    """Check an observation, and return it as a message's content, with its images read."""
    if (content := as_content(observation)) is None:
        raise ValueError(
            f"{call} gave the observation {quote(observation)}. Wrap it so that observations are text, PIL images, "
            "or lists of parts."
        )
    return request.encoder.chat_format.images.read_content(content, f"The observation of {call}")


def _as_python(value: Any) -> Any:
    """Turn a NumPy or torch scalar, or an array of one element, into Python's own number or bool."""
    return value.item() if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1 else value


def _numbers_in(info: Mapping[Any, Any]) -> dict[str, float]:
    """Return the finite numbers and the flags of `info`, as floats. A critic's context is never logged."""
    values = {str(key): _as_python(value) for key, value in info.items() if key != CONTEXT}
    return {key: float(x) for key, x in values.items() if isinstance(x, int | float) and abs(x) <= sys.float_info.max}


def _checked_reward(reward: Any, what: str) -> float:
    number = _as_python(reward)
    if not hasattr(number, "__float__") or hasattr(number, "shape") or not math.isfinite(number):
        raise ValueError(f"{what} gave the reward {quote(reward)}. Return a finite number.")
    return float(number)


def _checked_flag(flag: Any, name: str, what: str) -> bool:
    value = _as_python(flag)
    if not isinstance(value, int | float) or value not in (0, 1):
        raise ValueError(f"{what} gave {name}={quote(flag)}. Return True or False, for the one agent that is trained.")
    return bool(value)


def _first_chat(index: int, row: Any, dataset: str, observation: Content) -> Chat:
    """Put the first observation after the row's prompt. It joins the user's last message, since roles alternate."""
    what = f"The prompt in {place_of(index, row, dataset)}"
    prompt = (row.get("prompt") or []) if isinstance(row, Mapping) and "input_ids" not in row else None
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(chat, list) or not all(isinstance(message, Mapping) for message in chat):
        raise ValueError(f"{what} must be text or chat messages in a `prompt` column, with no `input_ids`, for a gym.")
    if not chat or chat[-1].get("role") != "user":
        chat = [*chat, {"role": "user", "content": ""}]
    refuse_media(chat, what)
    content = joined(chat[-1].get("content"), observation, separator="\n\n")
    return [*chat[:-1], {**chat[-1], "content": content}]


def _next_message(chat_format: ChatFormat, reply: Chat, row: Mapping[str, Any]) -> list[int]:
    """Return the tokens between two assistant turns: the end of the first, `reply`, and the generation prompt."""
    said = PLACEHOLDER.format("")
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": said}, *reply]
    text, escaper = chat_format.render(chat, row, "An episode of gym_factory")
    return escaper.tokenize(chat_format.tokenizer, text.partition(said)[2], is_inner=True)
