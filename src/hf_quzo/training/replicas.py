"""Keeps the copies of a model in several processes identical, and checks that they are."""

import hashlib
from collections.abc import Iterable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hf_quzo.errors import QuZOError
from hf_quzo.estimators.base import Measurement, map_tensors
from hf_quzo.quant.linear import quantized_layers

Item = TypeVar("Item")


def are_several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def from_each(item: Item) -> list[Item]:
    """Every process's item, in order of rank."""
    if not are_several():
        return [item]
    items = [item] * dist.get_world_size()
    dist.all_gather_object(items, item)
    return items


def all_measurements(own: list[Measurement]) -> list[Measurement]:
    if not are_several():
        return own
    return [measurement for part in from_each(map_tensors(Tensor.cpu, own)) for measurement in part]


def start_alike(model: nn.Module, device: torch.device) -> None:
    """New heads and adapters are random, and each machine has made its own choice of numerics. Rank 0's count."""
    if not are_several():
        return
    layers = quantized_layers(model).values()
    numerics = from_each([layer.int8_activations for layer in layers])[0]
    for layer, int8_activations in zip(layers, numerics, strict=True):
        layer.int8_activations = int8_activations
    for parameter in model.parameters():
        shared = parameter.data.to(device).contiguous()
        dist.broadcast(shared, 0)
        parameter.data.copy_(shared)
    check_alike(model, "at the start. Load the same model, with the same `weights`, in each")


def check_alike(model: nn.Module, when: str) -> None:
    """Raises if the weights differ. `when` ends the message."""
    if not are_several():
        return
    digests = from_each(_digest(model.state_dict().values()))
    if len(set(digests)) > 1:
        raise QuZOError(f"The processes hold different weights {when}.")


def _digest(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.blake2b()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
