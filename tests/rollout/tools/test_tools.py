"""Episodes with tools."""

import asyncio
import math
import sys
import threading

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl.chat_template_utils import qwen3_chat_template

from tests.support import tiny, tools
from tests.support.tools import ADD, ADD_AGAIN, CHAT, ids, named_add

THREE_TURNS = [f"{ADD} <eos>", f"{ADD_AGAIN} <eos>", "5 <eos>"]
ONE_CALL = [f"{ADD} <eos>", "<eos>"]


def test_three_turns_against_numbers_worked_by_hand(tmp_path):
    """The policy is uniform over 15 words, the critic gives 0, and the reference's log-probabilities are its own."""
    policy, reference, seen = tools.policy(), tools.policy(seed=3), {}
    policy.lm_head.weight.data.zero_()

    def reward(completions):
        seen["messages"] = completions[0]
        return [8.0]

    settings = {"per_device_train_batch_size": 1, "num_ppo_epochs": 1, "gamma": 0.5, "lam": 1.0, "kl_coef": 0.0}
    settings |= {"kl_loss_coef": 1e-9, "ref_model": reference, "model": policy, "reward_funcs": reward}
    trainer = tools.trainer(
        tmp_path, THREE_TURNS, value_model=tiny.zero_critic(vocab_size=len(tools.WORDS)), **settings
    )
    trainer.compute_value_loss = lambda batch, own=trainer.compute_value_loss: seen.update(value=batch) or own(batch)
    trainer.compute_policy_loss = lambda batch, own=trainer.compute_policy_loss: seen.update(policy=batch) or own(batch)
    trainer.train()
    [rollout], line = trainer.rollouts, trainer.state.log_history[0]

    prompt = ids("add user go <eos> assistant")
    response = ids(f"{ADD} <eos> tool 3 <eos> assistant {ADD_AGAIN} <eos> tool 5 <eos> assistant 5 <eos>")
    assert rollout.sequences[0].tokens == prompt + response
    assert tiny.sampler(trainer).engine.prompts == [prompt + response[:length] for length in (0, 6, 12)]
    chosen = [0, 1, 6, 7, 12, 13]
    assert rollout.policy_mask[0].nonzero().flatten().tolist() == chosen
    assert rollout.value_mask[0].nonzero().flatten().tolist() == [*chosen, 14]
    returns = [0.125, 0.25, 0.5, 1, 2, 4, 8]  # halved at each of the policy's tokens, and at none of a tool's
    assert seen["value"].returns[0, [*chosen, 14]].tolist() == returns
    mean, deviation = 1.3125, math.sqrt(10.9921875 / 5)
    advantages = [(each - mean) / deviation for each in returns[:-1]]
    assert seen["policy"].advantages[0, chosen].tolist() == pytest.approx(advantages, abs=1e-5)
    assert line["loss/policy_avg"] == pytest.approx(0, abs=1e-6)  # the ratio is 1, and the advantages sum to 0
    assert line["loss"] == pytest.approx(0.1 * 85.328125 / 2 / 7, abs=1e-4)  # the sum of the squared returns
    theirs = tiny.plain_logprobs(reference, prompt, response, 0.7)[chosen].sum().item()
    assert line["objective/kl"] == pytest.approx(-6 * math.log(15) - theirs, abs=1e-4)
    assert (line["tools/call_frequency"], line["tools/failure_frequency"]) == (2, 0)
    assert [message["content"] for message in seen["messages"]] == ["", "3", "", "5", "5"]
    assert seen["messages"][0]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1, "b": 2}}


@pytest.mark.parametrize(
    "engine",
    [{}, {"model": tools.policy("opt")}, {"use_transformers_continuous_batching": True}],
    ids=["builtin", "generate", "continuous"],
)
def test_an_engines_samples_are_what_is_trained_on(engine, tmp_path):
    episodes, line = tools.played(tmp_path, per_device_train_batch_size=8, temperature=3.0, **engine)
    assert len({len(episode.transcript.messages) for episode in episodes}) > 1 and line["tools/call_frequency"] > 0
    assert line["val/ratio_deviation"] < 1e-4 and line.get("sampling/logprob_gap_max", 0) < 1e-3


def test_no_turn_is_sampled_past_the_context_window(tmp_path):
    settings = {"per_device_train_batch_size": 16, "temperature": 3.0, "response_length": 40}
    tight, _ = tools.played(tmp_path, model=tools.policy("gpt2", n_positions=45), **settings)
    assert max(len(episode.response) for episode in tight) == 40
    assert len({episode.mask.index(False) for episode in tight if False in episode.mask}) > 1


