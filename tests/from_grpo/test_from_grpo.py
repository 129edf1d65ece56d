"""Scripts for GRPO, with only their import changed."""

import dataclasses
import inspect
import json
from pathlib import Path

import pytest
import torch
import trl
from peft import PeftModel, get_peft_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import BitsAndBytesConfig, HfArgumentParser

import hf_ppo_ext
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
    config = GRPOConfig(use_cpu=True)
    assert (config.response_length, config.num_ppo_epochs, config.clip_high, config.kl_coef) == (512, 1, 0.2, 0)
    assert config.gradient_checkpointing


def test_the_trainer_has_the_installed_trls_signature():
    theirs, ours = (inspect.signature(each).parameters for each in (trl.GRPOTrainer, GRPOTrainer))
    assert [(each.name, each.default) for each in theirs.values()] == [
        (each.name, each.default) for each in ours.values()
    ][: len(theirs)]


def test_it_trains_as_the_main_trainer_does_with_its_default_critic_from_the_first_step(tmp_path):
    both = {"learning_rate": 0.05, "optim": "sgd", "temperature": 1.0, "max_grad_norm": 1.0, "num_generations": 2}
    trainer = build(tmp_path, shuffle_dataset=False, ddp_find_unused_parameters=False, **both)
    trainer.train()
    ours = {"kl_coef": 0.0, "response_length": 4, "num_ppo_epochs": 1, "train_sampling_strategy": "sequential"}
    main = tiny.trained(tmp_path, **ours, **both)
    assert tiny.distance(trainer, main) < 1e-6 < min(tiny.column(trainer, "grad_norm"))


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


@pytest.mark.parametrize(
    "more",
    [{}, pytest.param({"max_staleness": 1, "steps_per_generation": 2, "num_iterations": 1}, marks=pytest.mark.slow)],
    ids=str,
)
def test_it_resumes_exactly_after_a_rollout_and_samples_again_within_one(more, tmp_path, capsys):
    settings = {"save_strategy": "steps", "save_steps": 1, "num_iterations": 2, "max_steps": 6, "learning_rate": 0.01}
    seen, trainers = {}, {}
    for start in (0, 2, 3):
        own = seen[start] = []

        def reward(prompts, completion_ids, trainer_state, own=own):
            own.append((trainer_state.global_step, prompts))
            return tiny.high_tokens(completion_ids)

        changes = {"save_strategy": "no"} if start else {"log_completions": True}
        trainer = trainers[start] = build(tmp_path / str(start), **settings | more | changes)
        trainer.reward_funcs[0] = reward
        trainer.train(str(tmp_path / f"0/checkpoint-{start}") if start else None)
        assert ("Training episodes at step 6" in capsys.readouterr().out) == (not start)
    assert tiny.distance(trainers[0], trainers[2]) == 0
    assert [step for step, _ in seen[0]] == [0, 2, 4] and seen[3] == [(3, seen[0][1][1]), seen[0][2]]
    assert ("sampling/importance_sampling_ratio/max" in tiny.logs(trainers[0])[2]) == bool(more)
    assert hf_ppo_ext.Critic.from_pretrained(tmp_path / "0/checkpoint-2").score("w7")


@pytest.mark.slow
def test_a_checkpoint_that_counts_rollouts_resumes_at_its_optimizer_step(tmp_path):
    settings = {"learning_rate": 0.06, "save_strategy": "steps", "save_steps": 2, "max_steps": 3}
    earlier = build(tmp_path, **settings)
    as_saved = earlier.args.to_dict() | {"rollout_minibatches": 1, "num_iterations": 2}
    earlier.args.to_dict = lambda: as_saved
    earlier.train()
    trainer = build(tmp_path / "later", **settings | {"num_iterations": 2, "max_steps": 6, "save_strategy": "no"})
    with pytest.warns(UserWarning, match="num_total_batches=3"):
        trainer.train(str(tmp_path / "checkpoint-2"))
    assert [line["step"] for line in tiny.logs(trainer)] == [2, 4, 5, 6]
    assert tiny.column(trainer, "learning_rate") == pytest.approx([0.06, 0.04, 0.02, 0.01])


