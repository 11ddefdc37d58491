"""How long a row may be on this machine."""

import math
from typing import Any

import psutil
import torch

from hf_quzo.modeling.loading import skeleton
from hf_quzo.modeling.structure import block_layers

_SHARE_OF_MEMORY = 0.25  # the rest is for the weights and for other programs
_ALWAYS_ALLOWED = 1024


def bytes_per_token(model: Any) -> int:
    """Of the activations that are alive at once in a forward pass."""
    widest = max((max(layer.weight.shape) for layer in block_layers(model).values()), default=0)  # type: ignore[arg-type]
    width = model.get_input_embeddings().weight.shape[1]
    return 4 * (4 * widest + 6 * width)


def length_in_memory(config: Any, sequences: int) -> int:
    """The most tokens a row for a batch of so many. It goes by the whole memory, so that a resumed run agrees."""
    if torch.cuda.is_available():
        memory = torch.cuda.get_device_properties(0).total_memory
    else:
        memory = psutil.virtual_memory().total
    length = _SHARE_OF_MEMORY * memory / (sequences * bytes_per_token(skeleton(config)))
    return max(2 ** int(math.log2(max(length, 1))), _ALWAYS_ALLOWED)
