"""Local files of prompts, as people and spreadsheets save them."""

import csv
import glob
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, Features, Value
from datasets.fingerprint import Hasher

from .. import __version__
from ..saving.text import quote
from .columns import renamed

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".txt")
ENCODING = "utf-8-sig"
SEPARATORS = ",;\t|"
PROMPT_COLUMNS = ("prompt", "input_ids")
MAX_ROWS_ABOVE_HEADER = 20
BLANK = r"^(```\w*)?$"  # nothing, or the fence around a table that was pasted from a chat

Renames = Mapping[str, str]


def read_prompt_file(path: Path, renames: Renames | None = None) -> Dataset:
    """Read the file's rows, less the empty ones. After `renames`, the prompts are in `prompt` or `input_ids`."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"{path} is not one of {', '.join(SUFFIXES)}. Save it as one of those.")
    if not path.is_file():
        raise ValueError(f"There is no file {path}.")
    try:
        if path.stat().st_size == 0:
            raise ValueError("it is empty")
        reader = {".csv": _read_table, ".tsv": _read_table, ".txt": _read_lines, ".parquet": _read_parquet}
        return _tidy(reader.get(suffix, _read_json)(path, renames or {}))
    except Exception as error:
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else error
        advice = " Save it as UTF-8." if isinstance(cause, UnicodeError) else ""
        raise ValueError(f"Cannot read {path}: {' '.join(str(cause or error).split()).rstrip('.')}.{advice}") from error


class RowStream:
    """A file's rows as a stream. `Dataset.to_iterable_dataset` would not decode its JSON."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[dict]:
        return iter(self.rows)


def _names_prompts(column: str) -> bool:
    return column.strip().lower() == "prompt"


def _read_parquet(path: Path, renames: Renames) -> Dataset:
    dataset = Dataset.from_parquet(glob.escape(str(path.absolute())))  # it takes a pattern
    return dataset.rename_columns(renamed(dataset.column_names, renames))


def _from_rows(path: Path, rows: Callable[[], Iterator[dict]], names: Mapping[str, str]) -> Dataset:
    """Store the text columns that `rows` yields, under their new `names`."""
    features = Features({name: Value("string") for name in names})
    if next(rows(), None) is None:
        raise ValueError("it has no prompts")
    status = path.stat()
    version = Hasher.hash([__version__, str(path.resolve()), status.st_mtime_ns, status.st_size, repr(features)])
    return Dataset.from_generator(rows, features, fingerprint=version).rename_columns(dict(names))


def _json_values(path: Path) -> Iterator[Any]:
    """Yield the value on each line, or the one value of a whole file."""
    with path.open(encoding=ENCODING) as file:
        for number, line in enumerate(file, start=1):
            try:
                yield from [json.loads(line)] if line.strip() else []
            except json.JSONDecodeError:
                yield json.loads("\n" * (number - 1) + line + file.read())  # so that an error names the right line


def _json_records(path: Path) -> Iterator[dict]:
    """Yield the file's objects. Arrow's own reader would turn the text "2024-01-02" into a timestamp."""
    for value in _json_values(path):
        for record in value if isinstance(value, list) else [value]:
            if not isinstance(record, dict):
                raise ValueError(f'it holds {quote(record)}, where an object such as {{"prompt": "..."}} belongs')
            yield record


def _read_json(path: Path, renames: Renames) -> Dataset:
    """Keep all but plain text as JSON until a row is read. Arrow would give a whole column one type and shape."""
    is_text: dict[str, bool] = {}
    for record in _json_records(path):
        for name, value in record.items():
            is_text[name] = is_text.get(name, True) and (value is None or isinstance(value, str))

    def rows() -> Iterator[dict]:
        for record in _json_records(path):
            cells = ((name, record.get(name)) for name in is_text)
            yield {name: cell if cell is None or is_text[name] else json.dumps(cell) for name, cell in cells}

    names = renamed(is_text, renames)
    encoded = {"prompt" if _names_prompts(new) else new for old, new in names.items() if not is_text[old]}
    dataset = _from_rows(path, rows, names)
    return dataset.with_transform(partial(_decode_json, encoded)) if encoded else dataset


