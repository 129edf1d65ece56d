"""The example code on a model card, which runs the model without this package."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import transformers

from ..modeling.critics import HEAD_FILE, CriticMetadata

PLACEHOLDER_PROMPT, PLACEHOLDER_RESPONSE = "Your prompt goes here", "A response goes here"
MAX_NEW_TOKENS = 20  # if the length of the responses in training is unknown


def source_arguments(repo: str | None, revision: str | None) -> str:
    """Return the source code of the arguments that `from_pretrained` needs to find the model."""
    return f"{repo or 'path/to/this/folder'!r}" + (f", revision={revision!r}" if repo and revision else "")


@dataclass(frozen=True)
class AdapterBase:
    """How the base of an adapter was loaded for training."""

    dtype: str
    vocabulary_size: int
    bitsandbytes: dict[str, Any] | None


class ChatSetup(NamedTuple):
    """How chats were formatted in training: the template's keywords, and the token that ends the model's turn."""

    keywords: dict[str, Any]
    stop: str


class Example(NamedTuple):
    """What the code gives to the model. `prompt` is a list of messages if there is a `chat`, and otherwise a text.

    With `shows_image`, the code puts an image before the user's last text.
    """

    prompt: str | list
    chat: ChatSetup | None
    max_new_tokens: int
    shows_image: bool = False


def choose_example(prompt: str | list | None, metadata: CriticMetadata, tokenizer: Any, shows_image: bool) -> Example:
    """Shape the user's prompt, or a placeholder, as in training. For a model of chats, a text is the user's message."""
    prompt, end = prompt or PLACEHOLDER_PROMPT, metadata.response_end or {}
    has_template, length = getattr(tokenizer, "chat_template", None), end.get("max_tokens") or MAX_NEW_TOKENS
    if isinstance(prompt, str):
        if not ((metadata.trained_on_chats or shows_image) and has_template):
            return Example(prompt, None, length)
        prompt = [{"role": "user", "content": prompt}]
    if not has_template:
        raise ValueError("model_card_prompt is a chat, but no tokenizer with a chat template is saved. Pass a text.")
    keywords = json.loads(metadata.prompt_format["chat_template_kwargs"]) if metadata.prompt_format else {}
    stop = tokenizer.decode(end["chat_ids"][:1]) if end else tokenizer.eos_token or ""
    return Example(prompt, ChatSetup(keywords, stop), length, shows_image)


def _chat_code(chat: Any, setup: ChatSetup | None) -> tuple[str, str]:
    """Return the code that sets `chat` to these messages, and the code of any keywords for the chat template."""
    messages = "".join(f"    {message!r},\n" for message in chat)
    return f"chat = [\n{messages}]\n", f", **{setup.keywords!r}" if setup and setup.keywords else ""


def _prompt(example: Example) -> tuple[str, str]:
    """Return the code that sets `text` to a prompt, and the code of any keyword that tokenizing `text` needs."""
    if example.chat is None:
        return f"text = {example.prompt!r}\n", ""
    messages, keywords = _chat_code(example.prompt, example.chat)
    return (
        f"{messages}text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False{keywords})\n",
        ", add_special_tokens=False",  # the template has already written the special tokens
    )


def _image_inputs(source: str, example: Example) -> str:
    """Return the code that sets `inputs` to the processed chat, with an image in the user's last message."""
    chat: list[Any] = [dict(message) for message in example.prompt]  # type: ignore[arg-type]
    asking = next((message for message in reversed(chat) if message["role"] == "user"), chat[-1])
    for message in chat:
        parts = message["content"]
        parts = [{"type": "text", "text": parts}] if isinstance(parts, str) else parts
        message["content"] = [{"type": "image", "image": _Code("image")}] * (message is asking) + parts
    messages, keywords = _chat_code(chat, example.chat)
    return (
        f"processor = AutoProcessor.from_pretrained({source})\n"
        'image = Image.new("RGB", (256, 256), "red")  # or Image.open("your_image.png")\n'
        f"{messages}inputs = processor.apply_chat_template(\n"
        f'    chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"{keywords}\n)\n'
    )


class _Code(str):
    """Source code, which `repr` writes without quotes."""

    __repr__ = str.__str__


def _adapter_usage(source: str, base: AdapterBase, auto_class: str) -> str:
    """Return the code that loads an adapter with PEFT.

    transformers' own loader would look for the base model on the adapter's branch, and supports fewer adapter types.
    """
    names, keywords = f"{auto_class}, AutoTokenizer", f"revision=config.revision, dtype={base.dtype!r}"
    if base.bitsandbytes:
        settings = ", ".join(f"{name}={value!r}" for name, value in base.bitsandbytes.items())
        names += ", BitsAndBytesConfig"
        keywords += f",\n    quantization_config=BitsAndBytesConfig({settings})"
    return (
        "from peft import PeftConfig, PeftModel\n"
        f"from transformers import {names}, pipeline\n\n"
        f"config = PeftConfig.from_pretrained({source})\n"
        f"base = {auto_class}.from_pretrained(\n    config.base_model_name_or_path, {keywords}\n)\n"
        f"base.resize_token_embeddings({base.vocabulary_size})  # as in training\n"
        f"model = PeftModel.from_pretrained(base, {source})\n"
    )


