"""The keywords that scripts pass to `from_pretrained`: their older names, and what they mean for a loaded model."""

import warnings
from collections.abc import Mapping
from typing import Any

from transformers import BitsAndBytesConfig

from .parts import Model, base_of, is_quantized

HUB_KEYWORDS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
FILE_KEYWORDS = (*HUB_KEYWORDS, "force_download", "low_cpu_mem_usage", "trust_remote_code", "use_safetensors")


def current_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the keywords of transformers 4, which would otherwise fail or be overridden by our default dtype."""
    current = dict(keywords)
    if (dtype := current.pop("torch_dtype", None)) is not None and current.setdefault("dtype", dtype) != dtype:
        raise ValueError("Got both `dtype` and `torch_dtype`, and they differ. Keep `dtype`.")
    bits = {name: current.pop(name) for name in keywords if name.startswith(("load_in_", "bnb_4bit_", "llm_int8_"))}
    if bits.get("load_in_4bit") or bits.get("load_in_8bit"):
        if current.get("quantization_config") is not None:
            raise ValueError(f"Got both `quantization_config` and {sorted(bits)}. Keep `quantization_config`.")
        current["quantization_config"] = BitsAndBytesConfig(**bits)
    return current


def check_against_loaded(model: Model, keywords: Mapping[str, Any]) -> None:
    """Warn of each loading keyword that the already loaded `model` does not satisfy, and raise for unknown ones."""
    base = base_of(model)
    given = {name: value for name, value in keywords.items() if name not in FILE_KEYWORDS}  # no file is read
    checks = {
        "dtype": lambda dtype: dtype in ("auto", base.dtype, str(base.dtype).removeprefix("torch.")),
        "device_map": lambda places: _is_placed(base, places),
        "attn_implementation": lambda kind: kind == base.config._attn_implementation,
        "quantization_config": lambda _: is_quantized(model),
    }
    if unknown := given.keys() - checks.keys():
        raise TypeError(f"{sorted(unknown)} only apply when loading by id or folder.")
    if unmet := [name for name, value in given.items() if value is not None and not checks[name](value)]:
        warnings.warn(
            f"The model is loaded already, as {base.dtype} on {base.device}, and stays as it is. "
            f"Pass {' and '.join(f'`{name}`' for name in unmet)} where you load it.",
            stacklevel=3,
        )


def _is_placed(model: Model, device_map: Any) -> bool:
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return True
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    return all(place in (model.device, str(model.device), model.device.type, model.device.index) for place in places)
