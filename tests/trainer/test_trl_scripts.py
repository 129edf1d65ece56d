"""What scripts for TRL 0.12 to 1.12 rely on beyond the trainer's loop: older fields and keywords, and its module."""

import dataclasses
from unittest import mock

import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import GenerationConfig, HfArgumentParser
from trl import TrlParser

from hf_ppo_ext import PPOConfig, PPOTrainer, classic, ppo_trainer
from hf_ppo_ext.config.transformers4 import REFUSED, Transformers4Fields
from tests.support import tiny

OLDER = [
    ({"warmup_ratio": 0.25}, "warmup_steps", 0.25),
    ({"warmup_ratio": 0.25, "warmup_steps": 3}, "warmup_steps", 3),
    ({"exp_name": "first"}, "run_name", "first"),
    ({"exp_name": "first", "run_name": "second"}, "run_name", "second"),
    ({"evaluation_strategy": "epoch"}, "eval_strategy", "epoch"),
    ({"per_gpu_train_batch_size": 3}, "per_device_train_batch_size", 3),
    ({"per_gpu_eval_batch_size": 3}, "per_device_eval_batch_size", 3),
    ({"adafactor": True}, "optim", "adafactor"),
    ({"torchdynamo": "eager"}, "torch_compile", True),
    ({"include_tokens_per_second": True}, "include_num_input_tokens_seen", "all"),
    ({"push_to_hub_model_id": "b", "push_to_hub_organization": "a"}, "hub_model_id", "a/b"),
    ({"push_to_hub_token": "a-long-secret"}, "hub_token", "a-long-secret"),
]


@pytest.mark.parametrize(("older", "name", "expected"), OLDER, ids=str)
def test_older_fields_act_as_keywords_flags_and_yaml_keys(older, name, expected, tmp_path):
    older = older | {"no_cuda": True, "overwrite_output_dir": True}
    (tmp_path / "run.yaml").write_text("".join(f"{key}: {value}\n" for key, value in older.items()))
    flags = [word for key, value in older.items() for word in (f"--{key}", str(value))]
    for config in (
        PPOConfig(**older),
        dataclasses.replace(PPOConfig(**older)),
        *HfArgumentParser(PPOConfig).parse_args_into_dataclasses(flags),
        *TrlParser([PPOConfig]).parse_args_and_config(["--config", str(tmp_path / "run.yaml")]),
    ):
        assert getattr(config, name) == expected and config.use_cpu
        assert "a-long-secret" not in f"{config} {config.to_dict()}"


def test_the_other_older_fields_are_refused_away_from_their_defaults():
    for name in REFUSED:
        default = getattr(Transformers4Fields, name)
        with pytest.raises(ValueError, match=f"{name}=.* is not supported"):
            PPOConfig(use_cpu=True, **{name: not default if isinstance(default, bool) else 7})
    with pytest.raises(ValueError, match="Keep eval_strategy"):
        PPOConfig(use_cpu=True, evaluation_strategy="epoch", eval_strategy="steps")


def test_tensorboard_writes_to_logging_dir_and_the_rate_warms_up(tmp_path):
    pytest.importorskip("tensorboard")
    settings = {"logging_dir": str(tmp_path / "logs"), "report_to": "tensorboard", "warmup_ratio": 1.0, "max_steps": 4}
    trainer = tiny.trained(tmp_path / "run", **settings)
    assert list((tmp_path / "logs").glob("events*")) and not list((tmp_path / "run").glob("runs/*"))
    assert tiny.column(trainer, "lr") == pytest.approx([0, 0.0025, 0.005, 0.0075])


def test_the_keywords_of_trl_0_12(tmp_path):
    parts = {"train_dataset": tiny.prompts(), "reward_model": tiny.classifier()}
    policy, reference = tiny.policy(), tiny.policy(seed=4)
    older = PPOTrainer(
        config=tiny.settings(tmp_path), tokenizer=tiny.tokenizer(), policy=policy, ref_policy=reference, **parts
    )
    older.train()
    assert older.policy is policy and older.ref_policy is reference
    assert tiny.distance(older, tiny.trained(tmp_path, ref_model=tiny.policy(seed=4), **parts)) == 0
    with pytest.raises(TypeError, match="both `model` and its older name `policy`"):
        PPOTrainer(model=tiny.policy(), policy=policy)
    with pytest.raises(TypeError, match=r"from hf_ppo_ext\.classic"):
        PPOTrainer(config=classic.PPOConfig(), model=policy, tokenizer=tiny.tokenizer())


class ScoreIsAFunction(nn.Module):
    base_model_prefix = "body"

    def __init__(self):
        super().__init__()
        self.body, self.head = tiny.classifier().model, nn.Linear(32, 1)

    def score(self, hidden):
        return self.head(hidden).tanh()


