"""The ids that the policy and a reward model read, against their tokenizers' own."""

import json
import random

import pytest
import torch
from datasets import Dataset

from tests.support import tiny

TOOLS = "{% for tool in tools or [] %} {{ tool.name }} {{ tool.parameters | join(' ') }}{% endfor %}"
TURN = "{% for m in messages %} {{ m['role'] }} CONTENT CLOSE{% endfor %}"
ANSWER = "{% if add_generation_prompt %} assistant{% endif %}"
WORDS = [piece[1:] for piece in tiny.PIECES[8:]]


def template(bos="<bos>", content="{{ m['content'] }}", close="<end>"):
    return bos + TOOLS + TURN.replace("CONTENT ", content).replace("CLOSE", close) + ANSWER


def prompt_ids(tmp_path, rows, **settings):
    tokenizer = tiny.piece_tokenizer(chat_template=template())
    encoder = tiny.trainer(tmp_path, processing_class=tokenizer, train_dataset=rows, **settings)._run.rollouts.encoder
    return [prompt.ids for prompt in encoder.encode(list(enumerate(rows)), "")]


def random_tokenizer(rng, has_template, **settings):
    parts = (["<bos>", ""], ["{{ m['content'] }}", "{{ m['content'] | trim }}"], ["<end>", "<eos>"])
    chat_template = template(*map(rng.choice, parts)) if has_template else None
    frame = rng.choice(["$A", "<bos> $A", "<bos> $A <eos>"])
    return tiny.piece_tokenizer(frame, chat_template=chat_template, **settings)


@pytest.mark.parametrize("seed", range(24))
def test_each_model_reads_its_tokenizers_own_ids(seed, tmp_path):
    rng = random.Random(seed)
    ours, theirs = random_tokenizer(rng, True), random_tokenizer(rng, rng.random() < 0.7, shuffled=True)

    def words():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 3)))

    def plain(text, ended):
        adds_eos = theirs.encode("it")[-1] == tiny.EOS
        return theirs.encode(text + "<eos>" * (ended and not adds_eos))

    rows, responses, policy_ids, reward_ids = [], [], [], []
    for _ in range(6):
        answer, ended, kind = words(), rng.random() < 0.5, rng.choice(["text", "chat", "prefill"])
        responses.append(ours.encode(answer, add_special_tokens=False) + [tiny.EOS] * ended)
        if kind == "text":
            rows.append({"prompt": words()})
            policy_ids.append([token for token in ours.encode(rows[-1]["prompt"]) if token != tiny.EOS])
            reward_ids.append(plain(f"{rows[-1]['prompt']} {answer}", ended))
            continue
        chat = [{"role": role, "content": words()} for role in ["user", "assistant", "user"][: rng.choice([1, 3])]]
        prefill = [{"role": "assistant", "content": words()}] * (kind == "prefill")
        tools = rng.choice([None, [{"name": "it", "parameters": {"w12": {}}}]])
        rows.append({"prompt": chat + prefill, "tools": tools})
        modes = {"continue_final_message": bool(prefill), "add_generation_prompt": not prefill}
        policy_ids.append(ours.apply_chat_template(chat + prefill, tools=tools, **modes)["input_ids"])
        whole = [*chat, {"role": "assistant", "content": " ".join([m["content"] for m in prefill] + [answer])}]
        if theirs.chat_template:
            reward_ids.append(theirs.apply_chat_template(whole, tools=tools)["input_ids"])
        else:
            reward_ids.append(plain("\n\n".join(message["content"] for message in whole), ended))

    judge = tiny.classifier()
    trainer = tiny.trainer(
        tmp_path,
        processing_class=ours,
        train_dataset=rows,
        reward_funcs=judge,
        reward_processing_classes=theirs,
        rollout_func=lambda *_: {"prompt_ids": policy_ids, "completion_ids": responses, "logprobs": None},
        per_device_eval_batch_size=6,
        num_completions_to_print=0,
    )
    assert [prompt.ids for prompt in trainer._run.rollouts.encoder.encode(list(enumerate(rows)), "")] == policy_ids
    expected = [judge(torch.tensor([ids])).logits.item() for ids in reward_ids]
    assert [record["score"] for record in trainer.generate_completions()] == pytest.approx(expected, abs=1e-5)


def test_a_rendered_chat_has_one_bos(tmp_path):
    chat, tokenizer = [{"role": "user", "content": "it"}], tiny.piece_tokenizer(chat_template=template())
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert prompt_ids(tmp_path, [{"prompt": text}, {"prompt": chat}]) == [[tiny.BOS, 6, 8, tiny.END, 7]] * 2


@pytest.mark.filterwarnings("ignore:max_prompt_length")
def test_a_cut_prompt_keeps_its_bos(tmp_path):
    rows = [{"prompt": "w11 w12 w13 w14 w15 w16"}, {"input_ids": [11, 12, 13, 14, 15]}]
    assert prompt_ids(tmp_path, rows, max_prompt_length=4) == [[tiny.BOS, 14, 15, 16], [12, 13, 14, 15]]


def test_tools_from_a_dataset_or_from_json_reach_the_template_as_written(tmp_path):
    chat, tokenizer = [{"role": "user", "content": "it"}], tiny.piece_tokenizer(chat_template=template())
    schemas = [[{"name": "was", "parameters": {name: {"type": "string"}}}] for name in ("w11", "w12")]
    expected = [
        tokenizer.apply_chat_template(chat, tools, add_generation_prompt=True)["input_ids"] for tools in schemas
    ]
    for column in (schemas, list(map(json.dumps, schemas))):
        assert prompt_ids(tmp_path, Dataset.from_dict({"prompt": [chat] * 2, "tools": column})) == expected
    assert prompt_ids(tmp_path, [{"prompt": chat, "tools": ["a name"]}]) == prompt_ids(tmp_path, [{"prompt": chat}])


def test_a_rows_template_keywords_win_over_the_configs(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "w7"}], "chat_template_kwargs": {"opening": "w8"}}]
    tokenizer = tiny.tokenizer(chat_template="{{ opening }} {{ messages[0].content }}")
    trainer = tiny.trainer(
        tmp_path, processing_class=tokenizer, train_dataset=rows, chat_template_kwargs={"opening": "w9"}
    )
    assert trainer.generate_completions()[0]["query"] == "w8 w7"


def test_images_for_the_policy_are_refused_and_others_reach_the_reward(tmp_path):
    content = [{"type": "image"}, {"type": "text", "text": "w7"}]
    with pytest.raises(ValueError, match="row 0 of train_dataset has an image, but the model reads only text"):
        tiny.trainer(tmp_path, train_dataset=[{"prompt": [{"role": "user", "content": content}]}])
    rows = [{"prompt": "w7", "pixel_values": torch.ones(3, 2, 2)}]
    with pytest.raises(ValueError, match="`pixel_values`"):
        tiny.trainer(tmp_path, train_dataset=rows, data_collator=lambda rows: {"input_ids": [[7]], **rows[0]})
    trainer = tiny.trainer(tmp_path, train_dataset=rows, reward_funcs=lambda pixel_values: [pixel_values[0].sum()])
    assert trainer.generate_completions()[0]["score"] == 12
