"""Helpers for models that do not depend on their family."""

import os
from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

Model: TypeAlias = PreTrainedModel | PeftModel
Name: TypeAlias = str | os.PathLike  # a Hub id or a folder


class ScoreModule(Protocol):
    """A custom reward model or critic: a `score` head on the backbone that `base_model_prefix` names."""

    base_model_prefix: str
    score: nn.Module


def base_of(model: Model) -> Model:
    """Return the model under a PEFT wrapper. Its layers still carry the adapter."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def has_score_head(model: Model) -> bool:
    base = base_of(model)
    has_backbone = isinstance(base, PreTrainedModel) or hasattr(base, getattr(base, "base_model_prefix", ""))
    return has_backbone and hasattr(base, "score")


def on_device(inputs: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Move the tensors among a model's inputs to `device`."""
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in inputs.items()}


def is_compiled(model: Model) -> bool:
    return any(module._compiled_call_impl is not None for module in model.modules())


def is_quantized(model: Model) -> bool:
    return bool(getattr(base_of(model), "is_quantized", False))


def has_trainable_weights(model: nn.Module) -> bool:
    return any(weight.requires_grad for weight in model.parameters())


def set_trainable(model: Model, trainable: bool) -> None:
    """Freeze the model, or unfreeze one that is fully frozen. Under PEFT only the active adapter is unfrozen."""
    if isinstance(model, PeftModel):
        model.active_peft_config.inference_mode = not trainable
    if not trainable:
        model.requires_grad_(False)
    elif has_trainable_weights(model):
        return  # keep the user's choice of frozen weights
    elif isinstance(model, PeftModel):
        model.set_adapter(model.active_adapter)
    else:
        model.requires_grad_(True)


def block_names(*models: nn.Module) -> list[str]:
    """List the class names of the repeated layers, which are the units of sharding and compilation."""
    modules = [module for model in models for module in model.modules()]
    declared = {name for module in modules for name in getattr(module, "_no_split_modules", None) or ()}
    return sorted(declared & {type(module).__name__ for module in modules})


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which a matmul with `tensor` would run: autocast's if that is on, or else the tensor's."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def is_ampere_or_later(device: torch.device) -> bool:
    """Tell whether `device` is a GPU with bf16 and FlashAttention kernels, which a T4 or a V100 is not."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
