"""The files in `output_dir/_episodes/`: their names, writing them, and reading them while a run goes on."""

import json
import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from ..data.tokenization import valid_unicode
from ..saving.folders import earlier_place, write_texts
from ..utils.secrets import redact
from .completions import Record

logger = logging.getLogger(__name__)

EPISODES_FOLDER = "_episodes"
METRICS_FILE = "metrics.jsonl"
RUN_FILE = "run_id.txt"  # says which run the folder belongs to
TRAINING = "train"
_FILE_NAME = re.compile(r"(?!_writing-|\.)(.+)-(\d{6,})\.jsonl")


class EpisodeFile(NamedTuple):
    """The file of one update or one evaluation. `split` is `TRAINING`, or the prefix of an evaluation's metrics."""

    step: int
    split: str
    path: Path


def episode_files(folder: Path) -> list[EpisodeFile]:
    """List the folder's files of episodes, by step."""
    matches = ((_FILE_NAME.fullmatch(path.name), path) for path in folder.glob("*.jsonl"))
    return sorted(EpisodeFile(int(match[2]), unquote(match[1]), path) for match, path in matches if match)


def _lines(records: Iterable[Record]) -> str:
    return valid_unicode(
        "".join(json.dumps(each, ensure_ascii=False, separators=(",", ":")) + "\n" for each in records)
    )


def write_step(folder: Path, split: str, step: int, records: list[Record], metrics: Mapping[str, float]) -> None:
    """Write the episodes of an update or an evaluation, and append its metrics for the page's curves."""
    write_texts(folder, {f"{quote(split, safe='')}-{step:06d}.jsonl": _lines(records)})
    if redact(names := "\n".join(metrics)) != names:
        metrics = {redact(name): value for name, value in metrics.items()}
    finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
    with (folder / METRICS_FILE).open("a", encoding="utf-8") as file:
        file.write(_lines([{"step": step, **finite}]))


def read_lines(path: Path, fields: Mapping[str, Any]) -> Iterator[Record]:
    """Yield the records of a file, and raise unless each has `fields` of the given types.

    A last line that is cut short is skipped, since the run may be writing it.
    """
    with path.open(encoding="utf-8-sig", errors="replace") as file:  # the last character may be cut short too
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line, parse_constant=lambda _: None)
            except ValueError as error:
                if not line.endswith("\n"):
                    return
                raise ValueError(f"Cannot read line {number} of {path} as UTF-8 JSON. Delete that line.") from error
            for name, kind in fields.items():
                if not isinstance(record, dict) or not isinstance(record.get(name), kind):
                    raise ValueError(
                        f"Cannot read line {number} of {path}: it has no {name!r} as the trainer writes it. "
                        "Move the file out of that folder."
                    )
            yield record


def claim_folder(folder: Path, run_id: str | None, step: int) -> None:
    """Leave in `folder` only what the run `run_id` wrote up to `step`. The rest is moved to `_earlier/`."""
    owner, log = folder / RUN_FILE, folder / METRICS_FILE
    if folder.exists() and not (owner.exists() and owner.read_text("utf-8") == run_id):
        place = folder.rename(earlier_place(folder))
        logger.warning("%s held the episodes of another run, so it was moved to %s.", folder, place)
    lines = log.read_bytes().splitlines(keepends=True) if log.exists() else []
    kept = [line for line in lines if line.endswith(b"\n") and _step_of(line) <= step]
    if later := [each.path for each in episode_files(folder) if each.step > step]:
        (place := earlier_place(folder)).mkdir()
        (place / METRICS_FILE).write_bytes(b"".join(lines))
        for path in later:
            path.rename(place / path.name)
        logger.warning("The run repeats the updates after %d, so their episodes were moved to %s.", step, place)
    write_texts(folder, {METRICS_FILE: b"".join(kept).decode(errors="replace")})


def _step_of(line: bytes) -> float:
    """Return the step of a line of metrics, or infinity for a line that a kill or a full disk has damaged."""
    try:
        return json.loads(line)["step"]
    except (LookupError, TypeError, ValueError):
        return math.inf
