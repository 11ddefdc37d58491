"""One probing pass: what the loss wants of the scored tokens, and how the copies answer their perturbations."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.estimators.base import Loss, Unsupported
from hf_quzo.estimators.probe.blocks import gradients, taken_over
from hf_quzo.estimators.probe.copies import Copies
from hf_quzo.estimators.probe.plan import Plan

# (index of a layer, some of the sources) to the perturbation of their copies, relative to the layer's output RMS
Noise = Callable[[int, slice], Tensor]


@dataclass
class Observation:
    loss: Tensor = field(default_factory=lambda: torch.zeros(()))
    gradient: Tensor = field(default_factory=lambda: torch.zeros(0, 0))  # at the last block's output, for each token
    responses: Tensor = field(default_factory=lambda: torch.zeros(0, 0, 0))  # (sources, copies, features)
    mismatch: float = 0.0  # between the unperturbed copies and their originals, relative
    sizes: dict[int, Tensor] = field(default_factory=dict)  # each layer's output RMS
    inputs: dict[int, Tensor] = field(default_factory=dict)  # learnt, then spared; absent if as the layer before
    heads: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # each head layer's inputs and output gradients


def observe(
    loss: Loss, blocks: nn.ModuleList, layers: list[nn.Module], heads: list[nn.Module], plan: Plan, noise: Noise
) -> Observation:
    first = next((i for i, block in enumerate(blocks) if not set(layers).isdisjoint(block.modules())), len(blocks) - 1)
    length = plan.scored.shape[1]
    copies = Copies(plan.sources // length, plan.sources % length, plan.copies, first)
    watcher, head_calls = _Watcher(plan, copies, noise), dict[nn.Module, tuple[Tensor, Tensor]]()

    def note_head(module: nn.Module, arguments: tuple[Tensor], output: Tensor) -> None:
        if output.requires_grad:
            head_calls[module] = (arguments[0].detach(), output)

    with contextlib.ExitStack() as stack:
        leaves = stack.enter_context(taken_over(blocks, copies.run_block))
        stack.enter_context(copies.rounding_differences(blocks[first:]))
        for index, layer in enumerate(layers):
            stack.enter_context(layer.register_forward_hook(partial(watcher.after_layer, index)))
        for head in heads:
            stack.enter_context(head.register_forward_hook(note_head, prepend=True))
        value = loss()
        if len(head_calls) < len(heads):
            raise Unsupported("the loss does not use the whole of the model's head")
        gradient, *head_gradients = gradients(value, leaves, [head_calls[head][1] for head in heads])

    seen, hidden = watcher.observation, copies.hidden.float()
    if len(seen.sizes) < len(layers):
        raise Unsupported("some tuned layers do not see every token")
    originals = leaves[0].detach().flatten(0, 1)[plan.sources.to(hidden.device)].float()
    seen.loss, seen.gradient = value.detach().float(), gradient.flatten(0, 1)
    seen.responses = hidden[:, 1:] - hidden[:, :1]
    seen.mismatch = float(((hidden[:, 0] - originals).norm(dim=1) / originals.norm(dim=1)).max())
    for head, head_gradient in zip(heads, head_gradients, strict=True):
        x, wanted = head_calls[head][0].flatten(0, -2), head_gradient.flatten(0, -2)
        used = wanted.ne(0).any(1).nonzero()[:, 0][: len(plan.learnt)]
        seen.heads.append((x[used].float(), wanted[used].float()))
    return seen


class _Watcher:
    """Keeps a sample of each tuned layer's inputs from the real tokens, and perturbs its outputs for the copies."""

    def __init__(self, plan: Plan, copies: Copies, noise: Noise) -> None:
        self.plan, self.copies, self.noise = plan, copies, noise
        self.observation = Observation()
        self._sampled: Tensor | None = None
        self._latest: tuple[int, Callable[[], Any]] = (-1, lambda: None)  # a layer, and a weak reference to its input

    def after_layer(self, index: int, _layer: nn.Module, arguments: tuple[Tensor], output: Tensor) -> None:
        if self.copies.running:
            sizes = self.observation.sizes
            if index not in sizes:  # the first part of the copies sets it for the others
                sizes[index] = output[:, 0].float().square().mean(1).sort().values[len(output) // 2].sqrt()
            output[:, 1:].addcmul_(self.noise(index, self.copies.part), sizes[index])
        elif self.copies.recording:
            self._sample(index, arguments[0])

    def _sample(self, index: int, x: Tensor) -> None:
        if x.shape[:-1] != self.plan.scored.shape:
            raise Unsupported("some tuned layers do not see every token")
        if self._latest[0] != index - 1 or self._latest[1]() is not x:
            self._sampled = self._choose_tokens() if self._sampled is None else self._sampled
            self.observation.inputs[index] = x.flatten(0, 1)[self._sampled.to(x.device)].bfloat16()
        self._latest = (index, weakref.ref(x))

    def _choose_tokens(self) -> Tensor:
        plan = self.plan
        others = (~plan.scored & self.copies.real).flatten().nonzero()[:, 0]
        return torch.cat([plan.learnt, others[plan.stream.permutation(len(others))[: plan.spared]]])
