"""The value-head models as classic scripts expect them, and their frozen references."""

import re
from typing import Any

from ..modeling.adapter import adapter_for
from ..modeling.copies import duplicate
from ..modeling.parts import Name
from ..wrappers import value_head


class _Classic(value_head.PreTrainedModelWrapper):
    def __init__(self, pretrained_model: Any, **head_settings: Any) -> None:
        super().__init__(pretrained_model, **head_settings)
        if head_settings.get("v_head_init_strategy") is None:
            self.v_head.summary.reset_parameters()

    def __getattr__(self, name: str) -> Any:  # trl's `unwrap_model_for_generation` asks the wrapper for these
        return getattr(self.pretrained_model, name) if "_checkpointing" in name else super().__getattr__(name)


class AutoModelForCausalLMWithValueHead(_Classic, value_head.AutoModelForCausalLMWithValueHead):
    """A decoder-only language model with a value head, which starts at random, as any linear layer does."""


class AutoModelForSeq2SeqLMWithValueHead(_Classic, value_head.AutoModelForSeq2SeqLMWithValueHead):
    """An encoder-decoder with a value head, which starts at random, as any linear layer does."""


def with_value_head(model: Any) -> Any:
    """Load a value-head model that is given by id or folder. Anything else is returned as it is."""
    return _Classic.from_pretrained(model) if isinstance(model, Name) else model


def create_reference_model(model: Any, num_shared_layers: int | None = None, pattern: str | None = None) -> Any:
    """Return a frozen copy of a model.

    Args:
        model: A language model, with or without a value head.
        num_shared_layers: Freeze the embeddings and this many layers of `model`, and share them with the copy.
        pattern: How the layers are named, such as `"transformer.h.{layer}"`. Default: found from the model.
    """
    model, shared = with_value_head(model), []
    if num_shared_layers is not None:
        towers = adapter_for(getattr(model, "pretrained_model", model)).unused_parts()
        unused = {id(weight) for tower in towers for weight in tower.parameters()}
        weights = {name: weight for name, weight in model.named_parameters() if id(weight) not in unused}
        # A layer's number is the first in a name. Experts, and the parts of a T5 block, have later ones.
        number = rf"^((?!\.\d+\.).)*\.{num_shared_layers}\."
        layer = re.escape(pattern.format(layer=num_shared_layers)) if pattern else number
        first = next((index for index, name in enumerate(weights) if re.search(layer, name)), None)
        if first is None:
            raise ValueError(f"The model has no layer {num_shared_layers}. Lower num_shared_layers, or fix `pattern`.")
        shared = [weight.requires_grad_(False) for weight in list(weights.values())[:first]]
    return duplicate(model, {id(weight): weight for weight in shared}).requires_grad_(False).eval()
