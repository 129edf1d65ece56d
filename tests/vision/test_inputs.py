"""The ways to give an image, and what is refused."""

import base64
import io
import socket

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from transformers.image_utils import load_image

from hf_ppo_ext import classic
from hf_ppo_ext.data.images import unexpanded
from hf_ppo_ext.utils.pictures import open_picture
from tests.support import tiny, vision
from tests.support.vision import chat, picture

ASK = [{"role": "user", "content": "w7 w8"}]


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return vision.trainer(tmp_path_factory.mktemp("run"))._run.rollouts.encoder


def read(encoder, row):
    return encoder.encode([(5, row)], "the rows")[0]


def test_every_way_to_give_an_image_gives_the_same_prompt(encoder, tmp_path):
    image, path = picture(0), tmp_path / "a.png"
    image.save(path)
    text = base64.b64encode(path.read_bytes()).decode()

    def with_part(**part):
        return {"prompt": [{"role": "user", "content": [part, {"type": "text", "text": "w7 w8"}]}]}

    cells = [image, str(path), path, path.read_bytes(), {"bytes": path.read_bytes(), "path": "gone.png"}, [image]]
    rows = [{"prompt": ASK, "image": cell} for cell in cells]
    rows += [{"prompt": chat(None, "w7 w8"), "Images": [image], "image": None}, {"prompt": chat(image, "w7 w8")}]
    rows += [with_part(type="image", path=str(path)), with_part(type="image", base64=text), with_part(image=image)]
    rows += [with_part(type="image_url", image_url={"url": f"data:image/png;base64,{text}"})]
    prompts = [read(encoder, row) for row in rows]
    assert len({each.model_input().key for each in prompts}) == 1
    assert (
        prompts[0].ids
        == vision.plain_inputs(vision.processor("smolvlm"), chat(image, "w7 w8"))["input_ids"][0].tolist()
    )


@pytest.mark.parametrize("cell", [None, [], "", float("nan"), [None]], ids=repr)
def test_an_empty_cell_is_no_image(cell, encoder):
    assert read(encoder, {"prompt": ASK, "images": cell}).ids == read(encoder, {"prompt": ASK}).ids


def test_a_dataset_mixes_rows_with_no_one_and_two_images_and_rewards_get_them(tmp_path):
    images = [[picture(0)], [], [picture(1), picture(2)], [picture(3)]]
    chats = [chat(None, "w7"), chat("w8"), chat("w9", None, "w10", None), chat("w11")]
    seen = {}

    def reward(prompts, images):
        for [message], pictures in zip(prompts, images, strict=True):
            in_chat = [part["image"] for part in message["content"] if part.get("image")]
            assert in_chat == pictures
            seen[next(part["text"] for part in message["content"] if part.get("text"))] = [
                each.copy() for each in pictures
            ]
            for each in (*pictures, *in_chat):
                each.paste("red", (0, 0, 32, 32))  # the trainer's own copy must not change
        return [1.0, 0.0, 0.0, 1.0]

    dataset = datasets.Dataset.from_dict({"prompt": chats, "images": images})
    vision.trained(tmp_path, train_dataset=dataset, reward_funcs=reward)
    expected = [[each.tobytes() for each in own] for own in images]
    assert [[each.tobytes() for each in seen[text]] for text in ("w7", "w8", "w9", "w11")] == expected


@pytest.mark.parametrize("mode", ["RGBA", "LA", "L", "P", "1", "I;16", "CMYK", "rotated"])
def test_photos_are_read_as_transformers_reads_them(mode, tmp_path):
    image, path = picture(0, (48, 16)), tmp_path / ("a.jpg" if mode in ("CMYK", "rotated") else "a.png")
    exif = Image.Exif()
    exif[0x0112] = 6 if mode == "rotated" else 1
    image = image if mode == "rotated" else image.convert("L").convert(mode) if mode == "I;16" else image.convert(mode)
    if mode.endswith("A"):
        image.putalpha(picture(1, (48, 16)).convert("L"))
    image.save(path, exif=exif)
    expected = load_image(str(path))
    assert expected.size == ((16, 48) if mode == "rotated" else (48, 16))
    from_dataset = datasets.Dataset.from_dict({"image": [str(path)]}).cast_column("image", datasets.Image())[0]["image"]
    for source in (path, path.read_bytes(), Image.open(path), from_dataset):
        assert np.array_equal(open_picture(source, "It"), expected)


