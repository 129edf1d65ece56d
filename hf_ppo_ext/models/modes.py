"""The mode that every PPO pass runs in. It lasts for the pass only, so users' models stay as they came."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from . import blocked_linear
from .architectures import Model, base_of, is_compiled

Override = Callable[[nn.Module, str, Any], None]


@contextmanager
def _overriding() -> Iterator[Override]:
    """Set attributes of modules until the block ends."""
    with ExitStack() as undo:

        def override(module: nn.Module, name: str, value: Any) -> None:
            attributes = vars(module)
            if name in attributes:
                undo.callback(attributes.__setitem__, name, attributes[name])
            else:
                undo.callback(attributes.pop, name)
            attributes[name] = value

        yield override


@contextmanager
def ppo_mode(model: Model) -> Iterator[None]:
    """Eval mode, which silences every kind of dropout, but with activation checkpointing still at work."""
    with _overriding() as override:
        for module in model.modules():
            checkpointed = isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing
            checkpointed = checkpointed and torch.is_grad_enabled()
            if module.training != checkpointed:
                override(module, "training", checkpointed)
            if checkpointed:
                checkpoint = partial(_checkpoint_in_eval_mode, module, module._gradient_checkpointing_func)
                override(module, "_gradient_checkpointing_func", checkpoint)
            if type(module) is NewGELUActivation and "forward" not in vars(module):
                override(module, "forward", _fused_gelu)
            if isinstance(module, GradientCheckpointingLayer) and not is_compiled(module):
                _use_blocked_products(module, override)
            if isinstance(module, PreTrainedModel):  # packed rows come without a mask on purpose
                override(module, "warn_if_padding_and_no_attention_mask", _say_nothing)
        yield


@contextmanager
def decoding_mode(policy: Model) -> Iterator[None]:
    """Sampling calls the whole head, which other passes read tile by tile."""
    with _overriding() as override:
        _use_blocked_products(base_of(policy).get_output_embeddings(), override)
        yield


def _use_blocked_products(parent: nn.Module, override: Override) -> None:
    for layer in filter(blocked_linear.suits, parent.modules()):
        override(layer, "forward", partial(blocked_linear.forward, layer))


def _say_nothing(*inputs: Any) -> None:
    pass


def _fused_gelu(hidden: Tensor) -> Tensor:
    return functional.gelu(hidden, approximate="tanh")


def _checkpoint_in_eval_mode(layer: nn.Module, checkpoint: Callable, forward: Callable, *inputs: Any) -> Any:
    """A layer checkpoints only while `training`, but some also read that flag for their dropout."""

    def forward_in_eval_mode(*inputs: Any) -> Any:
        layer.training = False
        try:
            return forward(*inputs)
        finally:
            layer.training = True

    return checkpoint(forward_in_eval_mode, *inputs)
