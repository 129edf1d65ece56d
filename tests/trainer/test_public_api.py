"""What programs may rely on. A release may add to these lists, at the end, and may take nothing away."""

import dataclasses
import inspect
import operator

import pytest
import transformers

import hf_ppo_ext
from hf_ppo_ext import reports, types

SIGNATURES = {
    "PPOTrainer": "args processing_class model ref_model reward_model train_dataset value_model data_collator "
    "eval_dataset optimizers callbacks peft_config reward_funcs reward_processing_classes rollout_func "
    "value_peft_config tools environment_factory gym_factory",
    "PPOTrainer.train": "resume_from_checkpoint",
    "PPOTrainer.generate": "queries max_new_tokens return_prompt",
    "PPOTrainer.step": "queries responses scores response_masks",
    "PPOTrainer.resume": "checkpoint",
    "PPOTrainer.generate_completions": "sampling",
    "PPOTrainer.save_pretrained": "save_directory",
    "PPOTrainer.push_to_hub": "commit_message blocking token revision private",
    "PolicyAndValueWrapper": "policy value_model processing_class",
    "PolicyAndValueWrapper.save_pretrained": "save_directory processing_class max_shard_size",
    "PolicyAndValueWrapper.from_pretrained": "name_or_path value_model_name_or_path",
    "PolicyAndValueWrapper.push_to_hub": "repo_id value_repo_id commit_message private token revision",
    "KLRewardTransform": "actor coef estimator target horizon temperature ref_model batch_size",
    "KLRewardTransform.__call__": "queries responses rewards response_masks",
    "KLRewardTransform.update": "kl episodes",
    "AutoModelForCausalLMWithValueHead.from_pretrained": "pretrained_model_name_or_path peft_config is_trainable",
    "AutoModelForCausalLMWithValueHead.push_to_hub": "repo_id commit_message private token revision",
    "AutoModelForSeq2SeqLMWithValueHead.from_pretrained": "pretrained_model_name_or_path peft_config",
    "Critic.from_pretrained": "name_or_path batch_size",
    "PPOTrainer.fit_critic": (
        "episodes dataset target learning_rate batch_size max_epochs held_out_share exploration_temperature layer_decay"
    ),
    "PPOTrainer.evaluate_critic": "eval_dataset prefixes continuations target",
    "PPOConfig.from_recipe": "name",
    "Critic.fit": "model dataset output_dir eval_dataset",
    "Critic.rank": "prompt responses",
    "Critic.score": "texts responses",
    "Critic.token_values": "texts",
    "Critic.generate": "policy prompts max_new_tokens num_candidates chunk_tokens temperature seed",
    "PPOTrainer.compute_rewards": "rollout scores old",
    "PPOTrainer.compute_advantages": "rollout rewards old",
    "PPOTrainer.compute_policy_loss": "batch",
    "PPOTrainer.compute_value_loss": "batch",
    "PPOTrainer.whiten": "values mask keep_mean",
}
RECORDS = {
    types.Rollout: "episodes lengths policy_mask value_mask trained",
    types.Episode: "prompt response stopped mask group",
    types.Prompt: "ids content columns",
    types.Scores: "final per_token totals given",
    types.RolloutEvaluation: "logprobs values ref_logprobs sampler_logprobs kl kl_coef",
    types.PolicyBatch: "mask logprobs entropy old_logprobs ref_logprobs advantages episodes sampler_logprobs",
    types.ValueBatch: "mask values old_values returns episodes scale",
    types.TokenLoss: "loss metrics",
    reports.CriticFit: "target episodes errors error constant_error",
    reports.CriticReport: "target continuations middle_tokens warning start middle end",
    reports.Agreement: "prefixes correlation interval ceiling true_correlation true_interval mean_error "
    "mean_absolute_error beats_constant calibration",
}
FIELDS_BEYOND_TRL = (
    "model_init_kwargs chat_template_kwargs max_prompt_length generate_completions_strategy generate_completions_steps "
    "num_completions_to_print reward_weights reward_label normalize_scores score_clip kl_target kl_horizon "
    "kl_loss_coef lam_value lam_length_alpha cliprange_high dual_clip entropy_coef loss_aggregation max_approx_kl "
    "importance_weight_cap value_learning_rate value_warmup_steps save_value_model hub_value_model_id max_shard_size "
    "keep_model_dtype stop_strings num_generations num_generations_eval eval_temperature pass_threshold top_p top_k "
    "min_p mask_truncated_completions max_tool_calling_iterations tool_timeout tools_in_threads "
    "num_value_epochs final_value_episodes reward_padding_side max_turns max_turn_length "
    "whiten_advantages policy_loss value_bounds freeze_value_attention max_staleness importance_sampling_level"
)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = [
        each for each in inspect.signature(operator.attrgetter(name)(hf_ppo_ext)).parameters if each != "self"
    ]
    assert parameters[: len(SIGNATURES[name].split())] == SIGNATURES[name].split()


def test_names_and_classes():
    assert {name.split(".")[0] for name in SIGNATURES} | {
        "OnPolicyConfig",
        "PPOConfig",
        "PreTrainedModelWrapper",
    } == set(hf_ppo_ext.__all__)
    assert set(FIELDS_BEYOND_TRL.split()) <= {field.name for field in dataclasses.fields(hf_ppo_ext.PPOConfig)}
    assert issubclass(hf_ppo_ext.PPOTrainer, transformers.Trainer)
    assert hf_ppo_ext.PPOConfig.__mro__[1:3] == (hf_ppo_ext.OnPolicyConfig, transformers.TrainingArguments)


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.__name__)
def test_records(record):
    assert set(RECORDS[record].split()) <= {*record.__annotations__, *dir(record)}
