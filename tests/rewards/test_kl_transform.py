import math

import pytest
import torch
from peft import get_peft_model
from torch.testing import assert_close

from hf_ppo_ext import KLRewardTransform
from tests.support import tiny


@pytest.mark.parametrize(
    ("estimator", "likely", "unlikely"),
    [
        ("k1", math.log(16), -math.log(31 / 16)),
        ("k2", math.log(16) ** 2 / 2, math.log(31 / 16) ** 2 / 2),
        ("k3", 1 / 16 - 1 + math.log(16), 31 / 16 - 1 - math.log(31 / 16)),
    ],
)
def test_hand_worked_rewards(estimator, likely, unlikely):
    # The snapshot is uniform, 1/32. The actor then gives token 7 one half, and 1/62 to each other token.
    actor = tiny.policy("phi")
    actor.lm_head.weight.data.zero_()
    transform = KLRewardTransform(actor, coef=0.1, estimator=estimator)
    actor.lm_head.bias.data[7] = math.log(31)
    result = transform([[9], [9, 9], [9]], [[7, 8], [8, 7, 7], [7]], [1.0, [1, 2, 4], 3], [None, [1, 0, 1], None])

    kl = torch.tensor([[likely, unlikely, 0], [unlikely, 0, likely], [likely, 0, 0]])
    assert result.mask.tolist() == [[True, True, False], [True, False, True], [True, False, False]]
    assert_close(result.kl, kl)
    assert_close(result.rewards, torch.tensor([[0.0, 1, 0], [3, 0, 4], [3, 0, 0]]) - 0.1 * kl)
    assert_close(result.ref_logprobs, result.mask * -math.log(32))


def test_under_peft_the_base_is_shared_and_the_actor_left_as_it_was():
    actor = get_peft_model(tiny.policy(), tiny.lora(init_lora_weights=False)).train()
    flags = {name: weight.requires_grad for name, weight in actor.named_parameters()}
    transform = KLRewardTransform(actor)
    start = tiny.plain_logprobs(actor, [7], [8, 9]).detach()
    for (name, weight), copy in zip(actor.named_parameters(), transform.reference.parameters(), strict=True):
        assert (weight.data_ptr() == copy.data_ptr()) == ("lora_" not in name)
        weight.data += 0.1 * weight.requires_grad
    result = transform([[7]], [[8, 9]], [0.0])
    assert_close(result.ref_logprobs[0], start)
    assert_close(result.kl[0], tiny.plain_logprobs(actor, [7], [8, 9]) - start)
    assert actor.training and flags == {name: weight.requires_grad for name, weight in actor.named_parameters()}


def test_the_coefficient_adapts_and_is_the_state():
    adaptive, fixed = (
        KLRewardTransform(tiny.policy(), 0.2, target=6, horizon=1000),
        KLRewardTransform(tiny.policy(), 0.2),
    )
    for transform in (adaptive, fixed):
        transform.update(60, episodes=100)
    assert (adaptive.coef, fixed.coef) == pytest.approx((0.204, 0.2))
    fixed.load_state_dict(adaptive.state_dict())
    assert fixed.coef == adaptive.coef


def test_the_trainer_follows_zieglers_controller(tmp_path):
    lines, coef = tiny.logs(tiny.trained(tmp_path, kl_target=0.5, kl_horizon=10, max_steps=4)), 0.05
    for line in lines:
        assert line["objective/kl_coef"] == pytest.approx(coef)
        assert line["objective/non_score_reward"] == pytest.approx(-coef * line["objective/kl"], abs=1e-7)
        coef *= 1 + max(-0.2, min(0.2, line["objective/kl"] / 0.5 - 1)) * 4 / 10


def test_without_a_kl_term_there_is_no_reference(tmp_path):
    reference, calls = tiny.policy(), []
    reference.model.register_forward_hook(lambda *_: calls.append(1))
    for given in (None, reference):
        trainer = tiny.trained(tmp_path, kl_coef=0.0, ref_model=given)
        assert (trainer.ref_model, calls, tiny.column(trainer, "objective/kl")) == (None, [], [])
