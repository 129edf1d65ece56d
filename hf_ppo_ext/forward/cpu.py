"""What passes need on a CPU, mostly for speed and memory. docs/benchmarks.md has the gain of each optimisation."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from ..distributed.tensors import is_partitioned
from ..modeling.parts import Model
from ..utils.overrides import overriding

# Reading a model's weights from memory takes as long as computing about 80 tokens, so small micro-batches are wasteful.
# They are filled up to this many tokens, beyond which the time for reading is negligible.
MAX_FILLED_TOKENS = 1024
# For `blocked_products`: the smallest layer and the largest batch that it splits, and the outputs in a block
MIN_BLOCKED_WEIGHTS, MAX_BLOCKED_ROWS, BLOCK_WIDTH = 2**16, 256, 192
# With so few rows a matmul is bound by memory bandwidth, and narrow blocks of a Linear's weight are fastest.
STREAMING_ROWS, STREAMING_WIDTH = 16, 16
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # the parameters of glibc's `mallopt`
KEEP_MEMORY_OPTIONS = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1}
# The values that glibc's dynamic thresholds reach in a program that allocates large blocks
DEFAULT_OPTIONS = {M_MMAP_MAX: 65_536, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}
_open_blocks: list[torch.device] = []  # one entry for each `freed_memory_kept` block that has not ended


def keep_freed_memory(device: torch.device, keep: bool) -> None:
    """Make glibc reuse large freed blocks, as an accelerator's allocator does, which saves a page fault per 4 KiB.

    This affects the whole process, so it leaves alone an allocator that the user has tuned.
    """
    tuned = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM", "GLIBC_TUNABLES")) for name in os.environ)
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or tuned:
        return
    libc = ctypes.CDLL(None)
    for parameter, value in (KEEP_MEMORY_OPTIONS if keep else DEFAULT_OPTIONS).items():
        libc.mallopt(parameter, value)
    if not keep:
        libc.malloc_trim(0)


@contextmanager
def freed_memory_kept(device: torch.device) -> Iterator[None]:
    """Apply `keep_freed_memory` until the outermost such block ends."""
    _open_blocks.append(device)
    try:
        keep_freed_memory(device, True)
        yield
    finally:
        keep_freed_memory(_open_blocks.pop(), bool(_open_blocks))


def fused_gelu(hidden: Tensor) -> Tensor:
    """Compute GPT-2's GELU in one kernel. transformers' version saves several more tensors for the backward pass."""
    return functional.gelu(hidden, approximate="tanh")


def keep_4bit_layers_trainable(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking the model's 4-bit weights for inference, and undo any repacking.

    On a CPU with AVX512-BF16, it repacks a layer at its first pass in eval mode without gradients. From then on the
    layer passes no gradient back, so adapters below it would train wrongly. This change to the model is permanent.
    """
    for layer in model.modules():
        if "support_avx512bf16_for_cpu" in vars(layer):
            vars(layer)["support_avx512bf16_for_cpu"] = False
            if getattr(getattr(layer.weight, "quant_state", None), "packing_format_for_cpu", False):
                layer.state_dict()  # bitsandbytes restores the usual layout to save a layer


def tokens_to_fill(batch_size: int, longest: int) -> int:
    """Return the token budget of a packed micro-batch: as many tokens as the padded batch would have."""
    return min(batch_size * longest, MAX_FILLED_TOKENS)


@contextmanager
def blocked_products(policy: Model) -> Iterator[None]:
    """While sampling, split each large linear layer into blocks of outputs.

    MKL parallelises a matmul with few rows poorly. With blocks, each thread reads only its own weights.
    """
    with overriding() as override:
        if torch.backends.mkl.is_available() and not torch.is_autocast_enabled("cpu"):
            for layer in policy.modules():
                if type(layer) in (nn.Linear, Conv1D) and "forward" not in vars(layer) and _is_blockable(layer.weight):
                    override(layer, "forward", partial(_blocked_forward, layer))
        yield


def _is_blockable(weight: Tensor) -> bool:
    is_whole = type(weight) is nn.Parameter and not is_partitioned(weight)
    return is_whole and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= MIN_BLOCKED_WEIGHTS


def _blocked_forward(layer: Any, inputs: Tensor) -> Tensor:
    """Compute a linear layer as a batched product, with one block of output columns in each item of the batch."""
    matrix = layer.weight.T if type(layer) is nn.Linear else layer.weight
    (depth, columns), (row_step, column_step) = matrix.shape, matrix.stride()
    rows, threads = inputs.numel() // depth, torch.get_num_threads()
    target_width = STREAMING_WIDTH if row_step == 1 and rows <= STREAMING_ROWS else BLOCK_WIDTH
    blocks = columns // (threads * target_width) * threads
    if not blocks or not 0 < rows <= min(depth, MAX_BLOCKED_ROWS):
        return type(layer).forward(layer, inputs)
    width, outputs = columns // blocks, inputs.new_empty(*inputs.shape[:-1], columns)
    parts = matrix.as_strided((blocks, depth, width), (width * column_step, row_step, column_step))
    products = torch.bmm(inputs.reshape(rows, depth).expand(blocks, rows, depth), parts)
    outputs.as_strided((blocks, rows, width), (width, columns, 1)).copy_(products)
    outputs[..., blocks * width :] = inputs @ matrix[:, blocks * width :]
    return outputs if layer.bias is None else outputs.add_(layer.bias)
