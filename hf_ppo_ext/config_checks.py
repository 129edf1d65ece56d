"""Early refusals of settings that are out of range, contradictory, outdated or without effect on PPO."""

import math
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from . import grpo_names
from .algorithm.kl import KL_ESTIMATORS

ROLLOUT_SIZE = "`per_device_train_batch_size` × `gradient_accumulation_steps` (× processes)"

# Keywords of TRL's earlier PPO APIs, and what takes their place.
OLD_KEYWORDS = {
    "tokenizer": "`processing_class`",
    "config": "`args`",
    "policy": "`model`",
    "ref_policy": "`ref_model`",
    "dataset": "`train_dataset`",
    "optimizer": "`optimizers=(optimizer, scheduler)`",
    "lr_scheduler": "`optimizers=(optimizer, scheduler)`",
    "num_shared_layers": "`peft_config`, under which the reference shares the base weights",
    "training_data_collator": "`data_collator`",
    "ppo_epochs": "`num_ppo_epochs`",
    "init_kl_coef": "`kl_coef`",
    "adap_kl_ctrl": "`kl_target`",
    "target": "`kl_target`",
    "horizon": "`kl_horizon`",
    "kl_penalty": "`kl_estimator`",
    "target_kl": "`max_approx_kl`",
    "early_stopping": "`max_approx_kl`",
    "ratio_threshold": "`dual_clip` or `max_approx_kl`",
    "use_score_scaling": "`normalize_scores`",
    "use_score_norm": "`normalize_scores`",
    "steps": "`total_episodes`",
    "forward_batch_size": "`local_rollout_forward_batch_size`",
    "backward_batch_size": "`num_mini_batches`",
    "model_name": "the trainer's `model`",
    "reward_model": "the trainer's `reward_model`",
    "query_dataset": "the trainer's `train_dataset`",
    "log_with": "`report_to`",
    "exp_name": "`run_name`",
    "tracker_project_name": "`project`",
    "accelerator_kwargs": "`accelerator_config`",
    "optimize_cuda_cache": "`torch_empty_cache_steps`",
    "optimize_device_cache": "`torch_empty_cache_steps`",
    "evaluation_strategy": "`eval_strategy`",
    "warmup_ratio": "`warmup_steps`, which is a ratio when below 1",
}

CLASSIC_ADVICE = "For a script of TRL 0.11 or earlier, import PPOConfig and PPOTrainer from hf_ppo_ext.classic."

NO_PREDICTIONS = "evaluation scores samples and keeps no predictions"

# Trainer settings that PPO cannot honour: the value that is fine, and why.
UNSUPPORTED: dict[str, tuple[Any, str]] = {
    "auto_find_batch_size": (False, "it would change the rollout size, so lower per_device_train_batch_size yourself"),
    "average_tokens_across_devices": (True, "losses are always averaged over all processes"),
    "batch_eval_metrics": (False, NO_PREDICTIONS),
    "bf16_full_eval": (False, "evaluation runs in the precision of training"),
    "dataloader_in_order": (True, "the order of prompts must be repeatable"),
    "ddp_static_graph": (False, "the graph differs between batches"),
    "eval_accumulation_steps": (None, NO_PREDICTIONS),
    "fp16_full_eval": (False, "evaluation runs in the precision of training"),
    "include_for_metrics": ([], NO_PREDICTIONS),
    "label_names": (None, "PPO has no labels"),
    "label_smoothing_factor": (0, "PPO has no labels"),
    "neftune_noise_alpha": (None, "noise would make training disagree with sampling"),
    "prediction_loss_only": (False, NO_PREDICTIONS),
}


def refuse_old_keywords(owner: str, keywords: Iterable[str]) -> None:
    advice = [f"`{name}` is now {OLD_KEYWORDS[name]}" for name in sorted(keywords) if name in OLD_KEYWORDS]
    if advice:
        raise TypeError(f"{owner} got keywords of an older API: {'; '.join(advice)}. {CLASSIC_ADVICE}")
    if advice := [grpo_names.ADVICE[name] for name in sorted(keywords) if name in grpo_names.ADVICE]:
        raise TypeError(f"{owner} got keywords of GRPO: {'; '.join(advice)}.")


