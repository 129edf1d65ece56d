"""Reading and writing weights that FSDP2 or ZeRO-3 may have split across processes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn import functional
from transformers.integrations import deepspeed as hf_deepspeed


def is_partitioned(tensor: Tensor) -> bool:
    """Tell whether ZeRO-3 manages the tensor."""
    return hasattr(tensor, "ds_id")


def is_sharded(tensor: Tensor) -> bool:
    """Tell whether FSDP2 or ZeRO-3 has split the tensor across processes."""
    return isinstance(tensor, DTensor) or is_partitioned(tensor)


def whole(tensor: Tensor, *, clone: bool = False) -> Tensor:
    """Return the full tensor on the CPU. If the tensor is sharded, every process must call this."""
    if isinstance(tensor, DTensor):
        return cast(DTensor, tensor.detach().to(tensor.device_mesh.device_type)).full_tensor().to("cpu", copy=True)
    if is_partitioned(tensor):
        import deepspeed

        with deepspeed.zero.GatheredParameters([tensor]):
            return tensor.detach().to("cpu", copy=True)
    if tensor.is_meta:  # with FSDP's cpu_ram_efficient_loading, the first process sends the values later
        return torch.empty_like(tensor, device="cpu")
    # ZeRO-2 keeps weights as views of one buffer, which saving would mistake for tied weights.
    is_view = tensor.untyped_storage().nbytes() != tensor.nbytes
    return tensor.detach().to("cpu", copy=clone or is_view)


def whole_state(tensors: Mapping[str, Tensor], *, keep: bool = True, clone: bool = False) -> dict[str, Tensor]:
    """Gather each tensor in full on the CPU, and keep tied tensors tied.

    With `keep=False`, this process takes part in the gathering but gets an empty dict.
    """
    gathered: dict[int, Tensor] = {}
    for key, tensor in {id(tensor): tensor for tensor in tensors.values()}.items():
        if keep:
            gathered[key] = whole(tensor, clone=clone)
        elif is_sharded(tensor):
            whole(tensor)
    return {name: gathered[id(tensor)] for name, tensor in tensors.items()} if keep else {}


@torch.no_grad()
def overwrite(tensors: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
    """Copy the first process's `state` into `tensors` on every process. The others may pass an empty `state`."""
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor):
            full = state[name].to(tensor.dtype) if state else torch.empty(tensor.shape, dtype=tensor.dtype)
            tensor.to_local().copy_(distribute_tensor(full, tensor.device_mesh, tensor.placements).to_local())
        elif is_partitioned(tensor):
            import deepspeed

            with deepspeed.zero.GatheredParameters([tensor], modifier_rank=0):
                if state:
                    tensor.copy_(state[name])
        else:
            if state:
                tensor.copy_(state[name])
            if torch.distributed.is_initialized():
                torch.distributed.broadcast(tensor.detach(), src=0)


def local_part(tensor: Tensor) -> Tensor:
    """Return a view of this process's shard of an FSDP2 tensor. Any other tensor is returned whole."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def zero3_shard(weight: Any, value: Tensor) -> Tensor:
    """Return this process's part of a whole `value` for the ZeRO-3 `weight`.

    ZeRO-3 flattens a weight, and pads it with zeros until every process has a shard of the same size.
    """
    size, rank = weight.ds_tensor.numel(), torch.distributed.get_rank(weight.ds_process_group)
    shard = value.flatten()[rank * size : (rank + 1) * size]
    return functional.pad(shard, (0, size - len(shard)))


def full_shape(tensor: Tensor) -> torch.Size:
    """Return the shape of the whole tensor. Under ZeRO-3, `shape` is empty while the tensor is not gathered."""
    return getattr(tensor, "ds_shape", tensor.shape)


@contextmanager
def without_zero3() -> Iterator[None]:
    """Keep the models that are built or loaded in this block whole. Under ZeRO-3, transformers would shard them."""
    reference = hf_deepspeed._hf_deepspeed_config_weak_ref
    hf_deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        hf_deepspeed._hf_deepspeed_config_weak_ref = reference
