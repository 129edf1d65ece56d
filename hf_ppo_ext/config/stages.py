"""The settings of each stage of an update, as small frozen records.

They are read from the config for each update, so a callback's change takes effect. The config explains each field.
"""

from dataclasses import dataclass, fields
from typing import Any, Self


@dataclass(frozen=True)
class StageSettings:
    @classmethod
    def of(cls, config: Any) -> Self:
        return cls(*(getattr(config, each.name) for each in fields(cls)))


@dataclass(frozen=True)
class RolloutSettings(StageSettings):
    response_length: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float | None
    stop_token: str | None
    stop_token_id: int | list[int] | None
    stop_strings: list[str] | None
    mask_truncated_completions: bool
    importance_weight_cap: float | None
    max_tool_calling_iterations: int | None
    tool_timeout: float
    tools_in_threads: bool
    max_turns: int | None
    max_turn_length: int | None
    gamma: float


@dataclass(frozen=True)
class RewardSettings(StageSettings):
    reward_weights: list[float] | None
    missing_eos_penalty: float | None
    response_length: int
    stop_token: str | None


@dataclass(frozen=True)
class ReturnSettings(StageSettings):
    """The settings that turn scores into the returns that the critic learns."""

    temperature: float
    gamma: float
    normalize_scores: bool
    score_clip: float | None
    whiten_rewards: bool
    kl_coef: float
    kl_loss_coef: float
    kl_estimator: str
    kl_target: float | None
    kl_horizon: int


@dataclass(frozen=True)
class UpdateSettings(ReturnSettings):
    seed: int
    num_ppo_epochs: int
    extra_value_epochs: int
    value_warmup_steps: int
    num_mini_batches: int
    per_device_train_batch_size: int
    max_approx_kl: float | None
    loss_aggregation: str
    cliprange: float
    clip_high: float
    applied_weight_cap: float | None
    vf_coef: float
    entropy_coef: float
