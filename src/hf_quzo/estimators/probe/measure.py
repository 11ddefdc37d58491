"""One probing pass: what the loss wants of the scored tokens, and how the copies answer their perturbations."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.estimators.base import Loss, Measured, Unsupported
from hf_quzo.estimators.probe.copies import Copies
from hf_quzo.estimators.probe.looks import Looks
from hf_quzo.estimators.probe.passes import gradients, taken_over
from hf_quzo.estimators.probe.solving import median, thinned
from hf_quzo.estimators.probe.token_choice import Plan
from hf_quzo.modeling.packing import packing_of

# (index of a layer, some of the copied tokens) to ε·ξ for their copies
Noise = Callable[[int, slice], Tensor]


@dataclass
class HeadSample:
    """A layer of a task head, at the learnt tokens."""

    inputs: Tensor
    gradients: Tensor  # exact, at its output


@dataclass
class QuerySample:
    """A layer that makes queries."""

    inputs: Tensor  # as `Observation.inputs`
    gradients: Tensor  # estimated, at its output, for the learnt tokens. 0 for those that are not taught.
    size: float  # the RMS of its output


@dataclass
class Observation(Measured):
    """What one shard shows. Lists have an item for each tuned layer, or for each layer of the head."""

    gradients: Tensor  # δ: (learnt tokens, features), at the last block's output. 0 for those that are not taught.
    passed: Tensor  # how much of a push along its δ the last block passes on for each of them
    energy: Tensor  # the sum of ‖δ‖² over all scored tokens
    responses: Tensor  # (h_copy − h) / ε: (copied tokens, copies, features)
    owners: Tensor  # for each copied token, its row of `gradients`
    sizes: Tensor  # σ: the RMS of each layer's output
    inputs: list[Tensor | None]  # X: the learnt tokens' and then the anchors'; None if as for the layer before
    heads: list[HeadSample]
    mismatch: float  # between the unperturbed copies and their originals, relative
    shard: int = 0
    queries: list[QuerySample] = field(default_factory=list)


def observe(
    loss: Loss,
    blocks: nn.ModuleList,
    layers: list[nn.Module],
    heads: list[nn.Module],
    plan: Plan,
    noise: Noise,
    looks: Sequence[Looks] = (),
    push: float | None = None,
) -> Observation:
    """Run the batch with its copies, each of whose layer outputs y becomes y + σ·ε·ξ. The caller divides by ε.

    `push` is the relative size with which `passed` is measured. Without it, all counts as passed on.
    """
    first = next((i for i, block in enumerate(blocks) if not set(layers).isdisjoint(block.modules())), len(blocks) - 1)

    def overhear(module: nn.Module, *arguments: Any) -> None:
        for own in (own for own in looks if own.attention is module):
            own.overhear(plan.learnt, *arguments)

    copies = Copies(plan, first, blocks, overhear)
    watcher, head_calls = _Watcher(plan, copies, noise), dict[nn.Module, tuple[Tensor, Tensor]]()

    def note_head(module: nn.Module, arguments: tuple[Tensor], output: Tensor) -> None:
        if output.requires_grad:
            head_calls[module] = (arguments[0].detach(), output)

    def head_outputs() -> list[Tensor]:
        if len(head_calls) < len(heads):
            raise Unsupported("the loss does not use the whole of the model's head")
        return [head_calls[head][1] for head in heads]

    with contextlib.ExitStack() as stack:
        leaves = stack.enter_context(taken_over(blocks, copies.run_block))
        for index, layer in enumerate(layers):
            stack.enter_context(layer.register_forward_hook(partial(watcher.after_layer, index)))
        for own in looks:
            stack.enter_context(own.query_layer.register_forward_hook(partial(watcher.after_queries, own)))
            hook = partial(watcher.before_attention, own)
            stack.enter_context(own.attention.register_forward_pre_hook(hook, with_kwargs=True))
        for head in heads:
            stack.enter_context(head.register_forward_hook(note_head, prepend=True))
        value, gradient, *head_gradients = gradients(loss, leaves, head_outputs)

    if len(watcher.sizes) < len(layers):
        raise Unsupported("some tuned layers do not see every token")
    hidden, gradient, samples = copies.hidden.float(), gradient.flatten(0, 1), []
    originals = leaves[0].detach().flatten(0, 1)[plan.sources.to(hidden.device)].float()
    for head, head_gradient in zip(heads, head_gradients, strict=True):
        x, wanted = head_calls[head][0].flatten(0, -2), head_gradient.flatten(0, -2)
        used = wanted.ne(0).any(1).nonzero()[:, 0][: len(plan.learnt)]
        samples.append(HeadSample(x[used].float(), wanted[used].float()))
    drawn = thinned(gradient[plan.learnt.to(gradient.device)].float(), plan.fewest_taught, plan.stream)
    return Observation(
        loss=value,
        gradients=drawn,
        passed=copies.latest.passed_on(drawn, push) if push else drawn.new_ones(len(drawn)),
        energy=torch.linalg.vector_norm(gradient, dtype=torch.float32).square(),
        responses=hidden[:, 1:] - hidden[:, :1],
        owners=plan.owners,
        sizes=torch.tensor([float(watcher.sizes[index]) for index in range(len(layers))]),
        inputs=[watcher.inputs.get(index) for index in range(len(layers))],
        heads=samples,
        mismatch=float(((hidden[:, 0] - originals).norm(dim=1) / originals.norm(dim=1)).max()),
    )


class _Watcher:
    """Keeps a sample of each tuned layer's inputs from the real tokens, and perturbs its outputs for the copies."""

    def __init__(self, plan: Plan, copies: Copies, noise: Noise) -> None:
        self.plan, self.copies, self.noise = plan, copies, noise
        self.sizes, self.inputs = dict[int, Tensor](), dict[int, Tensor]()
        self._sampled: Tensor | None = None
        self._latest: tuple[int, Callable[[], Any]] = (-1, lambda: None)  # a layer, and a weak reference to its input

    def after_layer(self, index: int, _layer: nn.Module, arguments: tuple[Tensor], output: Tensor) -> None:
        if (part := self.copies.running) is not None:
            shape = (len(self.plan.owners[part]), self.copies.width, output.shape[-1])
            if output.shape not in (shape, (shape[0] * shape[1], shape[2])):
                raise Unsupported("some tuned layers do not act on each token alone")
            output = output.view(shape)
            if index not in self.sizes:  # the first part of the copies sets it for the others
                self.sizes[index] = median(output[:, 0].float().square().mean(1)).sqrt()
            output[:, 1:].addcmul_(self.noise(index, part), self.sizes[index])
        elif self.copies.recording is not None:
            if self._latest[0] != index - 1 or self._latest[1]() is not arguments[0]:
                self.inputs[index] = self._sample(arguments[0]).bfloat16()
            self._latest = (index, weakref.ref(arguments[0]))

    def after_queries(self, looks: Looks, _layer: nn.Module, arguments: tuple[Tensor], output: Tensor) -> None:
        if self.copies.recording is not None:
            looks.inputs = self._sample(arguments[0]).bfloat16()
            looks.projected = self._sample(output, len(self.plan.learnt))

    def before_attention(self, looks: Looks, _attention: nn.Module, arguments: Any, options: dict[str, Any]) -> None:
        if self.copies.recording is not None and (angles := options.get("position_embeddings")):
            rows = len(arguments[0] if arguments else options["hidden_states"])
            looks.angles = [self._sample(part.expand(rows, -1, -1), len(self.plan.learnt)) for part in angles]

    def _sample(self, x: Tensor, count: int | None = None) -> Tensor:
        """From values for each token that the block computes: the learnt tokens' and then the anchors'."""
        packing = packing_of(self.copies.recording)
        if x.shape[:-1].numel() != (self.plan.scored if packing is None else packing.kept).numel():
            raise Unsupported("some tuned layers do not see every token")
        self._sampled = self.plan.sampled(self.copies.real) if self._sampled is None else self._sampled
        tokens = self._sampled if packing is None else packing.place.flatten()[self._sampled]
        return x.flatten(0, -2).index_select(0, tokens[:count].to(x.device))
