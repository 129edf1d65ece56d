"""Copies of models: a frozen snapshot for the reference, and merged ones for critics."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import PeftModel, get_peft_model
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from ..distributed.tensors import is_partitioned, whole, whole_state, without_zero3
from .adapter import adapter_for
from .parts import Model, base_of, is_quantized


def changing_tensors(model: Model) -> dict[str, Tensor]:
    """Return the tensors that training may change. Under PEFT that leaves out the base weights."""
    tensors = model.state_dict(keep_vars=True)
    if not (isinstance(model, PeftModel) or is_quantized(model)):
        return tensors
    adapters = set(getattr(model, "peft_config", ()))
    return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad or adapters & {*name.split(".")}}


def shares_weights(first: nn.Module, second: nn.Module) -> bool:
    return not {*map(id, first.parameters())}.isdisjoint(map(id, second.parameters()))


def duplicate(model: Model, shared: Mapping[int, Any] | None = None) -> Model:
    """Copy the model, but for the parameters in `shared`, by id, which both then hold."""
    memo = dict(shared or {})
    for parameter in model.parameters():
        if is_partitioned(parameter) and id(parameter) not in memo:
            memo[id(parameter)] = nn.Parameter(whole(parameter), parameter.requires_grad)
    return copy.deepcopy(model, memo)


def frozen_snapshot(model: Model, *, adapter: str | None = None, share_base: bool = True) -> Model:
    """Copy the model as it is now, and freeze the copy. A PEFT model's frozen base weights are shared."""
    shared = {}
    if share_base and isinstance(model, PeftModel):
        changing = {id(tensor) for tensor in changing_tensors(model).values()}
        shared = {id(parameter): parameter for parameter in model.parameters() if id(parameter) not in changing}
    snapshot = duplicate(model, shared)
    if adapter is not None:
        snapshot.set_adapter(adapter)
    return snapshot.requires_grad_(False).eval()


def merged_copy(model: Model, *, keep: bool = True) -> Model:
    """Copy the model to the CPU with its weights gathered, dequantized, and merged with any adapter.

    Every process must call this. Those that pass `keep=False` only help to gather, and get None.
    """
    state = whole_state(model.state_dict(keep_vars=True), keep=keep, clone=True)
    if not keep:
        return None
    # Merging writes in place, which must not reach a layer that is tied to the adapted one.
    uses = Counter(map(id, state.values()))
    state |= {name: tensor.clone() for name, tensor in state.items() if ".base_layer." in name and uses[id(tensor)] > 1}
    base = base_of(model)
    config = copy.deepcopy(base.config)
    if is_quantized(model):
        del config.quantization_config
        dtype = base.get_input_embeddings().weight.dtype
        for name, module in model.named_modules():
            if type(module).__module__.startswith("bitsandbytes.") and f"{name}.weight" in state:
                state[f"{name}.weight"] = dequantize_module_weight(module).to("cpu", dtype)
    with without_zero3(), init_empty_weights(include_buffers=False):
        merged = type(base)(config)
        if isinstance(model, PeftModel):
            adapter = copy.deepcopy(model.active_peft_config)
            adapter.init_lora_weights = True  # other initialisers read weights, which are not there yet
            merged = get_peft_model(merged, adapter, model.active_adapter, low_cpu_mem_usage=True)
    merged.load_state_dict({name: state[name] for name in merged.state_dict()}, assign=True)
    return (merged.merge_and_unload() if isinstance(merged, PeftModel) else merged).requires_grad_(True).eval()


class BackboneCritic(nn.Module):
    """A critic for a family that has no sequence classifier in transformers."""

    base_model_prefix = "model"

    def __init__(self, backbone: Model, weight: Tensor) -> None:
        super().__init__()
        self.model, self.config = backbone, backbone.config
        self.score = nn.Linear(weight.shape[1], 1, bias=False)
        self.score.weight = nn.Parameter(weight.to(backbone.dtype))


def empty_classifier(config: Any) -> Model:
    """Build the family's one-label `score` classifier without weights. Returns None if there is no such class."""
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return None
    config = copy.deepcopy(config)
    config.num_labels = 1
    with without_zero3(), init_empty_weights(include_buffers=False):
        classifier = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)](config)
    head = getattr(classifier, "score", None)
    return classifier if isinstance(head, nn.Linear) and head.bias is None else None


def classifier_from(config: Any, backbone_state: Mapping[str, Tensor], weight: Tensor) -> Model:
    """Build the family's classifier around the given tensors. Returns None if there is no such class."""
    classifier = empty_classifier(config)
    if classifier is not None:
        backbone = adapter_for(classifier).backbone
        backbone.load_state_dict({name: backbone_state[name] for name in backbone.state_dict()}, assign=True)
        classifier.score.weight = nn.Parameter(weight.to(backbone.dtype))
        classifier.eval()
    return classifier


def critic_on(owner: Model, weight: Tensor | None = None) -> Model:
    """Build a critic that takes over the backbone of `owner`. Its head has `weight`, or zeros."""
    backbone = adapter_for(owner).backbone
    if weight is None:
        weight = torch.zeros(1, owner.get_output_embeddings().in_features)
    critic = classifier_from(backbone.config, backbone.state_dict(), weight)
    return BackboneCritic(backbone, weight) if critic is None else critic
