"""Responses that are cut off at `response_length`."""

import warnings

import pytest

from tests.support import tiny

STOPPED = [([7], [8, 9, tiny.EOS], 1.0), ([10, 11], [12, tiny.EOS], -1.0)]
CUT_OFF = ([13], [14, 15, 16, 17, 18, 19], 5.0)


def stepped(folder, episodes, **settings):
    trainer = tiny.trainer(folder, value_model=tiny.classifier(), **tiny.SGD, whiten_rewards=True, **settings)
    trainer.step(*zip(*episodes, strict=True))
    return trainer


@pytest.mark.parametrize("aggregation", ["token-mean", "sequence-mean"])
def test_a_masked_response_trains_the_policy_as_if_it_were_absent(aggregation, tmp_path):
    masked, unmasked = (
        stepped(tmp_path, [*STOPPED, CUT_OFF], mask_truncated_completions=flag, loss_aggregation=aggregation)
        for flag in (True, False)
    )
    without = stepped(tmp_path, STOPPED, loss_aggregation=aggregation)
    gaps = [tiny.distance(each.policy_model, without.policy_model) for each in (masked, unmasked)]
    assert gaps[0] < 1e-6 < 1e-3 < gaps[1]


def test_a_rollout_that_is_masked_whole_moves_only_the_critic(tmp_path):
    trainer = stepped(tmp_path, [CUT_OFF], mask_truncated_completions=True)
    assert tiny.distance(trainer.policy_model, tiny.policy()) == 0
    assert tiny.distance(trainer.value_model, tiny.classifier()) > 1e-3


@pytest.mark.parametrize(("stopped", "stop_token", "count"), [(0, "eos", 1), (1, "eos", 0), (0, "none", 0)])
def test_one_warning_when_nearly_all_are_cut_off(stopped, stop_token, count, tmp_path, recwarn):
    warnings.simplefilter("always")
    trainer = tiny.trainer(tmp_path, stop_token=stop_token)
    for _ in range(2):
        trainer.step(*zip(*[CUT_OFF] * 3, *STOPPED[:stopped], strict=True))
    assert sum("3 of 3 responses were cut off at response_length=6" in str(each.message) for each in recwarn) == count
    assert sum("cut off" in str(each.message) for each in recwarn) == count