def warn_of_hand_set_sizes(config: Any, derived: Mapping[str, int | None]) -> None:
    levers = {
        "world_size": "the launcher's number of processes",
        "micro_batch_size": "`per_device_train_batch_size`",
        "mini_batch_size": "`num_mini_batches`",
        "local_mini_batch_size": "`num_mini_batches`",
        "num_total_batches": "`max_steps` or `total_episodes`",
        "total_episodes": "only one of `max_steps` and `total_episodes`",
    }
    for name, value in derived.items():
        given = vars(config)[name]
        if given not in (None, value):
            lever = levers.get(name, ROLLOUT_SIZE)
            warnings.warn(f"{name}={given} is replaced by the derived value {value}. Set {lever}.", stacklevel=1)


def is_count(value: Any) -> bool:
    return value >= 0 and value % 1 == 0


def are_ids(value: Any) -> bool:
    return len(value) > 0 and all(map(is_count, value)) if isinstance(value, list | tuple) else is_count(value)


MIN_FIT_EPISODES = 8

# What a value must be, the test of that, and the fields that it holds for unless they are None.
RANGES: list[tuple[str, Callable[[Any], bool], str]] = [
    (
        "a whole number of at least 1",
        lambda x: is_count(x) and x > 0,
        "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps num_mini_batches "
        "local_rollout_forward_batch_size response_length total_episodes max_prompt_length num_ppo_epochs kl_horizon",
    ),
    (
        "a whole number of at least 1",
        lambda x: is_count(x) and x > 0,
        "local_rollout_sampling_batch_size max_tokens_per_micro_batch vllm_max_model_length vllm_tensor_parallel_size",
    ),
    ("an integer of at least 1", lambda x: operator.index(x) > 0, "num_generations num_generations_eval"),
    ("above 0 and at most 1", lambda x: 0 < x <= 1, "vllm_gpu_memory_utilization top_p"),
    (
        "a dict, or one written as JSON",
        lambda x: isinstance(x, dict) or not x,
        "model_init_kwargs chat_template_kwargs transformers_continuous_batching_config",
    ),
    ("colocate or server", lambda x: x in ("colocate", "server"), "vllm_mode"),
    ("a whole number", is_count, "num_sample_generations num_completions_to_print value_warmup_steps top_k"),
    ("one or more token ids", are_ids, "stop_token_id"),
    ("a list of texts that are not empty", lambda x: all(isinstance(text, str) and text for text in x), "stop_strings"),
    ("a whole number or a ratio below 1", lambda x: 0 < x < 1 or is_count(x), "generate_completions_steps"),
    ("at least 1, or -1 to leave it unset", lambda x: x != 0, "max_steps"),
    ("above 0", lambda x: 0 < x < math.inf, "temperature"),
    ("above 0", lambda x: x > 0, "score_clip kl_target lam_length_alpha max_approx_kl importance_weight_cap"),
    ("above 1", lambda x: x > 1, "dual_clip"),
    ("0 or more", lambda x: 0 <= x < math.inf, "kl_coef kl_loss_coef vf_coef entropy_coef value_learning_rate"),
    ("0 or more", lambda x: x >= 0, "cliprange cliprange_high cliprange_value"),
    ("0 or more", lambda x: 0 <= x < math.inf, "router_aux_loss_coef eval_temperature tool_timeout"),
    ("a whole number", is_count, "max_tool_calling_iterations final_value_episodes"),
    ("a whole number of at least 1", lambda x: is_count(x) and x > 0, "num_value_epochs"),
    ("between 0 and 1", lambda x: 0 <= x <= 1, "gamma lam lam_value min_p"),
    ("a finite number", math.isfinite, "missing_eos_penalty pass_threshold"),
    ("a list of finite numbers", lambda x: all(map(math.isfinite, x)), "reward_weights"),
    ("'eos', 'none' or None (for another token set stop_token_id)", lambda x: x in ("eos", "none"), "stop_token"),
    ("random or sequential", lambda x: x in ("random", "sequential"), "train_sampling_strategy"),
    ("left or right", lambda x: x in ("left", "right"), "reward_padding_side"),
    ("k1, k2 or k3", lambda x: x in KL_ESTIMATORS, "kl_estimator"),
    ("token-mean or sequence-mean", lambda x: x in ("token-mean", "sequence-mean"), "loss_aggregation"),
    ("a metric of PPO's, such as eval_score", lambda x: x not in ("loss", "eval_loss"), "metric_for_best_model"),
]


def check_ranges(config: Any) -> None:
    for expected, holds, names in RANGES:
        for name in names.split():
            value = getattr(config, name, None)
            with suppress(TypeError):
                if value is None or holds(value):
                    continue
            raise ValueError(f"{name} must be {expected}, but is {value!r}.")


