"""Running a frozen vision tower."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from ..distributed.ranks import Ranks
from ..distributed.tensors import overwrite, whole
from ..modeling.adapter import MultimodalAdapter
from ..modeling.copies import duplicate
from ..modeling.parts import Model, base_of, is_quantized
from ..modeling.vision import encode_image
from .modes import ppo_mode


@dataclass(frozen=True)
class Tower:
    """Gives the features of an image. It never involves another process, so processes may have different images.

    Attributes:
        wrapper: The module that holds the vision tower and the projector.
        device: Where a copy of the tower goes for its first image. None for a model's own tower.
    """

    wrapper: Model
    autocast: Callable[[], AbstractContextManager] = nullcontext
    device: torch.device | None = None

    @classmethod
    def of(cls, model: Model, autocast: Callable[[], AbstractContextManager] = nullcontext) -> "Tower":
        return cls(MultimodalAdapter(model).tower, autocast)

    @classmethod
    def whole_copy(cls, model: Model, autocast: Callable, device: torch.device, ranks: Ranks) -> "Tower":
        """Copy the tower of a model that is about to be sharded. Every process must call this."""
        wrapper = duplicate(MultimodalAdapter(model).tower)
        if any(weight.is_meta for weight in wrapper.parameters()):
            wrapper.to_empty(device="cpu")
        tensors = dict(wrapper.to(device).named_parameters()) | dict(wrapper.named_buffers())
        overwrite(tensors, tensors if ranks.index == 0 else {})  # only the first process may have loaded its weights
        return cls(wrapper.cpu(), autocast, device)

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if self.device is not None:
            self.wrapper.to(self.device)
        with torch.no_grad(), ppo_mode(self.wrapper), self.autocast():
            return encode_image(self.wrapper, inputs)


def have_equal_towers(first: Model, second: Model) -> bool:
    """Compare the towers' weights, rounded to bf16. Layers that are quantized or have an adapter are left out.

    Under ZeRO-3 every process must call this, and reads every weight.
    """
    if base_of(first).config.model_type != base_of(second).config.model_type:
        return False
    towers = [_comparable_weights(model) for model in (first, second)]
    pairs = ([whole(tower[name]) for tower in towers] for name in sorted(towers[0].keys() & towers[1].keys()))
    return all([a.shape == b.shape and torch.allclose(a.float(), b.float(), rtol=2**-7, atol=1e-6) for a, b in pairs])  # noqa: C419


def _comparable_weights(model: Model) -> dict[str, nn.Parameter]:
    tower = MultimodalAdapter(model).tower
    adapted = {part for layer in tower.modules() if isinstance(layer, BaseTunerLayer) for part in layer.modules()}
    return {
        f"{path}.{name}": weight
        for path, layer in tower.named_modules()
        if layer not in adapted and not (is_quantized(model) and isinstance(layer, nn.Linear))
        for name, weight in layer.named_parameters(recurse=False)
    }
