"""Makes glibc give freed memory back to the system.

Left alone, it raises its threshold for that up to 32 MiB as tensors are freed, and the heap that then holds them
fragments, so that a run's peak is far above the memory in use. A block that was given back has to be faulted in again,
which at a threshold of 128 KiB nearly doubles the time of a step. So only blocks that can have huge pages go back
at once. The gaps that smaller ones leave in the heap go back every few seconds.
"""

import ctypes
import os
import platform
import threading
import time

_HUGE_PAGE = 2 * 2**20
_SPARE_HEAP = 32 * 2**20  # free at the top of the heap, where smaller blocks come and go
_SECONDS_BETWEEN_TRIMS = 2
# From malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def return_freed_memory() -> None:
    """Call it before torch is imported. It does nothing with another C library, or if the user has set a threshold."""
    chosen = {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"} & os.environ.keys()
    if chosen or "_threshold" in os.environ.get("GLIBC_TUNABLES", "") or platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _HUGE_PAGE)
    libc.mallopt(_M_TRIM_THRESHOLD, _SPARE_HEAP)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages
    # transformers' loading threads have heaps of their own, so a model would not reuse the room that another left.
    os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
    threading.Thread(target=_keep_trimming, args=(libc,), daemon=True).start()


def _keep_trimming(libc: ctypes.CDLL) -> None:
    while True:
        time.sleep(_SECONDS_BETWEEN_TRIMS)
        libc.malloc_trim(0)
