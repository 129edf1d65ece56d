"""A setting that changes after the trainer was built acts, or is refused."""

import dataclasses
import threading
import time

import pytest
from transformers import TrainerCallback, TrainingArguments

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, PPOConfig
from hf_ppo_ext.config.bounds import declared_rules
from hf_ppo_ext.config.transformers4 import Transformers4Fields
from tests.support import gyms, tiny, tools

FIXED = dict(declared_rules(PPOConfig, "fixed"))
INHERITED = {each.name for kind in (TrainingArguments, Transformers4Fields) for each in dataclasses.fields(kind)}
OURS = {each.name for each in dataclasses.fields(PPOConfig)} - INHERITED
READ_ONLY_BY_SCRIPTS = {"sft_model_path", "reward_model_path", "dataset_num_proc"}
READ_ONLY_UNDER_ZERO_3 = {"ds3_gather_for_generation"}


def changing(**changes):
    class Change(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            for name, value in changes.items():
                setattr(args, name, value)

    return [Change]


def with_own_critic(folder, **settings):
    """A run that goes through most of the code that reads settings."""
    defaults = {"value_model": tiny.classifier(), "eval_dataset": tiny.prompts(2), "eval_strategy": "steps"}
    return tiny.trainer(folder, **defaults | {"eval_steps": 2, "num_ppo_epochs": 3, "learning_rate": 0.03} | settings)


def with_tools(folder, **settings):
    def slow(a, b):
        time.sleep(0.1)
        return "3" if threading.current_thread() is threading.main_thread() else "3 3"

    turns = [f"{tools.ADD} <eos>", "3 <eos>"]
    return tools.trainer(folder, turns, tools=[tools.named_add(slow)], per_device_train_batch_size=1, **settings)


def using(build=with_own_critic, **fixed):
    return lambda folder, **settings: build(folder, **fixed | settings)


CHATS = [{"prompt": [{"role": "user", "content": "w7"}]}]
TEMPLATE_WITH_KEYWORD = tiny.tokenizer(chat_template="{{ lead }} " + tiny.CHAT_TEMPLATE)
# For each setting that may change at any time, another value, and the run in which that makes a difference
CHANGES = {
    "max_prompt_length": 2,
    "num_mini_batches": 2,
    "local_rollout_forward_batch_size": 1,
    "max_tokens_per_micro_batch": 20,
    "response_length": 3,
    "stop_token": ("none", using(temperature=5.0, response_length=20)),
    "stop_token_id": ([*range(20, 32)], using(stop_token=None)),
    "stop_strings": "w2",
    "temperature": 2.0,
    "top_p": 0.3,
    "top_k": 2,
    "min_p": 0.8,
    "mask_truncated_completions": True,
    "missing_eos_penalty": 1.0,
    "chat_template_kwargs": ({"lead": "w9"}, using(train_dataset=CHATS, processing_class=TEMPLATE_WITH_KEYWORD)),
    "max_tool_calling_iterations": (0, with_tools),
    "tool_timeout": (0.01, with_tools),
    "tools_in_threads": (True, with_tools),
    "max_turns": (1, gyms.trainer),
    "max_turn_length": (1, gyms.trainer),
    "num_generations_eval": 2,
    "eval_temperature": 0,
    "pass_threshold": (0.1, using(num_generations_eval=2)),
    "vllm_importance_sampling_correction": (False, using(max_staleness=1)),
    "importance_weight_cap": (1.0, using(max_staleness=1)),
    "num_sample_generations": 1,
    "generate_completions_strategy": "steps",
    "generate_completions_steps": 2,
    "num_completions_to_print": (1, using(generate_completions_steps=2)),
    "max_saved_episodes": 0,
    "reward_weights": [-3.0],
    "normalize_scores": True,
    "score_clip": 0.1,
    "whiten_rewards": True,
    "kl_coef": (0.5, using(kl_target=0.1, kl_horizon=8)),
    "kl_estimator": "k2",
    "kl_target": 1e-3,
    "kl_horizon": (4, using(kl_target=0.1)),
    "kl_loss_coef": 1.0,
    "gamma": 0.5,
    "lam": 0.5,
    "lam_value": 0.5,
    "lam_length_alpha": 0.5,
    "num_ppo_epochs": 1,
    "cliprange": 0.01,
    "cliprange_high": 0.01,
    "dual_clip": 1.01,
    "cliprange_value": 0.001,
    "vf_coef": 0.0,
    "entropy_coef": 1.0,
    "loss_aggregation": ("sequence-mean", using(stop_token=None, stop_token_id=[*range(20, 32)])),
    "max_approx_kl": 1e-6,
    "whiten_advantages": False,
    "policy_loss": "dppo",
    "importance_sampling_level": "sequence",
    "value_bounds": [0.0, 0.1],
    "value_warmup_steps": 1,
    "num_value_epochs": 4,
    "final_value_episodes": (8, using(eval_dataset=None, eval_strategy="no")),
    "save_value_model": True,
    "model_card_prompt": "w7 w8",
    "max_shard_size": "20KB",
    "max_grad_norm": (0.01, using(**tiny.SGD)),
    "logging_steps": 2,
    "eval_steps": 1,
}
QUICK = ("reward_weights", "kl_coef", "stop_strings", "logging_steps", "tool_timeout")


def test_every_field_of_ours_is_covered_below():
    assert CHANGES.keys() | FIXED.keys() | READ_ONLY_BY_SCRIPTS | READ_ONLY_UNDER_ZERO_3 >= OURS
    assert not CHANGES.keys() & FIXED.keys()


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=() if each in QUICK else pytest.mark.slow) for each in CHANGES]
)
@pytest.mark.filterwarnings(r"ignore:max_prompt_length=\d+ cuts the start off", r"ignore:\d+ of \d+ tool calls failed")
def test_a_callbacks_change_acts_as_if_it_had_been_set(name, tmp_path, capsys):
    value, build = CHANGES[name] if isinstance(CHANGES[name], tuple) else (CHANGES[name], with_own_critic)

    def observe(folder, **settings):
        trainer, passes = build(folder, **settings), []
        trainer.policy_model.model.register_forward_hook(lambda *_: passes.append(1))
        trainer.train()
        trainer.save_model()
        files = sorted(path.relative_to(folder) for path in folder.rglob("*"))
        evaluations = [line for line in trainer.state.log_history if "eval_score" in line]
        scores = [
            {key: x for key, x in line.items() if "time" not in key and "second" not in key} for line in evaluations
        ]
        weights = [weight.sum().item() for weight in trainer.model.parameters()]
        prompt = [line for line in (folder / "README.md").read_text().splitlines() if line.startswith("text = ")]
        return weights, tiny.logs(trainer), scores, files, prompt, len(passes), capsys.readouterr().out.count("│")

    plain, configured = observe(tmp_path / "plain"), observe(tmp_path / "configured", **{name: value})
    assert observe(tmp_path / "changed", callbacks=changing(**{name: value})) == configured != plain


