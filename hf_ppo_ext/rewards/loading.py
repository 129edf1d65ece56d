"""Reward models by id or folder."""

from collections.abc import Mapping
from typing import Any

from transformers import AutoModelForSequenceClassification

from ..modeling.parts import Model


def load_reward_model(name: str) -> Model:
    """Load a sequence classifier, or refuse one that would not give the scores that it was trained to give."""
    model, report = AutoModelForSequenceClassification.from_pretrained(name, output_loading_info=True)
    if report["missing_keys"]:
        raise ValueError(f"{name} is no trained reward model: it lacks the weights {sorted(report['missing_keys'])}.")
    refuse_dropped_head_weights(name, model, report)
    return model


def refuse_dropped_head_weights(name: str, model: Model, report: Mapping[str, Any]) -> None:
    heads = {child for child, _ in model.named_children()} - {model.base_model_prefix}
    if dropped := sorted(key for key in report["unexpected_keys"] if key.split(".")[0] in heads):
        raise ValueError(
            f"{name} has the weights {dropped}, for which {type(model).__name__} has no place. "
            "Load it with the class that trained it, and pass that object."
        )
