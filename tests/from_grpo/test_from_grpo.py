"""Scripts for GRPO, with only their import changed."""

import dataclasses
import inspect
import json
from pathlib import Path

import pytest
import torch
import trl
from peft import PeftModel, get_peft_model
from transformers import BitsAndBytesConfig, HfArgumentParser

import hf_ppo_ext
from hf_ppo_ext.config.recipes import load_recipe
from hf_ppo_ext.from_grpo import GRPOConfig, GRPOTrainer
from tests.support import tiny

SMALL = {"use_cpu": True, "max_completion_length": 4, "max_steps": 2, "per_device_train_batch_size": 4}
SMALL |= {"num_generations": 2, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}


def build(folder, model=None, parts=None, **settings):
    args = GRPOConfig(str(folder), **SMALL | settings)
    return GRPOTrainer(
        model or tiny.policy(), tiny.high_tokens, args, tiny.prompts(), None, tiny.tokenizer(), **parts or {}
    )


def test_it_has_every_field_of_the_installed_trl_with_its_default():
    ours = {each.name: each for each in dataclasses.fields(GRPOConfig)}
    for theirs in dataclasses.fields(trl.GRPOConfig):
        assert (ours[theirs.name].default, ours[theirs.name].init) == (theirs.default, theirs.init), theirs.name
    config, theirs = GRPOConfig(use_cpu=True), {each.name for each in dataclasses.fields(trl.GRPOConfig)}
    for name in (
        load_recipe("verifiable").keys()
        - theirs
        - {"response_length", "num_ppo_epochs", "cliprange_high", "value_learning_rate"}
    ):
        assert getattr(config, name) == load_recipe("verifiable")[name]
    assert (config.response_length, config.num_ppo_epochs, config.clip_high, config.gradient_checkpointing) == (
        512,
        1,
        0.2,
        True,
    )


def test_the_trainer_has_the_installed_trls_signature():
    theirs, ours = (inspect.signature(each).parameters for each in (trl.GRPOTrainer, GRPOTrainer))
    assert [(each.name, each.default) for each in theirs.values()] == [
        (each.name, each.default) for each in ours.values()
    ][: len(theirs)]


def test_it_trains_as_the_main_trainer_does_under_our_names(tmp_path):
    theirs = {"beta": 0.3, "epsilon": 0.01, "epsilon_high": 0.02, "delta": 1.5, "loss_type": "grpo"}
    theirs |= {"num_iterations": 2, "steps_per_generation": 2, "max_steps": 8, "shuffle_dataset": False}
    ours = {"kl_loss_coef": 0.3, "cliprange": 0.01, "cliprange_high": 0.02, "dual_clip": 1.5, "response_length": 4}
    ours |= {"loss_aggregation": "sequence-mean", "num_ppo_epochs": 2, "num_mini_batches": 2, "num_generations": 2}
    ours |= {
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
        "per_device_train_batch_size": 4,
    }
    both = {"learning_rate": 0.01, "value_warmup_steps": 0}
    trainer = build(tmp_path, **theirs, **both)
    trainer.train()
    assert tiny.column(trainer, "optimizer_steps") == [4, 4]
    main = tiny.trained(tmp_path, **load_recipe("verifiable") | ours | both | {"value_learning_rate": 0.01})
    assert tiny.distance(trainer, main) < 1e-6 < tiny.distance(main.policy_model, tiny.policy())


def test_flags_and_yaml_keys_act_under_trls_parser(tmp_path):
    (tmp_path / "run.yaml").write_text("max_completion_length: 77\nbeta: 0.04\nuse_cpu: true\nwarmup_ratio: 0.1\n")
    [args] = trl.TrlParser([GRPOConfig]).parse_args_and_config(
        ["--config", str(tmp_path / "run.yaml"), "--epsilon", "0.1"]
    )
    assert (args.response_length, args.kl_loss_coef, args.cliprange, args.warmup_steps) == (77, 0.04, 0.1, 0.1)
    assert "--steps_per_generation" in HfArgumentParser(GRPOConfig).format_help()
    args.max_completion_length = 9
    changed = dataclasses.replace(args, beta=0.5)
    assert (changed.response_length, changed.kl_loss_coef, changed.to_dict()["response_length"]) == (9, 0.5, 9)


def test_it_resumes_shows_completions_and_saves_a_critic(tmp_path, capsys):
    settings = {"save_strategy": "steps", "save_steps": 2, "num_iterations": 2, "max_steps": 4, "value_warmup_steps": 0}
    whole, resumed = build(tmp_path, log_completions=True, **settings), build(tmp_path / "again", **settings)
    whole.train()
    assert "model response" in capsys.readouterr().out
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert "model response" not in capsys.readouterr().out and tiny.distance(whole, resumed) == 0
    assert hf_ppo_ext.Critic.from_pretrained(tmp_path / "checkpoint-2").score("w7")


