"""No attention follows the last layer's MLP, so it need only run where the model's output is read."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .architectures import Model, backbone_of, is_fast_family
from .layout import pick


@contextmanager
def reading_only(model: Model, index: Tensor) -> Iterator[None]:
    """Within it, the backbone's output is right only at `index`, distinct positions in the flattened rectangle."""
    mlp = _skippable_mlp(model)
    if mlp is None:
        yield
        return
    shapes = []

    def narrow(_mlp: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        shapes.append(arguments[0].shape)
        return (pick(arguments[0], index)[None], *arguments[1:])

    def widen(_mlp: nn.Module, _arguments: Any, output: Tensor) -> Tensor:
        rows, width, size = shapes.pop()
        everywhere = output.new_zeros(rows * width, size).index_copy(0, index.to(output.device), output[0])
        return everywhere.view(rows, width, size)

    with mlp.register_forward_pre_hook(narrow), mlp.register_forward_hook(widen):
        yield


def _skippable_mlp(model: Model) -> nn.Module | None:
    """None where the layer is compiled, or where the backward pass would run it again without the hooks."""
    if not is_fast_family(model):
        return None
    backbone = backbone_of(model)
    layer: Any = (backbone.h if backbone.config.model_type == "gpt2" else backbone.layers)[-1]
    if not isinstance(layer, GradientCheckpointingLayer) or layer._compiled_call_impl is not None:
        return None
    if torch.is_grad_enabled() and layer.gradient_checkpointing:
        return None
    return layer.mlp
