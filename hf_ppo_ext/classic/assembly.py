"""Setting up the classic trainer: checks of its parts, the accelerator, and the weights to train."""

import logging
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin, ProjectConfiguration
from peft import PeftModel
from torch import nn
from transformers import PreTrainedTokenizerBase

from ..algorithm.kl import MAX_CONTROL_ERROR
from ..backends import is_replicated
from ..distributed.accelerators import isolated_accelerator
from ..forward.cpu import keep_4bit_layers_trainable
from ..modeling.adapter import adapter_for
from ..modeling.parts import has_trainable_weights
from ..modeling.precision import upcast_trainable_weights
from ..wrappers.value_head import PreTrainedModelWrapper
from .config import PPOConfig, derive

logger = logging.getLogger(__name__)


def check_parts(config: Any, model: Any, ref_model: Any, tokenizer: Any, dataset: Any, shared: int | None) -> None:
    for name, part, kind, wanted in (
        ("config", config, PPOConfig, "an hf_ppo_ext.classic.PPOConfig"),
        ("model", model, PreTrainedModelWrapper, "a value-head model, as from AutoModelForCausalLMWithValueHead"),
        ("ref_model", model if ref_model is None else ref_model, nn.Module, "a torch module that returns logits"),
        ("tokenizer", tokenizer, PreTrainedTokenizerBase, "a transformers tokenizer"),
    ):
        if not isinstance(part, kind):
            raise ValueError(f"`{name}` must be {wanted}, but is a {type(part).__module__}.{type(part).__name__}.")
    if isinstance(dataset, str | Mapping):
        raise ValueError("`dataset` must be one dataset of rows, such as load_dataset(name, split='train').")
    if model.is_peft_model and not isinstance(model.pretrained_model, PeftModel):
        raise ValueError("is_peft_model is True, but the model has no adapter to turn off. Use get_peft_model.")
    if (ref_model is model or ref_model is model.pretrained_model) and not model.is_peft_model:
        raise ValueError("ref_model is the policy itself, so the KL would stay 0. Pass None for a frozen copy.")
    if shared is not None and (ref_model is not None or model.is_peft_model):
        warnings.warn("num_shared_layers has no effect beside a ref_model or an adapter. Remove it.", stacklevel=3)
    if ref_model is not None and model.is_peft_model:
        warnings.warn(
            "Under an adapter the reference is the base model, as in TRL, and ref_model is not used. "
            "To stay near a trained adapter, merge it into the base and train a new one.",
            stacklevel=3,
        )


def make_accelerator(config: PPOConfig, model: PreTrainedModelWrapper) -> Accelerator:
    """Build the accelerator, and fill in the fields of `config` that depend on it and on the model."""
    if config.log_with == "tensorboard" and not config.project_kwargs.keys() & {"logging_dir", "project_dir"}:
        raise ValueError("TensorBoard needs a folder. Set project_kwargs={'logging_dir': ...}.")
    # By default accelerate stops accumulating gradients in a dataloader's last batch. Here one batch is a whole PPO
    # step with many minibatches, so that default must be off.
    accumulation = GradientAccumulationPlugin(config.gradient_accumulation_steps, sync_with_dataloader=False)
    build = partial(
        Accelerator,
        log_with=config.log_with,
        gradient_accumulation_plugin=accumulation,
        project_config=ProjectConfiguration(**config.project_kwargs),
        **config.accelerator_kwargs,
    )
    accelerator = isolated_accelerator(build, config.accelerator_kwargs.get("mixed_precision"))
    if not is_replicated(accelerator):
        raise ValueError("The classic trainer does not shard. Launch it with DDP, or use hf_ppo_ext.PPOTrainer.")
    processes = accelerator.num_processes
    if config.adap_kl_ctrl and config.batch_size * processes * MAX_CONTROL_ERROR >= config.horizon:
        raise ValueError("horizon counts episodes, and one step could take the KL coefficient below 0. Raise it.")
    derive(
        config,
        world_size=processes,
        global_batch_size=config.batch_size * processes,
        global_backward_batch_size=config.mini_batch_size * config.gradient_accumulation_steps * processes,
        is_encoder_decoder=adapter_for(model.pretrained_model).has_encoder,
        is_peft_model=model.is_peft_model,
    )
    return accelerator


def make_trainable(model: PreTrainedModelWrapper, config: PPOConfig) -> None:
    """Prepare the model for training: freeze what must not change, upcast the rest, and turn on checkpointing."""
    policy = model.pretrained_model
    adapter_for(policy).freeze_what_must_not_move()
    keep_4bit_layers_trainable(policy)
    if not has_trainable_weights(policy):
        warnings.warn("The policy is frozen, so only the value head trains. Try is_trainable=True.", stacklevel=3)
    if count := upcast_trainable_weights(policy) + upcast_trainable_weights(model.v_head):
        logger.warning("Upcast %d trainable weights to fp32, since half precision rounds small steps away.", count)
    if config.gradient_checkpointing:
        # Newer versions of transformers have renamed this method.
        enable = getattr(policy, "activation_checkpointing_enable", policy.gradient_checkpointing_enable)
        enable({"use_reentrant": False})
