"""Which rows each process sees, and which are checked before training."""

import itertools
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from accelerate.data_loader import DataLoaderShard, skip_first_batches
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ..config import OnPolicyConfig
from ..distributed.ranks import Ranks
from ..types import Row
from ..utils.seeds import global_random_state_kept
from .parts import has_images, image_cells, medium_of

# Tokenizing every prompt would hold up the start on a large dataset. The rest are checked as they are drawn.
MAX_CHECKED_ROWS = 2000
IMAGE_ROWS_AT_A_TIME = 16

Shuffle = Callable[[int, int, int], np.ndarray]  # gives an order of the rows, from their number, a seed and the epoch


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset | datasets.IterableDataset) or not hasattr(dataset, "__getitem__")


def count_rows(dataset: Any) -> int | None:
    return len(dataset) if hasattr(dataset, "__len__") else None


@contextmanager
def _naming_row(index: int) -> Iterator[None]:
    """Name the row in an error from decoding its images, which `datasets` does when the row is read."""
    try:
        yield
    except Exception as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if not any(name.startswith(("PIL.", "datasets.features.image")) for name in modules):
            raise
        raise ValueError(f"Row {index} of the dataset cannot be read: {error}. Repair or remove it.") from error


def read_row(dataset: Any, index: int) -> Any:
    with _naming_row(index):
        return dataset[index]


def each_row(dataset: Any) -> Iterator[Row]:
    if not is_stream(dataset):
        yield from ((index, read_row(dataset, index)) for index in range(len(dataset)))
        return
    rows, end = iter(dataset), object()
    for index in itertools.count():
        with _naming_row(index):
            row = next(rows, end)
        if row is end:
            return
        yield index, row


def starts_with_chat(dataset: Any) -> bool:
    """Tell whether the first prompt is a chat. A stream is not read."""
    row = None if dataset is None or is_stream(dataset) else read_row(dataset, 0)
    return isinstance(row, Mapping) and "input_ids" not in row and isinstance(row.get("prompt"), list)


def column_names(dataset: Any) -> list[str]:
    """Return the names of the first row's columns. A stream is not read, but may know its columns."""
    if dataset is None or is_stream(dataset):
        return list(getattr(dataset, "column_names", None) or ())
    return list(row) if isinstance(row := read_row(dataset, 0), Mapping) else []


