"""A run's tools and environments, and what they add to a dataset's rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase
from transformers.utils import get_json_schema

from ...data.chats import message_text, refuse_media
from ...types import Row
from ...utils.rows import changed_row, place_of
from ...utils.text import quote
from ...utils.user_code import EventLoop, as_list
from .environments import EnvironmentPool, tool_methods
from .template import ToolTemplate

EMPTY_PROMPT = [{"role": "user", "content": ""}]  # for an environment's observation to fill


class EpisodeTools(NamedTuple):
    """What one episode can call."""

    tools: dict[str, Callable]
    schemas: list[dict]
    environment: Any


class Toolbox:
    """Holds the tools and environments of a run, which may be none.

    Attributes:
        loop: Where all of the user's async code runs.
        template: None if there is nothing to call.
    """

    def __init__(self, tools: Any, factory: Any, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tools = as_list(tools)
        self.loop = EventLoop()
        self.pool = None if factory is None else EnvironmentPool(factory, self.loop)
        self.reward_sources = [] if self.pool is None else self.pool.reward_sources
        examples = {None: None} if self.pool is None else self.pool.examples
        self._schemas = {name: _schemas(self._tools_of(example)) for name, example in examples.items()}
        self.template = ToolTemplate(tokenizer) if any(self._schemas.values()) else None

    @property
    def is_empty(self) -> bool:
        return not self.tools and self.pool is None

    def _tools_of(self, environment: Any) -> list[Callable]:
        return self.tools + ([] if environment is None else tool_methods(environment))

    def _names(self, rows: Sequence[Row], source: str) -> list[str | None]:
        return [
            self.pool.name_for(row, f"The prompt in {place_of(index, row, source)}") if self.pool else None
            for index, row in rows
        ]

    def with_schemas(self, rows: Sequence[Row], source: str) -> Sequence[Row]:
        """Check the rows, and give each the schemas of its tools."""
        for index, row in rows:
            self._check(row, f"The prompt in {place_of(index, row, source)}")
        schemas = (self._schemas[name] for name in self._names(rows, source))
        return [
            (index, changed_row(row, {"prompt": EMPTY_PROMPT, **row, **({"tools": own} if own else {})}))
            for (index, row), own in zip(rows, schemas, strict=True)
        ]

    def _check(self, row: Any, what: str) -> None:
        if not isinstance(row, Mapping) or "input_ids" in row or not ("prompt" in row or self.pool):
            raise ValueError(f"{what} must be in a `prompt` column, with no `input_ids`, for tools or an environment.")
        if self.template is not None and not isinstance(row.get("prompt", EMPTY_PROMPT), list):
            raise ValueError(f"{what} is {quote(row['prompt'])}. Tools need a list of chat messages.")
        if self.template is not None and row.get("tools"):
            raise ValueError(f"{what} has a `tools` column, and the trainer has tools of its own. Remove the column.")

    def begin(self, rows: Sequence[Row], source: str) -> tuple[Sequence[Row], list[EpisodeTools]]:
        """Start an episode for each row. Returns the rows as the model should see them, and what each can call."""
        shown, names = self.with_schemas(rows, source), self._names(rows, source)
        environments: list[Any] = [None] * len(rows)
        if self.pool is not None:
            environments = self.pool.lease(names)
            observations = self.pool.reset(environments, [row for _, row in rows])
            shown = [
                (
                    index,
                    changed_row(row, {**row, "prompt": _extended(row["prompt"], seen), "environments": environment}),
                )
                for (index, row), seen, environment in zip(shown, observations, environments, strict=True)
            ]
        return shown, [
            EpisodeTools(
                {tool.__name__: tool for tool in self._tools_of(environment)}, self._schemas[name], environment
            )
            for name, environment in zip(names, environments, strict=True)
        ]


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


def _extended(prompt: Any, observation: str | None) -> Any:
    """Append an observation to a text, or to a chat's last message."""
    if not observation:
        return prompt
    if not isinstance(prompt, list):
        return (prompt or "") + observation
    *earlier, last = prompt or EMPTY_PROMPT
    refuse_media([last], "A prompt")
    return [*earlier, {**last, "content": message_text(last) + observation}]
