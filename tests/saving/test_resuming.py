"""Resuming under other settings, on another base, and with a schedule-free optimizer."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, TrainerCallback

from hf_ppo_ext.ppo_trainer import get_reward
from tests.support import tiny


def test_changed_optimizer_settings_hold_and_are_named(tmp_path):
    """The answer is a run whose optimizer is changed by hand after the first update."""
    changes = {"learning_rate": 0.03, "weight_decay": 0.2, "adam_beta1": 0.5, "adam_beta2": 0.9, "adam_epsilon": 1e-3}

    class ByHand(TrainerCallback):
        def on_save(self, args, state, control, optimizer, lr_scheduler, **kwargs):
            lr_scheduler.base_lrs = [0.03, 0.03]
            for group, decay in zip(optimizer.param_groups, (0.2, 0), strict=True):
                rate = 0.03 * ((3 - state.global_step) / 3)
                group.update(lr=rate, weight_decay=decay, betas=(0.5, 0.9), eps=1e-3)

    expected = tiny.trained(tmp_path, max_steps=3, save_steps=1, callbacks=[ByHand()])
    resumed = tiny.trainer(tmp_path / "resumed", max_steps=3, **changes)
    with pytest.warns(UserWarning, match=".*".join(rf"{name}=\S+ \(now {value}\)" for name, value in changes.items())):
        resumed.train(tmp_path / "checkpoint-1")
    assert tiny.column(resumed, "lr") == pytest.approx([0.01, 0.02, 0.01])
    assert tiny.distance(expected, resumed) == 0


def test_a_longer_run_another_kl_coef_and_other_intervals_hold(tmp_path):
    tiny.trained(tmp_path, save_steps=2)
    resumed = tiny.trainer(tmp_path, max_steps=4, kl_coef=0.5, save_steps=3)
    with pytest.warns(UserWarning, match=r"num_total_batches=2 \(now 4\), kl_coef=0.05 \(now 0.5\)"):
        resumed.train(True)
    assert tiny.column(resumed, "lr")[2:] == pytest.approx([0.005, 0.0025])
    last = tiny.logs(resumed)[-1]
    assert last["objective/non_score_reward"] == pytest.approx(-0.5 * last["objective/kl"], rel=1e-4)
    assert (tmp_path / "checkpoint-3").is_dir()


def test_a_users_own_optimizer_keeps_its_settings_and_its_kind(tmp_path):
    def build(kind, rate):
        policy, critic = tiny.policy(), tiny.classifier()
        optimizer = kind([*policy.parameters(), *critic.parameters()], lr=rate)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        parts = {"model": policy, "value_model": critic, "optimizers": (optimizer, schedule)}
        return tiny.trainer(tmp_path, max_steps=3, save_steps=1, **parts)

    build(torch.optim.Adam, 0.01).train()
    with pytest.raises(ValueError, match=r"optimizer Adam \(now SGD\)"):
        build(torch.optim.SGD, 0.01).train(True)
    resumed = build(torch.optim.Adam, 0.04)
    with pytest.warns(UserWarning, match=r"lr=0.01 \(now 0.04\)"):
        resumed.train(tmp_path / "checkpoint-1")
    assert tiny.column(resumed, "lr") == pytest.approx([0.01, 0.02, 0.01])


def test_a_base_is_known_by_its_weights(tmp_path):
    def build(base, alpha=8, value_alpha=8, **keywords):
        adapters = {"peft_config": tiny.lora(lora_alpha=alpha), "value_peft_config": tiny.lora(lora_alpha=value_alpha)}
        return tiny.trainer(tmp_path / "run", model=str(tmp_path / base), save_steps=2, **adapters, **keywords)

    model = tiny.policy()
    model.save_pretrained(tmp_path / "base")
    tiny.policy().to(torch.bfloat16).save_pretrained(tmp_path / "rounded")
    model.model.layers[1].mlp.up_proj.weight.data += 1e-3 * torch.randn(48, 32)
    model.save_pretrained(tmp_path / "tuned")
    build("base").train()
    for trainer, message in (
        (build("tuned"), r"another base model.*layers\.1\.mlp\.up_proj"),
        (build("base", value_model=tiny.classifier()), r"another base model.*value_model"),
        (build("base", alpha=16), r"policy.*lora_alpha=8 \(now 16\)"),
        (build("base", value_alpha=16), r"critic.*lora_alpha=8 \(now 16\)"),
    ):
        with pytest.raises(ValueError, match=message):
            trainer.train(True)
    for trainer in (build("rounded"), build("base", model_init_kwargs={"dtype": "float16"})):
        trainer.resume()
        assert trainer.state.global_step == 2


SCHEDULE_FREE = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant", "max_steps": 3}


def test_a_schedule_free_run_evaluates_exports_and_resumes_its_average(tmp_path):
    pytest.importorskip("schedulefree")
    averages, evaluated = [], []

    class Average(TrainerCallback):
        """At a constant rate, the average is the plain mean of the optimizer's iterates `z`."""

        def on_train_begin(self, args, state, control, model, optimizer, **kwargs):
            iterates, weight = [], model.lm_head.weight

            def record(inner, *_):
                iterates.append(inner.state[weight]["z"].clone())
                averages.append(torch.stack(iterates).mean(0))

            optimizer.optimizer.register_step_post_hook(record)

        def on_prediction_step(self, args, state, control, model, **kwargs):
            evaluated.append(model.lm_head.weight.detach().clone())

    looking = {"eval_dataset": tiny.prompts(2), "eval_strategy": "steps", "callbacks": [Average()]}
    whole = tiny.trained(tmp_path, save_steps=1, **looking, **SCHEDULE_FREE)
    whole.save_model()
    assert_close(evaluated, averages[1::2])  # an update is two steps
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight, averages[-1])
    resumed = tiny.trained(tmp_path, resume_from_checkpoint=str(tmp_path / "checkpoint-1"), **SCHEDULE_FREE)
    assert tiny.distance(whole, resumed) == 0


def test_a_schedule_free_loop_samples_where_it_trains_and_exports_the_average(tmp_path):
    pytest.importorskip("schedulefree")
    trainer = tiny.trainer(tmp_path, cliprange=10, **SCHEDULE_FREE)  # so that the second step moves too
    trainer.step([[7], [8]], [[9, 10], [11]], [1.0, -1.0])
    trainer.save_model()
    weight, average = trainer.policy_model.lm_head.weight, load_file(tmp_path / "model.safetensors")["lm_head.weight"]
    assert_close(weight, 0.9 * average + 0.1 * trainer.optimizer.state[weight]["z"])
    assert (weight - average).abs().max() > 1e-4


def test_a_critics_offset_is_restored_with_its_weights_and_added_by_trls_helper(tmp_path):
    critic = tiny.classifier(value_offset=50.0)
    whole = tiny.trained(tmp_path, value_model=critic, save_steps=1)
    resumed = tiny.trainer(tmp_path / "resumed", value_model=tiny.classifier(), save_steps=1)
    resumed.train(tmp_path / "checkpoint-1")
    assert tiny.distance(whole, resumed) == 0 and tiny.logs(whole) == tiny.logs(resumed)
    expected = tiny.plain_values(critic, [7, 8, 9])[-1].item() + 50
    assert get_reward(critic, torch.tensor([[7, 8, 9]]), tiny.PAD, 2)[1].item() == pytest.approx(expected)
