"""The value-head models as classic scripts expect them, and their frozen references."""

import re
from typing import Any

from ..modeling.adapter import adapter_for
from ..modeling.copies import duplicate
from ..models import value_head
from ..saving.cards import CardFacts
from .saving import Publishable

PASSED_ON = ("gradient_checkpointing_enable", "gradient_checkpointing_disable", "enable_input_require_grads")


class _Classic(Publishable, value_head.PreTrainedModelWrapper):
    def __init__(self, pretrained_model: Any, **head_settings: Any) -> None:
        super().__init__(pretrained_model, **head_settings)
        if head_settings.get("v_head_init_strategy") is None:
            self.v_head.summary.reset_parameters()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pretrained_model, name) if name in PASSED_ON else super().__getattr__(name)

    def _export_parts(self) -> tuple[Any, Any, CardFacts]:
        return self, None, CardFacts()


class AutoModelForCausalLMWithValueHead(_Classic, value_head.AutoModelForCausalLMWithValueHead):
    """A decoder-only language model with a value head, which starts at random, as any linear layer does."""


class AutoModelForSeq2SeqLMWithValueHead(_Classic, value_head.AutoModelForSeq2SeqLMWithValueHead):
    """An encoder-decoder with a value head, which starts at random, as any linear layer does."""


def create_reference_model(model: Any, num_shared_layers: int | None = None, pattern: str | None = None) -> Any:
    """Return a frozen copy of a model.

    Args:
        model: A language model, with or without a value head.
        num_shared_layers: Freeze the embeddings and this many layers of `model`, and share them with the copy.
        pattern: How the layers are named, such as `"transformer.h.{layer}"`. Default: found from the model.
    """
    shared = []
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