def test_every_fixed_setting_is_refused_in_mid_run(tmp_path):
    trainer = tiny.trainer(tmp_path, max_steps=100)
    step = lambda: trainer.step([[7], [8]], [[9], [10]], [0.0, 1.0])  # noqa: E731
    step()
    for name in (*FIXED, "max_steps", "optim", "warmup_steps", "fp16"):
        before = vars(trainer.args)[name]
        setattr(trainer.args, name, "other")
        with pytest.raises(ValueError, match=f"^{name} cannot change"):
            step()
        setattr(trainer.args, name, before)
    assert step()["episode"] == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"policy_loss": "DPPO"}, "policy_loss must be clip, sao, dppo or cispo"),
        ({"gamma": 7}, "gamma must be between 0 and 1"),
        ({"num_mini_batches": 3}, "must divide"),
        ({"policy_loss": "sao", "dual_clip": 2.0}, "Remove dual_clip"),
        ({"policy_loss": "cispo", "dual_clip": 2.0}, "Remove dual_clip"),
        ({"policy_loss": "dppo", "importance_sampling_level": "sequence"}, "Remove importance_sampling_level"),
        ({"max_turns": 2}, "acts only with a gym_factory"),
        ({"importance_weight_cap": 2.0}, "corrects for a sampler"),
        ({"kl_coef": 0.1}, "has no reference"),
    ],
    ids=str,
)
def test_a_change_is_checked_as_the_config_is(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tiny.trained(tmp_path, kl_coef=0.0, callbacks=changing(**change))
    vars((trainer := tiny.trainer(tmp_path, kl_coef=0.0)).args).update(change)
    with pytest.raises(ValueError, match=message):
        trainer.train()


def test_rates_and_the_runs_length_may_change_until_they_are_used(tmp_path):
    changes = {"learning_rate": 0.03, "value_learning_rate": 0.02, "max_steps": 3}
    vars((trainer := tiny.trainer(tmp_path)).args).update(changes)
    trainer.train()
    assert tiny.distance(trainer, tiny.trained(tmp_path, **changes)) == 0


def test_extra_value_epochs_train_a_shared_backbones_new_head(tmp_path):
    few, many = (
        tiny.trained(tmp_path, model=AutoModelForCausalLMWithValueHead(tiny.policy()), num_value_epochs=epochs)
        for epochs in (3, 6)
    )
    assert tiny.distance(few.value_model, many.value_model) > 0


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_a_curriculum_assigns_train_dataset_and_resumes_exactly(max_staleness, tmp_path):
    easy, hard = ([{"prompt": f"w{number}"} for number in numbers] for numbers in (range(6, 14), range(14, 30)))

    def run(folder, checkpoint=None):
        class Curriculum(TrainerCallback):
            def on_step_begin(self, args, state, control, **kwargs):
                trainer.train_dataset = hard if state.global_step >= 2 else easy

        def reward(prompts, completion_ids, trainer_state):
            seen[trainer_state.global_step] = prompts
            return tiny.high_tokens(completion_ids)

        settings = {"max_steps": 6, "save_steps": 4, "num_ppo_epochs": 1, "max_staleness": max_staleness}
        seen, trainer = (
            {},
            tiny.trainer(folder, train_dataset=easy, reward_funcs=reward, callbacks=[Curriculum], **settings),
        )
        trainer.train(checkpoint)
        return trainer, seen

    whole, seen = run(tmp_path)
    later = [prompt for step in range(2 + max_staleness, 6) for prompt in seen[step]]
    assert sorted(seen[0] + seen[1]) == sorted(row["prompt"] for row in easy)
    assert len(set(later)) == len(later) and set(later) <= {row["prompt"] for row in hard}
    assert tiny.distance(run(tmp_path / "resumed", tmp_path / "checkpoint-4")[0], whole) == 0


def test_an_assigned_dataset_is_checked_before_it_is_used(tmp_path):
    trainer = tiny.trainer(tmp_path, train_sampling_strategy="sequential")
    trainer.train_dataset = [{"prompt": "w7"}] * 50 + [{"text": "w7"}]
    with pytest.raises(ValueError, match="row 50 of train_dataset"):
        trainer.train()
