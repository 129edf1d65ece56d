"""Resuming with settings that differ from the checkpoint's: which changes are refused, and how the others apply."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from ..config import PPOConfig
from .folders import SETTINGS_FILE
from .records import NEW_RUN_ADVICE

OPTIMIZER_SETTINGS = (
    *("learning_rate", "value_learning_rate", "weight_decay"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "optim_args"),
)
SCHEDULE_SETTINGS = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "num_total_batches")
# Settings that affect the state in a checkpoint. All others are read again in every update.
STORED_SETTINGS = (*OPTIMIZER_SETTINGS, *SCHEDULE_SETTINGS, "kl_coef", "kl_target")
# The keys of a parameter group that are settings. Its other keys may be state, which has to stay as it was saved.
GROUP_SETTINGS = (
    *("initial_lr", "max_lr", "min_lr", "warmup_steps"),
    *("weight_decay", "betas", "eps", "momentum", "dampening", "nesterov", "alpha"),
)
STATEFUL_SCHEDULES = {"reduce_lr_on_plateau", "greedy"}


def settings_text(args: PPOConfig) -> str:
    return json.dumps(args.to_dict(), indent=2, default=str) + "\n"


class SettingChanges:
    """The differences between `args` and the settings of the checkpoint in `folder`."""

    def __init__(self, folder: Path, args: PPOConfig) -> None:
        self.folder = folder
        self.old, self.new = json.loads((folder / SETTINGS_FILE).read_bytes()), json.loads(settings_text(args))

    def changed(self, *names: str) -> list[str]:
        """Return a text such as `lr=0.1 (now 0.2)` for each of the named settings that has changed."""
        old, new = self.old, self.new
        return [f"{name}={old[name]!r} (now {new[name]!r})" for name in names if old[name] != new[name]]

    def refuse_incompatible(self, old_class: str | None, new_class: str | None) -> None:
        """Raise if the saved optimizer or scheduler state does not fit the new settings.

        `old_class` and `new_class` name the optimizer that the user passed to each run, or are None.
        """
        old, new, problems = self.old, self.new, []
        if old_class != new_class:
            problems.append(f"the optimizer {old_class or old['optim']} (now {new_class or new['optim']})")
        elif new_class is None and old["optim"].removesuffix("_fused") != new["optim"].removesuffix("_fused"):
            problems += self.changed("optim")
        if (old["value_learning_rate"] is None) != (new["value_learning_rate"] is None):  # the parameter groups differ
            problems += self.changed("value_learning_rate")
        if old.setdefault("freeze_value_attention", False) != new["freeze_value_attention"]:
            problems += self.changed("freeze_value_attention")
        if STATEFUL_SCHEDULES & {old["lr_scheduler_type"], new["lr_scheduler_type"]}:
            problems += self.changed("lr_scheduler_type", "lr_scheduler_kwargs")
        if problems:
            raise ValueError(
                f"{self.folder} was saved with {', '.join(problems)}, and its optimizer's state fits nothing else. "
                f"Restore that. {NEW_RUN_ADVICE}"
            )

    def run_state(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Return the saved run state, without its KL coefficient if changed settings override that."""
        is_overridden = self.changed("kl_coef") or (self.changed("kl_target") and self.new["kl_target"] is None)
        return {**saved, "kl_transform": None} if is_overridden else saved

    @contextmanager
    def keeping_settings(self, optimizer: Any, scheduler: Any) -> Iterator[None]:
        """Let the block load the optimizer and the scheduler, then restore this run's settings and warn of changes."""
        extras = f"{self.old['optim_args'] or ''},{self.new['optim_args'] or ''}".split(",")
        keys = {*GROUP_SETTINGS, *(extra.partition("=")[0].strip() for extra in extras)}
        wanted_groups = [dict(group) for group in optimizer.param_groups]
        yield
        in_groups = {}
        for group, wanted in zip(optimizer.param_groups, wanted_groups, strict=True):
            cycled = {"betas", "momentum"} if "max_momentum" in group else set()  # cyclic schedules set these
            group.setdefault("initial_lr", self._saved_initial_rate(wanted["initial_lr"]))  # absent in format 1
            if group["initial_lr"] != wanted["initial_lr"]:
                group["lr"] = wanted["initial_lr"] * (group["lr"] / group["initial_lr"] if group["initial_lr"] else 1)
            for key in (keys - cycled) & wanted.keys():
                if group.get(key) != wanted[key]:
                    in_groups[key] = f"{key}={group.get(key)!r} (now {wanted[key]!r})"
                    group[key] = wanted[key]
        _sync_scheduler(scheduler, optimizer.param_groups)
        changes = self.changed(*STORED_SETTINGS)
        if not self.changed(*OPTIMIZER_SETTINGS):  # the user's own optimizer may have changed without `args`
            changes += in_groups.values()
        if changes:
            warnings.warn(f"{self.folder} was saved with {', '.join(changes)}. The new values hold.", stacklevel=1)

    def _saved_initial_rate(self, rate_now: float) -> float:
        old, new = self.old["learning_rate"], self.new["learning_rate"]
        return rate_now * (old / new) if new else old


def _sync_scheduler(scheduler: Any, groups: list[dict[str, Any]]) -> None:
    """Update a loaded scheduler to continue from the learning rates of the parameter `groups`."""
    if hasattr(scheduler, "base_lrs"):
        scheduler.base_lrs = [group["initial_lr"] for group in groups]
    for part in getattr(scheduler, "_schedulers", ()):  # the parts of a sequential or chained scheduler
        part.base_lrs = [group["initial_lr"] for group in groups]
    if isinstance(scheduler, LambdaLR):  # the saved rate came from the old schedule, so compute it again
        for group, shape in zip(groups, scheduler.lr_lambdas, strict=True):
            group["lr"] = group["initial_lr"] * shape(scheduler.last_epoch)
    scheduler._last_lr = [group["lr"] for group in groups]