BAD_ROWS = {
    "missing": ({"image": "gone.png"}, "the image 'gone.png', which cannot be read"),
    "corrupt": ({"image": b"no image"}, "an image, which cannot be read"),
    "cut short": ({"image": encoded(picture(0))[:500]}, "an image, which cannot be read"),
    "huge": ({"image": encoded(Image.new("1", (9000, 9000)))}, "9,000 × 9,000 pixels. Resize"),
    "no pixels": ({"image": Image.new("RGB", (0, 5))}, "0 × 5 pixels"),
    "array": ({"image": np.zeros((4, 4, 3))}, "Give a PIL image"),
    "two columns": ({"image": picture(0), "images": [picture(1)]}, "Put them in one column"),
    "too few": ({"prompt": chat(None, None, "w7"), "image": picture(0)}, "2 empty image parts, and 1 images"),
    "no user": ({"prompt": [{"role": "system", "content": "w7"}], "image": picture(0)}, "no message of the user"),
    "plain text": ({"prompt": "w7", "image": picture(0)}, "an image needs a chat"),
    "ids": ({"input_ids": [7], "image": picture(0)}, "an image and `input_ids`"),
    "stray token": ({"input_ids": [7, vision.IMAGE]}, "image token without an image"),
    "video": ({"prompt": [{"role": "user", "content": [{"type": "video", "path": "a.mp4"}]}]}, "video content"),
    "audio": ({"audio": [0.5]}, "audio is not supported"),
}


@pytest.mark.parametrize("name", BAD_ROWS)
def test_a_bad_row_is_named_before_training(name, tmp_path):
    cells, message = BAD_ROWS[name]
    with pytest.raises(ValueError, match=f"(?s)row 4 of train_dataset.*{message}"):
        vision.trainer(tmp_path, train_dataset=[*vision.mixed_rows(), {"prompt": ASK} | cells])


@pytest.mark.parametrize("cell", [{"bytes": b"no image", "path": None}, {"bytes": None, "path": "gone.png"}])
@pytest.mark.parametrize("streams", [False, True])
def test_an_image_that_datasets_cannot_decode_is_named(cell, streams, tmp_path):
    cells = [{"bytes": encoded(picture(0)), "path": None}, cell]
    dataset = datasets.Dataset.from_dict({"prompt": [ASK] * 2, "image": cells}).cast_column("image", datasets.Image())
    with pytest.raises(ValueError, match="Row 1 of the dataset cannot be read"):
        vision.trained(tmp_path, train_dataset=dataset.to_iterable_dataset() if streams else dataset)


def test_a_url_is_not_fetched(encoder):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        parts = [{"type": "image", "url": url}, {"type": "image_url", "image_url": {"url": url.upper()}}]
        rows = [{"prompt": ASK, "image": cell} for cell in (url, {"bytes": None, "path": url})]
        for row in rows + [{"prompt": [{"role": "user", "content": [part]}]} for part in parts]:
            with pytest.raises(ValueError, match="row 5 of the rows gives an image as a URL"):
                read(encoder, row)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_text_that_spells_the_placeholder_stays_text(encoder):
    messages = [*chat(picture(0), "w7 <image> w8"), {"role": "assistant", "content": "<image>"}, *ASK]
    assert vision.IMAGE not in read(encoder, {"prompt": "w7 <image>"}).ids
    prompt = read(encoder, {"prompt": messages, "critic_context": "<image>"})
    assert prompt.ids.count(vision.IMAGE) == prompt.critic_ids.count(vision.IMAGE) == prompt.images[0].placeholders == 5