def rows_to_check(dataset: Any) -> Iterator[list[Row]]:
    """Yield all rows of a small dataset, or the shortest and longest rows of a large dataset. A stream gives none.

    The rows come in batches, so that only a few images are in memory at a time.
    """
    indices = np.arange(0 if is_stream(dataset) else len(dataset))
    if len(indices) > MAX_CHECKED_ROWS:
        sizes = _prompt_sizes(dataset)
        ranked = indices if sizes is None else np.argsort(sizes, kind="stable")
        indices = np.sort(np.concatenate([ranked[: MAX_CHECKED_ROWS // 2], ranked[-MAX_CHECKED_ROWS // 2 :]]))
    batch, with_images = [], 0
    for index in indices.tolist():
        batch.append((index, read_row(dataset, index)))
        with_images += has_images(batch[-1][1])
        if with_images == IMAGE_ROWS_AT_A_TIME or index == indices[-1]:
            yield batch
            batch, with_images = [], 0


def shows_images(dataset: Any) -> bool:
    """Tell whether a dataset has a column for images, or an image in a chat that is checked before training."""
    if dataset is None or isinstance(dataset, str):
        return False
    if isinstance(dataset, Mapping):
        return any(map(shows_images, dataset.values()))
    if "image" in map(medium_of, column_names(dataset)):
        return True
    batches = [each_row(dataset.take(1))] if isinstance(dataset, datasets.IterableDataset) else rows_to_check(dataset)
    return any(has_images(row) or image_cells(row) for rows in batches for _, row in rows)


def unchecked_image_cells(dataset: Any) -> Iterator[Row]:
    """Yield the image cells of a dataset that `rows_to_check` covers in part, if they can be read without decoding."""
    if is_stream(dataset) or len(dataset) <= MAX_CHECKED_ROWS:
        return
    if isinstance(dataset, list):
        yield from enumerate(dataset)
    elif isinstance(dataset, datasets.Dataset):
        paths = datasets.Value("string"), datasets.List(datasets.Value("string"))
        names = [name for name, kind in dataset.features.items() if medium_of(name) == "image" and kind in paths]
        yield from enumerate(dataset.with_format(None).select_columns(names) if names else ())


def _prompt_sizes(dataset: Any) -> Any:
    """Measure each prompt roughly, without tokenizing it. Returns None for a dataset that may be slow to read."""
    if isinstance(dataset, list):
        return [len(str(row.get("input_ids", row.get("prompt")))) if isinstance(row, dict) else 0 for row in dataset]
    names = [name for name in ("input_ids", "prompt") if name in getattr(dataset, "column_names", ())]
    if not names or not isinstance(dataset, datasets.Dataset):
        return None
    sizes = np.concatenate([_sizes(chunk) for chunk in dataset.data.column(names[0]).chunks])
    # Apply any `shuffle` or `select` ourselves, since the dataset would then read its column slowly, row by row.
    selection = dataset._indices
    return sizes if selection is None else sizes[selection.column(0).to_numpy()]


def _sizes(column: pa.Array) -> np.ndarray:
    """Count the bytes of each text or chat, or the items of each other list."""
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return pc.binary_length(column).fill_null(0).to_numpy()
    if not hasattr(column.type, "value_type"):
        return np.zeros(len(column))
    if "content" in getattr(column.type.value_type, "names", ()):
        message_sizes = _sizes(pc.struct_field(pc.list_flatten(column), "content"))
        return np.bincount(pc.list_parent_indices(column).to_numpy(), message_sizes, len(column))
    return pc.list_value_length(column).fill_null(0).to_numpy()


class _Indexed(torch.utils.data.Dataset):
    """Gives each row of a dataset together with its index."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Row:
        return index, read_row(self.dataset, index)


def _own_share(rows: Iterable[Any], args: OnPolicyConfig, ranks: Ranks) -> Iterator[Any]:
    """Repeat each row `num_generations` times, and keep this process's share."""
    repeated = (row for row in rows for _ in range(args.num_generations))
    per_deal = args.episodes_per_deal
    return (row for number, row in enumerate(repeated) if number // per_deal % ranks.size == ranks.index)


def rollouts_per_epoch(num_rows: int, args: OnPolicyConfig) -> int:
    assert args.batch_size is not None
    return max(1, num_rows * args.num_generations // args.batch_size)


def _shuffled(num_rows: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(num_rows)


class _EpochOrder:
    """This process's row indices for one epoch of whole rollouts. A dataset smaller than one rollout is repeated."""

    def __init__(self, num_rows: int, args: OnPolicyConfig, seed: int | None, ranks: Ranks, shuffle: Shuffle) -> None:
        self.num_rows, self.args, self.seed, self.ranks, self.shuffle = num_rows, args, seed, ranks, shuffle
        assert args.batch_size is not None
        self.size = rollouts_per_epoch(num_rows, args) * args.batch_size
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.size // self.ranks.size

    def __iter__(self) -> Iterator[int]:
        order = np.arange(self.num_rows) if self.seed is None else self.shuffle(self.num_rows, self.seed, self.epoch)
        return map(int, _own_share(np.resize(order, self.size // self.args.num_generations), self.args, self.ranks))


class _Endless(IterableDataset):
    """This process's rows of a stream that starts again when it ends."""

    def __init__(self, dataset: Any, args: OnPolicyConfig, ranks: Ranks) -> None:
        self.dataset, self.args, self.ranks = dataset, args, ranks

    def _all_rows(self) -> Iterator[Row]:
        for epoch in itertools.count():
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            row = None
            for row in each_row(self.dataset):
                yield row
            if row is None:
                raise ValueError("train_dataset yields no rows. It must be a stream that can be read again.")

    def __iter__(self) -> Iterator[Row]:
        return _own_share(self._all_rows(), self.args, self.ranks)


class DealtRows(ABC):
    """Evaluation rows that are already batched and split between processes, so this process takes them all."""

    @abstractmethod
    def batches(self) -> Iterator[list[Row]]: ...


class _EveryRowOnce(IterableDataset):
    """This process's evaluation batches. All processes get equally many, so the last batches may be empty."""

    def __init__(self, dataset: Any, batch_size: int, ranks: Ranks) -> None:
        self.dataset, self.batch_size, self.ranks = dataset, batch_size, ranks

    def __iter__(self) -> Iterator[list[Row]]:
        if isinstance(self.dataset, DealtRows):
            batches = list(self.dataset.batches())
            yield from batches + [[]] * (int(self.ranks.max(len(batches))) - len(batches))
            return
        rows = each_row(self.dataset)
        while batch := list(itertools.islice(rows, self.batch_size * self.ranks.size)):
            yield batch[self.ranks.index :: self.ranks.size]


def training_loader(dataset: Any, args: OnPolicyConfig, ranks: Ranks, shuffle: Shuffle = _shuffled) -> DataLoader:
    """Return this process's loader of micro-batches of `(index, row)` pairs."""
    options: dict[str, Any] = {"collate_fn": list, "generator": torch.Generator()}  # spares the global generator
    if is_stream(dataset):
        return DataLoaderShard(_Endless(dataset, args, ranks), batch_size=args.per_device_train_batch_size, **options)
    seed = args.seed if args.data_seed is None else args.data_seed
    order = _EpochOrder(len(dataset), args, seed if args.train_sampling_strategy == "random" else None, ranks, shuffle)
    return DataLoaderShard(
        _Indexed(dataset),
        batch_sampler=BatchSampler(order, args.per_device_train_batch_size, drop_last=True),
        num_workers=args.dataloader_num_workers,
        persistent_workers=args.dataloader_persistent_workers,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=args.dataloader_multiprocessing_context,
        **options,
    )


class RowFeed:
    """Draws this process's rows of each rollout from the trainer's dataset, over as many epochs as the run takes.

    Attributes:
        dataset: The dataset that rows come from, or None before the first draw of a run.
    """

    def __init__(self, args: OnPolicyConfig) -> None:
        self.args = args
        self.reset(0)

    def reset(self, start: int) -> None:
        """Get ready for a run whose dataset has been in use since the update `start`."""
        self.dataset: Any = None
        self._start = start

    def start_of(self, dataset: Any, step: int) -> int:
        """Return the update since which `dataset` has been in use. For a newly assigned dataset that is `step`."""
        return self._start if self.dataset is None or self.dataset is dataset else step

    def begin(self, dataset: Any, loader: Any, step: int) -> None:
        """Take up `dataset`, whose `training_loader` is `loader`, at the update `step`."""
        self._start, self.dataset = self.start_of(dataset, step), dataset
        skipped = 0 if self.args.ignore_data_skip else max(0, step - self._start)
        # Epochs count from the start, so that a dataset which is assigned again and again is shuffled anew each time.
        self._batches = _endless_batches(loader, self._start, skipped * self.args.batches_per_rollout)

    def draw(self) -> list[Row]:
        return [row for batch in itertools.islice(self._batches, self.args.batches_per_rollout) for row in batch]


def _endless_batches(loader: Any, first_epoch: int, skipped: int) -> Iterator[list[Row]]:
    """Return an iterator over the batches of all epochs from `first_epoch` on, without the first `skipped`."""
    if is_stream(loader.dataset):
        batches = iter(loader)
        with global_random_state_kept(torch.device("cpu")):  # reading rows may draw random numbers
            next(itertools.islice(batches, skipped, skipped), None)
        return batches
    skipped_epochs, skipped = divmod(skipped, len(loader))

    def one_epoch(epoch: int) -> Iterable[list[Row]]:
        rest = skip_first_batches(loader, skipped) if skipped and epoch == first_epoch + skipped_epochs else loader
        loader.set_epoch(epoch)
        rest.set_epoch(epoch)
        return rest

    return itertools.chain.from_iterable(map(one_epoch, itertools.count(first_epoch + skipped_epochs)))


def evaluation_loader(dataset: Any, batch_size: int, ranks: Ranks) -> DataLoader:
    rows = _EveryRowOnce(dataset, batch_size, ranks)
    return DataLoader(rows, batch_size=None, collate_fn=list, generator=torch.Generator())