def test_a_real_template_gets_its_own_tokens_and_sampled_ones_stay(tmp_path):
    vocabulary = {letter: index for index, letter in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ok"])}
    backend = Tokenizer(models.BPE(vocabulary, [("o", "k")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    tokenizer.chat_template = qwen3_chat_template
    asked = '\n<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>' * 2
    turns = [[vocabulary["o"], vocabulary["k"], *tokenizer.encode(f"{asked}<|im_end|>")], [tokenizer.eos_token_id]]
    model = tiny.policy(vocab_size=len(tokenizer), max_position_embeddings=2048, num_hidden_layers=1)
    settings = {"response_length": 300, "per_device_train_batch_size": 1, "num_ppo_epochs": 1}
    [episode], _ = tools.played(tmp_path, turns, model=model, processing_class=tokenizer, **settings)
    results = "\n<tool_response>\n3\n</tool_response>" * 2
    between = tokenizer.encode(f"\n<|im_start|>user{results}<|im_end|>\n<|im_start|>assistant\n")
    assert episode.response == turns[0] + between + turns[1]
    assert '"description": "Add two numbers."' in tokenizer.decode(episode.prompt.ids)


def test_a_turn_that_ends_at_a_stop_string_is_closed(tmp_path):
    [episode, *_], _ = tools.played(tmp_path, [ADD, "5 <eos>"], stop_strings=["</call>"])
    assert episode.response == ids(f"{ADD} <eos> tool 3 <eos> assistant 5 <eos>") and episode.mask[:2] == [True, False]


async def exits(a, b):
    sys.exit(3)


async def sleeps(a, b):
    await asyncio.sleep(30)


@pytest.mark.parametrize(
    ("word", "tool", "message"),
    [
        (tools.UNKNOWN, tools.add, "There is no tool 'sub'"),
        (tools.WRONG, tools.add, "unexpected keyword argument 'c'"),
        (tools.MALFORMED, tools.add, "malformed"),
        (ADD, named_add(lambda a, b: a / 0), "ZeroDivisionError"),
        (ADD, named_add(exits), "SystemExit: 3"),
        (ADD, named_add(lambda a, b: [{"type": "audio", "audio": None}]), "audio content"),
        (ADD, named_add(lambda a, b: threading.Event().wait(30)), "timed out after 0.1"),
        (ADD, named_add(sleeps), "timed out after 0.1"),
    ],
)
@pytest.mark.filterwarnings(r"ignore:\d+ of \d+ tool calls failed")
def test_a_failure_is_told_to_the_model_and_counted(word, tool, message, tmp_path):
    timeout = 0.1 if "timed out" in message else 60
    [episode, *_], line = tools.played(tmp_path, [f"{word} <eos>", "5 <eos>"], tools=[tool], tool_timeout=timeout)
    assert message in episode.transcript.messages[1]["content"] and episode.response[-2:] == ids("5 <eos>")
    assert (line["tools/call_frequency"], line["tools/failure_frequency"]) == (1, 1)


@pytest.mark.parametrize("is_async", [False, True])
def test_calls_of_different_episodes_overlap(is_async, tmp_path):
    barrier = (asyncio if is_async else threading).Barrier(4)

    async def meets(a, b):
        return await barrier.wait()

    tool = named_add(meets if is_async else lambda a, b: barrier.wait())
    episodes, _ = tools.played(tmp_path, ONE_CALL, tools=[tool], tool_timeout=5, tools_in_threads=not is_async)
    assert {episode.transcript.messages[1]["content"] for episode in episodes} == {"0", "1", "2", "3"}


@pytest.mark.parametrize(
    ("settings", "length", "calls", "stopped"),
    [
        ({"max_tool_calling_iterations": 1}, 8, 1, False),  # it ends on a call that is not answered
        ({"response_length": 12}, 8, 2, False),  # the second result would leave no room
        ({"response_length": 13}, 13, 2, False),
        ({"response_length": 7}, 7, 1, False),  # the call in a turn that is cut off is not run
    ],
)
def test_limits_end_an_episode(settings, length, calls, stopped, tmp_path):
    [episode, *_], line = tools.played(tmp_path, THREE_TURNS, **settings)
    assert (len(episode.response), line["tools/call_frequency"], episode.stopped) == (length, calls, stopped)
    assert episode.mask[-1] and episode.transcript.messages[-1]["role"] == "assistant"


def test_evaluation_and_completions_play_every_turn(tmp_path, capsys):
    trainer = tools.trainer(tmp_path, THREE_TURNS * 2, eval_dataset=[{"prompt": CHAT}])
    assert trainer.evaluate()["eval_tools/call_frequency"] == 2
    lines = ['call: add({"a": 1, "b": 2})', "tool: 3", 'call: add({"a": 3, "b": 2})', "tool: 5", "assistant: 5"]
    assert trainer.generate_completions()[0]["model response"].splitlines() == lines
    assert "tool: 3" in capsys.readouterr().out


def test_a_reward_model_reads_the_turns_through_its_own_template(tmp_path):
    judge, tokenizer = (
        tiny.classifier(),
        tiny.tokenizer([*tiny.WORDS[:-3], "tool", "3", "go"], chat_template=tools.CHAT_TEMPLATE),
    )
    _, line = tools.played(tmp_path, ONE_CALL, reward_funcs=judge, reward_processing_classes=tokenizer)
    text = "add user go <eos> assistant " + "? " * 7 + "<eos> tool 3 <eos> assistant <eos>"
    assert line["objective/scores"] == pytest.approx(judge(torch.tensor([tokenizer.encode(text)])).logits.item(), 1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"processing_class": tiny.tokenizer(tools.WORDS)}, "chat template of the tokenizer cannot call tools"),
        ({"processing_class": tiny.tokenizer(tools.WORDS, chat_template=tools.CHAT_TEMPLATE)}, "response_template"),
        ({"tools": [lambda a: a]}, "type hints and a docstring"),
        ({"tools": [tools.add] * 2}, "Two tools are called add"),
        ({"train_dataset": [{"prompt": "go"}]}, "row 0 of train_dataset.*chat messages"),
        ({"train_dataset": [{"input_ids": [7]}]}, "no `input_ids`"),
        ({"train_dataset": [{"prompt": CHAT, "tools": [{}]}]}, "Remove the column"),
        ({"rollout_func": print}, "rollout_func plays its own"),
        ({"data_collator": print}, "Remove data_collator"),
        ({"stop_token": "none"}, "A turn must end"),
        ({"tools": None, "max_tool_calling_iterations": 2}, "acts only with `tools`"),
    ],
)
def test_refusals(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tools.trainer(tmp_path, **settings)
