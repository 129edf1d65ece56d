"""`GRPOConfig`'s fields and defaults, on top of the `verifiable` recipe."""

import copy
import math
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any, ClassVar, Literal, Self

import trl

from ..config import settings as config
from ..config.advice import WHY_REMOVED
from ..config.bounds import CLIP, COUNT, NOT_NEGATIVE, POSITIVE, Bounds, Fixed, one_of, setting
from ..config.recipes import load_recipe

# GRPO's name, and ours. Setting either sets both.
SAME = {
    "max_completion_length": "response_length",
    "beta": "kl_loss_coef",
    "num_iterations": "num_ppo_epochs",
    "epsilon": "cliprange",
    "epsilon_high": "cliprange_high",
    "delta": "dual_clip",
}
PARTNERS = SAME | {ours: theirs for theirs, ours in SAME.items()}
LOSS_AGGREGATIONS = {"dapo": "token-mean", "bnpo": "token-mean", "dr_grpo": "token-mean", "grpo": "sequence-mean"}
# Values besides the default that ask for what we do anyway
ALREADY_SO = {"disable_dropout": True, "cast_lm_head_to_fp32": True, "vllm_importance_sampling_mode": "token_truncate"}
ALREADY_SO |= {"scale_rewards": True}  # another way to write the default
DERIVED = {*SAME.values(), "loss_aggregation", "num_mini_batches"}
STEP_COUNTS = (
    "max_steps",
    "logging_steps",
    "save_steps",
    "eval_steps",
    "warmup_steps",
    "generate_completions_steps",
    "eval_delay",
)

_THEIRS = {each.name: each for each in fields(trl.GRPOConfig)}
_OURS = {each.name: each for each in fields(config.PPOConfig)}


def _redeclared(source: Any, default: Any, **options: Any) -> tuple:
    return source.name, source.type, field(default=default, metadata=source.metadata, **options)


# The fields that both configs have keep our help texts. Their defaults are GRPO's, and else the recipe's.
_DEFAULTS = load_recipe("verifiable") | {"stop_token": "eos"}
_DEFAULTS |= {
    name: _THEIRS[name].default
    for name, ours in _OURS.items()
    if name in _THEIRS and ours.init and _DEFAULTS.get(name, ours.default) != _THEIRS[name].default
}
_WithDefaults: Any = make_dataclass(
    "_WithDefaults",
    [
        *(_redeclared(_OURS[name], value) for name, value in _DEFAULTS.items() if name not in DERIVED),
        *(_redeclared(_OURS[name], _OURS[name].default, init=False) for name in sorted(DERIVED)),
        *(
            (name, _THEIRS[name].type, setting(_THEIRS[name].default, f"Only the default is accepted: it {reason}."))
            for name, reason in WHY_REMOVED.items()
            if name in _THEIRS
        ),
    ],
    bases=(config.PPOConfig,),
)


