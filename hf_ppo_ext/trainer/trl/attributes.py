"""The attributes of TRL 1.12's trainer that scripts read or assign."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from peft import PeftModel
from torch.utils.data import DataLoader
from transformers.integrations import TensorBoardCallback

from ...data.datasets import count_rows
from ...run.build import Run
from ...run.rollouts import Rollouts
from ...types import Row
from .loaders import EvalLoaderRows, LoaderFeed, collate_prompts, pooled_rows, rollout_loader


def trl_attributes(run: Run) -> dict[str, Any]:
    """Return the plain attributes that TRL's constructor sets, by name."""
    args, policy, reward_models = run.args, run.networks.policy, run.rollouts.scorer.models
    reference = None if isinstance(policy, PeftModel) and run.owns_reference else run.reference
    return {
        **dict.fromkeys(("policy_model", "policy"), policy),
        "value_model": run.networks.value_model,
        **dict.fromkeys(("ref_model", "ref_policy"), reference),
        "reward_model": reward_models[0].model if reward_models else None,
        "is_peft_model": isinstance(policy, PeftModel),
        "stop_token_id": run.rollouts.encoder.tokenizer.eos_token_id
        if args.stop_token == "eos"
        else args.stop_token_id,
        "train_dataset_len": count_rows(run.train_dataset),
        "local_dataloader_batch_size": args.local_batch_size,
        "model_adapter_name": args.model_adapter_name,
        "ref_adapter_name": args.ref_adapter_name,
        "sample_generations_freq": max(1, (args.num_total_batches or 0) // max(1, args.num_sample_generations)),
    }


def use_logging_dir(callbacks: Iterable[Any], folder: str | None) -> None:
    """Point TensorBoard at `logging_dir`, which transformers 5 no longer reads."""
    for callback in callbacks:
        if folder is not None and isinstance(callback, TensorBoardCallback):
            callback.logging_dir = os.path.expanduser(folder)


class TRLAttributes:
    """The dataloaders of TRL's trainer, which a script may read or assign, and the patches for a custom `train()`.

    Attributes:
        patches: Closing it undoes what was changed for a subclass's own `train()`.
    """

    def __init__(self, rollouts: Rollouts) -> None:
        self.rollouts, self.args, self.ranks = rollouts, rollouts.args, rollouts.backend.ranks
        self.patches = ExitStack()
        self.assigned_loader: Iterable[Any] | None = None
        self.assigned_eval_loader: Iterable[Any] | None = None
        self._built: tuple[Any, DataLoader | None] = (None, None)  # a dataset, and its loader
        self.begin_run(0)
        if self.args.data_seed is None:  # or `accelerator.prepare` would shard a different shuffle on each process
            rollouts.backend.accelerator.dataloader_config.data_seed = self.args.seed

    def begin_run(self, step: int) -> None:
        self._feed: LoaderFeed | None = None
        self._first_step = step
        self.patches.close()

    def training_loader(self, dataset: Any) -> Any:
        if self.assigned_loader is not None or dataset is None:
            return self.assigned_loader
        if self._built[0] is not dataset:
            self._built = dataset, rollout_loader(dataset, self.rollouts.encoder, self.args, self.ranks)
        return self._built[1]

    def assign_training_loader(self, loader: Iterable[Any] | None) -> None:
        self.assigned_loader = None if loader is self._built[1] else loader

    def evaluation_loader(self, dataset: Any) -> Any:
        if self.assigned_eval_loader is not None or dataset is None:
            return self.assigned_eval_loader
        if isinstance(dataset, dict):
            raise AttributeError("A dict of eval sets has no one eval_dataloader. Build a DataLoader for each.")
        collate = partial(collate_prompts, self.rollouts.encoder, "eval_dataset")
        loader = DataLoader(dataset, self.args.per_device_eval_batch_size, collate_fn=collate)
        return self.rollouts.backend.accelerator.prepare(loader)

    def draw(self, loader: Iterable[Any], step: int) -> list[Row]:
        """Return the rows for the update after `step`, from a loader that the user assigned."""
        if self._feed is None or self._feed.loader is not loader:
            is_resumed = step == self._first_step and not self.args.ignore_data_skip
            self._feed = LoaderFeed(loader, self.args, self.ranks, step if is_resumed else 0)
        return self._feed.draw()

    def eval_rows(self, dataset: Any) -> Any:
        """Return this process's rows of the assigned eval loader, or `dataset` if none is assigned."""
        loader = self.assigned_eval_loader
        return dataset if loader is None else EvalLoaderRows(loader, self.args.device)

    def pooled_training_rows(self, dataset: Any, count: int) -> Any:
        """Return `count` rows from the assigned loaders of all processes, or `dataset` if none is assigned."""
        loader = self.assigned_loader
        return dataset if loader is None else pooled_rows(loader, "trainer.dataloader", count, self.args, self.ranks)

    def pooled_eval_rows(self, dataset: Any) -> Any:
        """Return all rows of the assigned eval loaders of all processes, or `dataset` if none is assigned."""
        if self.assigned_eval_loader is None:
            return dataset
        return pooled_rows(self.assigned_eval_loader, "trainer.eval_dataloader", None, self.args, self.ranks)
