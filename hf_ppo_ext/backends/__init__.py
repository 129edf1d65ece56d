"""The back ends: the code that differs between one process, DDP, FSDP2 and DeepSpeed."""

import os

from accelerate import Accelerator
from accelerate.utils import DistributedType

from ..config import PPOConfig
from ..modeling.parts import Model, is_quantized
from .deepspeed import DeepSpeed
from .fsdp2 import FSDP2
from .replicated import Backend


def _asks_for_fsdp(args: PPOConfig) -> bool:
    return bool(args.fsdp) or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def will_shard_weights(args: PPOConfig) -> bool:
    return _asks_for_fsdp(args) or getattr(args.deepspeed_plugin, "zero_stage", 0) == 3


def will_keep_master_weights(args: PPOConfig) -> bool:
    """Tell whether the back end will hold fp32 copies of half-precision weights, and train those."""
    return args.deepspeed_plugin is not None and bool(args.bf16 or args.fp16)


def refuse_users_optimizer(args: PPOConfig) -> None:
    if args.deepspeed_plugin is not None:
        raise ValueError("DeepSpeed builds the optimizer itself. Remove `optimizers`, and set `optim`.")


def is_replicated(accelerator: Accelerator) -> bool:
    """Tell whether every process holds whole weights and a whole optimizer, as in one process or under DDP."""
    return accelerator.distributed_type not in ("DEEPSPEED", "FSDP", "MEGATRON_LM")


def choose_backend(accelerator: Accelerator, args: PPOConfig, models: list[Model]) -> Backend:
    """Return the back end that accelerate was launched with, or refuse a set-up that would train wrongly."""
    parallelism = accelerator.parallelism_config
    has_tensor_parallel_model = any((getattr(model, "tp_size", None) or 1) > 1 for model in models)
    if has_tensor_parallel_model or (parallelism is not None and parallelism.non_data_parallel_size > 1):
        raise ValueError("Tensor, context and sequence parallelism are not supported. Use FSDP2 or ZeRO-3.")
    if any(getattr(model, "is_distributed_loading_by_transformers", False) for model in models):
        raise ValueError("Models sharded at load time are not supported. Load them plainly, and use FSDP2 or ZeRO-3.")
    kind = accelerator.distributed_type
    if kind in (DistributedType.XLA, DistributedType.MEGATRON_LM):
        raise ValueError(f"{kind.value} is not supported. Use DDP, FSDP2 or DeepSpeed.")
    if _asks_for_fsdp(args) and kind != DistributedType.FSDP:
        raise ValueError("FSDP is set, but accelerate does not shard on this device or with one process. Remove it.")
    if args.deepspeed_plugin is not None and kind != DistributedType.DEEPSPEED:
        raise ValueError("DeepSpeed is set but not active. Start the script with `accelerate launch` or `torchrun`.")
    if args.fsdp_gather_for_generation and kind != DistributedType.FSDP:
        raise ValueError("fsdp_gather_for_generation acts only under FSDP2. Remove it.")
    backend = {DistributedType.FSDP: FSDP2, DistributedType.DEEPSPEED: DeepSpeed}.get(kind, Backend)(accelerator, args)
    if backend.sharded and any(map(is_quantized, models)):
        raise ValueError("Quantized models cannot be sharded. Use DDP or ZeRO-2, or load them unquantized.")
    return backend
