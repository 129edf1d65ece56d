"""Reading prompts from local files, including hand-written ones and spreadsheet exports."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pyarrow import parquet

from ..utils.rows import PlacedRow
from ..utils.text import quote
from .columns import renamed
from .image_paths import with_image_paths

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".txt")
ENCODING = "utf-8-sig"
SEPARATORS = ",;\t|"
PROMPT_COLUMNS = ("prompt", "input_ids")
MAX_ROWS_ABOVE_HEADER = 20
BLANK = re.compile(r"\s*(```\w*\s*)?")  # nothing, or the fence around a table that was pasted from a chat

Renames = Mapping[str, str]
Records = Iterator[tuple[str, dict[str, Any]]]  # each record comes with its place in the file, such as "line 7"


def read_prompt_file(path: Path, renames: Renames | None = None, *, needs_prompts: bool = True) -> list[PlacedRow]:
    """Read the file's non-empty rows. After `renames`, the prompts must be in `prompt` or `input_ids`.

    Without `needs_prompts`, a JSON or Parquet file may lack both columns. A CSV or TSV file always needs `prompt`,
    since that is how its header row is found.
    """
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"{path} is not one of {', '.join(SUFFIXES)}. Save it as one of those.")
    if not path.is_file():
        raise ValueError(f"There is no file {path}.")
    try:
        if path.stat().st_size == 0:
            raise ValueError("it is empty")
        if suffix in (".csv", ".tsv"):
            records = _read_table(path, renames or {})
        else:
            records = {".txt": _read_lines, ".parquet": _read_parquet}.get(suffix, _read_json)(path)
        return _as_rows(list(records), renames or {}, path, needs_prompts)
    except Exception as error:
        advice = " Save it as UTF-8." if isinstance(error, UnicodeError) else ""
        raise ValueError(f"Cannot read {path}: {' '.join(str(error).split()).rstrip('.')}.{advice}") from error


class RowStream:
    """Wraps a file's rows in an iterable without a length, so that they are treated as a streaming dataset."""

    def __init__(self, rows: Any) -> None:
        self.rows, self.column_names = rows, list(rows[0])

    def __iter__(self) -> Iterator[dict]:
        return iter(self.rows)


def _is_prompt_column(column: str) -> bool:
    return column.strip().lower() == "prompt"


def _read_parquet(path: Path) -> Records:
    with path.open("rb") as file:
        return ((f"row {number}", row) for number, row in enumerate(parquet.read_table(file).to_pylist(), start=1))


def _read_lines(path: Path) -> Records:
    with path.open(encoding=ENCODING) as file:
        yield from ((f"line {number}", {"prompt": line.strip()}) for number, line in enumerate(file, start=1))


def _read_json(path: Path) -> Records:
    """Yield the records of a JSON Lines or JSON file. Arrow's reader would turn the text "2024-01-02" into a date."""
    with path.open(encoding=ENCODING) as file:
        for number, line in enumerate(file, start=1):
            try:
                value = json.loads(line) if line.strip() else []
            except json.JSONDecodeError:
                value = json.loads("\n" * (number - 1) + line + file.read())  # so that an error names the right line
            for position, record in enumerate(value if isinstance(value, list) else [value], start=1):
                place = f"item {position} of the list in line {number}" if isinstance(value, list) else f"line {number}"
                if not isinstance(record, dict):
                    raise ValueError(f'{place} holds {quote(record)}, where an object like {{"prompt": "..."}} belongs')
                yield place, record


def _table_records(lines: list[str], separator: str, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Yield each record with the number of its first line. Only a quoted cell keeps the spaces around its text."""
    csv.field_size_limit(2**31 - 1)
    reader, first = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict), 1
    try:
        for cells in reader:
            raw = "".join(lines[first - 1 : reader.line_num])
            yield first, [cell if '"{}"'.format(cell.replace('"', '""')) in raw else cell.strip() for cell in cells]
            first = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {first} has a stray quote. Quote the whole cell, and double the quotes in it"
        ) from error


def _find_header(lines: list[str], usual: str, renames: Renames) -> tuple[str, int, list[str]]:
    """Find the header row, which has `prompt`. Returns the separator, the row's number from 1, and its cells."""
    found = [
        (separator, count, cells)
        for separator in dict.fromkeys(usual + SEPARATORS)
        for count, (_, cells) in enumerate(itertools.islice(_table_records(lines, separator), MAX_ROWS_ABOVE_HEADER), 1)
        if any(_is_prompt_column(renames.get(cell.strip(), cell)) for cell in cells)
    ]
    if not found:
        raise ValueError(
            "no header row has a `prompt` column. Name the column of prompts `prompt`, or use --rename_columns"
        )
    return min(found, key=lambda header: (header[1], -sum(map(bool, header[2]))))


def _read_table(path: Path, renames: Renames) -> Records:
    with path.open(encoding=ENCODING) as file:
        lines = file.readlines()
    separator, skipped, header = _find_header(lines, "\t" if path.suffix.lower() == ".tsv" else ",", renames)
    names = {index: cell.strip() for index, cell in enumerate(header) if cell.strip()}
    if len({name.lower() for name in names.values()}) < len(names):
        raise ValueError(f"the header {quote(header)} names a column twice. Rename one")
    for line, cells in itertools.islice(_table_records(lines, separator, strict=True), skipped, None):
        if any(cell.strip() for cell in cells[max(names) + 1 :]):
            raise ValueError(
                f"line {line} has {len(cells)} cells under a header of {max(names) + 1}. "
                f"Put a text that has {separator!r} in it between double quotes"
            )
        # Many programs write tabs without quoting, so that a quote may be part of the text.
        if separator == "\t" and any("\n" in cell and ("\t" in cell or len(header) == 1) for cell in cells):
            raise ValueError(
                f"the quote in line {line} may open one cell of several lines, or belong to the text of one row. "
                "Quote that cell and double the quotes in it, or for several lines in a cell use .csv or .jsonl"
            )
        yield f"line {line}", {name: cells[index] if index < len(cells) else "" for index, name in names.items()}


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and BLANK.fullmatch(cell) is not None)


def _as_rows(
    records: list[tuple[str, dict[str, Any]]], renames: Renames, path: Path, needs_prompts: bool
) -> list[PlacedRow]:
    """Give every record all of the file's columns, under their new names."""
    records = [(place, record) for place, record in records if not all(map(_is_blank, record.values()))]
    if not records:
        raise ValueError("it has no prompts")
    names = renamed(dict.fromkeys(name for _, record in records for name in record), renames)
    if len(matches := [old for old, new in names.items() if _is_prompt_column(new)]) > 1:
        raise ValueError(f"it has the columns {matches}. Keep one spelling")
    names |= dict.fromkeys(matches, "prompt")
    if (column := next((name for name in PROMPT_COLUMNS if name in names.values()), None)) is None and needs_prompts:
        raise ValueError(f"it has no `prompt` column, only {quote([*names.values()])}. Use --rename_columns")
    rows = []
    for place, record in records:
        rows.append(row := PlacedRow({new: record.get(old) for old, new in names.items()}, f"{place} of {path}"))
        row.update(with_image_paths(row, path.parent))
        if column is None:
            continue
        if _is_blank(row[column]):
            raise ValueError(f"{place} has no prompt: {quote(record)}. Fill it in, or remove it")
        if column == "prompt" and not isinstance(row[column], str | list):
            raise ValueError(f"the prompt in {place} must be text or a list of chat messages, not {quote(row[column])}")
    return rows
