"""Samples of the tuned layers' inputs, from which their covariance is sketched."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from hf_quzo.estimators.factors.whitening import TINY
from hf_quzo.estimators.targets import Target
from hf_quzo.quant.randomness import Stream

LONGEST_INPUT = 2.0  # times the median length. A few tokens, such as each row's first, are far longer than the rest.
OUTLIERS = 2  # the longest inputs, which lead each sample unclipped, so that a change spares them


class _Largest:
    """Of all the rows that it is shown, the `count` with the largest keys."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.keys = torch.empty(0)
        self.rows = torch.empty(0, dtype=torch.bfloat16)

    def add(self, keys: Tensor, rows: Tensor) -> None:
        keys, order = keys.float().topk(min(self.count, len(keys)))
        rows = rows[order].bfloat16().nan_to_num(0, 0, 0)  # padding may hold anything
        if len(self.keys):
            keys = torch.cat([self.keys, keys])
            keys, order = keys.topk(min(self.count, len(keys)))
            rows = torch.cat([self.rows, rows])[order]
        self.keys = keys
        self.rows = rows


class InputSampler:
    """Draws `tokens` of each layer's inputs, however many calls they come in: half at random, and half the hardest.

    Attributes:
        input_names: For each target, the first one that reads the same input. Only that one is sampled.
        output_sizes: For each target, the RMS of a typical token's output.
    """

    def __init__(self, tokens: int, stream: Stream) -> None:
        self.input_names: dict[str, str] = {}
        self.output_sizes: dict[str, Tensor] = {}
        self._tokens = tokens
        self._stream = stream
        self._longest: dict[str, _Largest] = defaultdict(partial(_Largest, OUTLIERS))
        self._random: dict[str, _Largest] = defaultdict(partial(_Largest, tokens // 2 + 1))
        self._hardest: dict[str, _Largest] = defaultdict(partial(_Largest, tokens // 2 + 1))
        self._latest_input: Callable[[], Tensor | None] = lambda: None
        self._latest_name = ""

    @contextlib.contextmanager
    def watching(self, targets: Iterable[Target]) -> Iterator[None]:
        """Around a pass in which the layers see every token."""
        with contextlib.ExitStack() as stack:
            for target in targets if self._tokens else ():
                stack.enter_context(target.module.register_forward_hook(partial(self._add_seen, target.name)))
            yield

    @torch.no_grad()
    def _add_seen(self, name: str, _layer: nn.Module, arguments: tuple[Tensor], output: Tensor) -> None:
        if not output.numel():
            return
        if self._latest_input() is not arguments[0]:
            self._latest_input = weakref.ref(arguments[0])
            self._latest_name = name
        if name not in self.input_names:
            self.input_names[name] = self._latest_name
            lengths = torch.linalg.vector_norm(output, dim=-1, dtype=torch.float32)
            self.output_sizes[name] = lengths[lengths > 0].median().nan_to_num() / output.shape[-1] ** 0.5
        if self.input_names[name] == name:
            x = arguments[0].flatten(0, -2)
            self._longest[name].add(torch.linalg.vector_norm(x, dim=1).nan_to_num(0, 0, 0), x)
            self._random[name].add(self._stream.uniform((len(x),)).to(x.device), x)

    def add_reached(self, target: Target, x: Tensor, gradient_lengths: Tensor) -> None:
        if self.input_names.get(target.name) == target.name:
            self._hardest[target.name].add(gradient_lengths, x)

    def samples(self) -> dict[str, Tensor]:
        """For each input that a gradient reached: the outliers, and then rows S whose SᵀS is a covariance."""
        samples = {}
        for name in list(self._hardest):
            others = self._random.pop(name).rows
            outliers = self._longest.pop(name).rows.float() / (2 * len(others)) ** 0.5
            hardest = self._hardest.pop(name).rows
            samples[name] = torch.cat([outliers, _weighted(hardest), _weighted(others)]).bfloat16()
        return samples


def _weighted(x: Tensor) -> Tensor:
    x = x.float()
    lengths = x.norm(dim=1, keepdim=True)
    clipping = (LONGEST_INPUT * lengths.median() / (lengths + TINY)).clamp(max=1)
    return x * clipping / (2 * len(x)) ** 0.5
