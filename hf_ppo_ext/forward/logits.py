"""Computing the language-model head's logits in fp32.

Rounded to bf16, a logit of 100 is off by up to 0.25, which alone puts a token's ratio outside the clip range.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import autocast

from ..distributed.tensors import is_partitioned
from ..modeling.adapter import adapter_for
from ..modeling.parts import Model, compute_dtype, is_ampere_or_later
from ..utils.overrides import overriding


def operand_dtype(weight: Tensor) -> torch.dtype:
    """Return the dtype to which the head's inputs are cast, so that their product comes out in fp32.

    Only CUDA can multiply 16-bit matrices into an fp32 result, and for bf16 it needs an Ampere GPU or later.
    """
    dtype = compute_dtype(weight) if weight.is_cuda else torch.float32
    return torch.float32 if dtype == torch.bfloat16 and not is_ampere_or_later(weight.device) else dtype


def fp32_product(rows: Tensor, weight: Tensor) -> Tensor:
    """Return `rows @ weight.T` in fp32, for two matrices of `operand_dtype`."""
    with autocast(rows.device.type, enabled=False):
        return rows @ weight.T if rows.dtype == torch.float32 else torch.mm(rows, weight.T, out_dtype=torch.float32)


class _Head(torch.autograd.Function):
    """`fp32_product` with a gradient. To save memory, the backward pass uses the original weight, not its cast copy."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, operand: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return fp32_product(rows, operand)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        rows, weight = ctx.saved_tensors
        grad = grad.to(rows.dtype)
        return grad @ weight.to(rows.dtype), (grad.T @ rows).to(weight.dtype) if ctx.needs_input_grad[1] else None, None


@contextmanager
def fp32_logits(policy: Model) -> Iterator[None]:
    """Make the policy's head give fp32 logits. The head's weight is cast once, and must not change in the block."""
    head: Any = adapter_for(policy).lm_head
    operands: dict[nn.Module, Tensor] = {}
    for wrapper in ("base_layer", "modules_to_save"):  # the attributes in which PEFT keeps a wrapped layer
        head = getattr(head, wrapper, head)

    def forward(layer: nn.Linear, hidden: Tensor) -> Tensor:
        dtype = operand_dtype(layer.weight)
        if layer not in operands:
            operands[layer] = layer.weight.detach().to(dtype, copy=is_partitioned(layer.weight))
        logits = _Head.apply(hidden.flatten(0, -2).to(dtype), layer.weight, operands[layer])
        return (logits if layer.bias is None else logits + layer.bias).unflatten(0, hidden.shape[:-1])

    with overriding() as override:
        for layer in head.modules():
            is_plain_linear = type(layer) is nn.Linear and "forward" not in vars(layer)
            if is_plain_linear and compute_dtype(layer.weight) != torch.float32:
                override(layer, "forward", partial(forward, layer))
        yield
