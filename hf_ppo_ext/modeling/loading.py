"""Models and tokenizers by id or folder."""

import os
import re
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import find_adapter_config_file

from .adapter import refuse_unsupported_config
from .parts import Model, base_of

HUB_KEYWORDS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


def hub_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    """Pick the `from_pretrained` keywords that say where files come from."""
    return {name: keywords[name] for name in HUB_KEYWORDS if keywords.get(name) is not None}


def load_policy(name: str, **keywords: Any) -> Model:
    """Load a causal language model, or a trainable adapter on its base model."""
    keywords.setdefault("dtype", torch.float32)  # half-precision weights round PPO's small steps away
    source = hub_keywords(keywords)
    if find_adapter_config_file(name, **source) is not None:
        adapter = PeftConfig.from_pretrained(name, **source)
        if not (base_name := adapter.base_model_name_or_path):
            raise ValueError(f"The adapter in {name} names no base model. Load it with PeftModel.from_pretrained.")
        base_keywords = {**keywords, "revision": adapter.revision, "subfolder": ""}
        return PeftModel.from_pretrained(load_policy(base_name, **base_keywords), name, is_trainable=True, **source)
    trust = keywords.get("trust_remote_code")
    refuse_unsupported_config(AutoConfig.from_pretrained(name, trust_remote_code=trust, **source))
    model = AutoModelForCausalLM.from_pretrained(name, **keywords)
    model.source_revision = source.get("revision")  # transformers forgets it, and an adapter has to name it
    return model


def source_name(model: Model) -> str:
    """Return the id or folder that a model was loaded from, or ''."""
    return getattr(getattr(base_of(model), "config", None), "name_or_path", "") or ""


def source_revision(model: Model) -> str | None:
    """Return the revision that a model was loaded at, if that is known and not the default."""
    return getattr(base_of(model), "source_revision", None)


def is_hub_id(name: str) -> bool:
    """Tell a Hub id from a local path."""
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII) is not None and not os.path.exists(name)


def find_tokenizer(name: str, **keywords: Any) -> Any:
    """Load the tokenizer stored with a model. Returns None if there is none."""
    if not name:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **keywords)
    except (OSError, ValueError, TypeError):
        return None
    # For a folder without tokenizer files, transformers builds one that has only special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1 else None
