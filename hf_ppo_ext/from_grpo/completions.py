"""`log_completions`: the table of the latest training episodes, with GRPO's columns."""

from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..data.messages import transcript_text
from ..data.parts import as_content
from ..distributed.ranks import Ranks
from ..reporting.completions import Record
from ..reporting.tables import as_json_value, of_one_type
from ..rewards.scorer import Scorer
from ..saving.folders import COMPLETIONS_FOLDER
from ..types import Experience, Scores
from ..utils.metric_names import users_name
from ..utils.secrets import redact
from ..utils.text import for_console

OWN_COLUMNS = ("step", "prompt", "completion", "advantage")


def episode_records(experience: Experience, scores: Scores, scorer: Scorer, ranks: Ranks) -> list[Record]:
    """Return a row for each episode of all processes. Its `advantage` is the mean over the episode's tokens."""
    rollout, mask = experience.rollout, experience.rollout.policy_mask
    advantages = ((experience.advantages * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)).tolist()
    columns = {users_name(name, OWN_COLUMNS): rewards for name, rewards in scores.unweighted.items()}
    columns |= {users_name(name, (*OWN_COLUMNS, *columns)): [*cells] for name, cells in scores.extra_columns.items()}
    own = [
        {"prompt": episode.prompt.content, "completion": scorer.completion(episode)}
        | {name: cells[row] for name, cells in columns.items() if row < len(cells)}
        | {"advantage": advantages[row]}
        for row, episode in enumerate(rollout.episodes)
    ]
    return [record for share in ranks.gather(redact(as_json_value(own))) for record in share]


def _columns(records: list[Record]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def print_table(records: list[Record], step: int) -> None:
    if not records:
        return
    columns = _columns(records)
    table = Table(title=f"Training episodes at step {step}", show_lines=True)
    for name in columns:
        table.add_column(Text(for_console(name)))
    for row in zip(*columns.values(), strict=True):
        table.add_row(*(Text(for_console(_as_text(*cell))) for cell in zip(columns, row, strict=True)))
    Console().print(table)


def _as_text(column: str, cell: Any) -> str:
    if column in OWN_COLUMNS and isinstance(cell, list):
        return transcript_text([each | {"content": as_content(each.get("content") or "") or ""} for each in cell])
    return f"{cell:.4g}" if isinstance(cell, float) else "" if cell is None else str(cell)


def write_table(records: list[Record], output_dir: str, step: int) -> None:
    folder = Path(output_dir) / COMPLETIONS_FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    table = pyarrow.table({name: of_one_type(cells) for name, cells in _columns(records).items()})
    pyarrow.parquet.write_table(table, folder / f"completions_{step:05d}.parquet")


def first_of_each_prompt(records: list[Record]) -> list[Record]:
    firsts: dict[str, Record] = {}
    for record in records:
        firsts.setdefault(str(record["prompt"]), record)
    return list(firsts.values())
