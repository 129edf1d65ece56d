"""What the classic trainer sends to the trackers of `log_with`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from ..reporting.tables import as_json_value, of_one_type
from ..utils.secrets import redact
from .config import PPOConfig
from .objective import deviation


def open_trackers(accelerator: Accelerator, config: PPOConfig) -> None:
    asked = config.log_with if isinstance(config.log_with, list | tuple) else [config.log_with]
    if config.log_with and len(accelerator.log_with) < len(asked):  # accelerate silently skips missing ones
        raise ImportError(f"A tracker of log_with={config.log_with!r} is not installed. Install it, or choose another.")
    settings = config.to_dict()
    if config.log_with == "wandb":  # TRL stored the settings under this key, and existing dashboards read it
        settings = {"trl_ppo_trainer_config": settings}
    accelerator.init_trackers(config.tracker_project_name, settings, config.tracker_kwargs)


def log(accelerator: Accelerator, stats: Mapping, batch: Any, rewards: Tensor, names: Iterable[str], step: int) -> None:
    """Send the numbers to every tracker, and to W&B also the arrays and a table of the batch's named columns."""
    names = list(names) if "wandb" in map(str, accelerator.log_with) else []
    if missing := [name for name in names if name not in batch]:
        raise ValueError(f"The batch has no {missing} to log. Add them, or change columns_to_log.")
    rewards = torch.tensor(gather_object(rewards.tolist()))
    columns = [of_one_type(redact(as_json_value(gather_object(list(batch[name]))))) for name in names]
    stats = {**stats, "env/reward_mean": rewards.mean(), "env/reward_std": deviation(rewards)}
    stats |= {name: value.item() for name, value in stats.items() if getattr(value, "ndim", None) == 0}
    for tracker in accelerator.trackers if accelerator.is_main_process else ():
        if tracker.name == "wandb":
            import wandb

            table = wandb.Table([*names, "reward"], list(map(list, zip(*columns, rewards.tolist(), strict=True))))
            tracker.log({**stats, "game_log": table, "env/reward_dist": rewards.numpy()})
        else:
            tracker.log({name: value for name, value in stats.items() if np.isscalar(value)}, step=step)
