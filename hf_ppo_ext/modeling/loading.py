"""Models and tokenizers by id or folder."""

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
        base_name = PeftConfig.from_pretrained(name, **source).base_model_name_or_path
        if not base_name:
            raise ValueError(f"The adapter in {name} names no base model. Load it with PeftModel.from_pretrained.")
        base_keywords = {key: value for key, value in keywords.items() if key not in ("revision", "subfolder")}
        return PeftModel.from_pretrained(load_policy(base_name, **base_keywords), name, is_trainable=True, **source)
    trust = keywords.get("trust_remote_code")
    refuse_unsupported_config(AutoConfig.from_pretrained(name, trust_remote_code=trust, **source))
    return AutoModelForCausalLM.from_pretrained(name, **keywords)


def source_name(model: Model) -> str:
    """Return the id or folder that a model was loaded from, or ''."""
    return getattr(getattr(base_of(model), "config", None), "name_or_path", "") or ""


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
