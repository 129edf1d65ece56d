"""Where responses end. The independent answer is the same sample at full length, cut by hand."""

import warnings

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import HfArgumentParser, PreTrainedTokenizerFast

from hf_ppo_ext import Critic, PPOConfig
from hf_ppo_ext.sampling.stopping import StopStrings
from tests.support import tiny

CHAT, TEXT = {"prompt": [{"role": "user", "content": "w7"}]}, {"prompt": "w7"}
LENGTH = 24
TURNS = "{% for m in messages %}{{ m['role'] }} {{ m['content'] }}<end>{% endfor %}"


def run(tmp_path, rows, family="llama", generation=(), **overrides):
    """The responses and the log line of one update."""
    responses, model = [], tiny.policy(family)
    model.generation_config.update(**dict(generation))

    def reward(completion_ids, **kwargs):
        responses.extend(completion_ids)
        return [0.0] * len(completion_ids)

    settings = {"stop_token": None, "response_length": LENGTH, "temperature": 3.0, "per_device_train_batch_size": 16}
    settings |= {"max_steps": 1, "num_ppo_epochs": 1, "train_sampling_strategy": "sequential", **overrides}
    trainer = tiny.trained(tmp_path, model=model, train_dataset=rows, reward_funcs=reward, **settings)
    return responses, tiny.logs(trainer)[0]


def cut(response, stops):
    return next((response[: at + 1] for at, token in enumerate(response) if token in stops), response)


@pytest.mark.parametrize(
    ("row", "parts", "stops"),
    [
        (CHAT, lambda: {}, {1}),
        (CHAT, lambda: {"processing_class": tiny.piece_tokenizer(chat_template=TURNS)}, {1, tiny.END}),
        (TEXT, lambda: {"stop_token": "eos", "generation": {"eos_token_id": [1, 5]}}, {1, 5}),
        (TEXT, lambda: {"stop_token_id": [8, 9]}, {8, 9}),
        (TEXT, lambda: {"processing_class": tiny.tokenizer(pad_token="<eos>")}, {1}),
    ],
    ids=["chat", "end-of-turn", "generation-config", "list", "pad-is-eos"],
)
@pytest.mark.filterwarnings("ignore:Responses run on past an EOS token")
def test_responses_end_at_each_stop_token(row, parts, stops, tmp_path):
    full, line = run(tmp_path, [row], **parts() | {"stop_token": "none", "stop_token_id": None})
    assert {len(response) for response in full} == {LENGTH} and line["objective/stop_rate"] == 0
    expected = [cut(response, stops) for response in full]
    assert stops <= {response[-1] for response in expected}
    responses, line = run(tmp_path, [row], **parts(), missing_eos_penalty=1.0)
    stopped = sum(response[-1] in stops for response in expected) / 16
    assert (responses, line["objective/stop_rate"], line["objective/scores"]) == (expected, stopped, stopped - 1)


def test_text_beside_chats_runs_past_eos_to_another_stop_token_and_warns_once(tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        full, _ = run(tmp_path, [TEXT, CHAT], stop_token="none")
        responses, line = run(tmp_path, [TEXT, CHAT], stop_token_id=9, max_steps=2)
    assert sum("beyond it" in str(warning.message) for warning in caught) == 1
    assert responses[:16] == [cut(ids, {9, tiny.EOS} if row % 2 else {9}) for row, ids in enumerate(full)]
    assert (
        line["objective/stop_rate"]
        == sum(ids[-1] == 9 or (row % 2 and ids[-1] == tiny.EOS) for row, ids in enumerate(responses[:16])) / 16
    )


def test_in_a_script_of_trls_an_eos_anywhere_spares_the_penalty(tmp_path):
    lines = []
    for penalty in (None, 1.0):
        trainer = tiny.trainer(tmp_path, reward_model=tiny.classifier(), stop_token=None, missing_eos_penalty=penalty)
        lines.append(trainer.step([[7]] * 2, [[8, tiny.EOS, 8, 8, 8, 8], [8] * 6], [0.0, 0.0]))
    assert [line["objective/scores"] for line in lines] == [0, -0.5]


@pytest.mark.parametrize(("family", "place"), [("llama", "setting"), ("opt", "generation")])
def test_stop_strings(family, place, tmp_path):
    full, _ = run(tmp_path, [TEXT], family, stop_token="none")
    strings = ["w2", tiny.text(full[0][:2])]  # within a token, and across two
    ends = [
        next(n for n in range(1, LENGTH + 1) if n == LENGTH or any(text in tiny.text(ids[:n]) for text in strings))
        for ids in full
    ]
    setting = {"stop_strings": strings}
    responses, line = run(tmp_path, [TEXT], family, **setting if place == "setting" else {"generation": setting})
    assert responses == [cut(ids[:end], {tiny.EOS}) for ids, end in zip(full, ends, strict=True)]
    assert max(ends) < LENGTH and line["objective/stop_rate"] == 1


def test_stop_strings_see_a_leading_space_and_through_split_characters():
    assert StopStrings((" good",), tiny.piece_tokenizer()).end([tiny.PIECES.index("▁good")])
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    newline = StopStrings(("\n",), PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"))
    assert newline.end(list("你好吗\n".encode())) and not newline.end(list("你好吗".encode()))


def test_generate_within_a_rollout_func_ends_a_chats_turn(tmp_path):
    def rollout(prompts, trainer):
        ids = [[3, 7, tiny.EOS, 4]] * len(prompts)
        return {"prompt_ids": ids, "completion_ids": trainer.generate(ids), "logprobs": None}

    assert run(tmp_path, [CHAT], rollout_func=rollout)[0] == run(tmp_path, [CHAT])[0]


def test_guided_generation_ends_at_every_eos():
    policy = tiny.policy()
    policy.generation_config.eos_token_id = list(range(len(tiny.WORDS)))
    torch.manual_seed(0)
    assert len(Critic(tiny.classifier(), tiny.tokenizer()).generate(policy, "w7", max_new_tokens=8)[0].split()) <= 1


def test_flags():
    flags = ["--stop_token", "none", "--stop_token_id", "3", "4", "--stop_strings", "a b", "c"]
    [args] = HfArgumentParser(PPOConfig).parse_args_into_dataclasses(flags)
    assert (args.stop_token, args.stop_token_id, args.stop_strings) == ("none", [3, 4], ["a b", "c"])
    assert PPOConfig(stop_strings="ab").stop_strings == ["ab"]
    with pytest.raises(ValueError, match="stop_strings"):
        PPOConfig(stop_strings=[""])
