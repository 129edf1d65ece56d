"""The value-head models as classic scripts expect them, and their frozen references."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin

from ..modeling.adapter import adapter_for
from ..modeling.copies import duplicate
from ..modeling.parts import Model, Name
from ..wrappers import value_head


class _Classic(value_head.PreTrainedModelWrapper):
    """A value-head model whose head starts with random weights, as in TRL 0.11."""

    def __init__(self, pretrained_model: Any, **head_settings: Any) -> None:
        super().__init__(pretrained_model, **head_settings)
        if head_settings.get("v_head_init_strategy") is None:
            self.v_head.summary.reset_parameters()

    def __getattr__(self, name: str) -> Any:
        # trl's `unwrap_model_for_generation` looks for the checkpointing attributes on this wrapper.
        return getattr(self.pretrained_model, name) if "_checkpointing" in name else super().__getattr__(name)


class AutoModelForCausalLMWithValueHead(_Classic, value_head.AutoModelForCausalLMWithValueHead):
    """A decoder-only language model with a value head, which starts at random, as any linear layer does."""


class AutoModelForSeq2SeqLMWithValueHead(_Classic, value_head.AutoModelForSeq2SeqLMWithValueHead):
    """An encoder-decoder with a value head, which starts at random, as any linear layer does."""


def with_value_head(model: Any) -> Any:
    """Load a value-head model that is given by id or folder. Anything else is returned as it is."""
    return _Classic.from_pretrained(model) if isinstance(model, Name) else model


def language_model_in(model: nn.Module, default: Model) -> Model:
    """Return the transformers language model that `model` is or wraps, or `default` if it has none."""
    inner = (module for module in model.modules() if isinstance(module, GenerationMixin))
    return getattr(model, "pretrained_model", None) or next(inner, default)


def logits_and_values(model: nn.Module, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Run a value-head model, or any module that a script uses as its reference, on a padded batch.

    The module may return a value-head model's triple, an output with `logits`, or the logits alone.
    The values are zeros if it returns none.
    """
    accepted = inspect.signature(model.forward).parameters
    takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in accepted.values())
    if "position_ids" in inputs and not (takes_any_keyword or "position_ids" in accepted):
        # The module counts positions from the first column, so move the padding to the right for this pass.
        order = inputs["attention_mask"].argsort(dim=1, descending=True, stable=True)
        moved = {name: inputs[name].gather(1, order) for name in ("input_ids", "attention_mask")}
        (logits, values), back = logits_and_values(model, moved), order.argsort(dim=1)
        return logits.take_along_dim(back[..., None], dim=1), values.gather(1, back)
    output = model(**inputs, **({"use_cache": False} if takes_any_keyword or "use_cache" in accepted else {}))
    if isinstance(output, tuple | list) and len(output) == 3 and isinstance(output[2], Tensor):
        return output[0], output[2]
    logits = output if isinstance(output, Tensor) else output["logits"] if isinstance(output, Mapping) else output[0]
    return logits, logits.new_zeros(logits.shape[:2])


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
        # The first number in a weight's name is its layer. Later numbers count experts, or the parts of a T5 block.
        number = rf"^((?!\.\d+\.).)*\.{num_shared_layers}\."
        layer = re.escape(pattern.format(layer=num_shared_layers)) if pattern else number
        first = next((index for index, name in enumerate(weights) if re.search(layer, name)), None)
        if first is None:
            raise ValueError(f"The model has no layer {num_shared_layers}. Lower num_shared_layers, or fix `pattern`.")
        shared = [weight.requires_grad_(False) for weight in list(weights.values())[:first]]
    return duplicate(model, {id(weight): weight for weight in shared}).requires_grad_(False).eval()
