"""Declaring a setting: the values that it may take, and until when it may change."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import field
from enum import Enum
from typing import Any, NamedTuple

from ..utils.user_code import as_list


class Bounds(NamedTuple):
    """The allowed values of a setting, as a description and a predicate. None is always allowed."""

    expected: str
    holds: Callable[[Any], bool]

    def check(self, name: str, value: Any) -> None:
        with suppress(TypeError):
            if value is None or self.holds(value):
                return
        raise ValueError(f"{name} must be {self.expected}, but is {value!r}.")


def at_least(least: int) -> Bounds:
    return Bounds(f"a whole number of at least {least}", lambda x: x >= least and x % 1 == 0)


def one_of(*choices: str) -> Bounds:
    return Bounds(f"{', '.join(choices[:-1])} or {choices[-1]}", lambda x: x in choices)


def _is_open_chat(chat: Any) -> bool:
    messages = isinstance(chat, list) and all(isinstance(message, dict) for message in chat)
    has_texts = messages and all(isinstance(each.get(key), str) for each in chat for key in ("role", "content"))
    return has_texts and bool(chat) and chat[-1]["role"] == "user"


WHOLE, COUNT = at_least(0), at_least(1)
GROUP = Bounds("an integer of at least 1", lambda x: operator.index(x) > 0)
FINITE = Bounds("a finite number", math.isfinite)
POSITIVE = Bounds("above 0", lambda x: 0 < x < math.inf)
NOT_NEGATIVE = Bounds("0 or more", lambda x: 0 <= x < math.inf)
LIMIT = Bounds("above 0", lambda x: x > 0)  # infinity turns a limit or a clip off
CLIP = Bounds("0 or more", lambda x: x >= 0)
SHARE = Bounds("above 0 and at most 1", lambda x: 0 < x <= 1)
UNIT = Bounds("between 0 and 1", lambda x: 0 <= x <= 1)
DICT = Bounds("a dict, or one written as JSON", lambda x: isinstance(x, dict) or not x)
IDS = Bounds("one or more token ids", lambda x: x != [] and all(map(WHOLE.holds, as_list(x))))
TEXTS = Bounds("a list of texts that are not empty", lambda x: all(isinstance(text, str) and text for text in x))
PROMPT = Bounds(
    "a text, or a list of messages that each have a `role` and a text as `content`, with the user's message last",
    lambda x: bool(x.strip()) if isinstance(x, str) else _is_open_chat(x),
)

# The bounds of fields that TrainingArguments defines
INHERITED = {
    "per_device_train_batch_size": COUNT,
    "per_device_eval_batch_size": COUNT,
    "gradient_accumulation_steps": COUNT,
    "max_steps": Bounds("at least 1, or -1 to leave it unset", lambda x: x != 0),
    "train_sampling_strategy": one_of("random", "sequential"),
    "metric_for_best_model": Bounds("a metric of PPO's, such as eval_score", lambda x: x not in ("loss", "eval_loss")),
}


class Unset(float):
    """A default that the trainer may replace. The same number counts as a choice if the user passes it."""


class Fixed(Enum):
    """The point after which a setting can no longer change. Each value completes "cannot change ..."."""

    DURING_RUN = "while a run is under way. Set it before train() or the first step()"
    WITH_OPTIMIZER = "once the optimizer exists. Set it earlier, or build a new PPOTrainer with it"
    WITH_TRAINER = "once the trainer is built. Build a new PPOTrainer with it"


class _Help(str):
    """A help text that also carries a field's rules, since `HfArgumentParser` passes other metadata to argparse."""

    bounds: Bounds | None
    fixed: Fixed | None


def setting(default: Any, description: str, bounds: Bounds | None = None, fixed: Fixed | None = None) -> Any:
    """Declare a dataclass field with its help text and its bounds. Unless it is `fixed`, it may change at any time."""
    text = _Help(description)
    text.bounds, text.fixed = bounds, fixed
    return field(default=default, metadata={"help": text})


def declared_rules(config_class: type, rule: str) -> list[tuple[str, Any]]:
    """List each field's name with its `bounds` or its `fixed`, as `config_class` and its bases declare them."""
    declared = (each for kind in config_class.__mro__ for each in vars(kind).get("__dataclass_fields__", {}).values())
    return [(each.name, value) for each in declared if (value := getattr(each.metadata.get("help"), rule, None))]


def check_bounds(values: Mapping[str, Any], config_class: type, refusals: Iterable[str] = ()) -> None:
    """Raise if `values` are outside the bounds that their fields have in `config_class` or its bases.

    The error has a line for each such value, and for each of the caller's own `refusals`.
    """
    lines = list(refusals)
    for name, bounds in (*INHERITED.items(), *declared_rules(config_class, "bounds")):
        try:
            bounds.check(name, values.get(name))
        except ValueError as error:
            lines.append(str(error))
    if lines:
        raise ValueError("\n".join(dict.fromkeys(lines)))
