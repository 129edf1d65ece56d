"""How an episode of several turns ends, and what that is worth."""

import asyncio
import time

import numpy as np
import pytest
import torch

from hf_ppo_ext import PPOTrainer
from hf_ppo_ext.algorithm.advantages import cost_of_unplayed_turns
from tests.rollout.test_gym import EOS, Fixed, scripted, words
from tests.support import gyms, templates, tiny


def first_update(trainer):
    """Train, and return the first update's rollout, its rewards and the critic's targets."""
    seen = []

    def compute_advantages(rollout, rewards, old):
        advantages, returns = PPOTrainer.compute_advantages(trainer, rollout, rewards, old)
        seen.append((rollout, rewards, returns))
        return advantages, returns

    trainer.compute_advantages = compute_advantages
    trainer.train()
    return seen[0]


class SixTolls:
    """Six turns that cost 1 each, whatever is said."""

    def reset(self, seed, options):
        self.left = 6
        return "w6", {}

    def step(self, action):
        self.left -= 1
        return "w7", -1.0, not self.left, False, {}


@pytest.mark.parametrize("limit", [30, 70])
def test_rambling_until_the_budget_ends_the_episode_earns_nothing(limit, tmp_path):
    settings = {"response_length": limit, "max_turn_length": 12, "per_device_train_batch_size": 16, "kl_coef": 0.0}
    trainer = gyms.trainer(tmp_path, gym_factory=SixTolls, temperature=1.0, **settings)
    rollout, rewards, _ = first_update(trainer)
    turns = [each.transcript.turns for each in rollout.episodes]
    assert min(turns) < max(turns) and rewards.sum(dim=1).tolist() == [-max(turns)] * 16
    assert tiny.column(trainer, "objective/scores")[0] == pytest.approx(-np.mean(turns))
    assert tiny.distance(trainer.policy_model, tiny.policy()) == 0


def test_the_cost_of_unplayed_turns_worked_by_hand():
    episodes = [  # the rewards of the turns, whether more were due, and the cost
        ([5, -1, -2, 1], False, 0),
        ([1, -0.5], False, 0),  # a loss, which an interrupted episode might still have had
        ([0, 0, 0, 0, 0], True, -0.5),
        ([0, 0, 0], True, -0.5),
        ([9, 9], True, -1),  # after two turns the first episode had -2 + 1 to come
        ([0], True, -2),
    ]
    rewards = torch.tensor([[*turns, *[0.0] * (5 - len(turns))] for turns, *_ in episodes]).float()
    played, is_interrupted = (torch.tensor(each) for each in zip(*((len(r), i) for r, i, _ in episodes), strict=True))
    assert cost_of_unplayed_turns(rewards, played, is_interrupted).tolist() == [cost for *_, cost in episodes]
    assert not cost_of_unplayed_turns(rewards.abs(), played, is_interrupted).any()


@pytest.mark.parametrize(
    ("terminated", "gamma", "bootstraps"), [(False, 0.9, True), (True, 0.9, False), (False, 1.0, False)]
)
def test_a_truncated_episode_ends_with_the_value_of_its_last_observation(terminated, gamma, bootstraps, tmp_path):
    class TimeLimit(Fixed):
        def step(self, action):
            return "w8 w9", 2.0, np.bool_(terminated), torch.tensor(True), {}

    settings = {"value_model": tiny.classifier(), "kl_coef": 0.0, "gamma": gamma, "lam": 1.0}
    rollout, _, returns = first_update(scripted(tmp_path, [[10, EOS]], gym_factory=TimeLimit, **settings))
    chat = words("user w6 <eos> assistant w10 <eos> user w8 w9 <eos> assistant")
    last = 2 + bootstraps * gamma * tiny.plain_values(tiny.classifier(), chat)[-1].item()
    assert returns[0].tolist() == pytest.approx([gamma * last, last, 0], abs=1e-5)
    assert rollout.episodes[0].response == [10, EOS] and rollout.episodes[0].stopped


def test_a_last_observation_that_is_too_long_for_the_model_keeps_its_end(tmp_path):
    class Wordy(Fixed):
        def step(self, action):
            return "w8 " * 500 + "w9", 0.0, False, True, {}

    [episode], _ = templates.sampled(scripted(tmp_path, [[10, EOS]], gym_factory=Wordy, gamma=0.5))
    assert episode.transcript.last_reply == words("w8 " * 87 + "w9 <eos> assistant")  # 96 positions, less 4 + 2


def test_a_last_turn_that_the_budget_cut_has_not_stopped(tmp_path):
    turns, settings = [[10, EOS], [10, EOS], [11, 12, 13, EOS]], {"gym_factory": Fixed, "response_length": 14}
    [episode], scores = templates.sampled(scripted(tmp_path, turns, missing_eos_penalty=10.0, **settings))
    assert (episode.response[-2:], episode.stopped, scores.totals.item()) == ([11, 12], False, 1 - 2 + 4 - 10)
    trainer = scripted(tmp_path, turns, mask_truncated_completions=True, **settings)
    with pytest.warns(UserWarning, match="1 of 1 responses were cut off"):
        assert not first_update(trainer)[0].trained.any()


class Hangs(Fixed):
    def step(self, action):
        time.sleep(30 * (action == "w11"))
        return super().step(action)


class HangsAsync(Fixed):
    async def step(self, action):
        await asyncio.sleep(30 * (action == "w11"))
        return super().step(action)


@pytest.mark.parametrize("kind", [Hangs, HangsAsync])
def test_a_step_that_hangs_ends_its_episode_and_its_instance_is_not_used_again(kind, tmp_path):
    trainer = scripted(tmp_path, [[10, EOS], [11, EOS], *[[10, EOS]] * 3], gym_factory=kind, tool_timeout=0.5)
    with pytest.warns(UserWarning, match="step did not return.*more than 0.5 seconds"):
        [first], scores = templates.sampled(trainer)
    [second], _ = templates.sampled(trainer)
    assert (first.stopped, scores.totals.item(), second.stopped) == (False, 1, True)
    assert first.prompt.columns["environments"] is not second.prompt.columns["environments"]


def test_a_reset_that_hangs_stops_the_run(tmp_path):
    class Stuck(Fixed):
        def reset(self, seed, options):
            time.sleep(30)

    with pytest.raises(TimeoutError, match=r"Stuck\.reset.*raise tool_timeout"):
        scripted(tmp_path, [[10, EOS]], gym_factory=Stuck, tool_timeout=0.1).train()
