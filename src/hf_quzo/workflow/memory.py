"""Peak memory: as measured, and as foreseen from a model's config."""

import re
import sys
from pathlib import Path

import psutil
import torch


def peak_memory_bytes() -> int:
    """The most that this process has held: of the GPU's memory if it uses one, and otherwise of the machine's."""
    if torch.cuda.is_initialized() and (peak := torch.cuda.max_memory_allocated()):
        return peak
    if sys.platform == "linux":  # where getrusage would also count the parent's peak
        found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        return int(found[1]) * 1024 if found else psutil.Process().memory_info().rss
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
