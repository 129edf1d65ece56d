import dataclasses

import pytest
import torch

from hf_ppo_ext import PPOTrainer
from hf_ppo_ext.types import TokenLoss
from tests.support import extensions, tiny


def subclassed(folder, methods, **settings):
    parts = {"train_dataset": tiny.prompts(), "reward_funcs": tiny.high_tokens, "value_model": tiny.classifier()}
    args = tiny.settings(folder, **tiny.SGD, **settings)
    return type("Mine", (PPOTrainer,), methods)(args, tiny.tokenizer(), tiny.policy(), **parts)


@pytest.mark.parametrize("name", extensions.SETTINGS)
def test_the_documented_examples_do_what_their_maths_says(name, tmp_path):
    weights, metrics = extensions.stepped(name, tmp_path)
    assert tiny.distance(weights, extensions.by_hand(name)) < 1e-6 < 1e-3 < tiny.distance(weights, tiny.policy())
    assert (0 < metrics["policy/clipfrac_avg"] < 0.5) == (name == "GSPOTrainer")
    assert all(len(snippet.splitlines()) < 40 for snippet in extensions.SNIPPETS)


def test_a_reward_hook_equals_the_same_change_at_the_source(tmp_path):
    def doubled(self, rollout, scores, old):
        return 2 * PPOTrainer.compute_rewards(self, rollout, scores, old)

    hooked = subclassed(tmp_path, {"compute_rewards": doubled})
    hooked.train()
    at_source = tiny.trained(tmp_path, value_model=tiny.classifier(), reward_weights=[2.0], kl_coef=0.1, **tiny.SGD)
    assert tiny.distance(hooked, at_source) < 1e-6


def test_a_value_hook_equals_vf_coef_logs_its_metrics_and_may_be_anything_where_masked(tmp_path):
    def tripled(self, batch):
        loss = 3 * PPOTrainer.compute_value_loss(self, batch).loss
        return TokenLoss(loss.masked_fill(~batch.mask, torch.nan), {"seven": torch.full_like(loss, 7)})

    hooked = subclassed(tmp_path, {"compute_value_loss": tripled}, gradient_accumulation_steps=2)
    hooked.train()
    settings = {"vf_coef": 0.3, "gradient_accumulation_steps": 2, **tiny.SGD}
    assert tiny.distance(hooked, tiny.trained(tmp_path, value_model=tiny.classifier(), **settings)) < 1e-6
    assert tiny.column(hooked, "seven") == pytest.approx([7, 7])


def test_no_stage_writes_into_an_earlier_record(tmp_path):
    seen = []

    def recording(self, *records):
        seen.append((records, [records[1].clone(), records[2].values.clone(), records[2].logprobs.clone()]))
        return PPOTrainer.compute_advantages(self, *records)

    subclassed(tmp_path, {"compute_advantages": recording}, max_steps=1).train()
    [((rollout, rewards, old), copies)] = seen
    torch.testing.assert_close([rewards, old.values, old.logprobs], copies, atol=0, rtol=0)
    assert old.values[rollout.value_mask].all()
    with pytest.raises(dataclasses.FrozenInstanceError):
        old.values = rewards


@pytest.mark.parametrize(
    ("hook", "method", "message"),
    [
        ("compute_policy_loss", lambda self, batch: batch.logprobs.mean(), "one term per token"),
        ("compute_rewards", lambda self, rollout, scores, old: scores.final, "shape"),
        ("compute_advantages", lambda self, rollout, rewards, old: (rewards / 0, rewards), "non-finite"),
    ],
)
def test_a_wrong_result_names_its_hook(hook, method, message, tmp_path):
    with pytest.raises((ValueError, FloatingPointError), match=f"{hook}.*{message}"):
        subclassed(tmp_path, {hook: method}).train()


@pytest.mark.parametrize("method", ["compute_loss", "prediction_step"])
def test_overriding_what_is_never_called_warns(method, tmp_path):
    with pytest.warns(UserWarning, match=f"Mine.{method} is never called.*compute_policy_loss"):
        subclassed(tmp_path, {method: lambda *arguments: None})