@pytest.mark.filterwarnings("ignore:max_prompt_length")
def test_a_limit_may_cut_the_text_before_an_image_but_not_the_image(tmp_path):
    rows = [{"prompt": chat("w6 w7 w8 w9 w10", picture(0), "w11")}]  # user, five words, <boi>, 4 × <image>, <eoi>, ...
    with pytest.raises(ValueError, match=r"max_prompt_length=8 would cut off its image\. Raise the limit to 10"):
        vision.trainer(tmp_path, "qwen3_vl", train_dataset=rows, max_prompt_length=8)
    trainer = vision.trainer(tmp_path, "qwen3_vl", train_dataset=rows, max_prompt_length=10, max_steps=1)
    seen = vision.observing(trainer)
    trainer.train()
    assert seen[0][0].episodes[0].prompt.ids[:7] == [10, vision.START, *[vision.IMAGE] * 4, vision.END]


def judge():
    return tiny.classifier()


def with_another_tower():
    model = vision.policy("smolvlm")
    torch.nn.init.normal_(model.model.connector.modality_projection.proj.weight)
    return model


REFUSALS = {
    "text model": (lambda: {"model": tiny.policy()}, "reads only text"),
    "tokenizer": (lambda: {"processing_class": vision.tokenizer()}, "Pass the model's processor"),
    "staleness": (lambda: {"max_staleness": 1}, "max_staleness=1"),
    "engine": (lambda: {"use_transformers_continuous_batching": True}, "continuous batching"),
    "rollout_func": (lambda: {"rollout_func": tiny.replay([])}, "a rollout_func"),
    "reward model": (lambda: {"reward_model": judge()}, "reads the policy's token ids"),
    "tower's adapter": (lambda: {"peft_config": tiny.lora(target_modules=["q_proj", "fc1"])}, "Remove 'fc1'"),
    "projector": (lambda: {"peft_config": tiny.lora(modules_to_save=["connector"])}, "Remove 'connector'"),
    "tower's pattern": (
        lambda: {"peft_config": tiny.lora(target_modules=".*(vision_model|text_model).*q_proj")},
        "cannot be trained",
    ),
    "critic": (lambda: {"value_model": tiny.classifier("gpt2")}, "the critic must be the policy's kind"),
    "text reference": (lambda: {"ref_model": tiny.policy()}, "ref_model lacks"),
    "other tower": (lambda: {"ref_model": with_another_tower()}, "ref_model lacks"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_cannot_take_images_is_refused_by_name_and_still_takes_text(name, tmp_path):
    parts, message = REFUSALS[name]
    with pytest.raises(ValueError, match=f"row 0 of train_dataset has an image, but .*{message}"):
        vision.trainer(tmp_path, **parts())
    assert vision.trainer(tmp_path, train_dataset=[{"prompt": ASK}], **parts()).train_dataset


def test_an_old_transformers_and_an_untested_family_are_named(tmp_path, monkeypatch):
    model = vision.policy("llava")
    model.config.model_type = "llava_next"
    with pytest.raises(ValueError, match="not supported for llava_next"):
        vision.trainer(tmp_path, "llava", model=model)
    monkeypatch.setattr("hf_ppo_ext.modeling.vision.transformers.__version__", "5.17.0")
    with pytest.raises(ValueError, match=r"need transformers 5\.18 or later, and you have 5\.17\.0"):
        vision.trainer(tmp_path)


def test_a_template_that_drops_images_is_refused(tmp_path):
    processor = vision.processor("smolvlm")
    processor.chat_template = vision.template("")
    with pytest.raises(ValueError, match="row 0 of train_dataset would lose an image"):
        vision.trainer(tmp_path, processing_class=processor)


def test_a_reward_model_with_its_own_tokenizer_reads_the_text(tmp_path):
    model, seen = tiny.classifier("gpt2", vocab_size=33), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].flatten().tolist()))
    words = tiny.tokenizer([*tiny.WORDS[:3], "other", *tiny.WORDS[3:]])
    rows = [{"prompt": chat("w7", picture(0), " w8")}]
    vision.trained(tmp_path, train_dataset=rows, reward_funcs=model, reward_processing_classes=words, max_steps=1)
    assert words.decode(seen).startswith("user w7 w8 <eos> assistant")


