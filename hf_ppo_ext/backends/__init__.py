"""What differs between one process, DDP, FSDP2 and DeepSpeed."""

from accelerate import Accelerator
from accelerate.utils import DistributedType

from ..config import PPOConfig
from ..modeling.parts import Model, is_quantized
from .deepspeed import DeepSpeed
from .fsdp2 import FSDP2
from .replicated import Backend


def choose_backend(accelerator: Accelerator, args: PPOConfig, models: list[Model]) -> Backend:
    """Return the back end that accelerate was launched with, or refuse a set-up that would train wrongly."""
    parallelism = accelerator.parallelism_config
    if any((getattr(model, "tp_size", None) or 1) > 1 for model in models) or (
        parallelism is not None and parallelism.non_data_parallel_size > 1
    ):
        raise ValueError("Tensor, context and sequence parallelism are not supported. Use FSDP2 or ZeRO-3.")
    if any(getattr(model, "is_distributed_loading_by_transformers", False) for model in models):
        raise ValueError("Models sharded at load time are not supported. Load them plainly, and use FSDP2 or ZeRO-3.")
    kind = accelerator.distributed_type
    if kind in (DistributedType.XLA, DistributedType.MEGATRON_LM):
        raise ValueError(f"{kind.value} is not supported. Use DDP, FSDP2 or DeepSpeed.")
    if args._asks_for_fsdp and kind != DistributedType.FSDP:
        raise ValueError("FSDP is set, but accelerate does not shard on this device or with one process. Remove it.")
    if args.deepspeed_plugin is not None and kind != DistributedType.DEEPSPEED:
        raise ValueError("DeepSpeed is set but not active. Start the script with `accelerate launch` or `torchrun`.")
    if args.fsdp_gather_for_generation and kind != DistributedType.FSDP:
        raise ValueError("fsdp_gather_for_generation acts only under FSDP2. Remove it.")
    backend = {DistributedType.FSDP: FSDP2, DistributedType.DEEPSPEED: DeepSpeed}.get(kind, Backend)(accelerator, args)
    if backend.sharded and any(map(is_quantized, models)):
        raise ValueError("Quantized models cannot be sharded. Use DDP or ZeRO-2, or load them unquantized.")
    return backend