def check_rollout_settings(config: Any) -> None:
    for name, (fine, reason) in UNSUPPORTED.items():
        value = getattr(config, name)
        if value is not None and value != fine:
            raise ValueError(f"{name}={value!r} is not supported: {reason}. Remove the setting.")
    if config.accelerator_config.split_batches or config.accelerator_config.dispatch_batches:
        raise ValueError("Remove split_batches and dispatch_batches: each process draws its own share of a rollout.")
    if "lomo" in config.optim.value or "layerwise" in config.optim.value:
        raise ValueError(f"optim={config.optim.value!r} steps inside the backward pass. Choose another optimizer.")
    check_ranges(config)
    if config.max_steps < 0 and config.total_episodes is None and not config.num_train_epochs > 0:
        raise ValueError(f"num_train_epochs must be above 0, but is {config.num_train_epochs!r}.")
    if config.stop_token == "eos" and config.stop_token_id is not None:
        raise ValueError("Set either stop_token='eos' or stop_token_id, which takes a list, not both.")
    if config.mask_truncated_completions and config.missing_eos_penalty:
        raise ValueError("mask_truncated_completions drops the responses that missing_eos_penalty acts on. Keep one.")
    if config.pass_threshold != type(config).pass_threshold and not config._reports_pass_rates:
        raise ValueError("pass_threshold acts only on pass@k. Set num_generations_eval too.")
    if config.generate_completions_strategy == "epoch" and config.generate_completions_steps is not None:
        raise ValueError("generate_completions_strategy='epoch' takes no generate_completions_steps. Remove one.")


def check_engine_settings(config: Any) -> None:
    vllm, batching = config.use_vllm, config.use_transformers_continuous_batching
    if vllm and batching:
        raise ValueError("use_vllm and use_transformers_continuous_batching are both set. Keep one engine.")
    colocated = (
        "model_impl",
        "gpu_memory_utilization",
        "max_model_length",
        "enable_sleep_mode",
        "tensor_parallel_size",
    )
    served = ("server_base_url", "server_host", "server_port", "server_timeout", "group_port")
    needs = {
        "vllm_mode": (vllm, "use_vllm=True"),
        "vllm_importance_sampling_correction": (vllm or batching, "use_vllm=True or continuous batching"),
        "transformers_continuous_batching_config": (batching, "use_transformers_continuous_batching=True"),
    }
    for mode, names in (("colocate", colocated), ("server", served)):
        need = vllm and config.vllm_mode == mode, f"use_vllm=True and vllm_mode={mode!r}"
        needs |= {f"vllm_{name}": need for name in names}
    for name, (acts, condition) in needs.items():
        if not acts and getattr(config, name) != getattr(type(config), name):
            raise ValueError(f"{name} acts only with {condition}. Set that, or remove it.")


def check_ppo_settings(config: Any) -> None:
    if config.importance_weight_cap is not None and not config.vllm_importance_sampling_correction:
        raise ValueError("importance_weight_cap contradicts vllm_importance_sampling_correction=False. Remove one.")
    if config.kl_target is not None and config.kl_coef == 0:
        raise ValueError("kl_target scales kl_coef, which cannot leave 0. Set kl_coef above 0.")
    if config.kl_target is None and config.kl_horizon != type(config).kl_horizon:
        raise ValueError("kl_horizon only acts on an adaptive coefficient. Set kl_target too.")
    if config.hub_value_model_id is not None:
        if not config.save_value_model:
            raise ValueError("hub_value_model_id names the critic's repo. Set save_value_model=True to publish it.")
        if config.hub_value_model_id.lower() == (config.hub_model_id or "").lower():
            raise ValueError("hub_value_model_id and hub_model_id must differ: each repo holds one model.")
    if config._extra_value_epochs < 0:
        raise ValueError(f"num_value_epochs must be at least num_ppo_epochs, which is {config.num_ppo_epochs}.")
    if 0 < config.final_value_episodes < MIN_FIT_EPISODES:
        raise ValueError(f"final_value_episodes must be 0, or at least {MIN_FIT_EPISODES} so that some are held out.")
    critic_alone = {"value_warmup_steps": config.value_warmup_steps, "num_value_epochs": config._extra_value_epochs}
    for name, is_set in critic_alone.items():
        if is_set and config.ddp_find_unused_parameters is False:
            raise ValueError(f"{name} leaves the policy unused. Remove ddp_find_unused_parameters=False.")
