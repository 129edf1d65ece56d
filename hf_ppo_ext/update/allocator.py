"""Training on a CPU frees and takes the same large blocks on every step.

glibc hands each back to the kernel, and the next use then pays a page fault for every 4 KiB. Accelerators have a
caching allocator for this reason, and these two settings make glibc act as one.
"""

import ctypes
import os
import platform

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
KEEPING = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1}
# What glibc's own sliding thresholds reach in a program that uses large blocks
USUAL = {M_MMAP_MAX: 65_536, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}


def keep_freed_memory(device: torch.device, keep: bool) -> None:
    """Affects the whole process, so it leaves alone an allocator that the user has tuned."""
    tuned = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM", "GLIBC_TUNABLES")) for name in os.environ)
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or tuned:
        return
    libc = ctypes.CDLL(None)
    for parameter, value in (KEEPING if keep else USUAL).items():
        libc.mallopt(parameter, value)
    if not keep:
        libc.malloc_trim(0)