def test_newlines_around_an_image_merge_as_in_the_processor_and_are_taken_apart_for_vllm(tmp_path):
    pieces = [*tiny.WORDS[:3], *"userainwt 0178", *("\n" * count for count in range(1, 5))]
    pieces += [f"unused{number}" for number in range(len(pieces), vision.IMAGE)] + vision.SPECIAL
    merges = [("\n", "\n"), ("\n\n", "\n\n"), ("\n\n", "\n")]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([*tiny.WORDS[:3], *vision.SPECIAL])
    processor = vision.processor("gemma3")
    processor.tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", extra_special_tokens={"image_token": "<image>"}
    )
    processor.chat_template = (
        vision.template("<boi>").replace("}} ", "}}").replace("['role'] }}", "['role'] + '\\n' }}")
    )
    messages = chat(picture(0), picture(1), "w7", picture(2), "\nw8")
    prompt = read(
        vision.trainer(tmp_path, "gemma3", processing_class=processor)._run.rollouts.encoder, {"prompt": messages}
    )
    assert prompt.ids == vision.plain_inputs(processor, messages)["input_ids"][0].tolist()
    assert {pieces.index("\n" * count) for count in (2, 3, 4)} <= {*prompt.ids}
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    assert unexpanded(prompt.model_input([7]), processor) == [*processor.tokenizer.encode(text), 7]


def test_trls_loader_and_a_users_loop_refuse_images_since_they_would_drop_them(tmp_path):
    trainer = vision.trainer(tmp_path)
    with pytest.raises(ValueError, match="TRL's loaders give only token ids"):
        next(iter(trainer.dataloader))
    for query, response in (([7, vision.IMAGE], [8]), ([7], [vision.IMAGE])):
        with pytest.raises(ValueError, match="image token without an image"):
            trainer.step([query], [response], [1.0])


def test_tokenized_images_are_refused_without_a_processor_and_in_the_classic_trainer(tmp_path):
    inputs = vision.plain_inputs(vision.processor("smolvlm"), chat(picture(0), "w7"))
    row = {name: tensor[0] for name, tensor in inputs.items()}
    with pytest.raises(ValueError, match="row 0 of train_dataset has the model's image token without an image"):
        vision.trainer(tmp_path, processing_class=vision.tokenizer(), train_dataset=[row])
    model = classic.AutoModelForCausalLMWithValueHead(vision.policy("smolvlm"))
    trainer = classic.PPOTrainer(classic.PPOConfig(batch_size=1, mini_batch_size=1), model, None, vision.tokenizer())
    with pytest.raises(ValueError, match="image token without an image"):
        trainer.generate(row["input_ids"], pixel_values=inputs["pixel_values"], max_new_tokens=2)
    with pytest.raises(ValueError, match="image token without an image"):
        trainer.step([row["input_ids"]], [torch.tensor([7, 8])], [torch.tensor(1.0)])


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list], ids=["list", "dataset"])
def test_a_large_dataset_gets_the_processor_and_has_all_its_paths_checked(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_ppo_ext.data.datasets.MAX_CHECKED_ROWS", 4)
    rows = [{"prompt": ASK, "image": str(tmp_path / "a.png") if row == 5 else None} for row in range(10)]
    parts = {"model": vision.store("smolvlm", tmp_path / "base"), "processing_class": None, "train_dataset": kind(rows)}
    with pytest.raises(ValueError, match=r"row 5 of train_dataset has the image .*a\.png', which cannot be read"):
        vision.trainer(tmp_path, **parts)
    picture(0).save(tmp_path / "a.png")
    assert hasattr(vision.trainer(tmp_path, **parts).processing_class, "image_processor")


def test_a_streams_own_error_is_not_blamed_on_a_row(tmp_path):
    def rows():
        yield {"prompt": "w7"}
        raise ConnectionError("The line is down")

    with pytest.raises(ConnectionError):
        tiny.trained(tmp_path, train_dataset=datasets.IterableDataset.from_generator(rows))


def test_a_column_of_images_under_another_name_gets_a_warning(encoder):
    with pytest.warns(UserWarning, match="does not see the images in the column `img`"):
        read(encoder, {"prompt": ASK, "img": picture(0)})
