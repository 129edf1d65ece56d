"""The episodes that a run writes to `_episodes/`."""

import json
import random
import shutil
import warnings

import datasets
import pandas
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_ppo_ext.data.tokenization import token_texts
from hf_ppo_ext.reporting.episode_records import Candidate, choose
from tests.support import gyms, processes, tiny, tools

KEY = "sk-" + "a1" * 12


def read(folder, name):
    return [json.loads(line) for line in (folder / "_episodes" / f"{name}.jsonl").read_bytes().splitlines()]


def names(folder):
    return sorted(path.stem for path in (folder / "_episodes").glob("*-*.jsonl"))


def test_a_records_numbers_are_those_of_plain_forward_passes(tmp_path):
    def length(completion_ids):
        return [*map(len, completion_ids)]

    parts = {
        "value_model": tiny.classifier(),
        "ref_model": tiny.policy(seed=5),
        "reward_funcs": [tiny.high_tokens, length],
    }
    settings = {"reward_weights": [1, 0.5], "kl_coef": 0.1, "lam": 1.0, "whiten_advantages": False, "temperature": 1.0}
    tiny.trained(tmp_path, max_steps=1, num_generations=2, **parts, **settings)
    records = read(tmp_path, "train-000001")
    assert sorted(record["group"] for record in records) == [0, 0, 1, 1]
    for record in records:
        prompt = [*map(tiny.WORDS.index, record["prompt"][0]["content"].split())]
        response = [*map(tiny.WORDS.index, "".join(record["tokens"]).split())]
        logprobs, reference = (tiny.plain_logprobs(tiny.policy(seed=seed), prompt, response) for seed in (0, 5))
        values = tiny.plain_values(tiny.classifier(), prompt + response)[len(prompt) - 1 : -1]
        rewards = {"high_tokens": tiny.high_tokens([response])[0], "length": len(response) / 2}
        returns = sum(rewards.values()) - 0.1 * (logprobs - reference).flip(0).cumsum(0).flip(0)
        expected = {"logprobs": logprobs, "kl": logprobs - reference, "values": values, "advantages": returns - values}
        expected |= {"start_value": values[0], "outcome": returns[0]}
        for name, numbers in expected.items():
            assert record[name] == pytest.approx(numbers.tolist(), rel=1e-3, abs=1e-5), name
        assert record["rewards"] == pytest.approx(rewards) and record["score"] == pytest.approx(sum(rewards.values()))
        assert record["ending"] == ("finished" if response[-1] == tiny.EOS else "response_length")


def test_a_limit_keeps_the_best_and_the_worst_and_changes_no_training(tmp_path):
    settings = {"per_device_train_batch_size": 12, "reward_funcs": lambda prompts: [*range(len(prompts))]}
    limited, off = (tiny.trained(tmp_path / str(limit), max_saved_episodes=limit, **settings) for limit in (4, 0))
    records = read(tmp_path / "4", "train-000002")
    assert [(each["kept_as"], each["score"]) for each in records[:2]] == [("best", 11), ("worst", 0)]
    assert [each["kept_as"] for each in records[2:]] == ["sample"] * 2
    assert not (tmp_path / "0/_episodes").exists() and tiny.distance(limited, off) == 0


def test_the_sample_is_fair_and_can_be_chosen_in_parts():
    generator, successes = random.Random(0), 0
    for _ in range(500):
        candidates = [Candidate(float(row < 10), generator.random(), row) for row in range(100)]
        chosen = choose(candidates, 8)
        successes += sum(each.score for reason, each in chosen if reason == "sample")
        parts = [each for start in range(0, 100, 25) for _, each in choose(candidates[start : start + 25], 8)]
        assert choose(parts, 8) == chosen
    assert successes / (500 * 6) == pytest.approx(9 / 98, abs=0.015)


