"""A rollout with no signal moves no policy, and the log shows whether the critic is any good."""

import warnings

import pytest
import torch

from hf_ppo_ext import AutoModelForCausalLMWithValueHead
from tests.support import tiny


def constant(score):
    return lambda prompts: [score] * len(prompts)


@pytest.mark.parametrize(
    ("score", "settings"),
    [
        (0.0, {}),
        (1.0, {}),
        (0.0, {"bf16": True}),
        (0.0, {"kl_loss_coef": 0.1, "whiten_rewards": True, "normalize_scores": True}),
        (0.0, {"whiten_advantages": False}),
        (0.0, {"value_model": tiny.classifier(), "ref_model": tiny.policy()}),
        (0.0, {"model": AutoModelForCausalLMWithValueHead(tiny.policy())}),
    ],
)
def test_equal_scores_move_no_policy(score, settings, tmp_path):
    trainer = tiny.trained(tmp_path, reward_funcs=constant(score), max_steps=3, **settings)
    assert tiny.distance(trainer.policy_model, tiny.policy()) == 0


@pytest.mark.parametrize(
    ("score", "settings"),
    [(0.0, {"ref_model": tiny.policy(seed=3)}), (1.0, {"gamma": 0.5, "temperature": 5.0, "response_length": 30})],
)
def test_another_reference_and_a_discount_are_signals(score, settings, tmp_path):
    trainer = tiny.trained(tmp_path, reward_funcs=constant(score), max_steps=1, **settings)
    assert tiny.distance(trainer.policy_model, tiny.policy()) > 1e-3


def test_the_critics_error_is_against_real_returns(tmp_path):
    queries, responses, scores = [[7], [8, 9]], [[10, tiny.EOS], [tiny.EOS]], [4.0, -8.0]
    trainer = tiny.trainer(tmp_path, value_model=tiny.classifier(), kl_coef=0.0, gamma=0.5, lam=0.1)
    metrics, returns = trainer.step(queries, responses, scores), torch.tensor([1.0, 2, 4, -4, -8])
    values = torch.cat(
        [tiny.plain_values(tiny.classifier(), q + r)[len(q) - 1 :] for q, r in zip(queries, responses, strict=True)]
    )
    error = (values - returns).square().mean().item()
    expected = {
        "error": error,
        "constant_error": 19.2,
        "skill": 1 - error / 19.2,
        "mean_return": -1,
        "mean_value": values.mean().item(),
    }
    assert {name: metrics[f"val/{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_what_is_undefined_is_absent(tmp_path):
    trainer = tiny.trainer(tmp_path, reward_funcs=constant(1.0), eval_dataset=tiny.prompts(4), max_steps=1)
    report, metrics = trainer.evaluate_critic(prefixes=4, continuations=2, target="score"), trainer.evaluate()
    trainer.train()
    assert metrics["eval_value_error"] == pytest.approx(1, abs=1e-4) and report.start.correlation is None
    assert not [
        key
        for key in (*metrics, *tiny.logs(trainer)[0])
        if "correlation" in key or "skill" in key or "explained" in key
    ]


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({"reward_funcs": constant(0.0), "max_steps": 7}, [1, 0]),
        ({"value_learning_rate": 0.0, "learning_rate": 1e-6, "max_steps": 22}, [0, 1]),
        ({"reward_funcs": lambda prompts: [len(each) / 20 for each in prompts], "max_steps": 22}, [0, 0]),
    ],
)
def test_one_warning_for_a_constant_score_and_one_for_a_useless_critic(settings, counts, tmp_path, recwarn):
    warnings.simplefilter("always")
    tiny.trained(tmp_path, kl_coef=0.0, response_length=2, per_device_train_batch_size=8, **settings)
    phrases = "have had the same score, now 0", "no better than a constant"
    assert [sum(phrase in str(each.message) for each in recwarn) for phrase in phrases] == counts


def test_the_card_warns_of_a_critic_that_is_only_biased(tmp_path):
    """Its values follow the scores exactly, at a distance of 5, so it explains all of their variance."""
    critic = tiny.classifier(num_hidden_layers=0)
    critic.model.embed_tokens.weight.data = torch.eye(32)
    critic.model.norm.weight.data.fill_(32**-0.5)
    critic.score.weight.data = torch.arange(32.0)[None]
    settings = {"response_length": 1, "kl_coef": 0.0, "save_value_model": True, "value_learning_rate": 0.0}
    trainer = tiny.trainer(tmp_path, value_model=critic, **settings)
    assert trainer.step([[7], [8]], [[9], [9]], [12.0, 13.0])["val/explained_variance"] > 0.99
    trainer.save_model()
    assert "no better than a constant" in (tmp_path / "_value_model/README.md").read_text("utf-8")


def test_a_small_kl_counts_once_the_policy_has_moved(tmp_path):
    trainer, episodes = tiny.trainer(tmp_path, bf16=True, learning_rate=1e-5), ([[7], [8]], [[9, 10], [11]])
    kls = [trainer.step(*episodes, scores)["objective/kl"] for scores in ([0.0, 1.0], [0.0, 0.0])]
    assert 0 < abs(kls[1]) < 0.05
