"""Rollouts that are only looked at: those of evaluation, and sampled completions."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from transformers import TrainerState

from ..backends.replicated import Backend
from ..config import PPOConfig
from ..reporting import completions
from ..rewards.scorer import Scorer
from ..rollout.collector import Collector
from ..rollout.datasets import Row, evaluation_loader
from ..types import Rollout, Scores

Scored = Iterator[tuple[Rollout, Scores | None]]


@dataclass(frozen=True)
class HeldOutSampler:
    """Samples and scores batches of rows without a trace in training."""

    collector: Collector
    scorer: Scorer
    backend: Backend
    args: PPOConfig

    def for_evaluation(self, batches: Iterable[list[Row]], state: TrainerState) -> Scored:
        """Yield a rollout for each batch, with a group of responses to each row."""
        args = self.args
        temperature = args.temperature if args.eval_temperature is None else args.eval_temperature
        return self._rollouts(batches, "eval_dataset", state, temperature, args._eval_group_size)

    def completions(self, train_dataset: Any, eval_dataset: Any, state: TrainerState, brief: bool) -> list[dict]:
        """Return all processes' rows for the table of completions. `brief` takes one batch of each set."""
        sets = eval_dataset if isinstance(eval_dataset, dict) else {"eval_dataset": eval_dataset}
        if eval_dataset is None:
            sets, brief = {} if train_dataset is None else {"train_dataset": train_dataset}, True
        ranks, tokenizer, records = self.backend.ranks, self.collector.encoder.tokenizer, []
        for name, dataset in sets.items():
            loader = evaluation_loader(dataset, self.args.per_device_eval_batch_size, ranks)
            batches = itertools.islice(loader, 1 if brief else None)
            for rollout, scores in self._rollouts(batches, name, state, completions.TEMPERATURE, 1):
                shares = ranks.gather(completions.to_records(rollout, scores, tokenizer, state.global_step))
                records += [record for row in itertools.zip_longest(*shares) for record in row if record]
        return records

    def _rollouts(
        self, batches: Iterable[list[Row]], source: str, state: TrainerState, temperature: float, group_size: int
    ) -> Scored:
        episodes = 0
        for rows in batches:
            with self.collector.evaluating(episodes, temperature, group_size):
                rollout = self.collector.collect([row for row in rows for _ in range(group_size)], source)
                scores = self.scorer.score(rollout, state, self.backend) if self.scorer.sources else None
            episodes += sum(self.backend.ranks.gather(len(rollout)))
            yield rollout, scores
