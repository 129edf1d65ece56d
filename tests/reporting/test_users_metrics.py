"""A user's metrics and columns stand beside the trainer's."""

import pandas
import pytest
import torch

from hf_ppo_ext import PPOTrainer
from hf_ppo_ext.types import TokenLoss
from tests.support import tiny


def test_no_logged_name_replaces_one_of_the_trainers(tmp_path):
    settings = {"eval_dataset": tiny.prompts(4), "num_generations": 2, "kl_loss_coef": 0.1, "max_steps": 1}
    plain = tiny.trained(tmp_path, **settings)
    expected = plain.state.log_history[0] | plain.evaluate()
    names = {name.removeprefix("eval_") for name in expected}

    def high_tokens(completion_ids, log_metric, log_extra):
        for name in (*names, "mine"):
            log_metric(name, 777)
        log_extra("score", [777] * len(completion_ids))
        return tiny.high_tokens(completion_ids)

    trainer = tiny.trained(tmp_path, reward_funcs=high_tokens, **settings)
    logged = trainer.state.log_history[0] | trainer.evaluate()
    assert not [name for name in expected if logged[name] == 777] and logged["loss"] == expected["loss"]
    assert logged["mine"] == logged["custom/loss"] == logged["eval_custom/score"] == 777
    record = trainer.generate_completions()[0]
    assert record["custom/score"] == 777 != record["score"]


def test_a_hooks_metric_called_loss_is_not_what_is_minimised(tmp_path):
    class Logging(PPOTrainer):
        def compute_policy_loss(self, batch):
            return TokenLoss(super().compute_policy_loss(batch).loss, {"loss": torch.full_like(batch.logprobs, 777)})

    parts = {"model": tiny.policy(), "reward_funcs": tiny.high_tokens, "train_dataset": tiny.prompts()}
    trainer = Logging(tiny.settings(tmp_path), tiny.tokenizer(), **parts)
    trainer.train()
    assert tiny.distance(trainer, tiny.trained(tmp_path)) == 0
    assert tiny.column(trainer, "custom/loss") == pytest.approx([777, 777])


def test_a_column_of_mixed_types_goes_into_a_wandb_table(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    tables = []

    def reward(completions, log_extra):
        log_extra("parsed", [3, "no answer", None, [1]])
        log_extra("count", [1, 2.5, None, 4])
        return [0.0] * 4

    class Table(wandb.Table):
        def __init__(self, dataframe: pandas.DataFrame):
            super().__init__(dataframe=dataframe)
            tables.append(self)

    monkeypatch.setattr(wandb, "Table", Table)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    tiny.trained(tmp_path, reward_funcs=reward, report_to="wandb", generate_completions_steps=2)
    wandb.finish()
    assert tables[0].get_column("parsed") == ["3", "no answer", None, "[1]"]
    assert tables[0].get_column("count") == [1, 2.5, None, 4]