def test_a_critic_whose_score_is_a_function_trains_resumes_and_fits(tmp_path):
    whole = tiny.trained(tmp_path, value_model=ScoreIsAFunction(), save_steps=1)
    resumed = tiny.trained(
        tmp_path, value_model=ScoreIsAFunction(), resume_from_checkpoint=str(tmp_path / "checkpoint-1")
    )
    assert tiny.distance(whole, resumed) == 0 < tiny.distance(whole.value_model.head, ScoreIsAFunction().head)
    assert whole.fit_critic(8).error < 10


def test_the_modules_arithmetic():
    values, mask = torch.tensor([[1.0, 3.0, 50.0], [5.0, 60.0, 70.0]]), torch.tensor([[1, 1, 0], [1, 0, 0]]).bool()
    assert ppo_trainer.masked_mean(values, mask) == 3 and ppo_trainer.masked_mean(values, mask, 1).tolist() == [2, 5]
    assert ppo_trainer.masked_var(values, mask) == 4
    assert ppo_trainer.masked_var(values, mask, unbiased=False) == pytest.approx(8 / 3)
    assert_close(ppo_trainer.masked_whiten(values, mask), (values - 3) / 2)
    assert_close(ppo_trainer.masked_whiten(values, mask, shift_mean=False), (values - 3) / 2 + 3)
    assert ppo_trainer.first_true_indices(torch.tensor([[0, 1, 1], [0, 0, 0]]).bool()).tolist() == [1, 3]
    assert ppo_trainer.truncate_response(1, 0, torch.tensor([[7, 1, 8, 1], [7, 8, 9, 9]])).tolist() == [
        [7, 1, 0, 0],
        [7, 8, 9, 9],
    ]
    assert ppo_trainer.exact_div(6, 3) == 2
    with pytest.raises(ValueError, match="4 does not divide 6"):
        ppo_trainer.exact_div(6, 4)


def test_the_modules_passes_agree_with_plain_ones(capsys):
    policy, judge, prompts = tiny.policy(), tiny.classifier(), [[7], [8, 9], [10, 11]]
    queries = torch.tensor([[tiny.PAD, 7], *prompts[1:]])
    sequences, logits = ppo_trainer.batch_generation(policy, queries, 2, tiny.PAD, GenerationConfig(max_new_tokens=3))
    assert sequences[:, :2].equal(queries) and logits.shape == (3, 3, len(tiny.WORDS))
    assert sequences[:, 2].tolist() == [tiny.greedy(policy, prompt, 1)[0] for prompt in prompts]
    assert_close(ppo_trainer.forward(policy, sequences, tiny.PAD).logits[:, 1], logits[:, 0], atol=1e-4, rtol=0)
    _, scores, ends = ppo_trainer.get_reward(judge, torch.tensor([[0, 7, 8, 0], [6, 7, 8, 9]]), tiny.PAD, 2)
    assert ends.tolist() == [2, 3]
    assert_close(scores, torch.stack([tiny.plain_values(judge, ids)[-1] for ids in ([7, 8], [6, 7, 8, 9])]))
    ppo_trainer.print_rich_table(pd.DataFrame({"text": ["[/INST]"]}))
    assert "[/INST]" in capsys.readouterr().out


def test_a_patch_of_the_module_is_refused():
    assert ppo_trainer.PPOTrainer is PPOTrainer
    with pytest.raises(AttributeError, match=r"does not call `get_reward`.*reward_funcs"):
        ppo_trainer.get_reward = lambda *arguments: None
    with pytest.raises(AttributeError, match="compute_advantages"), mock.patch.object(ppo_trainer, "masked_whiten"):
        pass
    assert callable(ppo_trainer.masked_whiten)


def test_an_older_field_that_is_set_late_acts_or_is_refused():
    config = PPOConfig(use_cpu=True, warmup_ratio=0.1, evaluation_strategy="steps")
    changed = dataclasses.replace(config, warmup_ratio=0.5, eval_strategy="no")
    assert (changed.warmup_steps, changed.eval_strategy) == (0.5, "no")
    config.warmup_ratio, config.per_gpu_train_batch_size = 0.3, 5
    assert (config.warmup_steps, config.per_device_train_batch_size) == (0.3, 5)
    with pytest.raises(AttributeError, match="adafactor acts only as an argument"):
        config.adafactor = True


def test_the_older_name_of_fsdps_layer_reaches_its_config():
    config = PPOConfig(use_cpu=True, fsdp_transformer_layer_cls_to_wrap="Block")
    assert config.fsdp_config["transformer_layer_cls_to_wrap"] == ["Block"]
    with pytest.raises(ValueError, match="into the file that fsdp_config names"):
        PPOConfig(use_cpu=True, fsdp_transformer_layer_cls_to_wrap="Block", fsdp_config="fsdp.json")


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="this machine has the device")
def test_use_mps_device_is_refused_without_one():
    with pytest.raises(ValueError, match="use_mps_device is set"):
        PPOConfig(use_mps_device=True)
