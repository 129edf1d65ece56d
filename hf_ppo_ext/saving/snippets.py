"""The code on a card that loads its model without this package."""

from dataclasses import dataclass
from typing import Any

import transformers

from ..modeling.critics import HEAD_FILE


def source_arguments(repo: str | None, revision: str | None) -> str:
    """Write the arguments by which `from_pretrained` finds the model."""
    return f"{repo or 'path/to/this/folder'!r}" + (f", revision={revision!r}" if repo and revision else "")


@dataclass(frozen=True)
class AdapterBase:
    """How the base of an adapter was loaded for training."""

    dtype: str
    vocabulary_size: int
    bitsandbytes: dict[str, Any] | None


def _adapter_usage(source: str, base: AdapterBase, auto_class: str) -> str:
    """Write the code that loads an adapter with PEFT.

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


def policy_usage(source: str, adapter_base: AdapterBase | None, auto_class: str) -> str:
    tokenizer = f"tokenizer = AutoTokenizer.from_pretrained({source})\n"
    loading = adapter_base and _adapter_usage(source, adapter_base, auto_class)
    if auto_class != "AutoModelForCausalLM":  # other classes have no text-to-text pipeline
        imports = f"from transformers import {auto_class}, AutoTokenizer\n\n"
        whole = f"{imports}model = {auto_class}.from_pretrained({source})\n"
        return (
            f"{(loading or whole).replace(', pipeline', '')}{tokenizer}"
            'inputs = tokenizer("The movie was", return_tensors="pt", return_token_type_ids=False)\n'
            "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))"
        )
    return (
        (loading or "from transformers import AutoTokenizer, pipeline\n\n")
        + tokenizer
        + f'generator = pipeline("text-generation", model={"model" if loading else source}, tokenizer=tokenizer)\n'
        'print(generator("The movie was", max_new_tokens=20)[0]["generated_text"])'
    )


def critic_usage(source: str, backbone: type | None) -> str:
    if backbone is None:
        return (
            "from transformers import pipeline\n\n"
            f'critic = pipeline("text-classification", model={source})\n'
            'print(critic("The movie was")[0]["score"])'
        )
    kind = backbone.__name__
    module = "transformers" if hasattr(transformers, kind) else backbone.__module__
    name, *revision = source.split(", ")
    return (
        "import torch\nfrom safetensors.torch import load_file\nfrom transformers import AutoTokenizer\n"
        f"from {module} import {kind}\nfrom transformers.utils import cached_file\n\n"
        f"backbone = {kind}.from_pretrained({source})\n"
        f'head = load_file(cached_file({", ".join([name, repr(HEAD_FILE), *revision])}))["score.weight"]\n'
        f"tokenizer = AutoTokenizer.from_pretrained({source})\n"
        'inputs = tokenizer("The movie was", return_tensors="pt", return_token_type_ids=False)\n'
        "if backbone.config.is_encoder_decoder:  # add the ids of a response after this start token\n"
        '    inputs["decoder_input_ids"] = torch.tensor([[backbone.config.decoder_start_token_id]])\n'
        "value = backbone(**inputs).last_hidden_state[0, -1].to(head.dtype) @ head[0]\n"
        "print(value.item())"
    )
