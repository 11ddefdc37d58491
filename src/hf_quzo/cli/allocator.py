"""Makes glibc give large blocks back to the system when they are freed.

Left alone, it raises its threshold for that up to 32 MiB as tensors are freed, and the heap that then holds them
fragments, so that a run's peak is far above the memory in use.
"""

import ctypes
import os
import platform

MMAP_THRESHOLD = 128 * 1024
_M_MMAP_THRESHOLD = -3  # from malloc.h


def return_freed_memory() -> None:
    """Does nothing with another C library, or if the user has chosen a threshold."""
    is_chosen = "MALLOC_MMAP_THRESHOLD_" in os.environ or "mmap_threshold" in os.environ.get("GLIBC_TUNABLES", "")
    if not is_chosen and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, MMAP_THRESHOLD)
