"""Local files of prompts, as people and spreadsheets save them."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, Features, Value

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".txt")
ENCODING = "utf-8-sig"
SEPARATORS = ",;\t|"
PROMPT_COLUMNS = ("prompt", "input_ids")
MAX_ROWS_ABOVE_HEADER = 20


def read_prompt_file(path: Path) -> Dataset:
    """The file's rows, less the empty ones, with the prompts in a column called `prompt` or `input_ids`."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"{path} is not one of {', '.join(SUFFIXES)}. Save it as one of those.")
    if not path.is_file():
        raise ValueError(f"There is no file {path}.")
    try:
        if path.stat().st_size == 0:
            raise ValueError("it is empty")
        reader = {".csv": _read_table, ".tsv": _read_table, ".txt": _read_lines, ".parquet": _read_parquet}
        return _tidy(reader.get(suffix, _read_json)(path))
    except Exception as error:
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else error
        advice = " Save it as UTF-8." if isinstance(cause, UnicodeError) else ""
        raise ValueError(f"Cannot read {path}: {' '.join(str(cause or error).split()).rstrip('.')}.{advice}") from error


def _read_parquet(path: Path) -> Dataset:
    return Dataset.from_parquet(str(path))


def _read_json(path: Path) -> Dataset:
    return Dataset.from_json(str(path), encoding=ENCODING)


def _read_lines(path: Path) -> Dataset:
    return Dataset.from_text(str(path), encoding=ENCODING).rename_column("text", "prompt")


def _records(path: Path, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each record with the number of its last line."""
    csv.field_size_limit(2**31 - 1)
    with path.open(encoding=ENCODING, newline="") as file:
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
        yield from ((reader.line_num, cells) for cells in reader)


def _find_header(path: Path) -> tuple[str, int, list[str]]:
    """The separator, the number of records down to the header, and its cells. The header is where `prompt` stands."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    found = [
        (separator, count, cells)
        for separator in dict.fromkeys(usual + SEPARATORS)
        for count, (_, cells) in enumerate(itertools.islice(_records(path, separator), MAX_ROWS_ABOVE_HEADER), start=1)
        if "prompt" in (cell.strip().lower() for cell in cells)
    ]
    if not found:
        raise ValueError("no header row has a `prompt` column. Name the column of prompts `prompt`")
    return min(found, key=lambda header: (-sum(map(bool, header[2])), header[1]))


def _read_table(path: Path) -> Dataset:
    separator, skipped, header = _find_header(path)
    names = {index: cell.strip() for index, cell in enumerate(header) if cell.strip()}
    if len({name.lower() for name in names.values()}) < len(names):
        raise ValueError(f"the header {header} names a column twice. Rename one")

    def rows(modified: int) -> Iterator[dict[str, str]]:  # `modified` keys the cache of `datasets`
        for line, cells in itertools.islice(_records(path, separator), skipped, None):
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(
                    f"line {line} has {len(cells)} cells under a header of {len(header)}. "
                    f"Put a text that has {separator!r} in it between double quotes"
                )
            yield {name: cells[index] if index < len(cells) else "" for index, name in names.items()}

    features = Features({name: Value("string") for name in names.values()})
    return Dataset.from_generator(rows, features, gen_kwargs={"modified": path.stat().st_mtime_ns})


def _is_blank(column: pa.ChunkedArray) -> Any:
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True).to_numpy()
    return column.is_null().to_numpy()


def _tidy(dataset: Dataset) -> Dataset:
    matches = [name for name in dataset.column_names if name.strip().lower() == "prompt"]
    if len(matches) > 1:
        raise ValueError(f"it has the columns {matches}. Keep one spelling")
    if matches and matches != ["prompt"]:
        dataset = dataset.rename_column(matches[0], "prompt")
    name = next((name for name in PROMPT_COLUMNS if name in dataset.column_names), None)
    if name is None:
        raise ValueError(f"it has no `prompt` column, only {dataset.column_names}. Rename the column of prompts")
    blank = {name: _is_blank(dataset.data.column(name)) for name in dataset.column_names}
    kept = [row for row, cells in enumerate(zip(*blank.values(), strict=True)) if not all(cells)]
    if (missing := next((row for row in kept if blank[name][row]), None)) is not None:
        raise ValueError(f"record {missing + 1} has no prompt: {dataset[missing]}. Fill it in, or remove it")
    if not kept:
        raise ValueError("it has no prompts")
    return dataset.select(kept)
