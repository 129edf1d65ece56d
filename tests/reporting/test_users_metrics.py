"""A user's metrics and columns stand beside the trainer's."""

import numpy
import pandas
import pytest
import torch

from hf_ppo_ext import PPOTrainer
from hf_ppo_ext.types import TokenLoss
from tests.support import gyms, tiny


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


def test_the_spreads_and_the_range_of_lengths_are_logged(tmp_path):
    def first(prompts):
        return [1, 2, 3, 6]

    def second(prompts):
        return [0, 4, None, None]

    responses = [[7], [7, 8], [7, 8, 9], [7, 8, 9, 10, 11]]
    rollouts = iter([tiny.replay(responses), tiny.replay([[7, 8]] * 4)])
    parts = {"reward_funcs": [first, second], "rollout_func": lambda *arguments: next(rollouts)(*arguments)}
    [line] = tiny.logs(tiny.trained(tmp_path, logging_steps=2, **parts))
    names = ("objective/scores_std", "rewards/first/std", "rewards/second/std")
    assert [line[name] ** 2 for name in names] == pytest.approx([6, 14 / 3, 8])
    assert (line["objective/response_length_min"], line["objective/response_length_max"]) == (1, 5)


def test_one_nan_does_not_blank_a_metric(tmp_path):
    def reward(prompts, log_metric):
        for value in (1, float("nan"), 3):
            log_metric("mine", value)
        log_metric("never", float("nan"))
        return [0.0] * len(prompts)

    trainer = tiny.trained(tmp_path, reward_funcs=reward, eval_dataset=tiny.prompts(2), max_steps=1)
    line = tiny.logs(trainer)[0] | trainer.evaluate()
    assert line["mine"] == line["eval_mine"] == 2 and "never" not in line


def test_the_numbers_in_a_gyms_last_info_are_logged(tmp_path, capsys):
    class Game(gyms.Counter):
        def step(self, action):
            *result, _ = super().step(action)
            others = {"name": "text", "board": numpy.zeros(3), "gap": float("nan"), "huge": 10**400}
            return *result, {"success": numpy.bool_(not self.left), "left": torch.tensor(self.left + 2), **others}

    trainer = gyms.trainer(tmp_path, gym_factory=Game, eval_dataset=[{}] * 2, max_steps=1)
    trainer.train()
    logged = {name: value for name, value in (tiny.logs(trainer)[0] | trainer.evaluate()).items() if "gym/" in name}
    assert logged == {"gym/success": 1, "gym/left": 2, "eval_gym/success": 1, "eval_gym/left": 2}
    assert "| success 100% |" in capsys.readouterr().out
