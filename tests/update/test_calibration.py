"""A new head is calibrated by default."""

import random
from statistics import median

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, Critic, PolicyAndValueWrapper, PPOTrainer
from hf_ppo_ext.algorithm.ridge import PENALTIES, cross_validated_ridge
from tests.support import tiny

KINDS = {
    "full": dict,
    "lora": lambda: {"peft_config": tiny.lora(), "value_peft_config": tiny.lora()},
    "shared": lambda: {"model": AutoModelForCausalLMWithValueHead(tiny.policy())},
}
ROWS = [{"prompt": f"w{6 + level}", "level": level / 3} for level in range(4)] * 4


def trainer(folder, scale=1.0, shift=0.0, **overrides):
    """The prompt tells most of the reward. The learning rate is the default, at which Adam hardly moves a head."""

    def reward(level, completion_ids, **kwargs):
        noise = [random.Random(str(ids)).uniform(-0.2, 0.2) for ids in completion_ids]
        return [shift + scale * (each + more) for each, more in zip(level, noise, strict=True)]

    settings = {"learning_rate": 3e-6, "per_device_train_batch_size": 16, "num_ppo_epochs": 1, "response_length": 3}
    return tiny.trainer(folder, train_dataset=ROWS, reward_funcs=reward, **settings | overrides)


def trained(*args, **kwargs):
    result = trainer(*args, **kwargs)
    result.train()
    return result


@pytest.mark.parametrize(
    ("kind", "scale", "shift"),
    [("full", 0.01, 0), ("full", 100, 0), ("full", 1, -50), ("lora", 100, 0), ("shared", 0.01, 0), ("shared", 1, 50)],
)
def test_it_beats_the_best_constant_and_its_export_gives_its_values(tmp_path, kind, scale, shift):
    parts = {"model": tiny.store(tiny.policy(), tmp_path / "base"), **KINDS[kind]()}
    run = trained(tmp_path, scale, shift, max_steps=20, save_value_model=True, **parts)
    assert median(tiny.column(run, "val/skill")[10:]) > 0.1
    run.save_model()
    ids = torch.tensor([[7, 20, 9]])
    value = run.model(input_ids=ids)[1][0, -1, 0].item()
    export = AutoModelForSequenceClassification.from_pretrained(tmp_path / "_value_model")
    assert bool(export.config.value_offset) == bool(shift)
    assert export(ids).logits.item() + export.config.value_offset == pytest.approx(value, rel=1e-4, abs=1e-4 * scale)
    assert Critic.from_pretrained(tmp_path).score("w7 w20 w9")[0] == pytest.approx(value, rel=1e-4, abs=1e-4 * scale)
    assert PolicyAndValueWrapper.from_pretrained(tmp_path)(input_ids=ids)[1][0, -1, 0].item() == pytest.approx(
        value, rel=1e-4, abs=1e-4 * scale
    )


@pytest.mark.parametrize("kind", ["full", "shared"])
def test_the_unit_of_the_reward_changes_only_the_head(tmp_path, kind):
    small, large = (
        tiny.weights(trained(tmp_path, scale, kl_coef=0.0, max_steps=3, num_ppo_epochs=2, **KINDS[kind](), **tiny.SGD))
        for scale in (1.0, 128.0)
    )
    [head] = [name for name in small if name.endswith(("score.weight", "summary.weight"))]
    assert small[head].any()
    assert tiny.distance(small, large | {head: large[head] / 128}) < 1e-4


def test_a_language_model_given_by_id_gets_such_a_head(tmp_path):
    run = trained(tmp_path, 100, value_model=tiny.store(tiny.policy(seed=3), tmp_path / "lm"), max_steps=3)
    assert tiny.column(run, "val/mean_value")[0] == 0
    assert tiny.column(run, "val/mean_value")[-1] == pytest.approx(50, abs=20)


class OwnLoss(PPOTrainer):
    def compute_value_loss(self, batch):
        return (batch.values - batch.returns).abs()


