"""A run's tools, and environments by `GRPOTrainer`'s conventions: `reset`, `get_reward`, and tools as methods."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import get_json_schema

from ...data.messages import Chat
from ...data.parts import as_content, joined, refuse_media
from ...types import Episode, Prompt, Row
from ...utils.rows import changed_row, place_of
from ...utils.text import quote
from ...utils.user_code import as_list, private_copy
from ..calls import Call, Caller, Failure
from ..environments import EnvironmentPool, closer_of
from ..request import RolloutRequest
from ..sampler import Sampler
from ..turns import Dialogue, TurnSource
from ..worlds import EMPTY_PROMPT, World
from .calls import ToolCall, run_tools
from .template import ToolTemplate


class Toolbox(World):
    """Holds the tools and environments of a run.

    Attributes:
        template: None if there is nothing to call.
    """

    def __init__(self, tools: Any, factory: Any, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__()
        self.tools, self.caller = as_list(tools), Caller(self.loop)
        self._schemas: dict[type, list[dict]] = {}  # by the environment's class
        self._examples: dict[Any, Any] = {None: None}
        if factory is not None:
            factories = dict(factory) if isinstance(factory, Mapping) else {None: factory}
            self.pool = EnvironmentPool(factories, self.caller, "environment_factory", ["reset"])
            self._examples = self.pool.examples
        self._reward_names = {name: type(e).__name__ for name, e in self._examples.items() if hasattr(e, "get_reward")}
        self.reward_sources = [
            (name, partial(self._rewards, name)) for name in dict.fromkeys(self._reward_names.values())
        ]
        each = [self.schemas_of(example) for example in self._examples.values()]
        self.schemas = each[0] if all(schemas == each[0] for schemas in each) else []
        self.template = ToolTemplate(tokenizer) if any(each) else None
        if self.template is not None:
            self.takes_turns, self.template_keywords = True, self.template.keywords
            self.settings = ("max_tool_calling_iterations", "tool_timeout", "tools_in_threads")

    def source(self, sampler: Sampler) -> "ToolSource":
        return ToolSource(sampler, self)

    def tools_of(self, environment: Any) -> list[Callable]:
        hidden = {"reset", "get_reward", *(["close"] if closer_of(environment) else [])}
        names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
        return self.tools + [getattr(environment, name) for name in names if name[0] != "_" and name not in hidden]

    def schemas_of(self, environment: Any) -> list[dict]:
        if type(environment) not in self._schemas:
            self._schemas[type(environment)] = _schemas(self.tools_of(environment))
        return self._schemas[type(environment)]

    def shown_rows(self, rows: Sequence[Row], dataset: str) -> Sequence[Row]:
        names = self._checked_names(rows, dataset)
        return [(n, self._shown(row, self._examples[name])) for (n, row), name in zip(rows, names, strict=True)]

    def _shown(self, row: Mapping[str, Any], environment: Any, observation: Any = None) -> dict[str, Any]:
        cells = {**row, "prompt": _extended(row.get("prompt", EMPTY_PROMPT), observation)}
        cells |= {"tools": schemas} if (schemas := self.schemas_of(environment)) else {}
        return changed_row(row, cells | ({} if environment is None else {"environments": environment}))

    def _checked_names(self, rows: Sequence[Row], dataset: str) -> list[str | None]:
        """Check the rows, and return the key of each one's environment."""
        names = []
        for index, row in rows:
            what = f"The prompt in {place_of(index, row, dataset)}"
            if not isinstance(row, Mapping) or "input_ids" in row or not ("prompt" in row or self.pool):
                raise ValueError(
                    f"{what} must be in a `prompt` column, with no `input_ids`, for tools or an environment."
                )
            if self.takes_turns and not isinstance(row.get("prompt", EMPTY_PROMPT), list):
                raise ValueError(f"{what} is {quote(row['prompt'])}. Tools need a list of chat messages.")
            if self.takes_turns and row.get("tools"):
                raise ValueError(
                    f"{what} has a `tools` column, and the trainer has tools of its own. Remove the column."
                )
            names.append(name := None if None in self._examples else row.get("environment"))
            if name not in list(self._examples):
                raise ValueError(f"{what} has environment={quote(name)}. Give it one of {list(self._examples)}.")
        return names

    def begin(self, request: RolloutRequest) -> Sequence[Row]:
        """Start an episode for each row, and return the rows as the model should see them."""
        if self.pool is None:
            return self.shown_rows(request.rows, request.dataset)
        names, seeds = self._checked_names(request.rows, request.dataset), request.task_seeds()
        environments, resets = self.pool.lease(names, request.instance_seeds(), request.is_training), []
        for (index, row), name, environment, seed in zip(request.rows, names, environments, seeds, strict=True):
            self._refuse_unlike_example(name, environment)
            columns = {column: cell for column, cell in row.items() if name is None or column != "environment"}
            what = f"`reset` of {type(environment).__name__}, given {place_of(index, row, request.dataset)},"
            resets.append(Call(what, partial(environment.reset, **private_copy(columns)), seed))
        shown = zip(request.rows, environments, self.caller.results(resets), strict=True)
        return [(index, self._shown(row, environment, seen)) for (index, row), environment, seen in shown]

    def _refuse_unlike_example(self, name: str | None, environment: Any) -> None:
        """Raise if an environment differs from the first instance in having `get_reward` or tools."""
        has_new_reward = hasattr(environment, "get_reward") and name not in self._reward_names
        if has_new_reward or (self.schemas_of(environment) and not self.takes_turns):
            raise TypeError(
                f"environment_factory built a {type(environment).__name__}, which has a reward or tools, after a "
                f"{type(self._examples[name]).__name__}, which has none. Use a dict with a factory for each."
            )

    def _rewards(self, source: str, environments: list[Any]) -> list[Any]:
        """Call `get_reward` for one reward source. After a tool has timed out, `get_reward` gets the same timeout."""
        assert self.pool is not None
        leases = [self.pool.lease_of(each) for each in environments]
        rewards: dict[int, Any] = {}
        own = [row for row, lease in enumerate(leases) if self._reward_names.get(lease.name) == source]
        for timeout in dict.fromkeys(lease.timeout for lease in leases):
            rows = [row for row in own if leases[row].timeout == timeout and hasattr(environments[row], "get_reward")]
            calls = [Call(f"{source}.get_reward", environments[row].get_reward) for row in rows]
            rewards.update(zip(rows, replace(self.caller, timeout=timeout).run(calls), strict=True))
        if errors := [each.error for each in rewards.values() if isinstance(each, Failure) and each.error]:
            raise errors[0]
        return [None if isinstance(rewards.get(row), Failure) else rewards.get(row) for row in range(len(leases))]


