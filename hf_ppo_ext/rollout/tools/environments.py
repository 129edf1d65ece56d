"""Environments with state, by `GRPOTrainer`'s conventions: `reset`, an optional `get_reward`, and tools as methods."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...utils.text import quote
from ...utils.user_code import FAILURES, EventLoop, private_copy


def tool_methods(environment: Any) -> list[Callable]:
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return [getattr(environment, name) for name in names if name[0] != "_" and name not in ("reset", "get_reward")]


async def _resolved(values: Sequence[Any]) -> list[Any]:
    """Await those of `values` that are awaitable, all at the same time."""
    awaited = iter(await asyncio.gather(*filter(inspect.isawaitable, values)))
    return [next(awaited) if inspect.isawaitable(value) else value for value in values]


def _reward_of(kind: Any) -> Callable:
    def get_reward(environments: list[Any]) -> Any:
        return _resolved([each.get_reward() if type(each) is kind else None for each in environments])

    return get_reward


class EnvironmentPool:
    """Leases to each episode an instance of its own. Instances are built once, and reset for every episode.

    Attributes:
        examples: An instance for each name of a dict of factories, or under None that of the one factory.
        reward_sources: A reward function for each class that has `get_reward`, under the name of that class.
    """

    def __init__(self, factory: Callable | Mapping[str, Callable], loop: EventLoop) -> None:
        self.factories: dict[Any, Callable] = dict(factory) if isinstance(factory, Mapping) else {None: factory}
        if not self.factories or not all(map(callable, self.factories.values())):
            raise TypeError(f"environment_factory must be a class, a function or a dict of them, not {quote(factory)}.")
        self.loop, self.examples = loop, {name: build() for name, build in self.factories.items()}
        for example in self.examples.values():
            if not callable(getattr(example, "reset", None)):
                raise TypeError(f"The environment {type(example).__name__} needs a method `reset(self, **row)`.")
        self._free = {name: [example] for name, example in self.examples.items()}
        self._leased: dict[int, str | None] = {}  # the name of each instance's factory, by the instance's id
        kinds = dict.fromkeys(map(type, self.examples.values()))
        self.reward_sources = [(kind.__name__, _reward_of(kind)) for kind in kinds if hasattr(kind, "get_reward")]

    def name_for(self, row: Mapping[str, Any], what: str) -> str | None:
        """Return the key of the row's environment."""
        name = None if None in self.factories else row.get("environment")
        if name not in list(self.factories):
            raise ValueError(f"{what} has environment={quote(name)}. Give it one of {list(self.factories)}.")
        return name

    def lease(self, names: Sequence[str | None]) -> list[Any]:
        """Return an instance for each name. No other episode gets it until it is released."""
        leased = [self._free[name].pop(0) if self._free[name] else self.factories[name]() for name in names]
        if len(set(map(id, leased))) < len(leased):
            raise ValueError("environment_factory gave two episodes the same instance. Build a new one in each call.")
        self._leased |= {id(each): name for each, name in zip(leased, names, strict=True)}
        return leased

    def release(self, environments: Sequence[Any]) -> None:
        for each in reversed(environments):
            if id(each) in self._leased:
                self._free[self._leased.pop(id(each))].insert(0, each)

    def reset(self, environments: Sequence[Any], rows: Sequence[Mapping[str, Any]]) -> list[str | None]:
        """Reset each environment with its row's columns, and return their observations."""
        hidden = () if None in self.factories else ("environment",)
        keywords = ({name: value for name, value in row.items() if name not in hidden} for row in rows)
        try:
            started = [each.reset(**private_copy(row)) for each, row in zip(environments, keywords, strict=True)]
            observations = self.loop.start(_resolved(started)).result()
        except FAILURES as error:
            raise RuntimeError(f"An environment's `reset`, given its row's columns, raised {error!r}.") from error
        for observation in observations:
            if not isinstance(observation, str | None):
                raise ValueError(f"An environment's `reset` must return text or None, but gave {quote(observation)}.")
        return observations

    def retire(self, environment: Any) -> None:
        """Never lease this instance again, since a call that timed out may yet change it."""
        self._leased.pop(id(environment), None)
