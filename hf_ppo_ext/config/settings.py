"""The settings of a run."""

import math
import os
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import torch
from transformers import TrainingArguments
from transformers.trainer_utils import IntervalStrategy
from transformers.utils import is_torch_bf16_gpu_available

from ..algorithm.kl import KL_ESTIMATORS
from ..utils.overrides import overriding
from ..utils.secrets import redact
from ..utils.user_code import private_copy
from . import checks
from .advice import refuse_old_keywords
from .bounds import (
    CLIP,
    COUNT,
    DICT,
    FINITE,
    GROUP,
    IDS,
    LIMIT,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    TEXTS,
    UNIT,
    WHOLE,
    Bounds,
    Fixed,
    Unset,
    one_of,
    setting,
)
from .recipes import load_recipe
from .transformers4 import Transformers4Fields, apply_older_fields

if TYPE_CHECKING:
    TokenIds = int | list[int]
else:
    TokenIds = list[int]  # HfArgumentParser takes no such union


TRL_LAMBDA = 0.95


def _has_native_bf16() -> bool:
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return is_torch_bf16_gpu_available()


@dataclass
class OnPolicyConfig(TrainingArguments):
    """`TrainingArguments` plus rollouts and their schedule. Every `*_steps` counts updates, one per rollout."""

    _VALID_DICT_FIELDS = (
        *TrainingArguments._VALID_DICT_FIELDS,
        "model_init_kwargs",
        "chat_template_kwargs",
        "transformers_continuous_batching_config",
    )

    accepts_idle_engine_settings: ClassVar[bool] = False  # such as vLLM's, without `use_vllm`

    # Trainer's fields, with other defaults
    learning_rate: float = setting(3e-6, "The initial learning rate.", fixed=Fixed.WITH_OPTIMIZER)
    logging_steps: float = setting(1, "Log every this many updates, or this ratio of all updates if below 1.")
    max_grad_norm: float = setting(
        0.0, "Clip each network's gradient norm to this, or under DeepSpeed their joint one. 0 is off."
    )
    bf16: bool | None = setting(
        None, "bf16 mixed precision. On by default on an accelerator with native bf16.", fixed=Fixed.WITH_TRAINER
    )

    # Models and prompts
    sft_model_path: str = setting("EleutherAI/pythia-160m", "For scripts: where to load the policy from.")
    model_init_kwargs: dict | str | None = setting(
        None, "`from_pretrained` keywords for a policy given by id.", DICT, fixed=Fixed.WITH_TRAINER
    )
    keep_model_dtype: bool = setting(
        False, "Train half-precision weights as they are, and do not upcast them.", fixed=Fixed.WITH_TRAINER
    )
    chat_template_kwargs: dict | str | None = setting(None, "Keywords for the policy's chat template.", DICT)
    dataset_num_proc: int | None = setting(None, "For scripts: how many processes prepare the dataset.")
    max_prompt_length: int | None = setting(
        None, "Cut a longer prompt to this many tokens: its BOS and its end.", COUNT
    )

    # Rollouts
    total_episodes: int | None = setting(
        None, "Episodes to train on. Default: `num_train_epochs` passes' worth.", COUNT, fixed=Fixed.DURING_RUN
    )
    num_generations: int = setting(
        1, "Responses to each training prompt. Batch sizes count responses.", GROUP, fixed=Fixed.WITH_TRAINER
    )
    num_mini_batches: int = setting(1, "Optimizer steps in each pass over a rollout.", COUNT)
    local_rollout_forward_batch_size: int = setting(64, "Episodes per process in a pass without gradients.", COUNT)
    response_length: int = setting(53, "The most tokens in a response.", COUNT)
    stop_token: Literal["eos", "none"] | None = setting(
        None,
        "`eos` ends a response at an EOS token, and `none` never does. Default: `eos`, except in TRL's scripts.",
        Bounds("'eos', 'none' or None (for another token set stop_token_id)", lambda x: x in ("eos", "none")),
    )
    stop_token_id: TokenIds | None = setting(None, "End a response at this token id, or at any of these.", IDS)
    stop_strings: list[str] | None = setting(
        None, "End a response at these texts. Default: the generation config's.", TEXTS
    )
    temperature: float = setting(0.7, "The temperature of sampling, and of every log-probability.", POSITIVE)
    top_p: float = setting(1.0, "Sample from the fewest tokens that have this much probability. 1 is off.", SHARE)
    top_k: int = setting(0, "Sample from this many of the likeliest tokens. 0 is off.", WHOLE)
    min_p: float | None = setting(
        None, "Sample from the tokens that are at least this share as likely as the first.", UNIT
    )
    mask_truncated_completions: bool = setting(False, "Leave responses that did not stop out of the policy's loss.")
    missing_eos_penalty: float | None = setting(
        None, "Subtracted from the score of a response that did not stop.", FINITE
    )
    ds3_gather_for_generation: bool = setting(True, "Under ZeRO-3, hold the whole policy on each device to sample.")

    # Tools
    max_tool_calling_iterations: int | None = setting(None, "The most turns of an episode whose calls are run.", WHOLE)
    tool_timeout: float = setting(
        60.0, "Seconds that a tool, or a gym's `reset` or `step`, may take. 0 is no limit.", NOT_NEGATIVE
    )
    tools_in_threads: bool = setting(
        False, "Run sync tools at the same time, each in a thread. They must be thread-safe."
    )

    # Evaluation
    num_generations_eval: int | None = setting(
        None, "Responses to each held-out prompt. Default: `num_generations`.", GROUP
    )
    eval_temperature: float | None = setting(
        None, "The temperature of evaluation. 0 is greedy. Default: training's.", NOT_NEGATIVE
    )
    pass_threshold: float = setting(1.0, "For pass@k, the least score of a response that passes.", FINITE)

    # Memory
    local_rollout_sampling_batch_size: int | None = setting(
        None,
        "Episodes that a process samples at a time. Default: `local_rollout_forward_batch_size`, or an engine's own.",
        COUNT,
        fixed=Fixed.WITH_TRAINER,
    )
    max_tokens_per_micro_batch: int | None = setting(None, "The most tokens in a training or scoring pass.", COUNT)
    fsdp_gather_for_generation: bool = setting(
        False, "Under FSDP2, hold the whole policy on each device to sample.", fixed=Fixed.WITH_TRAINER
    )

    # Engines
    use_transformers_continuous_batching: bool = setting(
        False, "Sample with transformers' `generate_batch`.", fixed=Fixed.WITH_TRAINER
    )
    transformers_continuous_batching_config: dict | str | None = setting(
        None, "The fields of its `ContinuousBatchingConfig`.", DICT, fixed=Fixed.WITH_TRAINER
    )
    use_vllm: bool = setting(False, "Sample with vLLM.", fixed=Fixed.WITH_TRAINER)
    vllm_mode: Literal["colocate", "server"] = setting(
        "colocate",
        "Whether vLLM runs in each process or on a server.",
        one_of("colocate", "server"),
        fixed=Fixed.WITH_TRAINER,
    )
    vllm_importance_sampling_correction: bool = setting(
        True, "Apply importance weights to samples from an outside engine."
    )
    vllm_model_impl: str = setting(
        "vllm", "Colocated: whose model code vLLM runs, `vllm` or `transformers`.", fixed=Fixed.WITH_TRAINER
    )
    vllm_gpu_memory_utilization: float = setting(
        0.3, "Colocated: vLLM's share of the device's memory.", SHARE, fixed=Fixed.WITH_TRAINER
    )
    vllm_max_model_length: int | None = setting(
        None, "Colocated: the most tokens in a prompt and its response.", COUNT, fixed=Fixed.WITH_TRAINER
    )
    vllm_enable_sleep_mode: bool = setting(
        False, "Colocated: free vLLM's memory between rollouts.", fixed=Fixed.WITH_TRAINER
    )
    vllm_tensor_parallel_size: int = setting(
        1, "Colocated: how many processes share one copy of the model.", COUNT, fixed=Fixed.WITH_TRAINER
    )
    vllm_server_base_url: str | None = setting(
        None, "The server's address. Wins over its host and port.", fixed=Fixed.WITH_TRAINER
    )
    vllm_server_host: str = setting("0.0.0.0", "The server's host.", fixed=Fixed.WITH_TRAINER)
    vllm_server_port: int = setting(8000, "The server's port.", fixed=Fixed.WITH_TRAINER)
    vllm_server_timeout: float = setting(240.0, "Seconds to wait for the server to come up.", fixed=Fixed.WITH_TRAINER)
    vllm_group_port: int = setting(51216, "The port on which weights are sent to the server.", fixed=Fixed.WITH_TRAINER)

    # Sampled completions
    num_sample_generations: int = setting(10, "Show completions about this many times in a run. 0 is never.", WHOLE)
    generate_completions_strategy: IntervalStrategy | str | None = setting(
        None, "When to show completions: `no`, `steps` or `epoch`. Wins over `num_sample_generations`."
    )
    generate_completions_steps: float | None = setting(
        None,
        "Show completions every this many updates, or this ratio of all updates if below 1.",
        Bounds("a whole number or a ratio below 1", lambda x: 0 < x < 1 or WHOLE.holds(x)),
    )
    num_completions_to_print: int | None = setting(5, "Rows in the console's table of completions. None is all.", WHOLE)
    max_saved_episodes: int = setting(
        8, "How many episodes of each update and each evaluation go to `output_dir/_episodes/`. 0 is off.", WHOLE
    )

    # Derived by the trainer
    world_size: int | None = setting(None, "Derived: the number of processes.", fixed=Fixed.DURING_RUN)
    local_batch_size: int | None = setting(
        None, "Derived: `per_device_train_batch_size` × accumulation steps.", fixed=Fixed.DURING_RUN
    )
    batch_size: int | None = setting(
        None, "Derived: the episodes in a rollout, over all processes.", fixed=Fixed.DURING_RUN
    )
    micro_batch_size: int | None = setting(
        None, "Derived: `per_device_train_batch_size` × `world_size`.", fixed=Fixed.DURING_RUN
    )
    local_mini_batch_size: int | None = setting(
        None, "Derived: `local_batch_size` / `num_mini_batches`.", fixed=Fixed.DURING_RUN
    )
    mini_batch_size: int | None = setting(None, "Derived: `batch_size` / `num_mini_batches`.", fixed=Fixed.DURING_RUN)
    num_total_batches: int | None = setting(None, "Derived: the number of updates.", fixed=Fixed.DURING_RUN)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        refuse_old_keywords(cls.__name__, kwargs.keys() - cls.__dataclass_fields__.keys())
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if self.bf16 is None:
            wants_fp16 = self.fp16 or os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp16"
            self.bf16 = not (wants_fp16 or self.use_cpu) and _has_native_bf16()
        wants_metric = self.load_best_model_at_end or self.save_strategy == "best"
        follows_metric = self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy")
        if wants_metric or follows_metric:
            self.metric_for_best_model: str | None = self.metric_for_best_model or "eval_score"
        super().__post_init__()
        if follows_metric:  # these schedulers assume by default that a lower metric is better
            mode = "max" if self.greater_is_better else "min"
            self.lr_scheduler_kwargs: Any = {"mode": mode, **(self.lr_scheduler_kwargs or {})}
        switches = {"true": True, "yes": True, "false": None, "no": None, "auto": "auto"}  # a flag's value is a string
        resume: Any = self.resume_from_checkpoint
        self.resume_from_checkpoint: Any = switches.get(str(resume).lower(), resume)
        if self.deepspeed_plugin is not None and torch.distributed.is_initialized():
            import deepspeed

            deepspeed.init_distributed()  # on a CPU accelerate leaves this out, and ZeRO-3 then cannot load a model
        self._derived: dict[str, int | None] = {}
        self.validate()
        checks.warn_of_hand_set_sizes(self, self.batch_sizes())

    def validate(self) -> None:
        """Bring the settings into their usual form, and raise if one is out of bounds or contradicts another."""
        if isinstance(self.stop_token_id, list) and len(self.stop_token_id) == 1:  # a flag's value is a list
            self.stop_token_id = self.stop_token_id[0]
        if isinstance(self.stop_strings, str):
            self.stop_strings = [self.stop_strings]
        self._resolve_completions_schedule()
        checks.check_rollout_settings(self)
        checks.check_engine_settings(self, self.accepts_idle_engine_settings)
        self.batch_sizes()  # raises if the sizes do not divide each other

    def _resolve_completions_schedule(self) -> None:
        if self.generate_completions_strategy is not None:
            self.generate_completions_strategy = IntervalStrategy(self.generate_completions_strategy)
        elif self.generate_completions_steps is not None:
            self.generate_completions_strategy = IntervalStrategy("steps" if self.generate_completions_steps else "no")
        if self.generate_completions_strategy == "steps" and not self.generate_completions_steps:
            self.generate_completions_steps = self.logging_steps

    @property
    def batches_per_rollout(self) -> int:
        """How many batches of each process make a rollout."""
        return self.gradient_accumulation_steps

    def batch_sizes(self) -> dict[str, int]:
        """Return the derived batch sizes, by the names of their fields."""
        processes = super().world_size
        local = self.per_device_train_batch_size * self.batches_per_rollout
        if local % self.num_mini_batches:
            raise ValueError(
                f"num_mini_batches={self.num_mini_batches} must divide the {local} episodes of each process "
                "(per_device_train_batch_size × gradient_accumulation_steps)."
            )
        if local * processes % self.num_generations:
            raise ValueError(
                f"num_generations={self.num_generations} must divide the {local * processes} episodes of a rollout, "
                f"which are {checks.ROLLOUT_SIZE}."
            )
        return {
            "world_size": processes,
            "local_batch_size": local,
            "batch_size": local * processes,
            "micro_batch_size": self.per_device_train_batch_size * processes,
            "local_mini_batch_size": local // self.num_mini_batches,
            "mini_batch_size": local * processes // self.num_mini_batches,
        }

    def derive_sizes(self, num_prompts: int | None) -> None:
        """Fill in the derived fields. The run's length stays None where nothing gives it."""
        for name, value in self._derived.items():  # what an earlier trainer filled in is not the user's choice
            if vars(self)[name] == value:
                setattr(self, name, None)
        sizes = self.batch_sizes()
        derived = {**sizes, **self._run_length(num_prompts, sizes["batch_size"])}
        checks.warn_of_hand_set_sizes(self, derived)
        for name, value in derived.items():
            setattr(self, name, value)
        is_new, self._derived = derived != self._derived, derived
        if is_new and getattr(self, "value_warmup_steps", 0) >= (self.num_total_batches or math.inf):
            warnings.warn("The run is no longer than value_warmup_steps, so the policy will not train.", stacklevel=1)

    def _run_length(self, num_prompts: int | None, batch_size: int) -> dict[str, int | None]:
        """Return `num_total_batches`, and `total_episodes` where that follows from other settings."""
        episodes, derived = self.total_episodes, {}
        if self.max_steps > 0:
            episodes = derived["total_episodes"] = self.max_steps * batch_size
        elif episodes is None and num_prompts is not None:
            prompts = max(1, int(self.num_train_epochs * num_prompts))
            episodes = derived["total_episodes"] = prompts * self.num_generations
        return {**derived, "num_total_batches": None if episodes is None else math.ceil(episodes / batch_size)}

    @property
    def episodes_per_deal(self) -> int:
        """How many consecutive episodes go to one process: a whole group, if that divides the local batch size."""
        return math.gcd(self.num_generations, self.per_device_train_batch_size * self.batches_per_rollout)

    @property
    def eval_group_size(self) -> int:
        """The responses to each held-out prompt."""
        return self.num_generations_eval or (1 if self.eval_temperature == 0 else self.num_generations)

    @property
    def reports_pass_rates(self) -> bool:
        """Whether evaluation reports pass@k."""
        return self.num_generations_eval is not None or self.num_generations > 1

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON values, with tokens and passwords masked."""
        with overriding() as override:  # transformers turns the objects in these keywords into JSON in place
            override(self, "model_init_kwargs", private_copy(self.model_init_kwargs))
            settings = super().to_dict()
        return redact(settings) | {"stop_token": self.stop_token}  # Trainer would mask it as a secret

    def __str__(self) -> str:
        return redact(super().__str__())


# TRL makes `world_size` a field, but transformers reads it before any trainer sets it, so it stays a property too.
OnPolicyConfig.world_size = property(  # type: ignore[assignment]
    TrainingArguments.world_size.fget, lambda config, value: vars(config).update(world_size=value)
)


@dataclass
class PPOConfig(OnPolicyConfig, Transformers4Fields):
    """The settings of `PPOTrainer`. With the defaults it trains as TRL 1.12's did. Each field has a help text."""

    # Reward models and adapters
    reward_model_path: str = setting("EleutherAI/pythia-160m", "For scripts: where to load the reward model from.")
    model_adapter_name: str | None = setting(None, "The PEFT adapter to train.", fixed=Fixed.WITH_TRAINER)
    ref_adapter_name: str | None = setting(
        None, "The PEFT adapter that serves as the reference.", fixed=Fixed.WITH_TRAINER
    )

    # Rewards
    reward_weights: list[float] | None = setting(
        None,
        "One weight for each reward source. Default: all 1.",
        Bounds("a list of finite numbers", lambda x: all(map(math.isfinite, x))),
    )
    reward_label: list[str] | None = setting(
        None,
        "For each reward classifier with several labels, the label whose probability is the reward.",
        fixed=Fixed.WITH_TRAINER,
    )
    normalize_scores: bool = setting(False, "Standardise scores by their running mean and deviation.")
    score_clip: float | None = setting(None, "Clip scores to ± this, after any normalisation.", LIMIT)
    whiten_rewards: bool = setting(False, "Scale each rollout's per-token rewards to variance 1, keeping the mean.")

    # KL
    kl_coef: float = setting(0.05, "The weight of the per-token KL penalty in the reward.", NOT_NEGATIVE)
    kl_estimator: Literal["k1", "k2", "k3"] = setting(
        "k1", "How the KL penalty is estimated from sampled tokens.", one_of(*KL_ESTIMATORS)
    )
    kl_target: float | None = setting(None, "Adapt `kl_coef` so that the KL per response tends to this.", LIMIT)
    kl_horizon: int = setting(10_000, "The episodes over which `kl_coef` adapts by about a fifth at most.", COUNT)
    kl_loss_coef: float = setting(0.0, "The weight of KL (k3) as a term of the loss.", NOT_NEGATIVE)

    # Advantages
    gamma: float = setting(1.0, "The discount factor.", UNIT)
    lam: float = setting(
        Unset(TRL_LAMBDA), "GAE's λ. If it is not set, it is 1 for the default critic and any new head.", UNIT
    )
    lam_value: float | None = setting(
        None, "A separate λ for a trained critic's targets. Default: 1 for a new head, else `lam`.", UNIT
    )
    lam_length_alpha: float | None = setting(
        None, "Give the policy λ = max(0, 1 − 1 / (α × length)), with this α.", LIMIT
    )

    # Loss
    num_ppo_epochs: int = setting(4, "Passes over each rollout.", COUNT)
    cliprange: float = setting(0.2, "The probability ratio is clipped to 1 ± this.", CLIP)
    cliprange_high: float | None = setting(None, "A separate upper clip range. Default: `cliprange`.", CLIP)
    dual_clip: float | None = setting(
        None, "Cap the ratio at this (above 1) where the advantage is negative.", Bounds("above 1", lambda x: x > 1)
    )
    cliprange_value: float = setting(
        0.2, "How far a value may move in an update. For a new head, in standard deviations of the returns.", CLIP
    )
    vf_coef: float = setting(0.1, "The weight of the value loss. At 0 the critic learns nothing.", NOT_NEGATIVE)
    entropy_coef: float = setting(0.0, "The weight of the entropy bonus.", NOT_NEGATIVE)
    router_aux_loss_coef: float | None = setting(
        None,
        "The weight of a mixture of experts' balancing loss. Default: the model's, if `output_router_logits` is on.",
        NOT_NEGATIVE,
        fixed=Fixed.WITH_TRAINER,
    )
    loss_aggregation: Literal["token-mean", "sequence-mean"] = setting(
        "token-mean",
        "Whether every token or every episode weighs the same in the loss.",
        one_of("token-mean", "sequence-mean"),
    )
    max_approx_kl: float | None = setting(
        None, "End an update after the first step whose approximate KL exceeds this value.", LIMIT
    )
    importance_weight_cap: float | None = setting(
        None,
        "Weigh the loss by policy / sampler probability, up to this. With an engine or staleness: 2.",
        LIMIT,
    )

    # The critic
    value_learning_rate: float | None = setting(
        None, "The critic's learning rate. Default: `learning_rate`.", NOT_NEGATIVE, fixed=Fixed.WITH_OPTIMIZER
    )
    value_warmup_steps: int = setting(0, "Updates at the start in which only the critic moves.", WHOLE)
    num_value_epochs: int | None = setting(
        None, "The critic's passes over each rollout. Default: `num_ppo_epochs`.", COUNT
    )
    freeze_value_attention: bool = setting(
        False, "Do not train the critic's attention layers.", fixed=Fixed.WITH_TRAINER
    )
    value_bounds: list[float] | None = setting(
        None,
        "The lowest and highest possible return. Advantages use values that are clipped to these.",
        Bounds("two rising numbers", lambda x: len(x) == 2 and x[0] < x[1]),
    )
    final_value_episodes: int = setting(
        0, "When training ends, fit the critic to this many episodes of the policy.", WHOLE
    )
    save_value_model: bool = setting(False, "Export the critic with the policy, and push it to a repo of its own.")
    hub_value_model_id: str | None = setting(
        None, "The critic's repo. Default: `<hub_model_id>-value-model`.", fixed=Fixed.DURING_RUN
    )
    max_shard_size: str = setting("50GB", "The largest weights file of a saved model.")

    # Home-made reward modules
    reward_padding_side: Literal["left", "right"] | None = setting(
        None,
        "`left` pads a reward model's prompts to one width, as TRL did. Default: that, for a plain module only.",
        one_of("left", "right"),
        fixed=Fixed.WITH_TRAINER,
    )

    # Gyms
    max_turns: int | None = setting(None, "With `gym_factory`, the most turns of an episode.", COUNT)
    max_turn_length: int | None = setting(None, "With `gym_factory`, the most tokens in one turn of the policy.", COUNT)

    # Variants of the algorithm, which the recipes use
    whiten_advantages: bool = setting(True, "Standardise each rollout's advantages.")
    policy_loss: Literal["clip", "sao", "dppo", "cispo"] = setting(
        "clip",
        "`clip` bounds the ratio, `sao` drops tokens outside its range, `dppo` bounds the probability, and `cispo` "
        "bounds a token's weight.",
        one_of("clip", "sao", "dppo", "cispo"),
    )
    importance_sampling_level: Literal["token", "sequence"] = setting(
        "token",
        "Whether each token has a ratio of its own, or its episode's as in GSPO.",
        one_of("token", "sequence"),
    )

    # Rollouts one step ahead
    max_staleness: int = setting(
        0,
        "With 1, each rollout is collected while the update before it trains.",
        Bounds("0 or 1", lambda x: x in (0, 1)),
        fixed=Fixed.WITH_TRAINER,
    )

    @classmethod
    def from_recipe(cls, name: str, **changes: Any) -> Self:
        """Build the config of a recipe: `rlhf`, `verifiable`, `sao` or `bpco`. `changes` are any of the fields."""
        return cls(**load_recipe(name) | changes)

    def __post_init__(self) -> None:
        apply_older_fields(self)
        super().__post_init__()

    def validate(self) -> None:
        """Bring the settings into their usual form, and raise if one is out of bounds or contradicts another."""
        super().validate()
        if isinstance(self.reward_label, str):
            self.reward_label = [self.reward_label]
        checks.check_ppo_settings(self)

    def choose_lambda(self, has_new_head: bool) -> None:
        """Give `lam` the default of the run's critic, unless the user has set it.

        A new head knows nothing at first, and with a λ below 1 an early token would then get no credit at all.
        """
        if isinstance(self.lam, Unset):
            self.lam = Unset(1.0 if has_new_head else TRL_LAMBDA)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON values, with tokens and passwords masked."""
        return super().to_dict() | {"lam": float(self.lam)}

    @property
    def extra_value_epochs(self) -> int:
        """The passes over a rollout that move only the critic."""
        return (self.num_value_epochs or self.num_ppo_epochs) - self.num_ppo_epochs

    @property
    def applied_value_rate(self) -> float:
        """The critic's initial learning rate."""
        return self.learning_rate if self.value_learning_rate is None else self.value_learning_rate

    @property
    def clip_high(self) -> float:
        """How far the probability ratio may rise above 1."""
        return self.cliprange if self.cliprange_high is None else self.cliprange_high

    @property
    def has_outside_engine(self) -> bool:
        """Whether responses are sampled by vLLM or continuous batching, and not by the built-in engine."""
        return self.use_vllm or self.use_transformers_continuous_batching

    @property
    def applied_weight_cap(self) -> float | None:
        """The cap on importance weights that applies, or None if the loss has no such weights."""
        corrects = (self.has_outside_engine or self.max_staleness) and self.vllm_importance_sampling_correction
        return self.importance_weight_cap or (2.0 if corrects else None)
