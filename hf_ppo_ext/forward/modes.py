"""The mode that models are in during every PPO pass. A model gets its own mode back afterwards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from ..modeling.adapter import adapter_for
from ..modeling.longrope import longrope_switch, rotate_by_sequence
from ..modeling.parts import Model
from ..utils.overrides import overriding
from .attention import PACKED, packed_config
from .cpu import fused_gelu, keep_4bit_layers_trainable


@contextmanager
def ppo_mode(model: Model) -> Iterator[None]:
    """Put the model in eval mode, which silences all dropout, but keep activation checkpointing at work.

    Within the block the model also accepts the inputs of a `PackedBatch`.
    """
    keep_4bit_layers_trainable(model)
    with overriding() as override, _without_cudnn_attention():
        module: Any
        for module in model.modules():
            checkpointed = isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing
            checkpointed = checkpointed and torch.is_grad_enabled()
            if module.training != checkpointed:
                override(module, "training", checkpointed)
            if checkpointed:
                checkpoint = partial(_checkpoint_in_eval_mode, module, module._gradient_checkpointing_func)
                override(module, "_gradient_checkpointing_func", checkpoint)
            if type(module) is NewGELUActivation and "forward" not in vars(module):
                override(module, "forward", fused_gelu)
            is_longrope = getattr(module, "rope_type", None) == "longrope" and "forward" not in vars(module)
            if is_longrope and (switch := longrope_switch(module.config)):
                override(module, "forward", partial(rotate_by_sequence, module.forward, switch))
            if isinstance(module, PreTrainedModel):
                # Turn off a mixture of experts' own balancing loss, which crashes with a cache or a packed row.
                if vars(module.config).get("output_router_logits"):
                    override(module.config, "output_router_logits", False)
                for layer in adapter_for(module).packable_attention_layers():
                    if layer.config._attn_implementation != PACKED:
                        override(layer, "config", packed_config(layer.config))
        yield


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """Turn off SDPA's cuDNN kernel, which torch prefers on an H100.

    cuDNN builds a new plan for each input shape, and the shapes of our batches seldom repeat.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _checkpoint_in_eval_mode(layer: nn.Module, checkpoint: Callable, forward: Callable, *inputs: Any) -> Any:
    """Checkpoint a layer, with `training` off while it runs.

    transformers checkpoints a layer only if `training` is on, but in some families that also turns on dropout.
    """

    def forward_in_eval_mode(*inputs: Any) -> Any:
        layer.training = False
        try:
            return forward(*inputs)
        finally:
            layer.training = True

    return checkpoint(forward_in_eval_mode, *inputs)