@pytest.mark.parametrize("way", ["config", "model", "quantized"])
def test_trainer_model_generates_saves_and_merges_as_a_policy_with_lora(way, tmp_path):
    model, parts = (
        tiny.store(tiny.policy(hidden_size=64, intermediate_size=64), tmp_path / "base"),
        {"peft_config": tiny.lora()},
    )
    if way == "model":
        model, parts = get_peft_model(tiny.policy(), tiny.lora()), {}
    if way == "quantized":
        pytest.importorskip("bitsandbytes")
        parts["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True)
    trainer = build(tmp_path / "run", model, parts, learning_rate=0.01)
    trainer.train()
    trainer.save_model()
    assert getattr(trainer.policy_model, "is_loaded_in_4bit", False) == (way == "quantized")
    assert trainer.args.model_init_kwargs is None
    trainer.model.save_pretrained(tmp_path / "adapter", safe_serialization=True)
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
    with pytest.raises(AttributeError, match=r"Use trainer\.model\.policy"):
        trainer.model.get_input_embeddings()
    if way != "quantized":
        ids = torch.tensor([[7, 8]], device=trainer.model.device)
        logits, text = trainer.model(ids).logits, trainer.model.generate(ids, max_new_tokens=3, do_sample=False)
        merged = trainer.model.merge_and_unload()
        assert not isinstance(merged, PeftModel) and torch.allclose(merged(ids).logits, logits, atol=1e-5)
        assert text[0, 2:].tolist() == tiny.greedy(merged, [7, 8], 3)
        trainer.model = merged
        trainer.save_model()
        assert not (tmp_path / "run/adapter_config.json").exists()
        assert tiny.distance(type(merged).from_pretrained(tmp_path / "run"), merged) == 0
        assert hf_ppo_ext.Critic.from_pretrained(tmp_path / "run").score("w7")


def test_an_optimizer_for_the_policy_alone_is_enough(tmp_path):
    model = tiny.policy()
    trainer = build(tmp_path, model, {"optimizers": (torch.optim.SGD(model.parameters(), 0.1), None)})
    trainer.train()
    assert tiny.distance(model, tiny.policy()) > 0 and tiny.column(trainer, "val/mean_value")[1] > 0


def test_a_second_network_trains_alone_for_the_optimizer_steps_of_its_warm_up(tmp_path):
    moved = []
    watch = tiny.on_step_end(lambda state: moved.append(tiny.distance(trainer.policy_model, tiny.policy()) > 0))
    settings = {"value_warmup_steps": 3, "num_iterations": 2, "num_value_epochs": 3, "max_steps": 4}
    trainer = build(tmp_path, parts={"callbacks": [watch]}, learning_rate=0.01, **settings)
    trainer.train()
    assert moved == [False, False, False, True]


def test_what_has_no_meaning_is_accepted_at_its_default_and_else_refused_with_the_reason(tmp_path):
    idle = {"use_vllm": False, "vllm_gpu_memory_utilization": 0.7, "disable_dropout": True, "scale_rewards": "group"}
    assert GRPOConfig(use_cpu=True, **idle).applied_weight_cap is None
    assert GRPOConfig(use_cpu=True, use_transformers_paged=True).applied_weight_cap == 3
    for settings, message in (
        ({"multi_objective_aggregation": "normalize_then_sum"}, "no meaning with a critic"),
        ({"max_approx_kl": 0.1, "num_iterations": 2}, "Remove max_approx_kl"),
        ({"loss_type": "cispo", "epsilon_high": 0.28}, "the cap itself"),
        ({"loss_type": "cispo", "delta": 2.0}, "Remove delta"),
        ({"policy_loss": "cispo"}, "contradicts loss_type"),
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
    with pytest.raises(TypeError, match="Own overrides _calculate_rewards, which this trainer never calls"):
        type("Own", (GRPOTrainer,), {"_calculate_rewards": print})(tiny.policy(), args=GRPOConfig(use_cpu=True))


def test_one_error_names_every_refusal():
    settings = {"sync_ref_model": True, "loss_type": "sapo", "beta": -1, "neftune_noise_alpha": 5}
    settings |= {"generation_batch_size": 12, "generation_kwargs": {"num_beams": 2, "top_p": 0.5}}
    with pytest.raises(ValueError, match="sync_ref_model") as caught:
        GRPOConfig(use_cpu=True, **settings)
    lines = str(caught.value).splitlines()
    assert len(lines) == len(settings) and all(any(name in line for line in lines) for name in settings)


def test_generation_kwargs_act_as_the_settings_do(tmp_path):
    keywords = {"temperature": 2.0, "top_k": 9, "max_new_tokens": 7, "eos_token_id": [1, 20], "do_sample": True}
    settings = {"temperature": 2.0, "top_k": 9, "max_completion_length": 7, "stop_token_id": [1, 20]}
    as_flag = json.dumps(keywords | {"pad_token_id": 0, "repetition_penalty": 1.0, "min_p": None})
    runs = [build(tmp_path, learning_rate=0.01, **own) for own in ({"generation_kwargs": as_flag}, settings, {})]
    for trainer in runs:
        trainer.train()
    assert tiny.distance(runs[0], runs[1]) == 0 < tiny.distance(runs[0], runs[2])


@pytest.mark.slow
def test_unscaled_advantages_keep_the_rewards_scale_and_equal_rewards_move_nothing(tmp_path):
    def first_norm(reward, **settings):
        trainer = build(tmp_path, max_steps=1, **settings)
        trainer.reward_funcs = [lambda completion_ids: [*map(reward, tiny.high_tokens(completion_ids))]]
        trainer.train()
        return tiny.column(trainer, "grad_norm")[0]

    for scale_rewards, factor in ((False, 10), ("batch", 1)):
        small, large = (first_norm(reward, scale_rewards=scale_rewards) for reward in (float, lambda x: 10 * x))
        assert large == pytest.approx(factor * small, rel=1e-3) and small
    assert first_norm(lambda x: 0.7, scale_rewards="none") == 0


@pytest.mark.slow
def test_a_mixture_of_experts_is_balanced_with_its_own_coefficient(tmp_path):
    runs = [
        build(tmp_path, tiny.policy("mixtral", router_aux_loss_coef=0.5), **tiny.SGD, router_aux_loss_coef=coef)
        for coef in (None, 0.5, 0.0)
    ]
    for trainer in runs:
        trainer.train()
    assert tiny.distance(runs[0], runs[1]) == 0 < tiny.distance(runs[0], runs[2])
    assert runs[0].router_aux_loss_coef == 0.5 and tiny.column(runs[0], "aux_loss")


def test_the_main_classes_point_here_and_never_to_classic(tmp_path):
    theirs = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False)
    for attempt in (lambda: hf_ppo_ext.PPOConfig(beta=0.1, log_with=None), lambda: hf_ppo_ext.PPOTrainer(theirs)):
        with pytest.raises(TypeError, match="from_grpo") as caught:
            attempt()
        assert "classic" not in str(caught.value)


def test_assigned_attributes_act_from_the_next_step(tmp_path):
    def change(state):
        if state.global_step == 1:
            trainer.reward_weights, trainer.beta = torch.tensor([2.0]), 0.0
        if state.global_step == 2:
            trainer.reward_weights[0], trainer.max_completion_length = 3, 1
        if state.global_step == 3:
            trainer.args.reward_weights = [4.0]

    trainer = build(tmp_path, parts={"callbacks": [tiny.on_step_end(change)]}, max_steps=4, beta=0.1)
    trainer.reward_funcs[0] = lambda completions: [1.0] * len(completions)
    trainer.train()
    assert tiny.column(trainer, "reward") == [1, 2, 3, 4] and trainer.reward_weights.tolist() == [4]
    assert len(tiny.column(trainer, "kl")) == 1 and tiny.column(trainer, "completions/max_length") == [4, 4, 1, 1]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("reward_weights", [1.0, 2.0], "one weight for each"),
        ("reward_funcs", [tiny.high_tokens] * 2, "only take the place of another function"),
        ("num_generations", 4, "num_generations cannot change"),
        ("repetition_penalty", 1.1, "Remove repetition_penalty"),
        ("beta", 0.1, "has no reference"),
        ("model", tiny.policy(), "model cannot be replaced"),
        ("tools", [print], "tools cannot be replaced"),
    ],
)
def test_an_assignment_that_cannot_act_is_refused(name, value, message, tmp_path):
    trainer = build(tmp_path)
    with pytest.raises((AttributeError, ValueError), match=message):
        setattr(trainer, name, value) or trainer.train()