def policy_usage(source: str, adapter_base: AdapterBase | None, auto_class: str, example: Example) -> str:
    (prompt, keyword), length = _prompt(example), f"max_new_tokens={example.max_new_tokens}"
    tokenizer = f"tokenizer = AutoTokenizer.from_pretrained({source})\n"
    loading = adapter_base and _adapter_usage(source, adapter_base, auto_class)
    if auto_class != "AutoModelForCausalLM":  # other classes have no text-to-text pipeline
        imports = f"from transformers import {auto_class}, AutoTokenizer\n\n"
        whole = f"{imports}model = {auto_class}.from_pretrained({source})\n"
        if example.shows_image:
            model = (loading or whole).replace(", pipeline", "").replace("AutoTokenizer", "AutoProcessor", 1)
            return (
                f"from PIL import Image\n{model}{_image_inputs(source, example)}"
                f"print(processor.decode(model.generate(**inputs, {length})[0], skip_special_tokens=True))"
            )
        return (
            f"{(loading or whole).replace(', pipeline', '')}{tokenizer}{prompt}"
            f'inputs = tokenizer(text, return_tensors="pt", return_token_type_ids=False{keyword})\n'
            f"print(tokenizer.decode(model.generate(**inputs, {length})[0]))"
        )
    return (
        (loading or "from transformers import AutoTokenizer, pipeline\n\n")
        + tokenizer
        + f'generator = pipeline("text-generation", model={"model" if loading else source}, tokenizer=tokenizer)\n'
        + prompt
        + f'print(generator(text, {length}, return_full_text=False{keyword})[0]["generated_text"])'
    )


def critic_usage(source: str, backbone: type | None, offset: float, example: Example) -> str:
    (prompt, keyword), added, chat = _prompt(example), _offset_term(offset), example.chat
    if example.shows_image:
        return _image_critic_usage(source, backbone, added, example)
    if backbone is None:
        value = f'print(critic({{}}{keyword})[0]["score"]{added})'
        finished = chat and value.format(f"text + {PLACEHOLDER_RESPONSE!r} + {chat.stop!r}")
        return (
            "from transformers import pipeline\n\n"
            f'critic = pipeline("text-classification", model={source})\n'
            + ("tokenizer = critic.tokenizer\n" if chat else "")
            + f"{prompt}{value.format('text')}"
            + (f"  # before any response\n{finished}  # after a finished response" if chat else "")
        )
    kind = backbone.__name__
    module = "transformers" if hasattr(transformers, kind) else backbone.__module__
    return (
        "import torch\nfrom safetensors.torch import load_file\nfrom transformers import AutoTokenizer\n"
        f"from {module} import {kind}\nfrom transformers.utils import cached_file\n\n"
        f"backbone = {kind}.from_pretrained({source})\n"
        f"{_head(source)}tokenizer = AutoTokenizer.from_pretrained({source})\n{prompt}"
        f'inputs = tokenizer(text, return_tensors="pt", return_token_type_ids=False{keyword})\n'
        "if backbone.config.is_encoder_decoder:  # add the ids of a response after this start token\n"
        '    inputs["decoder_input_ids"] = torch.tensor([[backbone.config.decoder_start_token_id]])\n'
        f"value = backbone(**inputs).last_hidden_state[0, -1].to(head.dtype) @ head[0]{added}\n"
        "print(value.item())"
    )


def _head(source: str) -> str:
    name, *revision = source.split(", ")
    return f'head = load_file(cached_file({", ".join([name, repr(HEAD_FILE), *revision])}))["score.weight"]\n'


def _image_critic_usage(source: str, backbone: type | None, added: str, example: Example) -> str:
    if backbone is None:
        return (
            "from PIL import Image\nfrom transformers import AutoModelForSequenceClassification, AutoProcessor\n\n"
            f"critic = AutoModelForSequenceClassification.from_pretrained({source})\n{_image_inputs(source, example)}"
            f"value = critic(**inputs).logits[0, 0]{added}\nprint(value.item())"
        )
    return (
        "from PIL import Image\nfrom safetensors.torch import load_file\n"
        "from transformers import AutoModel, AutoProcessor\nfrom transformers.utils import cached_file\n\n"
        f"backbone = AutoModel.from_pretrained({source})\n{_head(source)}{_image_inputs(source, example)}"
        f"value = backbone(**inputs).last_hidden_state[0, -1].to(head.dtype) @ head[0]{added}\nprint(value.item())"
    )


def serving_usage(source: str, offset: float, example: Example) -> str:
    """Return the code that runs the critic on vLLM, which needs a stock classifier."""
    prompt, keyword = _prompt(example)
    return (
        "from vllm import LLM, PoolingParams\n\n"
        f'llm = LLM({source}, runner="pooling")\n'
        f"tokenizer = llm.get_tokenizer()\n{prompt}"
        f'inputs = [{{"prompt_token_ids": tokenizer.encode(text{keyword})}}]\n'
        "[output] = llm.classify(inputs, pooling_params=PoolingParams(use_activation=False))\n"
        f"value = output.outputs.probs[0]{_offset_term(offset)}"
    )


def _offset_term(offset: float) -> str:
    return f" {'-' if offset < 0 else '+'} {abs(offset)!r}" if offset else ""
