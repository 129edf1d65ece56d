"""Copies of models: a frozen snapshot for the reference, and merged ones for critics."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import PeftConfig, PeftModel, get_peft_model
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..distributed.tensors import is_partitioned, whole, whole_state, without_zero3
from .adapter import adapter_for
from .critics import BackboneCritic, assign, critic_metadata, empty_classifier, empty_like
from .parts import Model, base_of, has_score_head, is_quantized


def changing_tensors(model: Model) -> dict[str, Tensor]:
    """Return the tensors that training may change. Under PEFT that leaves out the base weights."""
    tensors = model.state_dict(keep_vars=True)
    if not (isinstance(model, PeftModel) or is_quantized(model)):
        return tensors
    adapters = set(getattr(model, "peft_config", ()))
    return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad or adapters & {*name.split(".")}}


def keeps_base(adapter: PeftConfig) -> bool:
    """Tell whether an adapter leaves its base's weights as they are, so that another model may share them."""
    is_plain = getattr(adapter, "init_lora_weights", True) in (True, False, "gaussian", "eva", "orthogonal")
    return is_plain and getattr(adapter, "bias", "none") == "none"


def shares_weights(first: nn.Module, second: nn.Module) -> bool:
    return not {*map(id, first.parameters())}.isdisjoint(map(id, second.parameters()))


def duplicate(model: Model, shared: Mapping[int, Any] | None = None) -> Model:
    """Deep-copy the model. `shared` maps the `id` of a parameter or module to the object that the copy gets instead."""
    memo = dict(shared or {})
    for parameter in model.parameters():
        if is_partitioned(parameter) and id(parameter) not in memo:
            memo[id(parameter)] = nn.Parameter(whole(parameter), parameter.requires_grad)
    return copy.deepcopy(model, memo)


def frozen_snapshot(model: Model, *, adapter: str | None = None, share_base: bool = True) -> Model:
    """Copy the model as it is now, and freeze the copy. A PEFT base is shared, and a vision tower left out."""
    shared: dict[int, Any] = {}
    if share_base and isinstance(model, PeftModel):
        changing = {id(tensor) for tensor in changing_tensors(model).values()}
        shared = {id(parameter): parameter for parameter in model.parameters() if id(parameter) not in changing}
    towers = [part for part in adapter_for(model).unused_parts() if isinstance(part, PreTrainedModel)]
    snapshot = duplicate(model, shared | dict.fromkeys(map(id, towers)))
    base_of(snapshot).lacks_towers = bool(towers)
    if adapter is not None:
        snapshot.set_adapter(adapter)
    return snapshot.requires_grad_(False).eval()


def critic_beside(policy: Model) -> Model:
    """Build a critic that shares the weights of the policy's backbone, but has its own modules and a zeroed head."""
    backbone, head = adapter_for(policy).standalone_backbone(), adapter_for(policy).lm_head
    clone = duplicate(backbone, {id(weight): weight for weight in backbone.parameters()})
    weight = torch.zeros(1, head.in_features, dtype=backbone.dtype, device=backbone.device)
    if (critic := empty_classifier(backbone)) is None:
        critic = BackboneCritic(clone, weight)
    else:
        clone.config.num_labels = 1
        critic.config, critic.score.weight = clone.config, nn.Parameter(weight)
        setattr(critic, critic.base_model_prefix, clone)
    # PEFT reads these attributes to choose layer classes.
    for flag in ("is_quantized", "is_loaded_in_4bit", "quantization_method"):
        if hasattr(policy, flag):
            setattr(critic, flag, getattr(policy, flag))
    return critic.eval()


def merged_copy(model: Model, *, keep: bool = True, in_fp32: bool = False) -> Model:
    """Return an unsharded copy of the model on the CPU, with any adapter merged in. See `whole_copy` for `keep`.

    `in_fp32` is for exports, since an adapter's small changes round away in a 16-bit base.
    """
    if (merged := whole_copy(model, keep=keep)) is None:
        return None
    if in_fp32:
        merged.float()
    return (merged.merge_and_unload() if isinstance(merged, PeftModel) else merged).requires_grad_(True).eval()


def whole_copy(model: Model, *, keep: bool = True) -> Model:
    """Build the model anew on the CPU, with its weights gathered and dequantized.

    Every process must call this. Those that pass `keep=False` take part in the gathering, but get None.
    """
    state = whole_state(model.state_dict(keep_vars=True), keep=keep, clone=True)
    if not keep:
        return None
    # Merging an adapter writes in place, so untie the adapted layers from any others first.
    uses = Counter(map(id, state.values()))
    state |= {name: tensor.clone() for name, tensor in state.items() if ".base_layer." in name and uses[id(tensor)] > 1}
    base = base_of(model)
    config = copy.deepcopy(base.config)
    if is_quantized(model):
        vars(config).pop("quantization_config", None)
        dtype = adapter_for(base).backbone.get_input_embeddings().weight.dtype
        for name, module in model.named_modules():
            if type(module).__module__.startswith("bitsandbytes.") and f"{name}.weight" in state:
                state[f"{name}.weight"] = dequantize_module_weight(module).to("cpu", dtype)
    if has_score_head(base):
        critic_metadata(base).write_to(config)
    clone = empty_like(base, config)
    with without_zero3(), init_empty_weights(include_buffers=False):
        if isinstance(model, PeftModel):
            adapter = copy.deepcopy(model.active_peft_config)
            adapter.init_lora_weights = True  # other initialisers read weights, which are not there yet
            clone = get_peft_model(clone, adapter, model.active_adapter, low_cpu_mem_usage=True)
    assign(clone, state)
    return clone
