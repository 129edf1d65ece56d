"""The instances of a run's environments: built when needed, leased to one episode at a time, and closed."""

import inspect
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..utils.seeds import Seed
from ..utils.text import quote
from .calls import Call, Caller, Failure

CLOSING_SECONDS = 60.0

logger = logging.getLogger(__name__)


def closer_of(environment: Any) -> Callable | None:
    """Return an environment's `close`, unless it needs arguments, as a tool that closes a door would."""
    close = getattr(environment, "close", None)
    if not callable(close):
        return None
    parameters = inspect.signature(close).parameters.values()
    return (
        None
        if any(p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
        else close
    )


@dataclass
class Lease:
    """An instance that an episode holds.

    Attributes:
        name: The key of its factory.
        timeout: The timeout in seconds that one of its calls exceeded, if any. The instance is then never reused.
    """

    environment: Any
    name: str | None
    for_training: bool
    timeout: float | None = None


class EnvironmentPool:
    """Leases each episode its own environment. Instances are reused, but training's are kept apart from the others.

    Args:
        factories: The factories by name. A single factory has the key None.
        setting: The argument that gave the factories, for error messages.
        methods: The names of the methods that every instance must have.

    Attributes:
        examples: An instance from each factory.
    """

    def __init__(self, factories: Mapping[Any, Any], caller: Caller, setting: str, methods: Sequence[str]) -> None:
        for factory in factories.values() or [factories]:
            if not callable(factory):
                raise TypeError(f"{setting} must be a class or a function that builds one, not {quote(factory)}.")
        self.factories, self.caller, self.setting, self.methods = factories, caller, setting, methods
        self.examples = dict(zip(factories, self._build([(name, None) for name in factories]), strict=True))
        self._free: dict[tuple[str | None, bool], list[Any]] = defaultdict(list)
        for name, example in self.examples.items():
            self._free[name, True].append(example)
        self._leases: dict[int, Lease] = {}  # by the instance's id

    def _build(self, wanted: Sequence[tuple[str | None, Seed | None]]) -> list[Any]:
        built = self.caller.results([Call(self.setting, self.factories[name], seed) for name, seed in wanted])
        for environment, method in ((each, method) for each in built for method in self.methods):
            if not callable(getattr(environment, method, None)):
                raise TypeError(f"The environment {type(environment).__name__} needs a method `{method}`.")
        return built

    def lease(self, names: Sequence[str | None], seeds: Sequence[Seed], for_training: bool) -> list[Any]:
        """Return an instance for each name. No other episode gets it until it is released."""
        free = [(own.pop(0) if (own := self._free[name, for_training]) else None) for name in names]
        new = iter(
            self._build([(name, seed) for name, seed, each in zip(names, seeds, free, strict=True) if each is None])
        )
        leased = [next(new) if each is None else each for each in free]
        if len(set(map(id, leased))) < len(leased):
            raise ValueError(f"{self.setting} gave two episodes the same instance. Build a new one in each call.")
        self._leases |= {id(each): Lease(each, name, for_training) for each, name in zip(leased, names, strict=True)}
        return leased

    def lease_of(self, environment: Any) -> Lease:
        return self._leases[id(environment)]

    def release(self, environments: Sequence[Any]) -> None:
        leases = [self._leases.pop(id(each)) for each in environments]
        for lease in reversed(leases):
            if lease.timeout is None:
                self._free[lease.name, lease.for_training].insert(0, lease.environment)
        for timeout in {lease.timeout for lease in leases} - {None}:
            self._close([lease.environment for lease in leases if lease.timeout == timeout], timeout)

    def close(self, *, also_training: bool) -> None:
        """Close the instances used for evaluation and critic fitting, or with `also_training` all of them."""
        leased = [key for key, lease in self._leases.items() if also_training or not lease.for_training]
        free = [key for key in self._free if also_training or not key[1]]
        closing = [self._leases.pop(key).environment for key in leased]
        self._close(closing + [each for key in free for each in self._free.pop(key)], CLOSING_SECONDS)

    def _close(self, environments: Sequence[Any], timeout: float | None) -> None:
        calls = [Call(f"{type(each).__name__}.close", close) for each in environments if (close := closer_of(each))]
        results = replace(self.caller, timeout=timeout).run(calls)
        failures = {
            call.name: each.error for call, each in zip(calls, results, strict=True) if isinstance(each, Failure)
        }
        for name, error in failures.items():
            logger.warning("%s %s.", name, "timed out" if error is None else f"raised {error!r}")
