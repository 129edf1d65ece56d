"""Rows that remember where they came from, so that an error can name the place that the user knows."""

from collections.abc import Mapping
from typing import Any


class PlacedRow(dict):
    """A dataset row with its `place`, such as "line 7 of prompts.csv"."""

    def __init__(self, cells: Mapping[str, Any], place: str) -> None:
        super().__init__(cells)
        self.place = place


def place_of(index: int, row: Any, source: str) -> str:
    """Describe where a row came from, for error messages: its `place`, or else its `index` in `source`."""
    return row.place if isinstance(row, PlacedRow) else f"row {index} of {source}"


def changed_row(row: Mapping[str, Any], cells: Mapping[str, Any]) -> dict[str, Any]:
    """Return `cells` as a row that has the place of `row`."""
    return PlacedRow(cells, row.place) if isinstance(row, PlacedRow) else dict(cells)
