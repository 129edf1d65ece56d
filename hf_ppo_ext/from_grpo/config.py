"""`GRPOConfig`'s fields and defaults, on top of our own config."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any, ClassVar, Literal, Self

import trl

from ..config import settings as config
from ..config.advice import WHY_REMOVED
from ..config.bounds import CLIP, COUNT, DICT, NOT_NEGATIVE, POSITIVE, Bounds, Fixed, one_of, setting
from .generation import read_generation_kwargs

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
# Our fields that are no keywords here, and GRPO's field from which each follows
DERIVED = {ours: theirs for theirs, ours in SAME.items()}
DERIVED |= {"loss_aggregation": "loss_type", "num_mini_batches": "steps_per_generation"}
DERIVED |= {"whiten_advantages": "scale_rewards"}
# Keywords that the main config refuses, and that act here
HONOURED = ("scale_rewards", "use_bias_correction_kl", "generation_kwargs", "log_unique_prompts")
# Values besides the default that ask for what we do anyway
ALREADY_SO = {"disable_dropout": True, "cast_lm_head_to_fp32": True, "vllm_importance_sampling_mode": "token_truncate"}
ALREADY_SO |= {"log_multimodal": False, "pad_to_multiple_of": None}
CISPO_CAP = 5.0  # trl's `epsilon_high` under CISPO, if none is given

_THEIRS = {each.name: each for each in fields(trl.GRPOConfig)}
_OURS = {each.name: each for each in fields(config.PPOConfig)}
_REFUSED = {name: reason for name, reason in WHY_REMOVED.items() if name in _THEIRS and name not in HONOURED}


class _FilledIn(int):
    """A size that the config has computed, and computes again if the settings behind it change."""


def _redeclared(source: Any, default: Any, **options: Any) -> tuple:
    return source.name, source.type, field(default=default, metadata=source.metadata, **options)


# The fields that both configs have keep our help texts, and get GRPO's defaults.
_DEFAULTS = {"kl_coef": 0.0, "stop_token": "eos", "save_value_model": True, "num_sample_generations": 0}
_DEFAULTS |= {
    name: _THEIRS[name].default
    for name, ours in _OURS.items()
    if name in _THEIRS and ours.init and ours.default != _THEIRS[name].default
}
_WithDefaults: Any = make_dataclass(
    "_WithDefaults",
    [
        *(_redeclared(_OURS[name], value) for name, value in _DEFAULTS.items()),
        *(_redeclared(_OURS[name], _OURS[name].default, init=False) for name in DERIVED),
        *(
            (name, _THEIRS[name].type, setting(_THEIRS[name].default, f"Only the default is accepted: it {reason}."))
            for name, reason in _REFUSED.items()
        ),
    ],
    bases=(config.PPOConfig,),
)


@dataclass
class PPOConfig(_WithDefaults):
    """The settings of `hf_ppo_ext.from_grpo.PPOTrainer`: those of `GRPOConfig`, and the critic's from our own.

    As in GRPO, every `*_steps` counts optimizer steps.
    """

    _VALID_DICT_FIELDS = (*config.PPOConfig._VALID_DICT_FIELDS, "generation_kwargs")

    accepts_idle_engine_settings: ClassVar[bool] = True  # as in GRPO, where they apply only to their engine

    max_completion_length: int = setting(512, "The most tokens in a response.", COUNT)
    generation_kwargs: dict | str | None = setting(None, "Keywords of `generate`, which win over the fields.", DICT)
    beta: float = setting(0.0, "The weight of KL as a term of the loss.", NOT_NEGATIVE)
    use_bias_correction_kl: bool = setting(
        _THEIRS["use_bias_correction_kl"].default, "Multiply each token's KL by its probability ratio."
    )
    num_iterations: int = setting(1, "Passes over each rollout.", COUNT, fixed=Fixed.DURING_RUN)
    epsilon: float = setting(0.2, "The probability ratio is clipped to 1 ± this.", CLIP)
    epsilon_high: float | None = setting(None, "A separate upper clip range, or under `cispo` the cap itself.", CLIP)
    delta: float | None = setting(
        None, "The cap on the ratio where the advantage is negative.", Bounds("above 1", lambda x: x > 1)
    )
    loss_type: Literal["dapo", "bnpo", "dr_grpo", "grpo", "cispo"] = setting(
        "dapo",
        "What the sum of the tokens' losses is divided by. `cispo` also replaces the clipped loss.",
        one_of("dapo", "bnpo", "dr_grpo", "grpo", "cispo"),
    )
    scale_rewards: str = setting(
        "group",
        "`group` and `batch` divide the advantages by their running size, and `none` keeps the reward's scale.",
        one_of("group", "batch", "none"),
    )
    generation_batch_size: int | None = setting(
        None, "The episodes in a rollout, over all processes.", COUNT, fixed=Fixed.WITH_TRAINER
    )
    steps_per_generation: int | None = setting(
        None, "The same, in batches of each process.", COUNT, fixed=Fixed.WITH_TRAINER
    )
    shuffle_dataset: bool | None = setting(True, "Whether to shuffle the prompts.", fixed=Fixed.WITH_TRAINER)
    log_completions: bool = setting(False, "Show the latest training episodes with each log line.")
    log_unique_prompts: bool = setting(False, "Send trackers only the first of those episodes for each prompt.")
    trust_remote_code: bool = setting(False, "Run the code in the models' repos.", fixed=Fixed.WITH_TRAINER)
    use_transformers_paged: bool = setting(
        False, "An older name of `use_transformers_continuous_batching`.", fixed=Fixed.WITH_TRAINER
    )
    vllm_importance_sampling_clip_max: float | None = setting(
        3.0, "With an engine, the cap on a token's weight.", POSITIVE
    )
    vllm_importance_sampling_cap: float | None = setting(None, "An older name of that.", POSITIVE)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if advice := [f"`{DERIVED[name]}` for `{name}`" for name in kwargs if name in DERIVED]:
            raise TypeError(f"This config has GRPO's names, so write {', and '.join(advice)}.")
        return super().__new__(cls, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loss_type" and "cispo" in (value, self.loss_type) and self.policy_loss in ("clip", "cispo"):
            self.policy_loss: str = "cispo" if value == "cispo" else "clip"
        if name == "scale_rewards" and isinstance(value, bool):
            value = "group" if value else "none"
        super().__setattr__(name, value)
        if name in PARTNERS:
            super().__setattr__(PARTNERS[name], value)

    def __post_init__(self) -> None:
        if self.gradient_checkpointing is None and getattr(self, "activation_checkpointing", None) is None:
            name = "activation_checkpointing" if "activation_checkpointing" in _OURS else "gradient_checkpointing"
            setattr(self, name, True)
        super().__post_init__()

    def validate(self) -> None:
        """Turn GRPO's settings into ours, and raise one error that names every setting that is refused."""
        asked, refusals = read_generation_kwargs(self.generation_kwargs)
        for name, value in (asked | self._implied_settings(asked)).items():
            setattr(self, name, value)
        refusals += self._refusals()
        try:
            super().validate()
        except ValueError as error:
            refusals += re.sub(rf"\b({'|'.join(SAME.values())})\b", lambda ours: PARTNERS[ours[0]], str(error)).split(
                "\n"
            )
        if refusals:
            raise ValueError("\n".join(dict.fromkeys(refusals)))
        sizes = {"steps_per_generation": self.batches_per_rollout}
        sizes["generation_batch_size"] = self.batch_sizes()["batch_size"]
        self.__dict__.update({name: _FilledIn(size) for name, size in sizes.items() if self._given(name) is None})

    def _implied_settings(self, asked: dict[str, Any]) -> dict[str, Any]:
        """Return the values of our settings that GRPO's switches and the keywords of `generate` call for."""
        implied: dict[str, Any] = {}
        if self.use_transformers_paged:
            implied["use_transformers_continuous_batching"] = True
        if not self.shuffle_dataset:
            implied["train_sampling_strategy"] = "sequential"
        if asked.get("stop_token_id", self.stop_token_id) is not None and self.stop_token == "eos":
            implied["stop_token"] = None
        if self.trust_remote_code:
            implied["model_init_kwargs"] = {"trust_remote_code": True, **(self.model_init_kwargs or {})}
        return implied

    def _refusals(self) -> Iterator[str]:
        for name, reason in _REFUSED.items():
            if (value := getattr(self, name)) not in (_THEIRS[name].default, ALREADY_SO.get(name, ...)):
                yield f"Remove {name}={value!r}, which {reason}."
        if (self.policy_loss == "cispo") != (self.loss_type == "cispo"):
            yield f"policy_loss={self.policy_loss!r} contradicts loss_type={self.loss_type!r}. Set only one of them."
        with suppress(TypeError, ZeroDivisionError):  # a value is out of bounds, and the main config names it
            if self.loss_type == "cispo" and self.clip_high < 0:
                yield f"Under CISPO epsilon_high is the cap itself, so {self.epsilon_high} clips every token. Raise it."
            try:
                if self.steps_per_rollout > 1 and self.max_approx_kl is not None:
                    yield "Remove max_approx_kl, which would skip optimizer steps that GRPO's schedules count."
            except ValueError as error:
                yield str(error)

    def _given(self, name: str) -> int | None:
        return None if isinstance(size := getattr(self, name), _FilledIn) else size

    @property
    def batches_per_rollout(self) -> int:
        """How many batches of each process make a rollout. Raises if the settings for that contradict each other."""
        batches, size = self._given("steps_per_generation"), self._given("generation_batch_size")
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

    @property
    def num_mini_batches(self) -> int:
        """The optimizer steps in each pass over a rollout."""
        return self.batches_per_rollout // self.gradient_accumulation_steps

    @property
    def steps_per_rollout(self) -> int:
        """The optimizer steps in all passes over a rollout."""
        return self.num_mini_batches * self.num_iterations

    @property
    def loss_aggregation(self) -> str:
        """How the loss of a trained critic is averaged. `loss_type` decides the policy's in more detail."""
        return "sequence-mean" if self.loss_type == "grpo" else "token-mean"

    @property
    def whiten_advantages(self) -> bool:
        """Whether advantages are divided by their size."""
        return self.scale_rewards != "none"

    @property
    def upper_epsilon(self) -> float:
        """`epsilon_high`, or what stands in for it if it is None."""
        if self.epsilon_high is not None:
            return self.epsilon_high
        return CISPO_CAP if self.loss_type == "cispo" else self.epsilon

    @property
    def clip_high(self) -> float:
        """How far the probability ratio may rise above 1."""
        return self.upper_epsilon - 1 if self.loss_type == "cispo" else self.upper_epsilon

    @property
    def applied_weight_cap(self) -> float | None:
        """The cap on importance weights that applies, or None if the loss has no such weights."""
        theirs = self.vllm_importance_sampling_cap or self.vllm_importance_sampling_clip_max or math.inf
        return super().applied_weight_cap and (self.importance_weight_cap or theirs)

    def _run_length(self, num_prompts: int | None, batch_size: int) -> dict[str, int | None]:
        """Count the run's optimizer steps as `num_total_batches`. As in GRPO, an epoch has only whole rollouts."""
        per_rollout = self.steps_per_rollout
        if self.max_steps > 0:
            steps = self.max_steps
        elif self.total_episodes is not None:
            return {"num_total_batches": math.ceil(self.total_episodes / batch_size) * per_rollout}
        elif num_prompts is not None:
            per_epoch = max(1, num_prompts * self.num_generations // batch_size) * per_rollout
            steps = math.ceil(self.num_train_epochs * per_epoch)
        else:
            return {"num_total_batches": None}
        return {"total_episodes": math.ceil(steps / per_rollout) * batch_size, "num_total_batches": steps}

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON values, under both names."""
        filled_in = {name: int(size) for name, size in vars(self).items() if isinstance(size, _FilledIn)}
        return super().to_dict() | {name: getattr(self, name) for name in DERIVED} | filled_in
