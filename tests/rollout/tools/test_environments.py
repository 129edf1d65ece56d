"""Environments with state."""

import asyncio
import threading

import pytest

from tests.support import tiny, tools
from tests.support.tools import ADD, ADD_AGAIN, CHAT, ids, named_add

TURNS = [f"{ADD} {ADD_AGAIN} <eos>", "<eos>"]


class Tally:
    def reset(self, start=0, **row):
        self.total = start
        return " 5"

    @named_add
    def add(self, a, b):
        self.total = 10 * self.total + a + b
        return self.total

    def get_reward(self):
        return self.total


class AsyncTally(Tally):
    async def reset(self, **row):
        self._loop = asyncio.get_running_loop()
        return super().reset(**row)

    @named_add
    async def add(self, a, b):
        return super().add(a, b)

    async def get_reward(self):
        return self.total * (asyncio.get_running_loop() is self._loop)


@pytest.mark.parametrize("kind", [Tally, AsyncTally])
def test_each_episode_has_an_instance_that_is_reset_called_in_order_and_scored(kind, tmp_path):
    built, rows = [], [{"prompt": CHAT, "start": start} for start in (1, 2)]
    trainer = tools.trainer(
        tmp_path,
        TURNS * 2,
        tools=None,
        environment_factory=lambda: built.append(kind()) or built[-1],
        reward_funcs=lambda environments: [each.total for each in environments],
        reward_weights=[2.0],
        train_dataset=rows,
        max_steps=2,
    )
    trainer.train()
    assert len(built) == 4 and trainer.rollouts[1].episodes[0].prompt.ids == ids("add user go 5 <eos> assistant")
    assert tiny.column(trainer, f"rewards/{kind.__name__}/mean") == [(135 + 235) / 2] * 2
    assert tiny.column(trainer, "objective/scores") == [3 * 185] * 2 and CHAT == [{"role": "user", "content": "go"}]


class Mute:
    def reset(self, prompt):
        pass

    def get_reward(self):
        return 1.0


def test_a_column_chooses_among_environments(tmp_path):
    rows = [{"prompt": CHAT, "environment": name} for name in ("tally", "mute")]
    settings = {"tools": None, "reward_funcs": None, "train_dataset": rows, "train_sampling_strategy": "sequential"}
    episodes, line = tools.played(tmp_path, TURNS, environment_factory={"tally": Tally, "mute": Mute}, **settings)
    assert episodes[1].prompt.ids == ids("user go <eos> assistant")
    assert (line["rewards/Tally/mean"], line["rewards/Mute/mean"], line["objective/scores"]) == (35, 1, 18)


def test_an_environment_can_supply_the_prompts(tmp_path):
    episodes, _ = tools.played(tmp_path, TURNS, tools=None, environment_factory=Tally, train_dataset=None)
    assert [episode.prompt.ids for episode in episodes] == [ids("add user 5 <eos> assistant")] * 4


@pytest.mark.filterwarnings(r"ignore:\d+ of \d+ tool calls failed")
def test_an_instance_whose_call_timed_out_is_not_used_again(tmp_path):
    class Stuck(Tally):
        @named_add
        def add(self, a, b):
            threading.Event().wait(30)

    settings = {"tools": None, "environment_factory": Stuck, "tool_timeout": 0.05, "max_steps": 2}
    trainer = tools.trainer(tmp_path, TURNS * 2, **settings)
    trainer.train()
    assert len({id(each.prompt.columns["environments"]) for one in trainer.rollouts for each in one.episodes}) == 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"environment_factory": object}, "needs a method `reset"),
        ({"environment_factory": Tally()}, "must be a class"),
        ({"environment_factory": lambda one=Tally(): one}, "the same instance"),  # noqa: B008
        ({"environment_factory": {"a": Tally}}, r"row 0 of train_dataset has environment=None.*\['a'\]"),
        ({"environment_factory": Tally, "train_dataset": None, "max_steps": -1}, "Set max_steps"),
        (
            {"environment_factory": Mute, "train_dataset": [{"prompt": CHAT, "x": 1}]},
            "`reset` of Mute, given row 0 .*argument 'x'",
        ),
    ],
)
def test_refusals(settings, message, tmp_path):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        tools.played(tmp_path, tools=None, **settings)
