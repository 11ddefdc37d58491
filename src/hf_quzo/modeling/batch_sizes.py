"""Batches for passes that learn nothing. They go by tokens and by the free memory, so long rows go a few at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import psutil
import torch

from hf_quzo.modeling.packing import CAUSAL_FAMILIES
from hf_quzo.modeling.structure import block_layers

CPU_BYTES = 640 * 2**20  # larger batches gain little, and would set a run's peak
LARGE_CACHE = 2**15  # numbers for each token
_SHARE_OF_FREE_MEMORY = 0.5

Item = TypeVar("Item")


def layer_shapes(model: Any) -> list[torch.Size]:
    """Of the weights of the blocks' linear layers."""
    layers: dict[str, Any] = block_layers(model)
    return [layer.weight.shape for layer in layers.values()]


def activation_bytes(model: Any) -> int:
    """For each token, of the activations that are alive at once in a forward pass."""
    widest = max(map(max, layer_shapes(model)), default=0)
    width = model.get_input_embeddings().weight.shape[1]
    return 4 * (4 * widest + 6 * width)


def cache_bytes(model: Any) -> int:
    """For each token, of the keys and values that writing keeps."""
    return _cached_numbers(model) * cache_dtype(model).itemsize


def cache_dtype(model: Any) -> torch.dtype:
    """A large cache of our own is kept in half precision, as llama.cpp keeps it."""
    is_ours = model.config.model_type in CAUSAL_FAMILIES and model.dtype == torch.float32
    return torch.float16 if is_ours and _cached_numbers(model) > LARGE_CACHE else model.dtype


def _cached_numbers(model: Any) -> int:
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    key_share = (getattr(config, "num_key_value_heads", None) or heads) / heads
    width = model.get_input_embeddings().weight.shape[1]
    return int(2 * config.num_hidden_layers * width * key_share)


def tokens_at_once(model: Any, *, writes: bool = False) -> int:
    """The most in a batch, counting padding and any that are to be written."""
    device = next(model.parameters()).device
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        room = _SHARE_OF_FREE_MEMORY * (torch.cuda.mem_get_info(device)[0] + unused)
    else:
        room = min(_SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available, CPU_BYTES)
    return int(room / (activation_bytes(model) + (cache_bytes(model) if writes else 0)))


def batches_within(
    items: Iterable[Item], shape_of: Callable[[Item], tuple[int, int]], most_tokens: int, most_items: int | None = None
) -> Iterator[list[Item]]:
    """The items in order, as batches that have at most so many tokens once they are padded.

    Args:
        items: One that is too large for any batch goes alone.
        shape_of: Gives an item's number of sequences, and their length.
        most_tokens: In a batch.
        most_items: In a batch.
    """
    batch: list[Item] = []
    sequences = 0
    longest = 0
    for item in items:
        count, length = shape_of(item)
        if batch and (len(batch) == most_items or (sequences + count) * max(longest, length) > most_tokens):
            yield batch
            batch = []
            sequences = 0
            longest = 0
        batch.append(item)
        sequences += count
        longest = max(longest, length)
    if batch:
        yield batch
