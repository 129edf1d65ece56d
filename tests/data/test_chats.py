"""All of a chat reaches the model, or the run is refused."""

import json

import pytest
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_ppo_ext import Critic
from hf_ppo_ext.data.chats import ChatFormat
from tests.support import templates, tiny, tools

GO = [{"role": "user", "content": "go"}]


def prompt_text(folder, name, rows, **overrides):
    trainer = templates.trainer(folder, name, ["<eos>"], train_dataset=rows, **overrides)
    episodes, _ = templates.sampled(trainer)
    return trainer.processing_class.decode(episodes[0].prompt.ids)


def rendered(name, chat, **keywords):
    return templates.tokenizer(name).apply_chat_template(
        chat, tokenize=False, **{"add_generation_prompt": True} | keywords
    )


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "smollm2"])
def test_text_parts_are_their_text(name, tmp_path):
    parts = [{"type": "text", "text": "g"}, {"type": "text", "text": "o"}]
    assert prompt_text(tmp_path, name, [{"prompt": [{"role": "user", "content": parts}]}]) == rendered(name, GO)


def test_a_template_that_reads_only_parts_gets_them(tmp_path):
    expected = rendered("smolvlm", [{"role": "user", "content": [{"type": "text", "text": "go"}]}])
    assert "go" in expected and prompt_text(tmp_path, "smolvlm", [{"prompt": GO}]) == expected


def test_a_reward_model_reads_text_parts(tmp_path):
    tokenizer = templates.tokenizer("qwen3")
    judge = {"reward_funcs": templates.model(tokenizer, tiny.classifier), "reward_processing_classes": tokenizer}
    rows = [{"prompt": [{"role": "user", "content": [{"type": "text", "text": "go"}]}]}]
    _, scores = templates.sampled(templates.trainer(tmp_path, "smollm2", ["42<|im_end|>"], **judge), rows)
    ids = tokenizer.apply_chat_template([*GO, {"role": "assistant", "content": "42"}], return_tensors="pt")["input_ids"]
    assert scores.totals.item() == pytest.approx(judge["reward_funcs"](ids).logits.item(), abs=1e-5)


def call(arguments):
    calls = [{"type": "function", "function": {"name": "f", "arguments": arguments}}]
    return [*GO, {"role": "assistant", "content": "", "tool_calls": calls}, {"role": "tool", "content": "3"}]


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": call('{"a": 1}')}],
        Dataset.from_list([{"prompt": call({"a": 1})}, {"prompt": call({"b": 2})}]).take(1),
    ],
    ids=["json", "arrow"],
)
def test_an_earlier_call_has_its_own_arguments_once(rows, tmp_path):
    assert prompt_text(tmp_path, "qwen2_5", rows) == rendered("qwen2_5", call({"a": 1}))


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        (
            "qwen3",
            {"prompt": [{"role": "developer", "content": "Hi"}, *GO]},
            "lose message 0, whose role is 'developer'",
        ),
        ("qwen3", {"prompt": [{"role": "human", "content": "Hi"}]}, "role is 'human'"),
        ("smollm2", {"prompt": call({"a": 1})}, "lose a tool call of message 1"),
        ("smollm2", {"prompt": GO, "tools": [{"name": "f"}]}, "`tools`, which the chat template leaves out"),
        ("gemma", {"prompt": GO * 2}, "makes the chat template raise.*alternate"),
        ("qwen3", {"prompt": [{"role": "user", "text": "go"}]}, "Give it a `content`"),
        ("qwen3", {"prompt": [{"role": "user", "content": [{"type": "file"}]}]}, "Give it a `content`"),
        ("qwen3", {"prompt": call("{oops")}, "`arguments` that are not valid JSON"),
        ("qwen3", {"prompt": GO, "chat_template_kwargs": "thinking=false"}, "Give a dict, or its JSON"),
        ("qwen3", {"prompt": GO, "image": object()}, "has an image"),
        ("qwen3", {"prompt": "go", "Images": [object()]}, "has an image"),
        ("qwen3", {"input_ids": [7], "video": "a.mp4"}, "column `video`"),
        ("qwen3", {"prompt": "\ud83d"}, "half of a surrogate pair"),
        ("qwen3", {"prompt": [{"role": "user", "content": "\ud83d"}]}, "half of a surrogate pair"),
    ],
)
def test_what_would_not_reach_the_model_is_refused(name, row, message, tmp_path):
    with pytest.raises(ValueError, match=f"row 0 of train_dataset.*{message}"):
        templates.trainer(tmp_path, name, train_dataset=[row])