@pytest.mark.parametrize("way", ["config", "model", "quantized"])
@pytest.mark.filterwarnings("ignore:The run is no longer than value_warmup_steps")
def test_a_policy_with_lora_gets_a_critic_with_lora(way, tmp_path):
    model, parts = (
        tiny.store(tiny.policy(hidden_size=64, intermediate_size=64), tmp_path / "base"),
        {"peft_config": tiny.lora()},
    )
    if way == "model":
        model, parts = get_peft_model(tiny.policy(), tiny.lora()), {}
    if way == "quantized":
        pytest.importorskip("bitsandbytes")
        parts["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True)
    trainer = build(tmp_path / "run", model, parts)
    trainer.train()
    trainer.save_model()
    assert isinstance(trainer.value_model, PeftModel)
    assert getattr(trainer.policy_model, "is_loaded_in_4bit", False) == (way == "quantized")


@pytest.mark.filterwarnings("ignore:The run is no longer than value_warmup_steps")
def test_an_optimizer_for_the_policy_alone_still_gets_a_calibrated_head(tmp_path):
    model = tiny.policy()
    with pytest.warns(UserWarning, match="no weight of the critic"):
        trainer = build(tmp_path, model, {"optimizers": (torch.optim.SGD(model.parameters(), 0.1), None)})
    trainer.train()
    assert trainer.value_model.score.weight.any()


def test_what_has_no_meaning_is_accepted_at_its_default_and_else_refused_with_the_reason(tmp_path):
    idle = {"use_vllm": False, "vllm_gpu_memory_utilization": 0.7, "disable_dropout": True, "scale_rewards": "group"}
    assert GRPOConfig(use_cpu=True, **idle).applied_weight_cap is None
    assert GRPOConfig(use_cpu=True, use_transformers_paged=True).applied_weight_cap == 3
    for settings, message in (
        ({"scale_rewards": False}, "no meaning with a critic"),
        ({"sync_ref_model": True}, "reference stays fixed"),
        ({"loss_type": "sapo"}, "loss_type must be dapo"),
        ({"steps_per_generation": 3, "gradient_accumulation_steps": 2}, "cannot span rollouts"),
        ({"generation_batch_size": 12}, "generation_batch_size=12 must be"),
        ({"response_length": 9}, "write `max_completion_length`"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            GRPOConfig(use_cpu=True, **settings)
    with pytest.raises(TypeError, match=r"Import the config from hf_ppo_ext\.from_grpo"):
        GRPOTrainer(tiny.policy(), args=tiny.settings(tmp_path))


def test_the_main_classes_point_here_and_never_to_classic(tmp_path):
    theirs = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False)
    for attempt in (lambda: hf_ppo_ext.PPOConfig(beta=0.1, log_with=None), lambda: hf_ppo_ext.PPOTrainer(theirs)):
        with pytest.raises(TypeError, match="from_grpo") as caught:
            attempt()
        assert "classic" not in str(caught.value)


def test_all_step_counts_become_rollouts_once(tmp_path):
    settings = {"num_iterations": 2, "steps_per_generation": 2, "max_steps": 400, "save_steps": 100, "eval_steps": 50}
    settings |= {
        "eval_delay": 200,
        "lr_scheduler_type": "warmup_stable_decay",
        "lr_scheduler_kwargs": {"num_decay_steps": 100},
    }
    trainer = build(tmp_path, **settings)
    for args in (trainer.args, dataclasses.replace(trainer.args).by_rollout()):
        counts = args.max_steps, args.save_steps, args.eval_steps, args.eval_delay, args.num_mini_batches
        assert counts == (100, 26, 13, 50, 2) and args.lr_scheduler_kwargs == {"num_decay_steps": 25}
    trainer.args.steps_per_generation = 4
    with pytest.raises(ValueError, match="steps_per_generation cannot change"):
        trainer.train()
    with pytest.warns(UserWarning, match="policy will not train"):
        build(tmp_path, num_iterations=4, max_steps=12)


def test_generation_batch_size_sets_the_rollout(tmp_path):
    trainer = build(tmp_path, generation_batch_size=8, max_steps=4, value_warmup_steps=0)
    trainer.train()
    assert tiny.column(trainer, "episode") == [8, 16] and tiny.column(trainer, "optimizer_steps") == [2, 2]


@pytest.mark.parametrize("name", ["vllm_importance_sampling_clip_max", "vllm_importance_sampling_cap"])
def test_the_cap_on_importance_weights_acts_under_both_names(name, tmp_path):
    stale = {"max_staleness": 1, "value_warmup_steps": 0, "learning_rate": 0.01, "max_steps": 3}
    theirs, ours, default = (
        build(tmp_path, **stale, **cap) for cap in ({name: 1.0}, {"importance_weight_cap": 1.0}, {})
    )
    for trainer in (theirs, ours, default):
        trainer.train()
    assert tiny.distance(theirs, ours) == 0 < tiny.distance(theirs, default)


@pytest.mark.filterwarnings("ignore:The run is no longer than value_warmup_steps")
def test_trust_remote_code_runs_the_code_in_the_models_folder(tmp_path):
    folder = Path(tiny.store(tiny.policy(), tmp_path / "base"))
    (folder / "own.py").write_text("from transformers import LlamaForCausalLM\n\nclass Own(LlamaForCausalLM): ...\n")
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="has code of its own"):
        build(tmp_path / "run", str(folder))
    assert type(build(tmp_path / "run", str(folder), trust_remote_code=True).policy_model).__name__ == "Own"


def test_the_users_config_stays_as_it_is(tmp_path):
    config = GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, max_steps=4, max_completion_length=4)
    before = config.to_dict()
    GRPOTrainer(tiny.policy(), tiny.high_tokens, config, tiny.prompts(), processing_class=tiny.tokenizer())
    assert config.to_dict() == before
