"""Error messages for keywords of TRL's earlier PPO and of its GRPO, which say what to use here instead."""

from collections.abc import Iterable

# Keywords of TRL's earlier PPO APIs, and what takes their place.
OLD_KEYWORDS = {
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
    "tracker_project_name": "`project`",
    "accelerator_kwargs": "`accelerator_config`",
    "optimize_cuda_cache": "`torch_empty_cache_steps`",
    "optimize_device_cache": "`torch_empty_cache_steps`",
}

CLASSIC_ADVICE = "For a script of TRL 0.11 or earlier, import PPOConfig and PPOTrainer from hf_ppo_ext.classic."
FROM_GRPO_ADVICE = "To keep GRPO's names and defaults, import PPOConfig and PPOTrainer from hf_ppo_ext.from_grpo."

# Keywords of GRPO, and their equivalents here
RENAMED = {
    "beta": "`kl_coef` for a penalty in the reward, or `kl_loss_coef` for GRPO's term in the loss",
    "max_completion_length": "`response_length`",
    "epsilon": "`cliprange`",
    "epsilon_high": "`cliprange_high`",
    "delta": "`dual_clip`",
    "num_iterations": "`num_ppo_epochs`",
    "loss_type": "`loss_aggregation`, `policy_loss`, or an override of `compute_policy_loss`",
    "steps_per_generation": "`num_mini_batches`, the optimizer steps in a pass over one rollout",
    "generation_batch_size": "`per_device_train_batch_size` × `gradient_accumulation_steps` × processes",
    "shuffle_dataset": "`train_sampling_strategy`, which is `random` or `sequential`",
    "log_completions": "`generate_completions_steps`",
    "trust_remote_code": "a key of `model_init_kwargs`",
    "quantization_config": "a key of `model_init_kwargs`",
    "use_transformers_paged": "`use_transformers_continuous_batching`",
    "vllm_importance_sampling_cap": "`importance_weight_cap`",
    "vllm_importance_sampling_clip_max": "`importance_weight_cap`",
}

# Keywords of GRPO that have no equivalent, grouped by the reason
REMOVED = {
    "has no meaning with a critic, whose values replace a group's statistics (see `normalize_scores`)": (
        "scale_rewards multi_objective_aggregation"
    ),
    "belongs to another loss, for which you can override `compute_policy_loss`": (
        "top_entropy_quantile off_policy_mask_threshold use_bias_correction_kl "
        "sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_k_neg vespo_lambda_pos vespo_lambda_neg"
    ),
    "is not needed, since dropout is always off": "disable_dropout",
    "is not needed, since logits are always computed in fp32": "cast_lm_head_to_fp32",
    "is not needed, since the trainer lays out its own batches and cache": "pad_to_multiple_of cache_implementation",
    "is not supported: only `temperature`, `top_k`, `top_p` and `min_p` shape the sampling": (
        "generation_kwargs repetition_penalty vllm_structured_outputs_regex"
    ),
    "is not supported: the reference stays fixed": "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps",
    "is not supported: `entropy_coef` is constant, unless a callback changes it": (
        "use_adaptive_entropy entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target"
    ),
    "is not supported: each token's weight is capped at `importance_weight_cap`": (
        "vllm_importance_sampling_mode vllm_importance_sampling_clip_min"
    ),
    "is not supported: `generate_completions_steps` shows one text for each prompt": (
        "log_multimodal log_unique_prompts log_completions_hub_repo"
    ),
}

WHY_REMOVED = {name: reason for reason, names in REMOVED.items() for name in names.split()}
GRPO_ADVICE = {name: f"`{name}` is {ours} here" for name, ours in RENAMED.items()} | {
    name: f"remove `{name}`, which {reason}" for name, reason in WHY_REMOVED.items()
}


def refuse_old_keywords(owner: str, keywords: Iterable[str]) -> None:
    if advice := [GRPO_ADVICE[name] for name in sorted(keywords) if name in GRPO_ADVICE]:
        raise TypeError(f"{owner} got keywords of GRPO: {'; '.join(advice)}. {FROM_GRPO_ADVICE}")
    if advice := [f"`{name}` is now {OLD_KEYWORDS[name]}" for name in sorted(keywords) if name in OLD_KEYWORDS]:
        raise TypeError(f"{owner} got keywords of an older API: {'; '.join(advice)}. {CLASSIC_ADVICE}")
