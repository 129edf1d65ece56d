"""Keeping a few episodes of each update and each evaluation, for users to read."""

import logging
import random
import warnings
from collections.abc import Mapping
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from ..config import PPOConfig
from ..distributed.ranks import Ranks
from ..saving.folders import write_texts
from ..utils.secrets import redact
from .completions import Record
from .episode_files import EPISODES_FOLDER, RUN_FILE, TRAINING, claim_folder, write_step
from .episode_records import Candidate, JudgedRollout, choose

logger = logging.getLogger(__name__)

TABLE_ROWS = 4  # how many of an update's episodes a tracker gets


class EpisodeSample:
    """The episodes that are kept of one update, or of the batches of one evaluation."""

    def __init__(self, args: PPOConfig, tokenizer: PreTrainedTokenizerBase, ranks: Ranks, seed: str) -> None:
        self.args, self.tokenizer, self.ranks = args, tokenizer, ranks
        self.limit = args.max_saved_episodes
        self._random = random.Random(f"{args.seed} {seed} {ranks.index}")
        self._kept: list[Candidate] = []

    def add(self, judged: JudgedRollout) -> None:
        """Consider the episodes of a rollout. A record is made only of those that are kept so far."""
        scores = zip(judged.scores.totals.tolist(), judged.scores.given.tolist(), strict=True)
        new = [Candidate(x if given else None, self._random.random(), row) for row, (x, given) in enumerate(scores)]
        self._kept = [
            each._replace(episode=judged.record(each.episode, self.tokenizer, self.args.response_length))
            if isinstance(each.episode, int)
            else each
            for _, each in choose([*self._kept, *new], self.limit)
        ]

    def records(self, step: int) -> list[Record]:
        """Return the records that are kept of all processes' episodes. Every process must call this."""
        everyones = [each for process in self.ranks.gather(self._kept) for each in process]
        return [{"step": step, "kept_as": reason, **each.episode} for reason, each in choose(everyones, self.limit)]


class EpisodeLog:
    """Writes episodes to `output_dir/_episodes/`. Every process must call its methods, and the first one writes.

    The folder holds one run. Until a run begins, nobody knows whether the run that is there will be resumed, so an
    evaluation that finds another run's folder waits in memory.
    """

    def __init__(self, args: PPOConfig, tokenizer: PreTrainedTokenizerBase, ranks: Ranks) -> None:
        self.args, self.tokenizer, self.ranks = args, tokenizer, ranks
        self._run_id: str | None = None  # until a run begins
        self._claimed: Path | None = None  # the folder, once it holds nothing but this run's past
        self._start = 0  # the step from which the run began
        self._waiting: list[tuple[str, int, list[Record], Mapping[str, float]]] = []
        self._latest: list[Record] = []

    def begin_run(self, run_id: str | None, step: int) -> None:
        """Take note that a run begins after `step` updates. The folder changes only when the run first writes."""
        if self._run_id is not None or step:  # a new run keeps the folder that its first evaluations made
            self._claimed = None
        self._run_id, self._start, self._latest = run_id, step, []
        if step:  # an evaluation before a resumed run is not of that run's weights
            self._waiting = []

    def add_update(self, judged: JudgedRollout, step: int, metrics: Mapping[str, float]) -> None:
        sample = EpisodeSample(self.args, self.tokenizer, self.ranks, str(step))
        sample.add(judged)
        self._latest = self._write(TRAINING, step, sample, metrics)

    def begin_evaluation(self) -> EpisodeSample:
        """Return an empty sample. Every evaluation draws the same one, so that its prompts can be followed."""
        return EpisodeSample(self.args, self.tokenizer, self.ranks, "evaluation")

    def add_evaluation(self, sample: EpisodeSample, prefix: str, step: int, metrics: Mapping[str, float]) -> None:
        self._write(f"eval_{prefix}" if prefix == TRAINING else redact(prefix), step, sample, metrics)

    def take_table(self) -> list[Record]:
        """Return a few episodes of the latest update as the rows of a tracker's table. Each is given only once."""
        records, self._latest = self._latest[:TABLE_ROWS], []
        return [
            {name: record[name] for name in ("step", "kept_as", "score", "ending")}
            | {"prompt": _as_text(record["prompt"]), "response": _as_text(record["messages"])}
            for record in records
        ]

    def _write(self, split: str, step: int, sample: EpisodeSample, metrics: Mapping[str, float]) -> list[Record]:
        records = sample.records(step) if sample.limit else []
        if records and self.ranks.index == 0:
            self._waiting.append((split, step, records, metrics))
            try:
                self._flush(Path(self.args.output_dir, EPISODES_FOLDER))
            except OSError as error:  # the update is worth more than its log
                self._waiting = []
                warnings.warn(f"Episodes could not be saved, and the run goes on: {error.strerror}.", stacklevel=1)
        return records

    def _flush(self, folder: Path) -> None:
        if self._claimed != folder:
            if self._run_id is None and folder.exists():
                logger.warning(
                    "%s holds the episodes of another run. Those of this evaluation are saved once a new run begins.",
                    folder,
                )
                return
            claim_folder(folder, self._run_id, self._start)
            self._claimed = folder
        if self._run_id is not None and not (folder / RUN_FILE).exists():
            write_texts(folder, {RUN_FILE: self._run_id})
        while self._waiting:
            write_step(folder, *self._waiting.pop(0))


def _as_text(messages: list[dict[str, str]]) -> str:
    """Write the messages of a record as plain text. Roles are left out where there is only one message."""
    texts = ["\n".join(filter(None, (each["reasoning"], each["content"], each["tool_calls"]))) for each in messages]
    return "\n".join(texts if len(texts) == 1 else (f"{m['role']}: {t}" for m, t in zip(messages, texts, strict=True)))
