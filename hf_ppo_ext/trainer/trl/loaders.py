"""Dataloaders of padded batches, as in TRL's trainer: those that we build for scripts, and those that users assign."""

import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import DataCollatorWithPadding

from ...config import OnPolicyConfig
from ...data.datasets import DealtRows, training_loader
from ...data.prompts import CollatedRow, PromptEncoder
from ...distributed.ranks import Ranks
from ...types import Row
from ...utils.seeds import Purpose, global_random_state_kept, global_random_state_seeded
from ...utils.text import quote

NO_IMAGES = "TRL's loaders give only token ids. Call the trainer's own train() and evaluate()"


def rollout_loader(dataset: Any, encoder: PromptEncoder, args: OnPolicyConfig, ranks: Ranks) -> DataLoader:
    """Return a loader of this process's share of each rollout, padded and on its device, in the order of `train()`."""
    rows = training_loader(dataset, args, ranks)
    order = getattr(rows.batch_sampler, "sampler", None)  # None for a stream
    collate = partial(collate_prompts, encoder, "train_dataset")
    return DataLoaderShard(
        rows.dataset if order is None else dataset,
        args.device,
        batch_size=args.per_device_train_batch_size * args.batches_per_rollout,
        sampler=order,
        collate_fn=partial(_without_indices, collate) if order is None else collate,
        generator=torch.Generator(),
        _drop_last=True,  # tells `gather_for_metrics` that every batch is whole
    )


def collate_prompts(encoder: PromptEncoder, source: str, rows: list[Any]) -> Any:
    """Batch rows with the user's collator, or else pad them. Texts and chats are tokenized first."""
    collator = encoder.collator or DataCollatorWithPadding(encoder.tokenizer)
    if type(collator) is DataCollatorWithPadding and ("input_ids" not in rows[0] or "prompt" in rows[0]):
        encoder = encoder.with_images(obstacle=NO_IMAGES)
        rows = [{"input_ids": prompt.ids} for prompt in encoder.encode(list(enumerate(rows)), f"a batch of {source}")]
    return collator(rows)


def _without_indices(collate: Any, rows: list[Row]) -> Any:
    return collate([row for _, row in rows])


def split_batch(batch: Any, source: str) -> list[Mapping[str, Any]]:
    """Turn a batch of the loader called `source` into rows."""
    if isinstance(batch, list | tuple) and all(isinstance(row, Mapping) for row in batch):
        return list(batch)
    prompts = batch.get("input_ids", batch.get("prompt")) if isinstance(batch, Mapping) else None
    if prompts is None or isinstance(prompts, str):
        raise ValueError(
            f"{source} must yield a list of rows, or a dict whose `input_ids` or `prompt` has an entry for each row, "
            f"but gave {quote(batch)}."
        )
    columns = {name: column.tolist() if isinstance(column, Tensor) else column for name, column in batch.items()}
    for name, column in columns.items():
        if not hasattr(column, "__len__") or len(column) != len(prompts):
            raise ValueError(f"A batch of {source} has {len(prompts)} prompts, but its `{name}` is {quote(column)}.")
    kind = CollatedRow if "input_ids" in batch else dict
    return [kind({name: column[row] for name, column in columns.items()}) for row in range(len(prompts))]


def pooled_rows(loader: Iterable[Any], source: str, count: int | None, args: OnPolicyConfig, ranks: Ranks) -> list[Any]:
    """Gather about `count` rows from the loaders of all processes, in equal shares. A `count` of None gathers all."""
    with ranks.together(), global_random_state_seeded(args.device, (args.seed, Purpose.LOADER, ranks.index)):
        rows = (row for batch in loader for row in split_batch(batch, source))
        own = list(itertools.islice(rows, count and math.ceil(count / ranks.size)))
    return [row for share in ranks.gather(own) for row in share]


class LoaderFeed:
    """Draws each rollout's rows from a user's per-process `loader`, and restarts the loader when it ends."""

    def __init__(self, loader: Iterable[Any], args: OnPolicyConfig, ranks: Ranks, skipped_updates: int) -> None:
        self.loader, self.args, self.ranks, self.is_first_draw = loader, args, ranks, True
        episodes = args.per_device_train_batch_size * args.batches_per_rollout
        self.prompts_per_update, remainder = divmod(episodes, args.num_generations)
        if remainder:
            raise ValueError(
                f"With a dataloader of your own, num_generations={args.num_generations} must divide the {episodes} "
                "episodes of each process (per_device_train_batch_size × gradient_accumulation_steps)."
            )
        self.rows = self._endless_rows()
        with global_random_state_kept(args.device):
            for _ in itertools.islice(self.rows, skipped_updates * self.prompts_per_update):
                pass

    def draw(self) -> list[Row]:
        """Return this process's rows of the next rollout, each repeated for its group."""
        rows = list(itertools.islice(self.rows, self.prompts_per_update))
        if self.is_first_draw and self.ranks.size > 1:
            prompts = repr([row.get("input_ids", row.get("prompt")) for _, row in rows])
            if len(set(self.ranks.gather(prompts))) == 1:
                warnings.warn(
                    "Every process drew the same prompts from trainer.dataloader. "
                    "To share them out, assign trainer.accelerator.prepare(loader).",
                    stacklevel=1,
                )
        self.is_first_draw = False
        return [row for row in rows for _ in range(self.args.num_generations)]

    def _endless_rows(self) -> Iterator[Row]:
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        for epoch in itertools.count():
            # A sampler shuffles with the global generators at its first batch. Seed them, so that resuming repeats the
            # order.
            with global_random_state_seeded(args.device, (seed, Purpose.LOADER, epoch, self.ranks.index)):
                batches = iter(self.loader)
                batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
            rows = (row for batch in batches for row in split_batch(batch, "trainer.dataloader"))
            row = None
            for row in enumerate(rows):
                yield row
            if row is None:
                raise ValueError(
                    "trainer.dataloader yields no rows. It must be readable again and again, as a DataLoader is, "
                    "and with drop_last=True needs a whole batch of them."
                )


@dataclass(frozen=True)
class EvalLoaderRows(DealtRows):
    """The rows of a user's `eval_dataloader`, which each process has its own share of."""

    loader: Iterable[Any]
    device: torch.device

    def batches(self) -> Iterator[list[Row]]:
        with global_random_state_kept(self.device):  # starting a loader advances the global generator
            batches = [split_batch(batch, "trainer.eval_dataloader") for batch in self.loader]
        numbers = itertools.count()
        return ([(next(numbers), row) for row in rows] for rows in batches)