def test_generation_batch_size_sets_the_rollout(tmp_path):
    trainer = build(tmp_path, generation_batch_size=8, max_steps=4)
    trainer.train()
    assert tiny.column(trainer, "episode") == [8, 8, 16, 16]


@pytest.mark.parametrize("name", ["vllm_importance_sampling_clip_max", "vllm_importance_sampling_cap"])
def test_the_cap_on_importance_weights_acts_under_both_names(name, tmp_path):
    stale = {"max_staleness": 1, "learning_rate": 0.01, "max_steps": 3}
    theirs, ours, default = (
        build(tmp_path, **stale, **cap) for cap in ({name: 1.0}, {"importance_weight_cap": 1.0}, {})
    )
    for trainer in (theirs, ours, default):
        trainer.train()
    assert tiny.distance(theirs, ours) == 0 < tiny.distance(theirs, default)


def test_trust_remote_code_runs_the_code_in_the_models_folder(tmp_path):
    folder = Path(tiny.store(tiny.policy(), tmp_path / "base"))
    (folder / "own.py").write_text("from transformers import LlamaForCausalLM\n\nclass Own(LlamaForCausalLM): ...\n")
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="has code of its own"):
        build(tmp_path / "run", str(folder))
    assert type(build(tmp_path / "run", str(folder), trust_remote_code=True).policy_model).__name__ == "Own"


