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
    TextOrChat = str | list[dict[str, Any]]
else:
    TokenIds, TextOrChat = list[int], str  # HfArgumentParser takes no such unions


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
    logging_steps: float = setting(1, "Log once in this many updates. A value below 1 is a share of all updates.")
    max_grad_norm: float = setting(
        0.0, "Clip each network's gradient norm to this value. DeepSpeed clips their joint norm. 0 turns clipping off."
    )
    bf16: bool | None = setting(
        None,
        "Use bf16 mixed precision. If unset, it is on where the accelerator supports bf16 natively.",
        fixed=Fixed.WITH_TRAINER,
    )

    # Models and prompts
    sft_model_path: str = setting(
        "EleutherAI/pythia-160m",
        "The policy's id or folder, for your script to read. The trainer itself takes `model`.",
    )
    model_init_kwargs: dict | str | None = setting(
        None,
        "Keywords for `from_pretrained`, used when the policy is given by id or folder.",
        DICT,
        fixed=Fixed.WITH_TRAINER,
    )
    keep_model_dtype: bool = setting(
        False,
        "Train half-precision weights in their own dtype, without casting them to fp32.",
        fixed=Fixed.WITH_TRAINER,
    )
    chat_template_kwargs: dict | str | None = setting(None, "Keywords for the policy's chat template.", DICT)
    dataset_num_proc: int | None = setting(
        None, "The number of processes that prepare the dataset, for your script to read."
    )
    max_prompt_length: int | None = setting(
        None, "Cut longer prompts to this many tokens. The BOS token and the end of the prompt are kept.", COUNT
    )

    # Rollouts
    total_episodes: int | None = setting(
        None,
        "The number of episodes to train on. If unset, it follows from `num_train_epochs`.",
        COUNT,
        fixed=Fixed.DURING_RUN,
    )
    num_generations: int = setting(
        1,
        "The number of responses to each training prompt. Batch sizes count responses.",
        GROUP,
        fixed=Fixed.WITH_TRAINER,
    )
    num_mini_batches: int = setting(1, "The number of optimizer steps in each pass over a rollout.", COUNT)
    local_rollout_forward_batch_size: int = setting(
        64, "The number of episodes that a process runs at a time in a pass without gradients.", COUNT
    )
    response_length: int = setting(
        53, "The maximum number of tokens in a response. With tools or a gym, it covers all turns.", COUNT
    )
    stop_token: Literal["eos", "none"] | None = setting(
        None,
        "`eos` ends a response at an EOS token, and `none` lets it run to `response_length`. If unset, responses end "
        "at EOS, except after a text prompt when `stop_token_id` is set or the only reward is a `reward_model`.",
        Bounds("'eos', 'none' or None (for another token set stop_token_id)", lambda x: x in ("eos", "none")),
    )
    stop_token_id: TokenIds | None = setting(None, "End a response at this token id, or at any id in this list.", IDS)
    stop_strings: list[str] | None = setting(
        None, "End a response at any of these texts. If unset, the model's generation config supplies them.", TEXTS
    )
    temperature: float = setting(
        0.7, "The sampling temperature. Log-probabilities are computed at the same temperature.", POSITIVE
    )
    top_p: float = setting(
        1.0, "Sample only from the likeliest tokens whose probabilities add up to this value. 1 turns it off.", SHARE
    )
    top_k: int = setting(0, "Sample only from this many of the likeliest tokens. 0 turns it off.", WHOLE)
    min_p: float | None = setting(
        None, "Sample only from tokens whose probability is at least this share of the likeliest token's.", UNIT
    )
    mask_truncated_completions: bool = setting(False, "Leave responses that were cut off out of the policy's loss.")
    missing_eos_penalty: float | None = setting(
        None, "Subtract this value from the score of a response that was cut off.", FINITE
    )
    ds3_gather_for_generation: bool = setting(
        True, "Under ZeRO-3, gather the whole policy on each device while sampling."
    )

    # Tools
    max_tool_calling_iterations: int | None = setting(
        None, "The maximum number of rounds of tool calls in an episode.", WHOLE
    )
    tool_timeout: float = setting(
        60.0,
        "The time limit in seconds for a tool call, or for a gym's `reset` or `step`. 0 means no limit.",
        NOT_NEGATIVE,
    )
    tools_in_threads: bool = setting(
        False, "Run synchronous tools at the same time, each in its own thread. The tools must be thread-safe."
    )

    # Evaluation
    num_generations_eval: int | None = setting(
        None,
        "The number of responses to each held-out prompt. If unset, it is `num_generations`, or 1 if evaluation is "
        "greedy.",
        GROUP,
    )
    eval_temperature: float | None = setting(
        None, "The sampling temperature in evaluation, where 0 is greedy. If unset, it is `temperature`.", NOT_NEGATIVE
    )
    pass_threshold: float = setting(1.0, "The lowest score at which a response counts as a pass in pass@k.", FINITE)

    # Memory
    local_rollout_sampling_batch_size: int | None = setting(
        None,
        "The number of episodes that a process samples at a time. If unset, the built-in engine uses "
        "`local_rollout_forward_batch_size`, and other engines choose for themselves.",
        COUNT,
        fixed=Fixed.WITH_TRAINER,
    )
    max_tokens_per_micro_batch: int | None = setting(
        None, "The maximum number of tokens in one training or scoring pass.", COUNT
    )
    fsdp_gather_for_generation: bool = setting(
        False, "Under FSDP2, gather the whole policy on each device while sampling.", fixed=Fixed.WITH_TRAINER
    )

    # Engines
    use_transformers_continuous_batching: bool = setting(
        False, "Sample with transformers' continuous batching (`generate_batch`).", fixed=Fixed.WITH_TRAINER
    )
    transformers_continuous_batching_config: dict | str | None = setting(
        None, "Fields for transformers' `ContinuousBatchingConfig`.", DICT, fixed=Fixed.WITH_TRAINER
    )
    use_vllm: bool = setting(False, "Sample with vLLM.", fixed=Fixed.WITH_TRAINER)
    vllm_mode: Literal["colocate", "server"] = setting(
        "colocate",
        "Run vLLM inside each training process (`colocate`), or use a vLLM `server`.",
        one_of("colocate", "server"),
        fixed=Fixed.WITH_TRAINER,
    )
    vllm_importance_sampling_correction: bool = setting(
        True, "Apply importance weights to samples from an outside engine, or from a rollout collected one step ahead."
    )
    vllm_model_impl: str = setting(
        "vllm", "Which model code a colocated vLLM runs: `vllm` or `transformers`.", fixed=Fixed.WITH_TRAINER
    )
    vllm_gpu_memory_utilization: float = setting(
        0.3, "The share of the device's memory that a colocated vLLM may use.", SHARE, fixed=Fixed.WITH_TRAINER
    )
    vllm_max_model_length: int | None = setting(
        None,
        "The maximum number of tokens in a prompt and its response, for a colocated vLLM.",
        COUNT,
        fixed=Fixed.WITH_TRAINER,
    )
    vllm_enable_sleep_mode: bool = setting(
        False, "Free the memory of a colocated vLLM between rollouts.", fixed=Fixed.WITH_TRAINER
    )
    vllm_tensor_parallel_size: int = setting(
        1,
        "The number of processes that share one copy of the model in a colocated vLLM.",
        COUNT,
        fixed=Fixed.WITH_TRAINER,
    )
    vllm_server_base_url: str | None = setting(
        None, "The vLLM server's URL. If set, the host and the port are not used.", fixed=Fixed.WITH_TRAINER
    )
    vllm_server_host: str = setting("0.0.0.0", "The vLLM server's host.", fixed=Fixed.WITH_TRAINER)
    vllm_server_port: int = setting(8000, "The vLLM server's port.", fixed=Fixed.WITH_TRAINER)
    vllm_server_timeout: float = setting(
        240.0, "How many seconds to wait for the vLLM server to start.", fixed=Fixed.WITH_TRAINER
    )
    vllm_group_port: int = setting(
        51216, "The port on which weights are sent to the vLLM server.", fixed=Fixed.WITH_TRAINER
    )

    # Sampled completions
    num_sample_generations: int = setting(
        10, "Show sampled completions about this many times in a run. 0 turns them off.", WHOLE
    )
    generate_completions_strategy: IntervalStrategy | str | None = setting(
        None, "When to show completions: `no`, `steps` or `epoch`. It overrides `num_sample_generations`."
    )
    generate_completions_steps: float | None = setting(
        None,
        "Show completions once in this many updates. A value below 1 is a share of all updates.",
        Bounds("a whole number or a ratio below 1", lambda x: 0 < x < 1 or WHOLE.holds(x)),
    )
    num_completions_to_print: int | None = setting(
        5, "The number of completions to print in the console. None prints all of them.", WHOLE
    )
    max_saved_episodes: int = setting(
        8,
        "The number of episodes that each update and evaluation saves in `output_dir/_episodes/`. 0 saves none.",
        WHOLE,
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
    """The settings of `PPOTrainer`. With the defaults, a script for TRL 1.12 trains as it did there."""

    # Reward models and adapters
    reward_model_path: str = setting(
        "EleutherAI/pythia-160m",
        "The reward model's id or folder, for your script to read. The trainer itself takes `reward_model`.",
    )
    model_adapter_name: str | None = setting(None, "The name of the PEFT adapter to train.", fixed=Fixed.WITH_TRAINER)
    ref_adapter_name: str | None = setting(
        None, "The name of the PEFT adapter that serves as the reference.", fixed=Fixed.WITH_TRAINER
    )

    # Rewards
    reward_weights: list[float] | None = setting(
        None,
        "One weight for each reward source. If unset, every weight is 1.",
        Bounds("a list of finite numbers", lambda x: all(map(math.isfinite, x))),
    )
    reward_label: list[str] | None = setting(
        None,
        "For each reward classifier with several labels, the label whose probability is the reward.",
        fixed=Fixed.WITH_TRAINER,
    )
    normalize_scores: bool = setting(False, "Standardise scores by their running mean and standard deviation.")
    score_clip: float | None = setting(None, "Clip scores to ± this value, after any normalisation.", LIMIT)
    whiten_rewards: bool = setting(
        False, "Scale each rollout's per-token rewards to a variance of 1, and keep their mean."
    )

    # KL
    kl_coef: float = setting(0.05, "The weight of the per-token KL penalty in the reward.", NOT_NEGATIVE)
    kl_estimator: Literal["k1", "k2", "k3"] = setting(
        "k1", "The estimator of the KL from sampled tokens: `k1`, `k2` or `k3`.", one_of(*KL_ESTIMATORS)
    )
    kl_target: float | None = setting(None, "Adapt `kl_coef` so that the KL per response approaches this value.", LIMIT)
    kl_horizon: int = setting(
        10_000, "How slowly `kl_coef` adapts. Over this many episodes, it changes by at most about a fifth.", COUNT
    )
    kl_loss_coef: float = setting(
        0.0, "The weight of a KL term in the loss, which uses the k3 estimator.", NOT_NEGATIVE
    )

    # Advantages
    gamma: float = setting(1.0, "The discount factor.", UNIT)
    lam: float = setting(
        Unset(TRL_LAMBDA),
        "GAE's λ. If you do not set it, it is 1 with the probe or another head that starts from zero.",
        UNIT,
    )
    lam_value: float | None = setting(
        None, "A separate λ for the critic's targets. If unset, it is 1 for a new head, and `lam` otherwise.", UNIT
    )
    lam_length_alpha: float | None = setting(
        None, "The α of a length-adaptive λ. The policy's λ becomes max(0, 1 − 1 / (α × length)).", LIMIT
    )

    # Loss
    num_ppo_epochs: int = setting(4, "The number of passes over each rollout.", COUNT)
    cliprange: float = setting(0.2, "Clip the probability ratio to 1 ± this value.", CLIP)
    cliprange_high: float | None = setting(
        None, "A separate clip range for ratios above 1. If unset, it is `cliprange`.", CLIP
    )
    dual_clip: float | None = setting(
        None,
        "Where the advantage is negative, cap the ratio at this value, which must be above 1.",
        Bounds("above 1", lambda x: x > 1),
    )
    cliprange_value: float = setting(
        0.2,
        "How far a value may move in one update. For a new head, the unit is the standard deviation of the returns.",
        CLIP,
    )
    vf_coef: float = setting(
        0.1,
        "The weight of the value loss. At 0, the critic learns nothing. The probe has no value loss, so any other "
        "change gives the run a second network.",
        NOT_NEGATIVE,
    )
    entropy_coef: float = setting(0.0, "The weight of the entropy bonus.", NOT_NEGATIVE)
    router_aux_loss_coef: float | None = setting(
        None,
        "The weight of the balancing loss in a mixture of experts. If unset, the model's own weight applies when its "
        "config has `output_router_logits` on.",
        NOT_NEGATIVE,
        fixed=Fixed.WITH_TRAINER,
    )
    loss_aggregation: Literal["token-mean", "sequence-mean"] = setting(
        "token-mean",
        "Give every token (`token-mean`) or every episode (`sequence-mean`) the same weight in the loss.",
        one_of("token-mean", "sequence-mean"),
    )
    max_approx_kl: float | None = setting(
        None, "End an update after the first optimizer step whose approximate KL exceeds this value.", LIMIT
    )
    importance_weight_cap: float | None = setting(
        None,
        "Weight each token's loss by its probability under the policy divided by that under the sampler, up to this "
        "cap. If unset, the cap is 2 with an outside engine or `max_staleness`, and other runs use no weights.",
        LIMIT,
    )

    # The critic
    value_learning_rate: float | None = setting(
        None, "The critic's learning rate. If unset, it is `learning_rate`.", NOT_NEGATIVE, fixed=Fixed.WITH_OPTIMIZER
    )
    value_warmup_steps: int = setting(
        0, "The number of updates at the start of a run that train only the critic.", WHOLE
    )
    num_value_epochs: int | None = setting(
        None, "The number of passes that the critic makes over each rollout. If unset, it is `num_ppo_epochs`.", COUNT
    )
    freeze_value_attention: bool = setting(
        False, "Do not train the critic's attention layers.", fixed=Fixed.WITH_TRAINER
    )
    value_bounds: list[float] | None = setting(
        None,
        "The lowest and the highest possible return. Values are clipped to this range before advantages are computed.",
        Bounds("two rising numbers", lambda x: len(x) == 2 and x[0] < x[1]),
    )
    final_value_episodes: int = setting(
        0, "When training ends, fit the critic to this many new episodes of the final policy. 0 skips the fit.", WHOLE
    )
    save_value_model: bool = setting(False, "Save the critic with the policy, and push it to a Hub repo of its own.")
    hub_value_model_id: str | None = setting(
        None, "The critic's Hub repo. If unset, it is `<hub_model_id>-value-model`.", fixed=Fixed.DURING_RUN
    )
    model_card_prompt: TextOrChat | None = setting(
        None,
        "The example prompt in the code of the model cards: a text, a chat, or a chat written as JSON. If unset, the "
        "cards show a placeholder.",
    )
    max_shard_size: str = setting("50GB", "The maximum size of one weights file in a saved model.")

    # Home-made reward modules
    reward_padding_side: Literal["left", "right"] | None = setting(
        None,
        "How a reward model's batch is padded. `left` pads all prompts to one width, as TRL did. If unset, it is "
        "`left` for a plain module and `right` for a transformers model.",
        one_of("left", "right"),
        fixed=Fixed.WITH_TRAINER,
    )

    # Gyms
    max_turns: int | None = setting(None, "The maximum number of turns in an episode of a gym.", COUNT)
    max_turn_length: int | None = setting(
        None, "The maximum number of tokens that the policy may write in one turn of a gym.", COUNT
    )

    # Variants of the algorithm, which the recipes use
    whiten_advantages: bool = setting(True, "Standardise each rollout's advantages.")
    policy_loss: Literal["clip", "sao", "dppo", "cispo"] = setting(
        "clip",
        "The policy's loss. `clip` bounds the ratio, `sao` drops tokens whose ratio is out of range, `dppo` bounds "
        "the change in probability, and `cispo` bounds each token's weight.",
        one_of("clip", "sao", "dppo", "cispo"),
    )
    importance_sampling_level: Literal["token", "sequence"] = setting(
        "token",
        "Use one probability ratio for each `token`, or one for the whole `sequence` as in GSPO.",
        one_of("token", "sequence"),
    )

    # Rollouts one step ahead
    max_staleness: int = setting(
        0,
        "Set this to 1 to collect the next rollout while the current update trains.",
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
        self.model_card_prompt = checks.read_card_prompt(self.model_card_prompt)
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