@dataclass
class PPOConfig(_WithDefaults):
    """The settings of `hf_ppo_ext.from_grpo.PPOTrainer`: those of `GRPOConfig`, and the critic's from our own."""

    accepts_idle_engine_settings: ClassVar[bool] = True  # as in GRPO, where they apply only to their engine

    max_completion_length: int = setting(512, "The most tokens in a response.", COUNT)
    beta: float = setting(0.0, "The weight of KL as a term of the loss.", NOT_NEGATIVE)
    num_iterations: int = setting(1, "Passes over each rollout.", COUNT)
    epsilon: float = setting(0.2, "The probability ratio is clipped to 1 ± this.", CLIP)
    epsilon_high: float | None = setting(None, "A separate upper clip range.", CLIP)
    delta: float | None = setting(
        None, "The cap on the ratio where the advantage is negative.", Bounds("above 1", lambda x: x > 1)
    )
    loss_type: Literal["dapo", "bnpo", "dr_grpo", "grpo"] = setting(
        "dapo",
        "With `grpo` every episode weighs the same, and with the others every token.",
        one_of(*LOSS_AGGREGATIONS),
    )
    generation_batch_size: int | None = setting(
        None, "The episodes in a rollout, over all processes.", COUNT, fixed=Fixed.WITH_TRAINER
    )
    steps_per_generation: int | None = setting(
        None, "The same, in batches of each process.", COUNT, fixed=Fixed.WITH_TRAINER
    )
    shuffle_dataset: bool | None = setting(True, "Whether to shuffle the prompts.", fixed=Fixed.WITH_TRAINER)
    log_completions: bool = setting(False, "Show sampled completions with each log line.", fixed=Fixed.WITH_TRAINER)
    trust_remote_code: bool = setting(False, "Run the code in the models' repos.", fixed=Fixed.WITH_TRAINER)
    use_transformers_paged: bool = setting(
        False, "An older name of `use_transformers_continuous_batching`.", fixed=Fixed.WITH_TRAINER
    )
    vllm_importance_sampling_clip_max: float | None = setting(
        3.0, "With an engine, the cap on a token's weight.", POSITIVE
    )
    vllm_importance_sampling_cap: float | None = setting(None, "An older name of that.", POSITIVE)
    rollout_minibatches: int | None = setting(
        None, "Derived: set in the trainer's copy, whose steps count rollouts.", fixed=Fixed.WITH_TRAINER
    )

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if taken := sorted(DERIVED & kwargs.keys()):
            theirs = PARTNERS.get(taken[0], "loss_type" if taken[0] == "loss_aggregation" else "steps_per_generation")
            raise TypeError(f"This config has GRPO's names, so write `{theirs}` for `{taken[0]}`.")
        return super().__new__(cls, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in PARTNERS:
            super().__setattr__(PARTNERS[name], value)
        if name == "loss_type":
            one_of(*LOSS_AGGREGATIONS).check(name, value)
            super().__setattr__("loss_aggregation", LOSS_AGGREGATIONS[value])

    def __post_init__(self) -> None:
        self._refuse_what_has_no_meaning()
        self.num_mini_batches = self.rollout_minibatches or 1
        if self.gradient_checkpointing is None and getattr(self, "activation_checkpointing", None) is None:
            setattr(
                self,
                "activation_checkpointing" if "activation_checkpointing" in _OURS else "gradient_checkpointing",
                True,
            )
        self.use_transformers_continuous_batching: bool = (
            self.use_transformers_continuous_batching or self.use_transformers_paged
        )
        if self.shuffle_dataset is False:
            self.train_sampling_strategy = "sequential"
        if self.stop_token_id is not None and self.stop_token == "eos":
            self.stop_token: str | None = None
        if self.generate_completions_strategy is None and self.generate_completions_steps is None:
            self.generate_completions_strategy: Any = "steps" if self.log_completions else "no"
        super().__post_init__()
        if self.trust_remote_code:
            self.model_init_kwargs: Any = {"trust_remote_code": True, **(self.model_init_kwargs or {})}
        self._batches_per_rollout()

    def _refuse_what_has_no_meaning(self) -> None:
        for name, reason in WHY_REMOVED.items():
            if name in _THEIRS and (value := getattr(self, name)) not in (
                _THEIRS[name].default,
                ALREADY_SO.get(name, ...),
            ):
                raise ValueError(f"Remove {name}={value!r}, which {reason}.")

    def _batches_per_rollout(self) -> int:
        """Return how many batches of each process make a rollout."""
        batches, size = self.steps_per_generation, self.generation_batch_size
        per_batch = self.per_device_train_batch_size * self.world_size
        if size is not None and (size % per_batch or batches not in (None, size // per_batch)):
            raise ValueError(
                f"generation_batch_size={size} must be steps_per_generation × per_device_train_batch_size × processes. "
                "Set only one of the first two."
            )
        batches = size // per_batch if size else batches or self.gradient_accumulation_steps
        if batches % self.gradient_accumulation_steps:
            raise ValueError(
                f"An optimizer step cannot span rollouts. Make steps_per_generation, now {batches}, a multiple of "
                "gradient_accumulation_steps."
            )
        return batches

    def batch_sizes(self) -> dict[str, int]:
        """Return the derived batch sizes, for a rollout of `steps_per_generation` batches."""
        return config.PPOConfig.batch_sizes(self.by_rollout())

    @property
    def applied_weight_cap(self) -> float | None:
        """The cap on importance weights that applies, or None if the loss has no such weights."""
        theirs = self.vllm_importance_sampling_cap or self.vllm_importance_sampling_clip_max or math.inf
        return super().applied_weight_cap and (self.importance_weight_cap or theirs)

    def by_rollout(self) -> Self:
        """Return a config that counts rollouts, where GRPO's counts optimizer steps: this one, if they are equal."""
        minibatches = self._batches_per_rollout() // self.gradient_accumulation_steps
        if (steps := minibatches * self.num_iterations) == 1 or self.rollout_minibatches:
            return self
        converted = copy.copy(self)
        converted.rollout_minibatches = converted.num_mini_batches = minibatches
        converted.gradient_accumulation_steps *= minibatches
        for name in STEP_COUNTS:
            if (getattr(self, name) or 0) >= 1:  # and not a ratio
                setattr(converted, name, math.ceil(getattr(self, name) / steps))
        if (
            1 <= (self.eval_steps or 0) <= self.save_steps and not self.save_steps % self.eval_steps
        ):  # keep them in step
            converted.save_steps = converted.eval_steps * (self.save_steps // self.eval_steps)
        converted.lr_scheduler_kwargs = self.lr_scheduler_kwargs and {
            name: math.ceil(value / steps) if name.endswith("_steps") and value else value
            for name, value in self.lr_scheduler_kwargs.items()
        }
        return converted

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON values, under both names."""
        return super().to_dict() | {name: getattr(self, name) for name in sorted(DERIVED)}