def test_a_change_to_the_users_config_acts_before_and_after_the_trainer_is_built(tmp_path):
    config = GRPOConfig(str(tmp_path), **SMALL)
    config.gradient_accumulation_steps, config.generation_kwargs = 2, {"max_new_tokens": 1}
    trainer = GRPOTrainer(tiny.policy(), tiny.high_tokens, config, tiny.prompts(), processing_class=tiny.tokenizer())
    config.max_steps = 1
    trainer.train()
    assert tiny.column(trainer, "episode") == [config.generation_batch_size] == [8]
    assert tiny.column(trainer, "completions/max_length") == [1]


def test_a_users_metric_does_not_replace_one_of_grpos(tmp_path):
    trainer = build(tmp_path, max_steps=1)
    trainer.reward_funcs[0] = lambda completions, log_metric: log_metric("reward", 7) or [1.0] * len(completions)
    trainer.train()
    line, held_out = tiny.logs(trainer)[0], trainer.evaluate(tiny.prompts(1))
    assert (line["reward"], line["custom/reward"], held_out["eval_reward"], held_out["eval_custom/reward"]) == (
        1,
        7,
    ) * 2


def test_a_call_of_step_takes_all_passes_over_its_episodes(tmp_path):
    trainer = build(tmp_path, num_generations=1, num_iterations=3)
    metrics = trainer.step([[7], [8]], [[9, 1], [10, 11, 1]], [0.0, 1.0])
    assert (metrics["optimizer_steps"], metrics["reward"], metrics["completions/max_length"]) == (3, 0.5, 3)


@pytest.mark.parametrize(("unique", "episodes"), [(False, 4), (True, 2)])
def test_log_unique_prompts_sends_a_tracker_one_episode_of_each_group(unique, episodes, tmp_path):
    build(tmp_path, max_steps=1, report_to="tensorboard", log_completions=True, log_unique_prompts=unique).train()
    [folder] = tmp_path.glob("runs/*/_completions")
    [table] = EventAccumulator(str(folder)).Reload().Tensors("completions/text_summary")
    assert len(table.tensor_proto.string_val[0].splitlines()) == 2 + episodes  # after the two lines of the header
