"""Tools run safely by default, and randomness belongs to an episode."""

import asyncio
import contextlib
import io
import random
import signal
import sqlite3
import threading
import time

import numpy as np
import pytest
import torch

from hf_ppo_ext import Critic
from hf_ppo_ext.utils import deadlines
from tests.support import tiny, tools
from tests.support.tools import ADD, CHAT, named_add

ONE_CALL = [f"{ADD} <eos>", "<eos>"]


def results(folder, tool, turns=ONE_CALL, **settings):
    episodes, _ = tools.played(folder, turns, tools=[named_add(tool)], **settings)
    return [
        message["content"] for each in episodes for message in each.transcript.messages if message["role"] == "tool"
    ]


def test_a_tool_may_use_sqlite_signals_and_stdout(tmp_path):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:

        def tool(a, b):
            earlier = signal.signal(signal.SIGALRM, print)
            signal.alarm(0)
            signal.signal(signal.SIGALRM, earlier)
            with contextlib.redirect_stdout(io.StringIO()) as output:
                time.sleep(0.01)
                print(database.execute("select ? + ?", (a, b)).fetchone()[0], end="")
            return output.getvalue()

        assert results(tmp_path, tool) == ["3"] * 4


@pytest.mark.filterwarnings(r"ignore:\d+ of \d+ tool calls failed")
def test_an_endless_loop_that_catches_exceptions_is_interrupted(tmp_path):
    def tool(a, b):
        while True:
            with contextlib.suppress(Exception):
                sum(range(1000))

    assert all("timed out after 0.05" in each for each in results(tmp_path, tool, tool_timeout=0.05))


@pytest.mark.parametrize("is_async", [False, True])
def test_waiting_for_other_episodes_does_not_count_towards_the_timeout(is_async, tmp_path):
    lock = (asyncio if is_async else threading).Lock()

    def plain(a, b):
        with lock:
            return time.sleep(0.1) or 3

    async def awaits(a, b):
        async with lock:
            return await asyncio.sleep(0.1, 3)

    settings = {"tools_in_threads": not is_async, "tool_timeout": 1, "per_device_train_batch_size": 16}
    assert results(tmp_path, awaits if is_async else plain, **settings) == ["3"] * 16


def test_an_async_tool_that_blocks_fails_alone(tmp_path):
    calls, release = iter(range(99)), threading.Event()

    async def tool(a, b):
        return release.wait(60) if next(calls) == 1 else 3

    answers = results(tmp_path, tool, [ONE_CALL[0], *ONE_CALL], tool_timeout=0.5)
    release.set()
    assert ["timed out" in each for each in answers] == [place == 2 for place in range(8)]


@pytest.mark.parametrize("in_threads", [False, True])
@pytest.mark.filterwarnings(r"ignore:\d+ of \d+ tool calls failed")
def test_a_late_tool_that_holds_a_lock_does_not_hang_the_reward(in_threads, tmp_path):
    release = threading.Event()

    class Locked:
        def reset(self, **row):
            self._lock = threading.Lock()

        @named_add
        def add(self, a, b):
            with self._lock:
                release.wait(60)

        def get_reward(self):
            with self._lock:
                return 2.0

    settings = {"tools": None, "environment_factory": Locked, "tool_timeout": 0.1, "tools_in_threads": in_threads}
    _, line = tools.played(tmp_path, ONE_CALL, **settings)
    release.set()
    assert line.get("rewards/Locked/mean") == (None if in_threads else 2)


def test_a_long_wait_is_reported(tmp_path, monkeypatch, caplog):
    def slow(completions):
        for _ in range(1000):
            time.sleep(0.01 * ("Still waiting for the reward function slow" not in caplog.text))
        return [0.0] * len(completions)

    monkeypatch.setattr(deadlines, "PATIENCE", 0.05)
    tiny.trained(tmp_path, reward_funcs=slow, max_steps=1)
    assert "Still waiting for the reward function slow, after 0.05 seconds" in caplog.text


def test_a_run_says_when_nearly_every_call_fails(tmp_path):
    with pytest.warns(UserWarning, match="4 of 4 tool calls failed, 4 of them with 'ZeroDivisionError"):
        results(tmp_path, lambda a, b: a / 0)


class Task:
    """Draws its task from all three global generators."""

    log = None

    def __init__(self):
        self._resets, self._is_closed = 0, False

    def reset(self, **row):
        assert not self._is_closed
        self._resets += 1
        self._task = (random.random(), np.random.rand(), torch.rand(()).item())
        self.log.append((self, self._task))
        return " " + tiny.text(random.choices(range(6, 32), k=4))

    def get_reward(self):
        return self._task[0]

    def close(self):
        self._is_closed = True


def with_tasks(folder, kind=Task, **settings):
    kind = type("Task", (kind,), {"log": []})
    parts = {"environment_factory": kind, "reward_funcs": None, "eval_dataset": [{"prompt": "w7"}] * 64}
    return tiny.trainer(folder, **parts | {"train_dataset": [{"prompt": "w7"}] * 8} | settings), kind.log