class ToolSource(TurnSource):
    """Runs the calls of each turn, until a turn has none."""

    def __init__(self, sampler: Sampler, toolbox: Toolbox) -> None:
        super().__init__(sampler)
        self.toolbox = toolbox

    def _episodes(self, request: RolloutRequest) -> list[Episode]:
        if self.toolbox.takes_turns:
            return super()._episodes(request)
        with self.sampler.ranks.together():  # an environment with no tools
            prompts = self._begin(request)
        return self._respond(request, prompts)

    def _begin(self, request: RolloutRequest) -> list[Prompt]:
        return request.encoder.encode(self.toolbox.begin(request), request.dataset)

    def _replies(self, request: RolloutRequest, dialogues: Sequence[Dialogue]) -> list[Chat]:
        args, pool = request.args, self.toolbox.pool
        caller = Caller(self.toolbox.loop, args.tool_timeout or None, args.tools_in_threads)
        calls = [self._read_calls(request, dialogue) for dialogue in dialogues]
        results = run_tools(caller, calls, request.encoder.chat_format.images)
        for dialogue, own in zip(dialogues, results, strict=True):
            dialogue.calls += len(own)
            dialogue.errors += [result.error for result in own if result.error]
            if pool is not None and any(result.timed_out for result in own):
                pool.lease_of(dialogue.prompt.columns["environments"]).timeout = caller.timeout
        return [[result.message for result in own] for own in results]

    def _read_calls(self, request: RolloutRequest, dialogue: Dialogue) -> list[ToolCall]:
        """Return the latest turn's calls that should run. If there are no such calls, end the episode."""
        template, environment = self.toolbox.template, dialogue.prompt.columns.get("environments")
        assert template is not None
        schemas = self.toolbox.schemas_of(environment)
        message, functions = template.read(dialogue.lead, dialogue.turn, schemas)
        dialogue.messages.append(message or {"role": "assistant", "content": template.reader.text(dialogue.turn)})
        if not dialogue.has_stopped:
            dialogue.end("response_length", is_interrupted=True)
        elif not (schemas and functions):
            dialogue.end("finished", is_interrupted=False)
        elif dialogue.turns - 1 == request.args.max_tool_calling_iterations:
            dialogue.end("turn_limit", is_interrupted=True)
        if not dialogue.is_open:
            return []
        tools = {tool.__name__: tool for tool in self.toolbox.tools_of(environment)}
        return [ToolCall(function, tools, dialogue.seed_for(place)) for place, function in enumerate(functions)]

    def _reply_tokens(self, request: RolloutRequest, dialogue: Dialogue, reply: Chat) -> list[int]:
        assert self.toolbox.template is not None
        stop_ids, chat_format = request.stops.ids(True), request.encoder.chat_format
        return self.toolbox.template.answer(reply, dialogue.tokens[-1], stop_ids, chat_format, dialogue.prompt.columns)


def _schemas(tools: Sequence[Callable]) -> list[dict]:
    schemas: dict[str, dict] = {}
    for tool in tools:
        try:
            name, schema = tool.__name__, get_json_schema(tool)
        except Exception as error:
            raise ValueError(
                f"The tool {quote(tool)} must be a function with type hints and a docstring that describes each "
                f"argument. Start the name of a method that is no tool with an underscore. {error}"
            ) from error
        if name in schemas:
            raise ValueError(f"Two tools are called {name}. Rename one.")
        schemas[name] = schema
    return list(schemas.values())


def _extended(prompt: Any, observation: Any) -> Any:
    """Append an observation to a text, or to a chat's last message."""
    content = "" if observation is None else as_content(observation)
    if content is None:
        raise ValueError(
            f"An environment's `reset` must return text, a PIL image, parts or None, but gave {quote(observation)}."
        )
    if not content:
        return prompt
    if not isinstance(prompt, list):
        if not isinstance(content, str):
            raise ValueError(f"An environment's `reset` gave an image, so the prompt {quote(prompt)} must be a chat.")
        return (prompt or "") + content
    *earlier, last = prompt or EMPTY_PROMPT
    refuse_media([last], "A prompt")
    return [*earlier, {**last, "content": joined(last.get("content"), content)}]