def test_every_evaluation_keeps_the_same_sample_of_all_its_batches(tmp_path):
    sets = {"a/b": [{"prompt": f"w{number}"} for number in range(6, 26)]}
    reward = lambda prompts: [int(text.split()[0][1:]) for text in prompts]  # noqa: E731
    trainer = tiny.trainer(tmp_path, eval_dataset=sets, reward_funcs=reward, max_saved_episodes=5)
    trainer.evaluate()
    trainer.train()
    trainer.evaluate()
    before, after = (read(tmp_path, f"eval_a%2Fb-00000{step}") for step in (0, 2))
    assert [each["score"] for each in before] == [each["score"] for each in after] and len(after) == 5
    assert [each["score"] for each in after[:2]] == [25, 6] and not (tmp_path / "_earlier").exists()
    assert after[0]["advantages"][0] == pytest.approx(after[0]["outcome"] - after[0]["start_value"], rel=1e-3)


def test_a_tool_run_has_its_calls_and_results_and_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "go go go go")  # which is four tokens

    def reward(completions, log_extra):
        log_extra("trace", [{"password": "hunter2", "error": RuntimeError(KEY)}] * len(completions))
        return [1.0] * len(completions)

    leaky = tools.named_add(lambda a, b: "3 go go go go 5 go go go go")
    turns = [f"{tools.ADD} <eos>", "go go go go 3 <eos>"]
    tools.played(tmp_path, turns, tools=[leaky], reward_funcs=reward)
    record = read(tmp_path, "train-000001")[0]
    call, result, answer = record["messages"]
    assert json.loads(call["tool_calls"]) == [{"name": "add", "arguments": {"a": 1, "b": 2}}]
    assert (result["role"], result["name"], result["content"]) == ("tool", "add", "3 <REDACTED> 5 <REDACTED>")
    assert answer["content"] == "<REDACTED> 3" and record["tokens"][-6:] == [" <REDACTED>", "", "", "", " 3", " <eos>"]
    assert "tool 3 <REDACTED> 5 <REDACTED> <eos>" in "".join(record["tokens"])
    assert [x is not None for x in record["values"]] == [True] * 2 + [False] * 13 + [True] * 6
    assert json.loads(record["extra"]) == {"trace": {"password": "<REDACTED>", "error": "<REDACTED>"}}


def test_datasets_and_pandas_read_a_gyms_episodes(tmp_path):
    class Game(gyms.Counter):
        def step(self, action):
            observation, _, has_ended, *_ = super().step(action)
            return observation, self.left, has_ended, False, {"left": self.left}

    gyms.trainer(tmp_path, gym_factory=Game, max_turns=3, eval_dataset=[{}] * 2, eval_on_start=True).train()
    files = [str(tmp_path / "_episodes" / f"{name}.jsonl") for name in names(tmp_path)]
    table = datasets.Dataset.from_json(files, cache_dir=str(tmp_path / "cache"))
    assert table["step"] == [0] * 2 + [1] * 4 + [2] * 4 and len(pandas.read_json(files[1], lines=True)) == 4
    assert set(table["ending"]) == {"finished", "turn_limit"}
    for record in table:
        left, turns = json.loads(record["info"])["left"], len(record["turn_rewards"])
        assert record["turn_rewards"] == [left + turn for turn in reversed(range(turns))]
        assert [each["role"] for each in record["messages"]] == (["assistant", "user"] * turns)[:-1]


def test_a_users_loop_writes_its_episodes_with_the_masked_tokens_apart(tmp_path):
    tiny.trainer(tmp_path).step([[7], [8]], [[9, 10, 11], [12, 13]], [[1.0, 2.0, 4.0], 0.5], [[1, 0, 1], [1, 1]])
    best, _ = read(tmp_path, "train-000001")
    messages = [(each["role"], each["content"]) for each in best["messages"]]
    assert messages == [("assistant", "w9"), ("environment", "w10"), ("assistant", "w11")]
    assert (best["turn_rewards"], best["score"], best["logprobs"][1]) == ([3, 4], 7, None)


