"""Turning the text cells of a file of scored responses into completions and numeric scores."""

import math
import re
from typing import Any

from ..critic.fitting.examples import RESPONSE_COLUMNS, SCORE_COLUMNS, find_column
from ..data.datasets import each_row
from ..utils.rows import changed_row, place_of
from ..utils.text import quote

THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")  # ambiguous: 1,234 may also be 1.234
FIRST_UNSPACED = 0x0E00  # Thai, Chinese and Japanese come after the alphabets that put spaces between words


def scored_rows(rows: Any, name: str) -> list[dict[str, Any]]:
    """Give each row a `completion` and a numeric `score`, whatever the file calls those two columns."""
    scored, is_table = [], name.lower().endswith((".csv", ".tsv"))
    for index, row in each_row(rows):
        what = f"The example in {place_of(index, row, name)}"
        response_column, score_column = (find_column(row, names, what) for names in (RESPONSE_COLUMNS, SCORE_COLUMNS))
        response, score = row[response_column], _number(row[score_column], what)
        if is_table and _lost_leading_space(row.get("prompt"), response):
            response = f" {response}"
        others = {column: cell for column, cell in row.items() if column not in (response_column, score_column)}
        scored.append(changed_row(row, others | {"completion": response, "score": score}))
    if is_table and scored and not scored[-1]["completion"]:
        raise ValueError(f"The last row of {name} has no response, like a row of totals. Remove it, or move it up.")
    return scored


def _lost_leading_space(prompt: Any, response: str) -> bool:
    """Tell whether the response needs its leading space back, which an unquoted cell loses. Thai and CJK need none."""
    ends_in_word = isinstance(prompt, str) and not prompt[-1:].isspace()
    return ends_in_word and response[:1].isalnum() and ord(response[0]) < FIRST_UNSPACED


def _number(cell: Any, what: str) -> float:
    text = str(float(cell) if isinstance(cell, bool) else cell).strip().replace("\N{MINUS SIGN}", "-")
    if THOUSANDS.fullmatch(text):
        raise ValueError(f"{what} has the score {text}, whose comma may mark thousands or decimals. Use a point.")
    try:
        number = float({"true": "1", "false": "0"}.get(text.lower(), text.replace(",", ".")))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{what} has the score {quote(cell)}. Give a finite number, or remove the row.")
    return number
