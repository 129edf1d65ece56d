"""Tiny vision-language models with real processors, rows with images, and plain forward passes on pixels."""

import copy
import importlib.util
import os
import random

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from hf_ppo_ext import Critic
from hf_ppo_ext.distributed.tensors import whole_state, without_zero3
from tests.support import architectures, tiny

IMAGE, START, END = 26, 27, 28
SPECIAL = ["<image>", "<boi>", "<eoi>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
MAIN = ("smolvlm", "qwen3_vl", "gemma3")
HAS_TORCHVISION = importlib.util.find_spec("torchvision") is not None
NEED_TORCHVISION = ("gemma4", "lfm2_vl", "mistral3")  # for their processors
QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


def template(image):
    return (
        "{% for m in messages %}{{ m['role'] }} {% if m['content'] is string %}{{ m['content'] }} {% else %}"
        "{% for part in m['content'] %}{{ part['text'] if part['type'] == 'text' else '" + image + "' }} {% endfor %}"
        "{% endif %}<eos> {% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
    )


def tokenizer(renames=()):
    names = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    names |= {"vision_start_token": "<boi>", "vision_end_token": "<eoi>", "video_token": "<global-img>"}
    names |= {"context_image_token": "<image>", "start_image_token": "<boi>", "end_image_token": "<eoi>"}
    names |= {"image_start_token": "<boi>", "image_end_token": "<eoi>", "image_thumbnail_token": "<global-img>"}
    names |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<end_of_utterance>")
    special = dict(zip(SPECIAL, [*renames, *SPECIAL[len(renames) :]], strict=True))
    names = {name: special[token] for name, token in names.items()}
    words = tiny.tokenizer([*tiny.WORDS[:IMAGE], *special.values()], extra_special_tokens=names)
    words.add_special_tokens({"extra_special_tokens": [*special.values()]})
    return words


def without_video(kind):
    """The processor's class without its parts for video and audio, which need torchvision."""

    class ImagesOnly(kind):
        @classmethod
        def get_attributes(cls):
            return ["image_processor", "tokenizer"]

    return ImagesOnly


def processor(family):
    t, words, square = transformers, tokenizer(), {"height": 16, "width": 16}
    if family in QWEN:  # vLLM knows its tokens by their names
        words = tokenizer(["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<unused>", "<|video_pad|>"])
        pixels = t.Qwen2VLImageProcessorPil(patch_size=8, size={"shortest_edge": 256, "longest_edge": 2048})
        kind = {"qwen2_vl": t.Qwen2VLProcessor, "qwen2_5_vl": t.Qwen2_5_VLProcessor}.get(family, t.Qwen3VLProcessor)
        video = [t.Qwen3VLVideoProcessor(patch_size=8)] if HAS_TORCHVISION else []
        return (kind if video else without_video(kind))(
            pixels, words, *video, chat_template=template("<|vision_start|><|image_pad|><|vision_end|>")
        )
    if family == "gemma3":
        return t.Gemma3Processor(t.Gemma3ImageProcessorPil(size=square), words, template("<boi>"), image_seq_length=4)
    chat = {"chat_template": template("<image>")}
    if family == "llava":
        pixels = t.CLIPImageProcessorPil(size=square, crop_size=square)
        return t.LlavaProcessor(pixels, words, 8, "default", num_additional_image_tokens=1, **chat)
    if family == "internvl":
        pixels = t.GotOcr2ImageProcessorPil(size=square, max_patches=3)
        return without_video(t.InternVLProcessor)(pixels, words, image_seq_length=1, **chat)
    if family == "gemma4":
        pixels = t.Gemma4ImageProcessorPil(patch_size=8, max_soft_tokens=70)
        return t.Gemma4Processor(t.Gemma4AudioFeatureExtractor(), pixels, words, t.Gemma4VideoProcessor(), **chat)
    if family == "lfm2_vl":
        sizes = {"min_image_tokens": 1, "max_image_tokens": 4, "encoder_patch_size": 8, "tile_size": 32}
        return t.Lfm2VlProcessor(t.Lfm2VlImageProcessor(do_image_splitting=False, **sizes), words, **chat)
    if family == "mistral3":
        pixels = t.PixtralImageProcessorPil(size={"longest_edge": 48}, patch_size=8)
        return t.PixtralProcessor(
            pixels, words, 8, 2, image_token="<image>", image_break_token="<boi>", image_end_token="<eoi>", **chat
        )
    pixels = t.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    return t.Idefics3Processor(pixels, words, image_seq_len=1, **chat)


def policy(family, seed=0, wide=False):
    """`wide` gives the attention heads the 32 dimensions that vLLM needs."""
    with pytest.MonkeyPatch.context() as patch:
        for name, size in {"head_dim": 32, "hidden_size": 64, "out_hidden_size": 64}.items() if wide else ():
            patch.setitem(architectures.SETTINGS, name, size)
        config = architectures.shrunk(transformers.AutoConfig.for_model(family))
    config.image_token_id, config.video_token_id = IMAGE, IMAGE + 4
    config.initializer_range = config.text_config.initializer_range = 0.15
    if family == "gemma4":
        config.vision_config = architectures.shrunk(transformers.Gemma4VisionConfig())
        config.text_config.update({"max_position_embeddings": 256, "use_bidirectional_attention": "vision"})
    if family == "internvl":
        config.vision_config.update({"image_size": (16, 16), "patch_size": (8, 8)})
    if family == "qwen2_vl":
        config.vision_config.embed_dim = 32
    if family in QWEN:
        config.vision_start_token_id, config.vision_end_token_id = START, END
        config.vision_config.deepstack_visual_indexes = [0]
        pairs = (
            int(config.text_config.hidden_size / 2 * config.text_config.rope_parameters.get("partial_rotary_factor", 1))
            // 2
        )
        config.text_config.rope_parameters["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
        config.text_config.rope_parameters["mrope_interleaved"] = family.startswith("qwen3")  # only vLLM reads it
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    for weight in model.parameters():
        if weight.ndim == 2 and not weight.any():  # Gemma's projector starts at 0, which would hide every image
            torch.nn.init.normal_(weight, std=0.15)
    return model


def picture(seed, size=(32, 32)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def chat(*parts):
    """A user's message from texts and pictures. None is an image part that a column fills."""

    def part(each):
        return {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each}

    return [{"role": "user", "content": [{"type": "image"} if each is None else part(each) for each in parts]}]


def mixed_chats():
    """Prompts with one, no, two and one images. The first and the last differ only in their pixels."""
    return [
        chat(picture(0), "w7 w8"),
        chat("w9 w10 w11"),
        chat("w7", picture(1, (48, 16)), "w8", picture(2)),
        chat(picture(3), "w7 w8"),
    ]


def mixed_rows():
    return [{"prompt": each} for each in mixed_chats()]


def trainer(folder, family="smolvlm", **overrides):
    parts = {"processing_class": processor(family), "train_dataset": mixed_rows(), "logging_steps": 1}
    return tiny.trainer(folder, **{"model": overrides.get("model") or policy(family)} | parts | overrides)


def trained(folder, family="smolvlm", **overrides):
    result = trainer(folder, family, **overrides)
    result.train()
    return result


def store(family, folder, model=None):
    (model or policy(family)).save_pretrained(folder)
    processor(family).save_pretrained(folder)
    return str(folder)


def plain_inputs(processing, messages, response=()):
    """What the processor itself makes of a chat, followed by the ids of a response."""
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = dict(processing.apply_chat_template(copy.deepcopy(messages), **options))
    ids = torch.tensor([list(response)], dtype=torch.long)
    for name, more in {"input_ids": ids, "attention_mask": 1 + 0 * ids}.items():
        inputs[name] = torch.cat([inputs[name], more], dim=1)
    return inputs | {name: torch.cat([x, 0 * ids], dim=1) for name, x in inputs.items() if "token_type" in name}


@torch.no_grad()
def plain_logprobs(model, inputs, length, temperature):
    logits = model(**inputs, use_cache=False).logits[0, -length - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(length), inputs["input_ids"][0, -length:]]


@torch.no_grad()
def plain_values(critic, inputs):
    """The values at all positions, from a critic with its tower."""
    hidden = critic.model(**inputs, use_cache=False).last_hidden_state
    return critic.score(hidden)[0, :, 0] + getattr(critic.config, "value_offset", 0.0)


def observing(trainer):
    """Make the trainer keep the rollout and the old outputs of each update, in the list that is returned."""
    seen, compute = [], trainer.compute_rewards

    def compute_rewards(rollout, scores, old):
        seen.append((rollout, old))
        return compute(rollout, scores, old)

    trainer.compute_rewards = compute_rewards
    return seen


class Slideshow:
    """A gym that shows a picture, then parts with two pictures, and then a text. It ends after the third action."""

    def reset(self, seed, options):
        self.first, self.turn = random.Random(seed).randrange(1000), 0
        return picture(self.first), {}

    def step(self, action):
        self.turn += 1
        parts = [picture(self.first + 1), "w9", {"type": "image", "image": picture(self.first + 2, (48, 16))}]
        return parts if self.turn == 1 else "w10", len(action) / 10, self.turn == 3, False, {}


def uneven_images(folder, critic, **backend):
    """The weights, the metrics and the saved critic after two updates, in which one of two processes has no image."""
    processes, (one, text, two, _) = int(os.environ.get("WORLD_SIZE", 1)), mixed_rows()
    rows = [one, text, two, text]  # they are dealt out in turn
    with without_zero3():  # under which it would start from other weights
        model = policy("qwen3_vl" if critic else "smolvlm")
    settings = {"per_device_train_batch_size": 4 // processes, "train_sampling_strategy": "sequential"}
    settings |= {"save_value_model": True, **tiny.SGD, **critic, **backend}
    result = trained(folder, model.config.model_type, model=model, train_dataset=rows, **settings)
    metrics = tiny.logs(result)[-1] | result.evaluate([two])  # in which one process has no row
    result.save_model()
    with without_zero3():
        saved = Critic.from_pretrained(folder).model.state_dict()
    names = ("loss", "objective/kl", "eval_score", "val/ratio_deviation")
    return whole_state(result.model.state_dict(keep_vars=True), clone=True), [metrics[name] for name in names], saved
