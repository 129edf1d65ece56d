import copy
import dataclasses
import pickle

import pytest
from transformers import HfArgumentParser, TrainingArguments
from trl import TrlParser

from hf_ppo_ext import OnPolicyConfig, PPOConfig
from tests.support import tiny


@pytest.mark.parametrize("parser", [HfArgumentParser, TrlParser])
@pytest.mark.parametrize("config", [OnPolicyConfig, PPOConfig])
def test_flags_parse_and_have_help(parser, config):
    flags = "--stop_token eos --generate_completions_steps 0.25 --total_episodes 64 --chat_template_kwargs"
    [args] = parser(config).parse_args_into_dataclasses([*flags.split(), '{"a": "b"}'])
    assert (args.stop_token, args.generate_completions_strategy, args.total_episodes) == ("eos", "steps", 64)
    assert args.chat_template_kwargs == {"a": "b"}
    assert "--response_length" in parser(config).format_help()
    stock = {field.name for field in dataclasses.fields(TrainingArguments)}
    assert all(field.metadata["help"] for field in dataclasses.fields(config) if field.name not in stock)


def test_defaults_work_on_a_cpu_and_survive_copying():
    args = PPOConfig(use_cpu=True, stop_token="eos")
    assert (args.bf16, args.max_grad_norm, args.logging_steps, args.gradient_checkpointing) == (False, 0, 1, False)
    for twin in (copy.deepcopy(args), pickle.loads(pickle.dumps(args)), dataclasses.replace(args)):
        assert twin.to_dict() == args.to_dict()
    assert args.to_dict()["stop_token"] == "eos"


def test_derived_fields_are_filled_in_and_follow_changes(tmp_path):
    trainer = tiny.trainer(
        tmp_path, gradient_accumulation_steps=3, num_mini_batches=2, max_steps=-1, num_train_epochs=2
    )
    expected = {"world_size": 1, "local_batch_size": 12, "batch_size": 12, "micro_batch_size": 4, "total_episodes": 32}
    expected |= {"mini_batch_size": 6, "local_mini_batch_size": 6, "num_total_batches": 3}
    assert {name: getattr(trainer.args, name) for name in expected} == expected
    again = type(trainer)(trainer.args, tiny.tokenizer(), tiny.policy(), train_dataset=tiny.prompts(24))
    assert (again.args.total_episodes, again.args.num_total_batches) == (48, 4)


@pytest.mark.parametrize(
    "setting",
    [
        *({name: 0} for name in ("temperature", "response_length", "num_ppo_epochs", "max_prompt_length", "max_steps")),
        *({name: -1} for name in ("kl_coef", "gamma", "cliprange", "score_clip", "value_warmup_steps", "entropy_coef")),
        *(
            {name: "other"}
            for name in ("stop_token", "kl_estimator", "loss_aggregation", "kl_coef", "hub_value_model_id")
        ),
        *({name: True} for name in ("auto_find_batch_size", "batch_eval_metrics", "ddp_static_graph")),
        *({name: "settings.json"} for name in ("model_init_kwargs", "chat_template_kwargs")),
        {"transformers_continuous_batching_config": "settings.json", "use_transformers_continuous_batching": True},
        {"num_mini_batches": 3},
        *({"num_generations": value} for value in (0, 3)),
        *({name: -1} for name in ("top_k", "top_p", "min_p", "eval_temperature", "num_generations_eval")),
        {"pass_threshold": 0.5},
        {"mask_truncated_completions": True, "missing_eos_penalty": 1.0},
        {"generate_completions_steps": 2.5},
        {"generate_completions_steps": 2, "generate_completions_strategy": "epoch"},
        {"dual_clip": 0.5},
        {"neftune_noise_alpha": 5.0},
        {"kl_horizon": 100},
        {"kl_target": 6.0, "kl_coef": 0.0},
        {"stop_token_id": 0, "stop_token": "eos"},
        {"metric_for_best_model": "loss"},
        {"train_sampling_strategy": "group_by_length"},
        {"hub_value_model_id": "a/b", "hub_model_id": "a/B", "save_value_model": True},
    ],
    ids=str,
)
def test_bad_settings_are_refused_by_name(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        PPOConfig(**setting)


def test_old_keywords_name_todays(tmp_path):
    with pytest.raises(TypeError, match=r"`init_kl_coef` is now `kl_coef`; `ppo_epochs` is now `num_ppo_epochs`"):
        PPOConfig(ppo_epochs=2, init_kl_coef=0.2)
    with pytest.raises(TypeError, match=r"`dataset` is now `train_dataset`.*classic"):
        tiny.trainer(tmp_path, dataset=[])
    with pytest.warns(UserWarning, match="batch_size=64.*gradient_accumulation_steps"):
        PPOConfig(batch_size=64)


def test_ligers_loss_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Remove fused_linear_cross_entropy"):
        tiny.trainer(tmp_path, use_liger_kernel=True, liger_kernel_config={"fused_linear_cross_entropy": True})


def test_grpos_keywords_name_ours_or_say_why_they_go():
    ours = "`beta` is `kl_coef`.*`cliprange`.*`response_length`.*`num_ppo_epochs`.*`scale_rewards`.*with a critic"
    with pytest.raises(TypeError, match=ours):
        PPOConfig(beta=0.0, epsilon=0.2, max_completion_length=256, num_iterations=1, scale_rewards="batch")


def test_torch_dtype_is_taken_for_dtype(tmp_path):
    tiny.policy().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="trained in bfloat16"):
        trainer = tiny.trainer(tmp_path, model=str(tmp_path), model_init_kwargs={"torch_dtype": "bfloat16"})
    assert str(trainer.policy_model.dtype) == "torch.bfloat16"
    with pytest.raises(ValueError, match="both `dtype` and `torch_dtype`"):
        tiny.trainer(tmp_path, model=str(tmp_path), model_init_kwargs={"torch_dtype": "bfloat16", "dtype": "float32"})