def test_a_resumed_run_leaves_no_duplicates_and_loses_nothing(tmp_path):
    tiny.trained(tmp_path, max_steps=4, save_steps=2)
    whole = read(tmp_path, "train-000003")
    shutil.rmtree(tmp_path / "checkpoint-4")
    with (tmp_path / "_episodes/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    resumed = tiny.trainer(tmp_path, max_steps=4, eval_dataset=tiny.prompts(2))
    resumed.evaluate()  # of the starting weights, before anyone knows that the run resumes
    resumed.add_callback(tiny.on_step_end(lambda state: setattr(resumed.control, "should_training_stop", True)))
    resumed.train(True)
    assert names(tmp_path) == [f"train-00000{step}" for step in (1, 2, 3)] and read(tmp_path, "train-000003") == whole
    assert [line["step"] for line in read(tmp_path, "metrics")] == [1, 2, 3]
    assert names(tmp_path / "_earlier/1") == ["train-000003", "train-000004"]


def test_a_new_run_moves_an_earlier_runs_episodes_aside(tmp_path, caplog):
    tiny.trained(tmp_path)
    trainer = tiny.trainer(tmp_path, max_steps=1, eval_dataset=tiny.prompts(2))
    trainer.evaluate()
    assert names(tmp_path) == ["train-000001", "train-000002"]
    trainer.train()
    assert names(tmp_path) == ["eval-000000", "train-000001"] and "was moved to" in caplog.text
    assert names(tmp_path / "_earlier/1") == ["train-000001", "train-000002"]


def test_a_failed_write_does_not_end_the_run(tmp_path):
    block = lambda state: (tmp_path / "_episodes/_writing-train-000002.jsonl").symlink_to("/dev/full")  # noqa: E731
    callback = tiny.on_step_end(lambda state: state.global_step == 1 and block(state))
    with pytest.warns(UserWarning, match="Episodes could not be saved.*No space"):
        tiny.trained(tmp_path, max_steps=3, callbacks=[callback])
    assert names(tmp_path) == ["train-000001", "train-000003"]


def test_the_texts_of_tokens_join_to_the_text_even_where_they_split_characters():
    backend = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    by_bytes, text = PreTrainedTokenizerFast(tokenizer_object=backend), "naïve 日本語 🙂🙂🙂 and more\n" * 3
    assert [piece for piece in token_texts(by_bytes, by_bytes.encode(text)) if piece] == [*text]
    assert token_texts(tiny.piece_tokenizer(), [8, *[9] * 30]) == ["it", *[" was"] * 30]


@pytest.mark.parametrize("kl_coef", [0.0, 0.05])
def test_a_policy_that_does_not_move_is_warned_of_once(kl_coef, tmp_path):
    def warned(**settings):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            tiny.trained(tmp_path, max_steps=8, num_ppo_epochs=1, kl_coef=kl_coef, peft_config=tiny.lora(), **settings)
        return [str(each.message) for each in caught if "hardly moved" in str(each.message)]

    [message] = warned(learning_rate=3e-6)
    assert "Raise learning_rate=3e-06" in message
    assert not warned(learning_rate=3e-3)
    assert not warned(learning_rate=3e-6, **{"warmup_steps" if kl_coef else "value_warmup_steps": 4})


JOB = """
import os, sys
from tests.support import tiny
by_rank = lambda prompts: [10 * int(os.environ["RANK"]) + row for row in range(len(prompts))]
settings = {"max_saved_episodes": 5, "eval_dataset": tiny.prompts(1), "max_steps": 6, "learning_rate": 1e-7}
tiny.trained(sys.argv[1], reward_funcs=by_rank, **settings).evaluate()
"""


@pytest.mark.slow
def test_two_processes_write_one_file_with_the_extremes_of_both(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    assert processes.torchrun(tmp_path / "job.py", tmp_path).stderr.count("hardly moved") == 1
    scores = [each["score"] for each in read(tmp_path, "train-000001")]
    assert scores[:2] == [13, 0] and len(set(scores)) == 5 and len(read(tmp_path, "eval-000006")) == 1
    spread = torch.tensor([0.0, 1, 2, 3, 10, 11, 12, 13]).std().item()
    assert [line.get("objective/scores_std") for line in read(tmp_path, "metrics")] == [pytest.approx(spread)] * 6 + [
        None
    ]
