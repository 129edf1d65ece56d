"""Set-up that concerns the device: which one a run uses, its kernels, and its sampling engine."""

import logging
from collections.abc import Sequence

from transformers import PreTrainedModel
from transformers.integrations.liger import apply_liger_kernel

from ..backends.replicated import Backend
from ..config import PPOConfig
from ..data.chats import ChatFormat
from ..forward.packing import describe_path
from ..modeling.adapter import adapter_for
from ..modeling.parts import Model, base_of
from ..sampling.builtin import BuiltinEngine
from ..sampling.continuous import ContinuousBatchingEngine
from ..sampling.engine import RolloutEngine
from ..sampling.vllm import ColocatedVLLMEngine, VLLMServerEngine
from ..wrappers.wrapper import PolicyAndValueWrapper

logger = logging.getLogger(__name__)

LIGER_LOSSES = ("cross_entropy", "fused_linear_cross_entropy")


def use_one_device(args: PPOConfig, trained: Sequence[Model | None]) -> None:
    """Keep a process to one device, since PPO's passes cannot be split as DataParallel or a `device_map` would."""
    for model in trained:
        if len(devices := set(getattr(model, "hf_device_map", {}).values())) > 1:
            raise ValueError(
                f"The device_map of {type(base_of(model)).__name__} spans {sorted(map(str, devices))}, and a trained "
                "model must be on one device. Remove device_map, and shard with FSDP2 or ZeRO-3 if it does not fit."
            )
    if args.n_gpu > 1:
        logger.warning("Using one of %d GPUs. To use all, start the script with `accelerate launch`.", args.n_gpu)
        args._n_gpu = 1


def apply_liger(args: PPOConfig, models: Sequence[Model | None]) -> None:
    """Apply Liger's layer kernels to `models`, if asked. Its cross-entropy kernels are left off."""
    settings = args.liger_kernel_config or {}
    if not args.use_liger_kernel:
        return
    if asked := [name for name in LIGER_LOSSES if settings.get(name)]:
        raise ValueError(f"PPO has no cross-entropy loss. Remove {asked[0]} from liger_kernel_config.")
    # Trainer then tries the wrapper, and would report that nothing was applied.
    logging.getLogger(apply_liger_kernel.__module__).addFilter(lambda record: "No liger" not in record.getMessage())
    for model in filter(None, models):
        # The text backbone, since Liger refuses a classifier or a vision wrapper of some families, such as Gemma 3.
        if isinstance(backbone := adapter_for(model).backbone, PreTrainedModel):
            apply_liger_kernel(
                getattr(backbone, "language_model", backbone), settings | dict.fromkeys(LIGER_LOSSES, False)
            )


def apply_checkpointing(args: PPOConfig, networks: PolicyAndValueWrapper) -> None:
    """Turn on activation checkpointing, if asked. Trainer does so only in `train()`, which a user's loop skips."""
    if args.gradient_checkpointing:
        settings = dict(args.gradient_checkpointing_kwargs or {})
        options = {name: settings.pop(name) for name in ("every_n_layers", "offload") if name in settings}
        networks.activation_checkpointing_enable(settings, **options)


def choose_engine(policy: Model, chat_format: ChatFormat, backend: Backend, args: PPOConfig) -> RolloutEngine:
    """Start the sampling engine that `args` asks for, and log how the policy's forward passes will run."""
    builtin = BuiltinEngine(policy, backend, args.local_rollout_sampling_batch_size)
    if not backend.needs_wrapping:
        _ = builtin.uses_generate
    if backend.ranks.index == 0:
        logger.info("The policy runs as %s.", describe_path(policy, backend.compute_dtype(policy), args.device))
    if not args.has_outside_engine:
        return builtin
    if adapter_for(policy).has_encoder:
        raise ValueError("vLLM and continuous batching serve no encoder-decoder. Leave both off.")
    if not args.use_vllm:
        return ContinuousBatchingEngine(policy, backend, args)
    if args.vllm_mode == "server":
        return VLLMServerEngine(policy, chat_format.tokenizer, backend, args)
    return ColocatedVLLMEngine(policy, chat_format.tokenizer, backend, args, chat_format.images.processor)
