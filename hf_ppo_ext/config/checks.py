"""Up-front checks that reject settings that are out of range, contradictory, outdated or without effect on PPO."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from .bounds import PROMPT, Unset, check_bounds

MIN_FIT_EPISODES = 8
MAX_VLLM_TEMPERATURE = 2
# For each `vllm_mode`, the settings that act only in it, without their `vllm_`
VLLM_SETTINGS = {
    "colocate": (
        "model_impl",
        "gpu_memory_utilization",
        "max_model_length",
        "enable_sleep_mode",
        "tensor_parallel_size",
    ),
    "server": ("server_base_url", "server_host", "server_port", "server_timeout", "group_port"),
}
ROLLOUT_SIZE = "`per_device_train_batch_size` × `gradient_accumulation_steps` (× processes)"

NO_PREDICTIONS = "evaluation scores samples and keeps no predictions"

# Trainer settings that PPO does not support: the one accepted value, and the reason.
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


def _unsupported(config: Any) -> Iterator[str]:
    """Yield a refusal for each of Trainer's settings that PPO cannot honour."""
    for name, (fine, reason) in UNSUPPORTED.items():
        value = getattr(config, name)
        if value is not None and value != fine:
            yield f"{name}={value!r} is not supported: {reason}. Remove the setting."
    if config.accelerator_config.split_batches or config.accelerator_config.dispatch_batches:
        yield "Remove split_batches and dispatch_batches: each process draws its own share of a rollout."
    optimizer = getattr(config.optim, "value", config.optim)
    if "lomo" in optimizer or "layerwise" in optimizer:
        yield f"optim={optimizer!r} steps inside the backward pass. Choose another optimizer."


def check_rollout_settings(config: Any) -> None:
    check_bounds(vars(config), type(config), _unsupported(config))
    if config.max_steps < 0 and config.total_episodes is None and not config.num_train_epochs > 0:
        raise ValueError(f"num_train_epochs must be above 0, but is {config.num_train_epochs!r}.")
    if config.stop_token == "eos" and config.stop_token_id is not None:
        raise ValueError("Set either stop_token='eos' or stop_token_id, which takes a list, not both.")
    if config.mask_truncated_completions and config.missing_eos_penalty:
        raise ValueError("mask_truncated_completions drops the responses that missing_eos_penalty acts on. Keep one.")
    if config.pass_threshold != type(config).pass_threshold and not config.reports_pass_rates:
        raise ValueError("pass_threshold acts only on pass@k. Set num_generations_eval too.")
    if config.generate_completions_strategy == "epoch" and config.generate_completions_steps is not None:
        raise ValueError("generate_completions_strategy='epoch' takes no generate_completions_steps. Remove one.")


def check_engine_settings(config: Any, accepts_idle: bool) -> None:
    vllm, batching = config.use_vllm, config.use_transformers_continuous_batching
    if vllm and batching:
        raise ValueError("use_vllm and use_transformers_continuous_batching are both set. Keep one engine.")
    if vllm and max(config.temperature, config.eval_temperature or 0) > MAX_VLLM_TEMPERATURE:
        raise ValueError(
            f"vLLM samples at a temperature of at most {MAX_VLLM_TEMPERATURE}. Lower it, or drop use_vllm."
        )
    needs = {
        "vllm_mode": (vllm, "use_vllm=True"),
        "vllm_importance_sampling_correction": (
            vllm or batching or getattr(config, "max_staleness", 0),
            "use_vllm=True, continuous batching or max_staleness=1",
        ),
        "transformers_continuous_batching_config": (batching, "use_transformers_continuous_batching=True"),
    }
    for mode, names in VLLM_SETTINGS.items():
        need = vllm and config.vllm_mode == mode, f"use_vllm=True and vllm_mode={mode!r}"
        needs |= {f"vllm_{name}": need for name in names}
    for name, (acts, condition) in needs.items():
        if not (acts or accepts_idle) and getattr(config, name) != getattr(type(config), name):
            raise ValueError(f"{name} acts only with {condition}. Set that, or remove it.")


def read_card_prompt(prompt: Any) -> Any:
    """Check a `model_card_prompt`, and return it as a text or a list of messages. A flag gives a chat as JSON."""
    if isinstance(prompt, str) and re.match(r"\s*\[\s*\{", prompt):
        try:
            prompt = json.loads(prompt)
        except json.JSONDecodeError as error:
            raise ValueError(f"model_card_prompt looks like a chat, but is not valid JSON: {error}.") from error
    PROMPT.check("model_card_prompt", prompt)
    return prompt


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
    if config.policy_loss == "sao" and config.dual_clip is not None:
        raise ValueError("policy_loss='sao' drops the tokens that dual_clip would act on. Remove dual_clip.")
    if config.policy_loss == "cispo" and config.dual_clip is not None:
        raise ValueError("CISPO's loss already caps the weight of every token. Remove dual_clip.")
    if config.importance_sampling_level == "sequence" and config.policy_loss in ("sao", "dppo"):
        raise ValueError(
            f"policy_loss={config.policy_loss!r} bounds each token by itself. Remove importance_sampling_level."
        )
    if not isinstance(config.lam, Unset) and None not in (config.lam_length_alpha, config.lam_value):
        raise ValueError("lam_length_alpha and lam_value, as some recipes set them, replace lam. Change those instead.")
    if config.extra_value_epochs < 0:
        raise ValueError(f"num_value_epochs must be at least num_ppo_epochs, which is {config.num_ppo_epochs}.")
    if 0 < config.final_value_episodes < MIN_FIT_EPISODES:
        raise ValueError(f"final_value_episodes must be 0, or at least {MIN_FIT_EPISODES} so that some are held out.")
    critic_alone = {"value_warmup_steps": config.value_warmup_steps, "num_value_epochs": config.extra_value_epochs}
    for name, is_set in critic_alone.items():
        if is_set and config.ddp_find_unused_parameters is False:
            raise ValueError(f"{name} leaves the policy unused. Remove ddp_find_unused_parameters=False.")
