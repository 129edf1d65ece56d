"""Tricks for speed and memory that were tuned on a CPU. docs/performance.md says what each is worth."""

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

# Reading the weights costs a pass as much as about 80 tokens do. Beyond this, that is too little to matter.
MAX_FILLED_TOKENS = 1024
MIN_BLOCKED_WEIGHTS, MAX_BLOCKED_ROWS, BLOCK_WIDTH = 2**16, 256, 192
# For so few rows the product only streams the weights, and narrow blocks of a Linear's do that best.
STREAMING_ROWS, STREAMING_WIDTH = 16, 16
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
KEEPING = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1}
# What glibc's own sliding thresholds reach in a program that uses large blocks
USUAL = {M_MMAP_MAX: 65_536, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}
_keepers: list[torch.device] = []


def keep_freed_memory(device: torch.device, keep: bool) -> None:
    """Make glibc reuse large freed blocks, as an accelerator's allocator does, which saves a page fault per 4 KiB.

    This affects the whole process, so it leaves alone an allocator that the user has tuned.
    """
    tuned = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM", "GLIBC_TUNABLES")) for name in os.environ)
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or tuned:
        return
    libc = ctypes.CDLL(None)
    for parameter, value in (KEEPING if keep else USUAL).items():
        libc.mallopt(parameter, value)
    if not keep:
        libc.malloc_trim(0)


@contextmanager
def freed_memory_kept(device: torch.device) -> Iterator[None]:
    """Apply `keep_freed_memory` until the outermost such block ends."""
    _keepers.append(device)
    try:
        keep_freed_memory(device, True)
        yield
    finally:
        keep_freed_memory(_keepers.pop(), bool(_keepers))


def fused_gelu(hidden: Tensor) -> Tensor:
    """Compute GPT-2's GELU in one kernel. Its own formula keeps several more tensors for the backward pass."""
    return functional.gelu(hidden, approximate="tanh")


def tokens_to_fill(batch_size: int, longest: int) -> int:
    """Return how many tokens a packed micro-batch may be filled to: as many as it would hold with padding."""
    return min(batch_size * longest, MAX_FILLED_TOKENS)


@contextmanager
def blocked_products(policy: Model) -> Iterator[None]:
    """While sampling, split each large linear layer into blocks of outputs.

    MKL shares a product over few rows poorly between threads. With blocks, each thread reads only its own weights.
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
    matrix = layer.weight.T if type(layer) is nn.Linear else layer.weight
    (depth, columns), (row_step, column_step) = matrix.shape, matrix.stride()
    rows, threads = inputs.numel() // depth, torch.get_num_threads()
    aim = STREAMING_WIDTH if row_step == 1 and rows <= STREAMING_ROWS else BLOCK_WIDTH
    blocks = columns // (threads * aim) * threads
    if not blocks or not 0 < rows <= min(depth, MAX_BLOCKED_ROWS):
        return type(layer).forward(layer, inputs)
    width, outputs = columns // blocks, inputs.new_empty(*inputs.shape[:-1], columns)
    parts = matrix.as_strided((blocks, depth, width), (width * column_step, row_step, column_step))
    products = torch.bmm(inputs.reshape(rows, depth).expand(blocks, rows, depth), parts)
    outputs.as_strided((blocks, rows, width), (width, columns, 1)).copy_(products)
    outputs[..., blocks * width :] = inputs @ matrix[:, blocks * width :]
    return outputs if layer.bias is None else outputs.add_(layer.bias)
