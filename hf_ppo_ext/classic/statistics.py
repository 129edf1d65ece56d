"""What `step` returns, and what `log_stats` sends to trackers."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from ..distributed.ranks import Ranks
from .config import PPOConfig


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Average the entries that `mask` keeps. If it keeps none, return a 0 that still has a gradient."""
    return torch.where(mask.bool(), values, 0).sum() / mask.sum().clamp(min=1)


def masked_variance(values: Tensor, mask: Tensor) -> Tensor:
    """Return the unbiased variance of the entries that `mask` keeps, or 0 for fewer than two."""
    return masked_mean((values - masked_mean(values, mask)).square(), mask) * mask.sum() / (mask.sum() - 1).clamp(min=1)


def deviation(values: Tensor) -> Tensor:
    return values.std() if len(values) > 1 else values.new_tensor(math.nan)


def over_minibatches(minibatches: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    """Average the statistics that are one number, and join the others into flat tensors."""
    merged = {}
    for name in minibatches[0]:
        parts = [torch.as_tensor(stats[name]).detach().float() for stats in minibatches]
        joined = torch.cat([part.flatten() for part in parts])
        merged[name] = joined.mean() if parts[0].shape in ((), (1,)) else joined
    return merged


def of_step(kl_coef: float, data: Mapping[str, Any]) -> dict[str, Any]:
    mask, scores = data["masks"], data["scores"]
    kls = (data["kls"] * mask).sum(dim=1)
    if kls.mean() < -1:
        warnings.warn(
            f"The KL is {kls.mean():.2f}, so the responses hardly come from the plain policy. "
            "Sample with do_sample=True, top_k=0, top_p=1.0 and no min_length.",
            stacklevel=1,
        )
    stats = {f"ppo/{name}": value for name, value in data["train_stats"].items()} | {
        "objective/kl": kls.mean(),
        "objective/kl_dist": kls,
        "objective/logprobs": data["logprobs"],
        "objective/ref_logprobs": data["ref_logprobs"],
        "objective/kl_coef": kl_coef,
        "objective/entropy": -(data["logprobs"] * mask).sum(dim=1).mean(),
        "ppo/mean_non_score_reward": masked_mean(data["non_score_reward"], mask),
        "ppo/mean_scores": scores.mean(),
        "ppo/std_scores": deviation(scores),
    }
    if {"ppo/val/error", "ppo/returns/var"} <= stats.keys():  # a subclass's loss may report less
        stats["ppo/val/var_explained"] = 1 - stats["ppo/val/error"] / stats["ppo/returns/var"]
    for part in ("queries", "responses"):
        lengths = torch.tensor([float(len(row)) for row in data[part]])
        stats[f"tokens/{part}_len_mean"], stats[f"tokens/{part}_len_std"] = lengths.mean(), deviation(lengths)
        stats[f"tokens/{part}_dist"] = lengths
    return stats


def over_processes(stats: Mapping[str, Any], ranks: Ranks) -> dict[str, Any]:
    """Turn numbers into floats, averaged over the processes, and other tensors into this process's arrays."""
    arrays = {name: value.float().cpu().numpy() for name, value in stats.items() if getattr(value, "ndim", 0)}
    names = [name for name in stats if name not in arrays]
    means = ranks.sum(torch.tensor([float(stats[name]) for name in names])) / ranks.size
    return dict(zip(names, means.tolist(), strict=True)) | arrays


def open_trackers(accelerator: Accelerator, config: PPOConfig) -> None:
    if config.log_with and not accelerator.log_with:  # accelerate passes over a missing tracker in silence
        raise ImportError(f"log_with={config.log_with!r} is not installed. Install it, or choose another tracker.")
    settings = config.to_dict()
    if config.log_with == "wandb":  # where existing dashboards look for them
        settings = {"trl_ppo_trainer_config": settings}
    accelerator.init_trackers(config.tracker_project_name, settings, config.tracker_kwargs)


def log(
    accelerator: Accelerator, stats: Mapping[str, Any], columns: Mapping[str, Any], rewards: Tensor, step: int
) -> None:
    """Send the numbers to every tracker, and to W&B also the arrays and a table of `columns`."""
    rewards = torch.tensor(gather_object(rewards.tolist()))
    columns = {name: gather_object(list(column)) for name, column in columns.items()}
    stats = {**stats, "env/reward_mean": rewards.mean().item(), "env/reward_std": deviation(rewards).item()}
    stats |= {name: value.item() for name, value in stats.items() if getattr(value, "ndim", None) == 0}
    for tracker in accelerator.trackers if accelerator.is_main_process else ():
        if tracker.name != "wandb":
            tracker.log({name: value for name, value in stats.items() if np.isscalar(value)}, step=step)
            continue
        import wandb

        rows = [list(row) for row in zip(*columns.values(), rewards.tolist(), strict=True)]
        table = {"game_log": wandb.Table(columns=[*columns, "reward"], data=rows)} if columns else {}
        tracker.log({**stats, **table, "env/reward_dist": rewards.numpy()})
