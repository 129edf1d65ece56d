"""Users' values as the cells of a tracker's table."""

import json
from collections.abc import Sequence
from typing import Any

from ..utils.pictures import describe


def as_json_value(value: Any) -> Any:
    """Return `value` as plain numbers, texts, lists and dicts. Any other object becomes its text."""
    return json.loads(
        json.dumps(value, skipkeys=True, default=lambda x: x.tolist() if hasattr(x, "tolist") else describe(x))
    )


def of_one_type(column: Sequence[Any]) -> list[Any]:
    """Return a column unchanged if it has one scalar type, and else as strings. W&B rejects mixed types."""
    kinds = {float if type(cell) is int else type(cell) for cell in column if cell is not None}
    if len(kinds) <= 1 and not kinds & {list, dict}:
        return list(column)
    return [cell if isinstance(cell, str | None) else json.dumps(cell, ensure_ascii=False) for cell in column]
