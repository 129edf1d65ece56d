"""Saving the rollout that a run with `max_staleness=1` has sampled ahead, as one JSON file for each process.

These files hold prompts and tools' results, so they are never uploaded, and a checkpoint can resume without them.
"""

import json
import warnings
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from ..distributed.ranks import Ranks
from ..types import Episode, PendingRollout, Prompt, Scores, Transcript
from ..utils.secrets import redact

PENDING_PREFIX = "_pending_rollout_"


def _as_dict(record: Any) -> dict[str, Any]:
    return {each.name: getattr(record, each.name) for each in fields(record)}  # `asdict` would copy environments


def write_pending(folder: Path, pending: PendingRollout, ranks: Ranks) -> None:
    """Write this process's share of the rollout. Arrays become lists, and objects that JSON cannot hold become None."""
    episodes = [_as_dict(each) | {"prompt": _as_dict(each.prompt)} for each in pending.episodes]
    record = {"episodes": episodes, "response_length": pending.response_length, "scores": _as_dict(pending.scores)}
    text = json.dumps(record, skipkeys=True, default=lambda value: getattr(value, "tolist", lambda: None)())
    (folder / f"{PENDING_PREFIX}{ranks.index}.json").write_text(json.dumps(redact(json.loads(text))), encoding="utf-8")


def read_pending(folder: Path, listed: list[str], ranks: Ranks) -> PendingRollout | None:
    """Return this process's share, or None if any process lacks its file. `listed` are the checkpoint's saved files."""
    path = folder / f"{PENDING_PREFIX}{ranks.index}.json"
    if not all(ranks.gather(path.exists())):
        if path.name in listed:
            warnings.warn(
                f"{folder} lacks its pending rollout, as one from the Hub does. It is sampled anew.", stacklevel=1
            )
        return None
    record = json.loads(path.read_bytes())
    scores = record["scores"] | {name: torch.tensor(record["scores"][name]) for name in ("final", "per_token", "given")}
    scores["by_source"] = {name: torch.tensor(totals) for name, totals in scores["by_source"].items()}
    return PendingRollout(tuple(map(_episode, record["episodes"])), record["response_length"], Scores(**scores), True)


def _episode(stored: dict[str, Any]) -> Episode:
    transcript = stored["transcript"] and _transcript(stored["transcript"])
    parts: Any = {"prompt": Prompt(**stored["prompt"]), "sampler_logprobs": torch.tensor(stored["sampler_logprobs"])}
    return Episode(**stored | parts | {"transcript": transcript})


def _transcript(stored: list[Any]) -> Transcript:
    if isinstance(is_finished := stored[5], bool):  # format 3 has two flags in place of the ending
        ending = "finished" if is_finished else "response_length" if stored[6] else "turn_limit"
        stored = [*stored[:5], ending, not is_finished]
    return Transcript(*stored)
