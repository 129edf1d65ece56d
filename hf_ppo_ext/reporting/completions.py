"""Sampled completions: when they are due, and how they are shown and kept."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import PreTrainedTokenizerBase, TrainerCallback

from ..config import OnPolicyConfig
from ..data.messages import transcript_text
from ..saving.folders import COMPLETIONS_FOLDER
from ..types import Episode, Rollout, Scores
from ..utils.metric_names import users_name
from ..utils.secrets import redact
from ..utils.text import for_console
from .tables import as_json_value

TEMPERATURE = 0.01  # nearly greedy, as in TRL, so that tables of different steps are comparable

Record = dict[str, Any]


class CompletionsSchedule(TrainerCallback):
    def __init__(self, show: Callable[[], Any]) -> None:
        self.show = show

    def on_step_end(self, args: OnPolicyConfig, state: Any, control: Any, **kwargs: Any) -> None:
        due = False
        if args.generate_completions_strategy == "steps":
            steps = args.generate_completions_steps or 1
            due = state.global_step % (math.ceil(state.max_steps * steps) if steps < 1 else steps) == 0
        elif args.generate_completions_strategy is None and args.num_sample_generations > 0:
            due = (state.global_step - 1) % max(1, state.max_steps // args.num_sample_generations) == 0
        if due:
            self.show()

    def on_epoch_end(self, args: OnPolicyConfig, state: Any, control: Any, **kwargs: Any) -> None:
        if args.generate_completions_strategy == "epoch":
            self.show()


def _response_text(episode: Episode, tokenizer: PreTrainedTokenizerBase) -> str:
    """Decode a response. A multi-turn one gets a line for each turn, tool call and reply."""
    return (
        tokenizer.decode(episode.response)
        if episode.transcript is None
        else transcript_text(episode.transcript.messages)
    )


def to_records(rollout: Rollout, scores: Scores | None, tokenizer: PreTrainedTokenizerBase, step: int) -> list[Record]:
    """Make one row of the table for each episode, with TRL's column names."""
    extras = {} if scores is None else scores.extra_columns
    totals = (
        [None] * len(rollout)
        if scores is None
        else [score if given else None for score, given in zip(scores.totals.tolist(), scores.given, strict=True)]
    )
    records = []
    for row, (episode, score) in enumerate(zip(rollout.episodes, totals, strict=True)):
        query = tokenizer.decode(episode.prompt.ids, skip_special_tokens=True)
        own = {"step": step, "query": query, "model response": _response_text(episode, tokenizer), "score": score}
        added = {users_name(name, own): values[row] for name, values in extras.items() if row < len(values)}
        records.append(redact({name: as_json_value(cell) for name, cell in added.items()} | own))
    return records


def print_records(records: list[Record], step: int) -> None:
    if not records:
        return
    table = Table("query", "model response", "score", title=f"Completions at step {step}", show_lines=True)
    for record in records:
        score = "" if record["score"] is None else f"{record['score']:.4g}"
        table.add_row(*(Text(for_console(cell)) for cell in (record["query"], record["model response"], score)))
    Console().print(table)


def write_records(records: list[Record], output_dir: str, step: int) -> None:
    folder = Path(output_dir) / COMPLETIONS_FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps(record) + "\n" for record in records)
    (folder / f"step-{step:06d}.jsonl").write_text("".join(lines), encoding="utf-8")
