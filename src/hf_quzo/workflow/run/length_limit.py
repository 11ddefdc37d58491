"""How long a row may be on this machine."""

import math
from typing import Any

import psutil
import torch

from hf_quzo.modeling.batch_sizes import activation_bytes

_SHARE_OF_MEMORY = 0.25  # the rest is for the weights and for other programs
_ALWAYS_ALLOWED = 1024


def length_in_memory(model: Any, sequences: int) -> int:
    """The most tokens a row where so many go at once. It goes by the whole memory, so that a resumed run agrees."""
    if torch.cuda.is_available():
        memory = torch.cuda.get_device_properties(0).total_memory
    else:
        memory = psutil.virtual_memory().total
    length = _SHARE_OF_MEMORY * memory / (sequences * activation_bytes(model))
    return max(2 ** int(math.log2(max(length, 1))), _ALWAYS_ALLOWED)