def test_an_empty_image_column_is_no_picture(tmp_path):
    assert prompt_text(tmp_path, "qwen3", [{"prompt": GO, "images": [], "image": None}]) == rendered("qwen3", GO)


def test_a_message_that_a_reward_model_would_lose_is_refused_at_the_start(tmp_path):
    tokenizer = templates.tokenizer("qwen3")
    judge = {"reward_funcs": templates.model(tokenizer, tiny.classifier), "reward_processing_classes": tokenizer}
    with pytest.raises(ValueError, match=r"reward model.*role is 'developer'"):
        templates.trainer(
            tmp_path, "smollm2", train_dataset=[{"prompt": [{"role": "developer", "content": "Hi"}, *GO]}], **judge
        )


@pytest.mark.parametrize(
    "prompt", ["a " * 25_000_000, [{"role": "user", "content": "a " * 25_000_000}]], ids=["text", "chat"]
)
def test_a_huge_prompt_is_refused_without_tokenizing(prompt, tmp_path):
    with pytest.raises(ValueError, match="characters, and the limit is 5,000,000"):
        templates.trainer(tmp_path, "qwen3", train_dataset=[{"prompt": prompt}], max_prompt_length=8)


@pytest.mark.parametrize(("text", "end"), [("it was", []), ("it was<eos>", [tiny.EOS])])
def test_an_eos_that_the_tokenizer_appends_does_not_close_a_prompt(text, end, tmp_path):
    tokenizer = tiny.piece_tokenizer("<bos> $A <eos>")
    trainer = tools.trainer(
        tmp_path, tools=None, model=tiny.policy(), processing_class=tokenizer, train_dataset=[{"prompt": text}]
    )
    [episode], _ = templates.sampled(trainer)
    assert episode.prompt.ids == [tiny.BOS, 8, 9, *end]
    assert len(Critic(tiny.classifier(), tokenizer).token_values(text)[0].values) == 3 + len(end)


@pytest.mark.parametrize(
    ("settings", "row"),
    [
        ({"chat_template_kwargs": {"enable_thinking": False}}, {}),
        ({"tools": [templates.note]}, {}),
        ({"max_prompt_length": 9}, {}),
        ({}, {"chat_template_kwargs": json.dumps({"enable_thinking": False})}),
    ],
)
@pytest.mark.filterwarnings(r"ignore:max_prompt_length=\d+ cuts the start off")
def test_the_published_critic_reads_a_prompt_as_training_did(settings, row, tmp_path):
    parts = {"value_model": templates.model(templates.tokenizer("qwen3"), tiny.classifier), "save_value_model": True}
    trainer = templates.trainer(
        tmp_path, "qwen3", ["<eos>"], train_dataset=[{"prompt": GO, **row}], **parts, **settings
    )
    [episode], _ = templates.sampled(trainer)
    trainer.save_model()
    expected = tiny.plain_values(trainer.value_model, episode.prompt.ids)[-1].item()
    assert Critic.from_pretrained(tmp_path).score({"prompt": GO, **row} if row else GO) == pytest.approx(
        [expected], abs=1e-5
    )
    assert episode.prompt.ids != trainer.processing_class.encode(rendered("qwen3", GO))


def test_a_spelled_token_keeps_its_spaces_under_sentencepiece():
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate("▁\n<>eosabur")}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", chat_template="{{ messages[0].content }}<eos>"
    )
    ids = ChatFormat(tokenizer).read_prompt({"prompt": [{"role": "user", "content": "a<eos>b"}]}, "It").ids
    assert tokenizer.decode(ids) == "a<eos>b<eos>" and ids.count(tokenizer.eos_token_id) == 1


@pytest.mark.parametrize("result", [{"temp": 21}, 21, [1, 2]])
def test_a_result_that_is_data_becomes_json(result, tmp_path):
    chat, expected = ([*call({"a": 1})[:2], {"role": "tool", "content": each}] for each in (result, json.dumps(result)))
    assert prompt_text(tmp_path, "qwen3", [{"prompt": chat}]) == rendered("qwen3", expected)
