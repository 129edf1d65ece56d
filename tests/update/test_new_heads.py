"""A new head is solved for, whether it is the probe's, a second network's or a shared backbone's."""

import random
from statistics import median

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from hf_ppo_ext import AutoModelForCausalLMWithValueHead, Critic, PolicyAndValueWrapper, PPOTrainer
from hf_ppo_ext.cli.main import main
from hf_ppo_ext.types import TokenLoss
from tests.support import tiny

KINDS = {
    "probe": dict,
    "probe-lora": lambda: {"peft_config": tiny.lora()},
    "full": lambda: tiny.NETWORK,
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
    [("probe", 0.01, 0), ("probe-lora", 1, -50), ("full", 100, 0), ("lora", 1, -50), ("shared", 1, 50)],
)
@pytest.mark.filterwarnings("ignore:The policy has hardly moved")
def test_it_beats_the_best_constant_and_its_export_gives_its_values(tmp_path, kind, scale, shift):
    parts = {"model": tiny.store(tiny.policy(), tmp_path / "base"), **KINDS[kind]()}
    run = trained(tmp_path, scale, shift, max_steps=8, save_value_model=True, **parts)
    assert median(tiny.column(run, "val/skill")[3:]) > 0.6
    run.save_model()
    ids = torch.tensor([[7, 20, 9]])
    value = run.model(input_ids=ids)[1][0, -1, 0].item()
    export = AutoModelForSequenceClassification.from_pretrained(tmp_path / "_value_model")
    assert export(ids).logits.item() + export.config.value_offset == pytest.approx(value, rel=1e-4, abs=1e-4 * scale)
    assert Critic.from_pretrained(tmp_path).score("w7 w20 w9")[0] == pytest.approx(value, rel=1e-4, abs=1e-4 * scale)
    assert PolicyAndValueWrapper.from_pretrained(tmp_path)(input_ids=ids)[1][0, -1, 0].item() == pytest.approx(
        value, rel=1e-4, abs=1e-4 * scale
    )


@pytest.mark.parametrize("kind", ["probe", "full", "shared"])
def test_the_unit_of_the_reward_changes_only_the_head(tmp_path, kind):
    small, large = (
        tiny.weights(trained(tmp_path, scale, kl_coef=0.0, max_steps=3, num_ppo_epochs=2, **KINDS[kind](), **tiny.SGD))
        for scale in (1.0, 128.0)
    )
    head = [name for name in small if name.endswith(("score.weight", "summary.weight", "summary.bias"))]
    assert any(small[name].any() for name in head)
    assert tiny.distance(small, large | {name: large[name] / 128 for name in head}) < 1e-4


def test_a_language_model_gets_such_a_head_by_id_and_from_the_command(tmp_path):
    model = tiny.store(tiny.policy(seed=3), tmp_path / "lm")
    run = trained(tmp_path, 100, value_model=model, max_steps=2)
    assert tiny.column(run, "val/mean_value") == pytest.approx([50, 50], abs=10)
    tiny.prompts().to_json(tmp_path / "prompts.jsonl")
    flags = f"--model_name_or_path {model} --value_model_path {model} --dataset_name {tmp_path}/prompts.jsonl"
    flags += f" --output_dir {tmp_path}/out --reward_funcs tests.support.tiny.high_tokens --response_length 3"
    main(["train", "--use_cpu", "--max_steps", "1", "--save_value_model", *flags.split()])
    assert Critic.from_pretrained(tmp_path / "out").score("w7")[0] > 0.1  # Adam's steps of 3e-6 would leave it near 0


class OwnLoss(PPOTrainer):
    def compute_value_loss(self, batch):
        return (batch.values - batch.returns).abs()


class LoggedLoss(PPOTrainer):
    def compute_value_loss(self, batch):
        loss, metrics = super().compute_value_loss(batch)
        return TokenLoss(loss, {**metrics, "value": batch.values})


def test_the_optimizer_trains_a_scripts_own_critic_or_loss(tmp_path):
    own_loss = trainer(tmp_path)
    own_loss.__class__ = OwnLoss
    own_loss.train()
    for run in (trained(tmp_path, value_model=tiny.zero_critic()), own_loss):
        assert 0 < run.value_model.score.weight.abs().max() < 1e-5


def test_an_override_that_gives_the_default_loss_changes_nothing(tmp_path):
    logged = trainer(tmp_path)
    logged.__class__ = LoggedLoss
    logged.train()
    assert tiny.distance(logged, trained(tmp_path, **tiny.NETWORK)) == 0 and tiny.column(logged, "value")


@pytest.mark.parametrize("setting", ["learning_rate", "value_learning_rate", "vf_coef"])
def test_a_critic_that_should_not_learn_does_not(tmp_path, setting):
    assert tiny.column(trained(tmp_path, **{setting: 0.0}), "val/mean_value") == [0, 0]


@pytest.mark.parametrize("kind", ["probe", "full", "shared"])
def test_resuming_keeps_the_offset_and_the_scale(tmp_path, kind):
    settings = {"shift": 50, "max_steps": 4, "save_steps": 2, "learning_rate": 1e-2}
    whole = trained(tmp_path, **settings, **KINDS[kind]())
    resumed = trainer(tmp_path / "other", **settings, **KINDS[kind]())
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert tiny.distance(whole, resumed) == 0
    assert tiny.column(whole, "val/mean_value") == tiny.column(resumed, "val/mean_value")


def test_a_fit_after_normalize_scores_starts_on_the_scale_of_the_scores(tmp_path):
    run = trained(tmp_path, 100, 500, normalize_scores=True, **tiny.NETWORK)
    fit = run.fit_critic(64, max_epochs=1, held_out_share=0.25)
    assert fit.error < fit.constant_error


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