def tasks(log):
    drawn = [task for _, task in log]
    log.clear()
    return drawn


class AsyncTask(Task):
    async def reset(self, **row):
        return super().reset(**row)


@pytest.mark.parametrize("kind", [Task, AsyncTask])
def test_each_episode_draws_its_own_task(kind, tmp_path):
    trainer, log = with_tasks(tmp_path, kind)
    runs = (trainer.evaluate, trainer.evaluate, trainer.train, lambda: trainer.fit_critic(32))
    first, again, trained, fitted = (run() and tasks(log) for run in runs)
    trainer.evaluate_critic(prefixes=8, continuations=2)
    reported = tasks(log)
    assert first == again and reported[::2] == reported[1::2]  # a group shares its task
    for numbers in zip(*first, *trained, *fitted, *reported[::2], strict=True):
        assert len(set(numbers)) == 64 + 8 + 32 + 8


def test_a_rollout_func_gets_new_random_numbers_in_each_batch(tmp_path):
    drawn = []

    def rollout(prompts, trainer):
        drawn.append(torch.rand(()).item())
        return tiny.replay([[7]] * 4)(prompts, trainer)

    trainer = tiny.trainer(
        tmp_path, rollout_func=rollout, eval_dataset=tiny.prompts(), local_rollout_forward_batch_size=4
    )
    trainer.evaluate(), trainer.fit_critic(16)
    assert len(set(drawn)) == len(drawn) == 8


class OwnGenerator(Task):
    def reset(self, **row):
        self._task = (random.SystemRandom().randrange(6, 32),)
        return " " + tiny.text(self._task)


def test_the_report_compares_each_task_with_its_own_outcomes(tmp_path):
    """The critic is perfect: its value after the word w7 is 7."""
    critic = tiny.classifier(num_hidden_layers=0)
    critic.model.embed_tokens.weight.data, critic.model.norm = torch.eye(32), torch.nn.Identity()
    critic.score.weight.data = torch.arange(32.0)[None]
    trainer, _ = with_tasks(tmp_path, OwnGenerator, value_model=critic)
    start = trainer.evaluate_critic(prefixes=8, continuations=4, target="score").start
    assert start.correlation == pytest.approx(1) and start.mean_absolute_error < 1e-5


def test_evaluation_has_instances_of_its_own_and_all_are_closed(tmp_path):
    trainer, log = with_tasks(tmp_path, eval_strategy="steps", eval_steps=1, eval_dataset=[{"prompt": "w7"}] * 4)
    trainer.train()
    instances = [{instance for instance, _ in log[first : first + 4]} for first in range(0, 16, 4)]
    assert instances[0] == instances[2] and len(set().union(*instances)) == 12
    assert all(instance._is_closed for instance, _ in log)


def test_close_is_no_tool_unless_it_takes_arguments(tmp_path):
    class Door(Task):
        log = []  # noqa: RUF012

        def close(self, side: str):
            """Close a door.

            Args:
                side: Which.
            """

    for kind, names in ((type("Task", (Task,), {"log": []}), ["add"]), (Door, ["add", "close"])):
        [episode, *_], _ = tools.played(tmp_path, ["<eos>"], environment_factory=kind)
        assert [tool["function"]["name"] for tool in episode.prompt.columns["tools"]] == names


def test_a_factory_may_return_subclasses(tmp_path):
    kinds = iter(type(f"Level{n}", (Task,), {"log": [], "get_reward": lambda self, n=n: n}) for n in range(1, 5))
    _, line = tools.played(tmp_path, ["<eos>"], environment_factory=lambda: next(kinds)(), reward_funcs=None)
    assert line["objective/scores"] == 2.5


def test_a_fit_for_any_policy_takes_the_switch_for_threads(tmp_path):
    threads, tokenizer = set(), tools.trainer(tmp_path).processing_class
    tool = named_add(lambda a, b: threads.add(threading.current_thread()))
    parts = {"processing_class": tokenizer, "tools": [tool], "reward_funcs": tiny.high_tokens, "temperature": 3.0}
    Critic.fit(tools.policy(), [{"prompt": CHAT}], tmp_path, episodes=16, tools_in_threads=True, use_cpu=True, **parts)
    assert threads and threading.main_thread() not in threads


@pytest.mark.parametrize("in_threads", [False, True])
def test_no_draw_of_a_tool_a_reward_or_a_constructor_is_repeated(in_threads, tmp_path):
    drawn = []

    class Dice:
        def __init__(self):
            self.get_reward()

        def reset(self, **row):
            pass

        @named_add
        def add(self, a, b):
            return self.get_reward()

        def get_reward(self):
            drawn.append(number := random.random())
            return number

    settings = {"tools": None, "environment_factory": Dice, "num_generations": 4, "max_steps": 2}
    tools.trainer(tmp_path, [ONE_CALL[0], *ONE_CALL] * 2, tools_in_threads=in_threads, **settings).train()
    assert len(set(drawn[1:])) == len(drawn[1:]) == 3 + 2 * 4 * 3
