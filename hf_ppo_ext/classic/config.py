"""The settings of the classic trainer, with TRL 0.11's names and defaults."""

import math
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal

from ..config import PPOConfig as MainConfig
from ..config.bounds import check_bounds
from ..config.checks import read_card_prompt
from ..config.settings import TextOrChat
from ..utils.secrets import redact

SECRET = re.compile(r"token|key|secret|password", re.IGNORECASE)
FOLDERS = ("logging_dir", "project_dir")
COUNTS = ("steps", "batch_size", "mini_batch_size", "gradient_accumulation_steps", "ppo_epochs", "compare_steps")


@dataclass
class PPOConfig:
    """The settings of `hf_ppo_ext.classic.PPOTrainer`. docs/classic.md describes them. Sizes are per process."""

    exp_name: str = Path(sys.argv[0]).stem
    seed: int = 0
    log_with: str | None = None
    task_name: str | None = None
    model_name: str = "gpt2"
    query_dataset: str = "stanfordnlp/imdb"
    reward_model: str = "sentiment-analysis:lvwerra/distilbert-imdb"
    remove_unused_columns: bool = True
    # These may hold tokens, so they are not printed.
    tracker_kwargs: dict = field(default_factory=dict, repr=False)
    accelerator_kwargs: dict = field(default_factory=dict, repr=False)
    project_kwargs: dict = field(default_factory=dict, repr=False)
    tracker_project_name: str = "trl"
    push_to_hub_if_best_kwargs: dict = field(default_factory=dict, repr=False)
    steps: int = 20_000
    learning_rate: float = 1.41e-5
    adap_kl_ctrl: bool = True
    init_kl_coef: float = 0.2
    kl_penalty: Literal["kl", "abs", "mse", "full"] = "kl"
    target: float = 6.0
    horizon: float = 10_000.0
    gamma: float = 1.0
    lam: float = 0.95
    cliprange: float = 0.2
    cliprange_value: float = 0.2
    vf_coef: float = 0.1
    batch_size: int = 128
    forward_batch_size: int | None = None
    mini_batch_size: int = None  # type: ignore[assignment]
    gradient_accumulation_steps: int = 1
    world_size: int | None = None
    ppo_epochs: int = 4
    max_grad_norm: float | None = None
    optimize_cuda_cache: bool | None = None
    optimize_device_cache: bool = False
    early_stopping: bool = False
    target_kl: float = 1.0
    compare_steps: int = 1
    ratio_threshold: float = 10.0
    use_score_scaling: bool = False
    use_score_norm: bool = False
    score_clip: float | None = None
    whiten_rewards: bool = False
    gradient_checkpointing: bool = False
    is_encoder_decoder: bool | None = None
    is_peft_model: bool | None = None
    backward_batch_size: int | None = None
    global_backward_batch_size: int | None = None
    global_batch_size: int | None = None
    dataset_num_proc: int | None = None
    model_card_prompt: TextOrChat | None = None

    def __post_init__(self) -> None:
        if self.forward_batch_size is not None:
            self.mini_batch_size = self.forward_batch_size
        if self.mini_batch_size is None:  # TRL 0.11's default of 128 if it divides the batch, or else the older 1
            fits = isinstance(self.batch_size, Integral) and not self.batch_size % (
                128 * (self.gradient_accumulation_steps or 1)
            )
            self.mini_batch_size = 128 if fits else 1
        # Old scripts pass these folders to `Accelerator`, which now takes them only in its project configuration.
        folders = {name: self.accelerator_kwargs[name] for name in FOLDERS if name in self.accelerator_kwargs}
        self.accelerator_kwargs = {
            name: value for name, value in self.accelerator_kwargs.items() if name not in FOLDERS
        }
        self.project_kwargs = folders | self.project_kwargs
        self.optimize_device_cache |= bool(self.optimize_cuda_cache)
        self.model_card_prompt = read_card_prompt(self.model_card_prompt)
        self._check()
        derive(self, backward_batch_size=self.mini_batch_size * self.gradient_accumulation_steps)
        self.total_ppo_epochs = math.ceil(self.steps / self.batch_size)

    def _check(self) -> None:
        check_bounds(vars(self), MainConfig)
        for name in COUNTS:
            if not isinstance(value := getattr(self, name), Integral) or value < 1:
                raise ValueError(f"{name} must be an integer of at least 1, but is {value!r}.")
        positive = ["ratio_threshold", *(["target", "horizon"] if self.adap_kl_ctrl else [])]
        for name in positive + ([] if self.max_grad_norm is None else ["max_grad_norm"]):
            if not isinstance(value := getattr(self, name), Real) or value <= 0:
                raise ValueError(f"{name} must be above 0, but is {value!r}.")
        if not self.init_kl_coef >= 0:
            raise ValueError(f"init_kl_coef must be 0 or more, but is {self.init_kl_coef!r}.")
        if self.kl_penalty not in ("kl", "abs", "mse", "full"):
            raise ValueError(f"kl_penalty must be kl, abs, mse or full, but is {self.kl_penalty!r}.")
        if self.batch_size % (self.mini_batch_size * self.gradient_accumulation_steps):
            raise ValueError(
                f"batch_size={self.batch_size} must be a multiple of mini_batch_size={self.mini_batch_size} × "
                f"gradient_accumulation_steps={self.gradient_accumulation_steps}. Change one of them."
            )
        if self.use_score_norm and not self.use_score_scaling:
            raise ValueError("use_score_norm acts only with use_score_scaling=True. Set both, or neither.")
        if self.push_to_hub_if_best_kwargs and "repo_id" not in self.push_to_hub_if_best_kwargs:
            raise ValueError("push_to_hub_if_best_kwargs names no repo. Add a `repo_id` to it.")

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as plain values, with `/` in the keys of nested ones, and without tokens or API keys."""
        return dict(_flatten(vars(self)))


def derive(config: PPOConfig, **values: Any) -> None:
    """Fill in fields that follow from others, and warn if the user had set one to a different value."""
    for name, value in values.items():
        if (given := getattr(config, name)) not in (None, value):
            warnings.warn(f"{name}={given} is replaced by the derived value {value}. Leave it out.", stacklevel=1)
        setattr(config, name, value)


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if prefix and SECRET.search(str(name)):
            continue
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return ", ".join(str(_plain(item)) for item in value)
    if value is None or isinstance(value, str | int | float):
        return redact(value)
    return str(value) if isinstance(value, Path | Real) else type(value).__name__  # a repr may show a token
