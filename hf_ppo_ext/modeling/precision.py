"""Precision: trainable weights are fp32, frozen ones stay as they came, and value heads compute in fp32."""

import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..distributed.tensors import is_partitioned
from .parts import Model, is_quantized

MIXED_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}  # by the name of the `mixed_precision` setting
HALF = tuple(MIXED_DTYPES.values())


def half_trainable_weights(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad and weight.dtype in HALF]


def trains_in_half_precision(model: nn.Module) -> bool:
    return bool(half_trainable_weights(model))


def upcast_trainable_weights(model: nn.Module) -> int:
    """Cast the trainable weights to fp32 in place, and return the number of parameters that were cast.

    A model that also has frozen half-precision weights still computes in half precision, with fp32 master weights.
    """
    weights = {id(weight): weight for weight in half_trainable_weights(model) if not is_partitioned(weight)}
    for weight in weights.values():
        weight.data, weight.grad = weight.data.float(), None
    frozen = min((weight for weight in model.parameters() if weight.dtype in HALF), key=Tensor.numel, default=None)
    if weights and frozen is None:
        widen(model)
        for config in filter(None, (getattr(module, "config", None) for module in model.modules())):
            config.dtype = torch.float32
    elif frozen is not None:
        for module in model.modules():
            names = [name for name, weight in module.named_parameters(recurse=False) if id(weight) in weights]
            if names and getattr(module.forward, "func", None) is not _linear_in_fp32:
                module.register_forward_pre_hook(partial(_shadow_with_casts, names, frozen))
                module.register_forward_hook(partial(_remove_casts, names), always_call=True)
    return sum(weight.numel() for weight in weights.values())


def _shadow_with_casts(names: Collection[str], frozen: Tensor, module: nn.Module, inputs: tuple) -> None:
    """For one call, shadow the module's fp32 weights with casts to its input's dtype, or else to that of `frozen`."""
    dtype = next((x.dtype for x in inputs if isinstance(x, Tensor) and x.is_floating_point()), frozen.dtype)
    vars(module).update({name: getattr(module, name).to(dtype) for name in names})


def _remove_casts(names: Collection[str], module: nn.Module, *_: Any) -> None:
    for name in names:
        vars(module).pop(name, None)


def compute_in_fp32(head: nn.Module) -> None:
    """Make the linear layers of a value head compute in fp32, regardless of input dtype, weight dtype and autocast."""
    for layer in head.modules():
        if type(layer) is nn.Linear and "forward" not in vars(layer):
            vars(layer)["forward"] = partial(_linear_in_fp32, layer)


def _linear_in_fp32(layer: nn.Linear, inputs: Tensor) -> Tensor:
    weight, bias = layer.weight.float(), None if layer.bias is None else layer.bias.float()
    with torch.autocast(weight.device.type, enabled=False):
        return functional.linear(inputs.to(weight), weight, bias)


def widen(model: nn.Module) -> list[tuple[Tensor, torch.dtype]]:
    """Make all half-precision weights and buffers fp32, in place. Returns each with its former dtype."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    narrow = [(tensor, tensor.dtype) for tensor in tensors if tensor.dtype in HALF and not is_partitioned(tensor)]
    for tensor, _ in narrow:
        tensor.data = tensor.data.float()
    return narrow


def should_widen(reference: Model, policy: Model) -> bool:
    """Tell whether to run the reference in fp32. Beside an fp32 policy, its rounding errors would show up as KL."""
    is_fp32 = all(weight.dtype == torch.float32 for weight in policy.parameters())
    return is_fp32 and not hasattr(policy, "peft_config") and not is_quantized(reference)


@contextmanager
def widened(model: nn.Module) -> Iterator[None]:
    """Run a frozen model in fp32 within the block. Casting it back loses nothing."""
    narrow = widen(model)
    try:
        yield
    finally:
        for tensor, dtype in narrow:
            tensor.data = tensor.data.to(dtype)
