"""What the classic config and constructor take, and what they refuse."""

import importlib.util

import pytest
from transformers import HfArgumentParser

import hf_ppo_ext
from hf_ppo_ext.classic import PPOConfig
from tests.classic import parts
from tests.support import tiny


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 3}, "multiple of mini_batch_size=2"),
        ({"ppo_epochs": 0}, "ppo_epochs must be"),
        ({"gamma": 2}, "gamma must be"),
        ({"kl_penalty": "k3"}, "kl, abs, mse or full"),
        ({"max_grad_norm": 0}, "max_grad_norm must be above 0"),
        ({"horizon": 0.5}, "below 0. Raise it"),
        ({"use_score_norm": True}, "only with use_score_scaling"),
        ({"push_to_hub_if_best_kwargs": {"private": True}}, "Add a `repo_id`"),
        ({"log_with": "tensorboard"}, "logging_dir"),
        ({"model": tiny.policy()}, "`model` must be a value-head model"),
        ({"tokenizer": None}, "`tokenizer` must be"),
        ({"dataset": {"train": []}}, "split='train'"),
        ({"dataset": tiny.prompts()}, "remove_unused_columns=False"),
        ({"num_shared_layers": 2}, "no layer 2"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        parts.trainer(**settings)


@pytest.mark.filterwarnings("ignore:`log_with=dvclive` was passed")
def test_a_missing_tracker_is_refused():
    name = next(name for name in ("dvclive", "aim", "clearml") if importlib.util.find_spec(name) is None)
    with pytest.raises(ImportError, match="not installed"):
        parts.trainer(log_with=name)


def test_what_cannot_act_is_warned_of():
    with pytest.warns(UserWarning, match="world_size=4 is replaced by the derived value 1"):
        parts.trainer(world_size=4)
    with pytest.warns(UserWarning, match="ref_model is not used"):
        parts.trainer(model=parts.model(lora=True), ref_model=parts.model())
    with pytest.warns(UserWarning, match="num_shared_layers has no effect"):
        parts.trainer(ref_model=parts.model(), num_shared_layers=1)
    with pytest.warns(UserWarning, match="fill no batch"):
        parts.trainer(dataset=parts.dataset(3))


def test_the_config_is_read_from_a_command_line():
    flags = "--batch_size 8 --forward_batch_size 2 --steps 20 --kl_penalty abs --adap_kl_ctrl false --score_clip 0.5"
    [config] = HfArgumentParser(PPOConfig).parse_args_into_dataclasses(flags.split())
    assert (config.mini_batch_size, config.backward_batch_size, config.total_ppo_epochs) == (2, 2, 3)
    assert (config.kl_penalty, config.adap_kl_ctrl, config.score_clip) == ("abs", False, 0.5)


def test_columns_can_be_kept():
    trainer = parts.trainer(dataset=parts.dataset(4), remove_unused_columns=False)
    assert next(iter(trainer.dataloader))["review"] == ["long"] * 4


def test_the_main_trainer_points_old_scripts_here(tmp_path):
    with pytest.raises(TypeError, match=r"hf_ppo_ext\.classic"):
        hf_ppo_ext.PPOConfig(tmp_path, init_kl_coef=0.2)
    with pytest.raises(TypeError, match=r"hf_ppo_ext\.classic"):
        hf_ppo_ext.PPOTrainer(config=PPOConfig(), model=parts.model(), tokenizer=tiny.tokenizer())