def test_the_optimizer_trains_a_scripts_own_critic_or_loss(tmp_path):
    own_loss = trainer(tmp_path)
    own_loss.__class__ = OwnLoss
    own_loss.train()
    for run in (trained(tmp_path, value_model=tiny.zero_critic()), own_loss):
        assert 0 < run.value_model.score.weight.abs().max() < 1e-5


@pytest.mark.parametrize("setting", ["learning_rate", "value_learning_rate", "vf_coef"])
def test_a_critic_that_should_not_learn_does_not(tmp_path, setting):
    assert not trained(tmp_path, **{setting: 0.0}).value_model.score.weight.any()


@pytest.mark.parametrize("kind", ["full", "shared"])
def test_resuming_keeps_the_offset_and_the_scale(tmp_path, kind):
    settings = {"shift": 50, "max_steps": 4, "save_steps": 2, "learning_rate": 1e-2}
    whole = trained(tmp_path, **settings, **KINDS[kind]())
    resumed = trainer(tmp_path / "other", **settings, **KINDS[kind]())
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert tiny.distance(whole, resumed) == 0
    assert tiny.column(whole, "val/mean_value") == tiny.column(resumed, "val/mean_value")


def test_rollouts_of_one_episode_calibrate_too(tmp_path):
    run = trained(tmp_path, 100, per_device_train_batch_size=1, max_steps=12, kl_coef=0.0)
    assert run.value_model.score.weight.any()
    assert median(tiny.column(run, "val/mean_value")[6:]) > 10


@pytest.mark.parametrize(("samples", "width"), [(24, 5), (12, 30)])
def test_ridge_agrees_with_refitting_without_each_group(samples, width):
    torch.manual_seed(samples)
    x, groups = torch.randn(samples, width).double(), torch.arange(samples) % 4
    y = x[:, 0] + 0.5 * torch.randn(samples)

    def solve(rows, penalty):
        return torch.linalg.solve(x[rows].T @ x[rows] + penalty * torch.eye(width), x[rows].T @ y[rows])

    candidates = []
    for penalty in PENALTIES * torch.linalg.matrix_norm(x, 2) ** 2:
        held_out = torch.stack([x[row] @ solve(groups != groups[row], penalty) for row in range(samples)])
        factor = (held_out @ y / (held_out @ held_out)).clamp(0, 1)
        candidates.append(((factor * held_out - y).norm().item(), factor * solve(groups >= 0, penalty)))
    best = min(candidates, key=lambda each: each[0])[1]
    assert best.any()
    torch.testing.assert_close(cross_validated_ridge(x, y, groups), best, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("scale", "shift"), [(100, 0), (1, 100)])
def test_a_fit_starts_on_the_scale_of_the_rewards_and_training_goes_on_from_there(tmp_path, scale, shift):
    run = trainer(tmp_path, scale, shift)
    fit = run.fit_critic(128, max_epochs=1, held_out_share=0.25)
    run.train()
    assert fit.error < fit.constant_error and min(tiny.column(run, "val/skill")) > 0


def test_the_best_checkpoint_brings_back_its_offset(tmp_path):
    def reward(completion_ids, trainer_state):
        return [1.0 if trainer_state.global_step < 2 else -each for each in tiny.high_tokens(completion_ids)]

    settings = {
        "max_steps": 3,
        "save_steps": 1,
        "eval_strategy": "steps",
        "load_best_model_at_end": True,
        "kl_coef": 0.0,
    }
    run = tiny.trained(tmp_path, reward_funcs=reward, eval_dataset=tiny.prompts(2), save_value_model=True, **settings)
    run.save_model()
    assert Critic.from_pretrained(tmp_path).score("w7") == pytest.approx([1.0])


def test_an_exported_critic_keeps_its_offset_as_a_reward_model(tmp_path):
    trained(tmp_path, shift=100, save_value_model=True).save_model()
    run = tiny.trained(tmp_path / "next", reward_model=str(tmp_path / "_value_model"), max_steps=1)
    assert [tiny.logs(run)[0][name] for name in ("objective/scores", "val/mean_value")] == pytest.approx(
        [100.5] * 2, abs=1
    )
