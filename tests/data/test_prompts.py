import pytest
import torch
from datasets import Dataset
from transformers import DataCollatorWithPadding

from tests.support import tiny


def recorded(tmp_path, **overrides):
    calls = []

    def reward(**keywords):
        calls.append(keywords)
        return tiny.high_tokens(**keywords)

    return tiny.trained(tmp_path, reward_funcs=reward, **overrides), calls


def left_padded(rows):
    return tiny.tokenizer().pad([{"input_ids": row["ids"]} for row in rows], return_tensors="pt")


IDS = tiny.ragged(16)


@pytest.mark.parametrize(
    "form",
    [
        lambda: {"train_dataset": Dataset.from_dict({"input_ids": IDS})},
        lambda: {"train_dataset": Dataset.from_dict({"input_ids": IDS}).with_format("torch")},
        lambda: {"train_dataset": [{"input_ids": torch.tensor(ids)} for ids in IDS]},
        lambda: {"train_dataset": Dataset.from_dict(dict(tiny.tokenizer().pad({"input_ids": IDS})))},
        lambda: {"train_dataset": Dataset.from_dict({"input_ids": [[tiny.PAD] * 2 + ids for ids in IDS]})},
        lambda: {"train_dataset": Dataset.from_dict({"ids": IDS}), "data_collator": left_padded},
        lambda: {"data_collator": DataCollatorWithPadding(tiny.tokenizer())},
        lambda: {"dataloader_num_workers": 1},
    ],
    ids=["ids", "tensors", "list", "masked", "padded", "collator", "padding-collator", "workers"],
)
def test_every_form_of_prompt_trains_like_text(form, tmp_path):
    assert tiny.distance(tiny.trained(tmp_path, **form()), tiny.trained(tmp_path)) == 0


def test_chats_use_the_template_and_rewards_get_messages(tmp_path):
    chat = [{"role": "user", "content": "w7"}]
    tokenizer = tiny.tokenizer(chat_template="{{ opening }} " + tiny.CHAT_TEMPLATE)
    trainer, calls = recorded(
        tmp_path, train_dataset=[{"prompt": chat}], processing_class=tokenizer, chat_template_kwargs={"opening": "w9"}
    )
    assert trainer._run.rollouts.encoder.encode([(0, {"prompt": chat})], "")[0].ids == [9, 3, 7, tiny.EOS, 4]
    assert calls[0]["prompts"][0] == chat
    assert calls[0]["completions"][0][0]["role"] == "assistant"


def test_each_epoch_is_a_new_order_of_whole_rollouts(tmp_path):
    dataset = tiny.prompts(10).add_column("row", range(10))
    trainer, calls = recorded(tmp_path, train_dataset=dataset, max_steps=-1, num_train_epochs=1.5)
    assert (trainer.args.total_episodes, len(calls), trainer.state.episode) == (15, 4, 16)
    first, second = (calls[start]["row"] + calls[start + 1]["row"] for start in (0, 2))
    assert len(set(first)) == len(set(second)) == 8 and first != second
    assert recorded(tmp_path, train_dataset=dataset, data_seed=1)[1][0]["row"] != calls[0]["row"]


def test_a_stream_trains_like_the_same_rows_in_order_and_starts_again(tmp_path):
    settings = {"max_steps": -1, "total_episodes": 20}
    stream = tiny.trained(tmp_path, train_dataset=tiny.prompts(8).to_iterable_dataset(), **settings)
    listed = tiny.trained(tmp_path, train_dataset=tiny.prompts(8), train_sampling_strategy="sequential", **settings)
    assert stream.state.global_step == 5
    assert tiny.distance(stream, listed) == 0
    with pytest.raises(ValueError, match="total_episodes or max_steps"):
        tiny.trained(tmp_path, train_dataset=tiny.prompts().to_iterable_dataset(), max_steps=-1)


def test_a_stream_with_a_length_reaches_all_its_rows(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return 6

        def __iter__(self):
            return ({"prompt": "w7", "row": row} for row in range(6))

    assert [call["row"] for call in recorded(tmp_path, train_dataset=Stream())[1]] == [[0, 1, 2, 3], [4, 5, 0, 1]]


def test_long_prompts_keep_their_end_and_are_counted(tmp_path):
    rows = [{"prompt": text} for text in ("w6 w7 w8 w9", "w6", "w7 w8", "w6 w6 w6")]
    with pytest.warns(UserWarning, match="2 of the 4"):
        trainer = tiny.trained(tmp_path, train_dataset=rows, max_prompt_length=2)
    assert tiny.column(trainer, "prompts/truncated") == [2, 2]
    assert trainer.generate_completions()[0]["query"] == "w8 w9"


@pytest.mark.parametrize(
    ("name", "good", "bad", "message"),
    [
        ("prompt", "w7", "w7 " * 95, "context window"),
        ("prompt", "w7", None, "empty"),
        ("input_ids", [7, 7], [], "empty"),
        ("prompt", [{"role": "user", "content": "w7"}], [{"role": "user", "content": "w7 " * 95}], "context window"),
    ],
)
def test_a_bad_row_of_a_large_dataset_is_found_without_reading_all(name, good, bad, message, tmp_path):
    dataset = Dataset.from_dict({name: [good] * 3000 + [bad] + [good] * 3000}).select(range(6000, 0, -1)).shuffle(0)
    with pytest.raises(ValueError, match=f"row {list(dataset[name]).index(bad)} of train_dataset.*{message}"):
        tiny.trainer(tmp_path, train_dataset=dataset)
