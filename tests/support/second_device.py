"""A second device, `sim:0`, on a machine that has only a CPU. Pure Python, on torch's PrivateUse1 backend.

    pytest -p tests.support.second_device     # before hf_ppo_ext and any Accelerator; it lasts for the process
    PPOConfig(..., use_cpu=False)             # Trainer and accelerate now pick sim:0
    with second_device.counting() as seen:    # seen.launches, .syncs, .uploads, .written, .peak
        trainer.train()

Its tensors are plain `torch.Tensor`s whose storage is host memory, and the CPU's kernels do the work. It keeps CUDA's
rules: mixing devices raises (but for 0-dim CPU tensors, CPU indices and copies), so do `.numpy()` and a CPU generator,
and autocast follows CUDA's lists, read from torch's own header, with the cache for trainable weights.

It does not model: speed, CUDA's kernels and their rounding, streams, NCCL, several devices, `device.type == "cuda"`.
A "launch" is one backend operator that is no view or allocation. CUDA may need several kernels for one.
"""

import os
import re
import sys
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import backend_registration

aten = torch.ops.aten
_CPU = DispatchKeySet(DispatchKey.CPU)


class _Module(backend_registration._DummyBackendModule):
    """What `torch.sim` offers. Random numbers come from the CPU's generator."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def is_bf16_supported(self, *_, **__):
        return True

    def get_rng_state(self, *_):
        return torch.get_rng_state()

    def set_rng_state(self, state, *_):
        torch.set_rng_state(state)

    def set_device(self, *_):
        pass

    def synchronize(self, *_):
        pass

    def empty_cache(self):
        pass

    @contextmanager
    def device(self, *_):
        yield


backend_registration._setup_privateuseone_for_python_backend("sim", _Module())
torch.autograd.set_multithreading_enabled(False)  # so that counts in a backward pass have a Python caller
torch.accelerator.empty_cache = lambda: None  # it wants an allocator written in C++
DEVICE = torch.device("sim", 0)
os.environ["ACCELERATE_TORCH_DEVICE"] = "sim:0"

# Counting


@dataclass
class Counts:
    launches: Counter = field(default_factory=Counter)  # by operator
    written: Counter = field(default_factory=Counter)  # bytes of results, by operator
    syncs: Counter = field(default_factory=Counter)  # the host waits for a result, by (operator, file:line)
    uploads: Counter = field(default_factory=Counter)  # blocking copies to the device, which drain the stream too
    peak: int = 0  # bytes alive on the device


_open: list[Counts] = []
live_bytes = 0


@contextmanager
def counting():
    _open.append(counts := Counts(peak=live_bytes))
    try:
        yield counts
    finally:
        _open[:] = [other for other in _open if other is not counts]


def _note(kind, what):
    if _open:
        frame = sys._getframe()
        while frame.f_back and (
            frame.f_code.co_filename == __file__ or re.search(r"/torch/(?!optim|amp)", frame.f_code.co_filename)
        ):
            frame = frame.f_back
        place = "/".join(Path(frame.f_code.co_filename).parts[-2:])
        for counts in _open:
            getattr(counts, kind)[what, f"{place}:{frame.f_lineno}"] += 1


def _resize_live(change):
    global live_bytes
    live_bytes += change
    for counts in _open:
        counts.peak = max(counts.peak, live_bytes)


# One piece of memory, seen from either side


def _point(tensor, storage, like):
    aten.set_.source_Storage_storage_offset.redispatch(
        _CPU, tensor, storage, like.storage_offset(), like.shape, like.stride()
    )
    return tensor


def _storage_of(host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.host = memory
    _resize_live(memory.nbytes())
    weakref.finalize(storage, _resize_live, -memory.nbytes()).atexit = False
    return storage


def _on_device(host):
    return _point(torch._C._acc.create_empty_tensor((0,), host.dtype), _storage_of(host), host)


def _on_host(tensor):
    return _point(torch.empty(0, dtype=tensor.dtype, device="cpu"), tensor.untyped_storage().host, tensor)


def _is_ours(value):
    return isinstance(value, Tensor) and value.device.type == "sim"


def _mapped(function, value):
    return type(value)(_mapped(function, part) for part in value) if type(value) in (list, tuple) else function(value)


# `deepcopy` and `torch.load` would ask the missing C++ allocator for a storage, and crash.
def _storage_from(memory):
    return _storage_of(torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory.clone()))


_clone = torch.UntypedStorage.clone
torch.UntypedStorage.clone = lambda self: _storage_from(self.host) if self.device.type == "sim" else _clone(self)
torch.serialization.register_package(
    1, lambda _: None, lambda storage, place: _storage_from(storage) if place.startswith("sim") else None
)

# Kernels

METADATA_ONLY = {
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "set_",
    "is_set_to",
}
ALLOCATIONS = {"empty", "empty_strided", "resize_"}
READS_BACK = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "equal",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "bincount",
    "repeat_interleave",
}
TAKES_CPU_INDICES = {"index", "_index_put_impl_"}


def _kernel(op, *args, **kwargs):
    name = op._opname
    if name in METADATA_ONLY:
        return op.redispatch(_CPU, *args, **kwargs)
    if name == "histc" and not args[0].is_floating_point():  # CUDA's takes integers, and MoE layers rely on it
        return _kernel(op, args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    pairs = []

    def lower(value):
        if _is_ours(value):
            pairs.append((value, _on_host(value)))
            return pairs[-1][1]
        if isinstance(value, Tensor) and value.ndim:
            if name in TAKES_CPU_INDICES and _is_ours(args[0]) and any(value is index for index in args[1]):
                _note("uploads", name)
            else:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {op} got sim:0 and {value.device}"
                )
        if isinstance(value, torch.Generator) and value.device.type == "cpu":
            raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def lift(value):
        if not isinstance(value, Tensor):
            return value
        tensor = next((tensor for tensor, host in pairs if host is value), None)
        return _on_device(value) if tensor is None else tensor

    with torch._C._AutoDispatchBelowADInplaceOrView():
        result = op(*_mapped(lower, args), **{key: _mapped(lower, value) for key, value in kwargs.items()})
        for tensor, host in pairs:  # `out=` and `resize_`
            if tensor.untyped_storage().nbytes() != host.untyped_storage().nbytes():
                _point(tensor, _storage_of(host), host)
            elif tensor.shape != host.shape:
                _point(tensor, tensor.untyped_storage(), host)
        result = _mapped(lift, result)

    masks = name in TAKES_CPU_INDICES and any(_is_ours(i) and i.dtype == torch.bool for i in args[1])
    is_fill = name == "_index_put_impl_" and len(args[1]) == 1 and args[2].numel() == 1 and args[2].is_cpu
    if name in READS_BACK or (masks and not is_fill):
        _note("syncs", name)
    if name not in ALLOCATIONS and name != "_local_scalar_dense":
        _launched(name, result[0] if isinstance(result, tuple | list) and result else result)
    return result


def _launched(name, result):
    for counts in _open:
        counts.launches[name] += 1
        counts.written[name] += result.nbytes if isinstance(result, Tensor) and "put" not in name else 0


def _copy(source, target, non_blocking=False):
    if not _is_ours(target) and source.numel():
        _note("syncs", "to_cpu")
    elif not _is_ours(source) and source.numel() and not non_blocking:
        _note("uploads", "to_device")
    else:
        _launched("copy" if source.dtype == target.dtype else "cast", target)
    with torch._C._AutoDispatchBelowADInplaceOrView():
        (_on_host(target) if _is_ours(target) else target).copy_(_on_host(source) if _is_ours(source) else source)
    return target


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """One fused operator, as on CUDA, where the stock choice for this backend would be the unfused arithmetic."""
    if dropout_p:
        return aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    for counts in _open:  # CUDA's flash kernel takes no mask
        counts.written["attention calls " + ("without a mask" if attn_mask is None else "with a mask")] += 1
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    return aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale
    )[0]


def _overload(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


_library, _everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
for _name in torch._C._dispatch_get_all_op_names():
    if _name.startswith("aten::") and _has_kernel(_name, "CPU") and not _has_kernel(_name, "CompositeImplicitAutograd"):
        _library.impl(_name[6:], partial(_kernel, _overload(_name[6:])), "PrivateUse1")
_library.impl("_copy_from", _copy, "PrivateUse1")
for _key in ("PrivateUse1", "AutogradPrivateUse1"):
    _library.impl("scaled_dot_product_attention", _attention, _key)

# Autocast, by CUDA's lists

_cast_weights = {}
_clear_cache = torch.clear_autocast_cache
torch.clear_autocast_cache = lambda: (_cast_weights.clear(), _clear_cache())[1]


def _autocast(policy, op, *args, **kwargs):
    def is_eligible(value):
        return _is_ours(value) and value.is_floating_point() and value.dtype != torch.float64

    def cast(value):
        if not is_eligible(value) or value.dtype == dtype:
            return value
        if (
            dtype == low
            and value.dtype == torch.float32
            and value.requires_grad
            and value.is_leaf
            and not value._is_view()
        ):
            if id(value) not in _cast_weights:  # `cached_cast`: frozen weights are cast anew on every call
                _cast_weights[id(value)] = value, value.to(dtype)
            return _cast_weights[id(value)][1]
        return value.to(dtype)

    low = torch.get_autocast_dtype("sim")
    widest = torch.float32 if any(is_eligible(value) and value.dtype == torch.float32 for value in args) else low
    dtype = {"LOWER_PRECISION_FP": low, "PROMOTE": widest}.get(policy, torch.float32)
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
        return op(*_mapped(cast, args), **kwargs)


_header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
for _policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
    _block = _header.split(f"#define AT_FORALL_{_policy}(_)")[1].split("\n\n")[0]
    for _name in re.findall(r"\s_\(([\w, ]+)\)", _block):
        _name = _name.replace(", ", ".")
        if _name.partition(".")[2] in ("", *getattr(aten, _name.partition(".")[0]).overloads()):
            _library.impl(_name, partial(_autocast, _policy, _overload(_name)), "AutocastPrivateUse1")
_everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


def _tell_transformers():
    """It knows bf16 devices by name. With this, `bf16` is also on by default, as it is on a GPU."""
    import transformers.training_args
    import transformers.utils

    for module in (transformers.utils, transformers.training_args):
        module.is_torch_bf16_gpu_available = lambda: True


_tell_transformers()