def _decode_json(encoded: set[str], batch: dict[str, list]) -> dict[str, list]:
    decoded = {name: [cell and json.loads(cell) for cell in batch[name]] for name in encoded & batch.keys()}
    return batch | decoded


def _read_lines(path: Path, renames: Renames) -> Dataset:
    def rows() -> Iterator[dict[str, str]]:
        with path.open(encoding=ENCODING) as file:
            yield from ({"prompt": line.strip()} for line in file)

    return _from_rows(path, rows, renamed(["prompt"], renames))


def _records(path: Path, separator: str, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Yield each record with the number of its first line."""
    csv.field_size_limit(2**31 - 1)
    with path.open(encoding=ENCODING, newline="") as file:
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"line {line} has a stray quote. Quote the whole cell, and double the quotes in it"
            ) from error


def _find_header(path: Path, renames: Renames) -> tuple[str, int, list[str]]:
    """Find the row with `prompt`. Returns the separator, the number of records down to it, and its cells."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    found = [
        (separator, count, cells)
        for separator in dict.fromkeys(usual + SEPARATORS)
        for count, (_, cells) in enumerate(itertools.islice(_records(path, separator), MAX_ROWS_ABOVE_HEADER), start=1)
        if any(_names_prompts(renames.get(cell.strip(), cell)) for cell in cells)
    ]
    if not found:
        raise ValueError(
            "no header row has a `prompt` column. Name the column of prompts `prompt`, or use --rename_columns"
        )
    return min(found, key=lambda header: (header[1], -sum(map(bool, header[2]))))


def _read_table(path: Path, renames: Renames) -> Dataset:
    separator, skipped, header = _find_header(path, renames)
    names = {index: cell.strip() for index, cell in enumerate(header) if cell.strip()}
    if len({name.lower() for name in names.values()}) < len(names):
        raise ValueError(f"the header {header} names a column twice. Rename one")

    def rows() -> Iterator[dict[str, str]]:
        for line, cells in itertools.islice(_records(path, separator, strict=True), skipped, None):
            if any(cell.strip() for cell in cells[max(names) + 1 :]):
                raise ValueError(
                    f"line {line} has {len(cells)} cells under a header of {max(names) + 1}. "
                    f"Put a text that has {separator!r} in it between double quotes"
                )
            yield {name: cells[index].strip() if index < len(cells) else "" for index, name in names.items()}

    return _from_rows(path, rows, renamed(names.values(), renames))


def _is_blank(column: pa.ChunkedArray) -> Any:
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return pc.match_substring_regex(pc.utf8_trim_whitespace(column), BLANK).fill_null(True).to_numpy()
    return column.is_null().to_numpy()


def _tidy(dataset: Dataset) -> Dataset:
    matches = [name for name in dataset.column_names if _names_prompts(name)]
    if len(matches) > 1:
        raise ValueError(f"it has the columns {matches}. Keep one spelling")
    if matches and matches != ["prompt"]:
        dataset = dataset.rename_column(matches[0], "prompt")
    name = next((name for name in PROMPT_COLUMNS if name in dataset.column_names), None)
    if name is None:
        raise ValueError(f"it has no `prompt` column, only {dataset.column_names}. Use --rename_columns")
    blank = {name: _is_blank(dataset.data.column(name)) for name in dataset.column_names}
    kept = [row for row, cells in enumerate(zip(*blank.values(), strict=True)) if not all(cells)]
    if (missing := next((row for row in kept if blank[name][row]), None)) is not None:
        raise ValueError(f"record {missing + 1} has no prompt: {dataset[missing]}. Fill it in, or remove it")
    if not kept:
        raise ValueError("it has no prompts")
    if name == "prompt" and not isinstance(example := dataset[kept[0]][name], str | list):
        raise ValueError(f"a prompt must be text or a list of chat messages, not {quote(example)}")
    return dataset.select(kept)
