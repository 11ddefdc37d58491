"""What an estimator tunes. A target can be perturbed without being written to, and takes changes in its own way."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.quant import matmul
from hf_quzo.quant.grids import GRIDS
from hf_quzo.quant.layouts.base import RoundingStats, add_to_codes
from hf_quzo.quant.layouts.quanto import Int8Codes
from hf_quzo.quant.linear import QuantLinear
from hf_quzo.quant.pending import round_pending, truncated_sum
from hf_quzo.quant.randomness import Stream
from hf_quzo.quant.rounding import round_integer


@dataclass
class Dense:
    """A change of `scale * values`.

    Args:
        values: In the target's shape. They may be integers, and int8 runs on the integer kernels.
        scale: What they are multiplied by.

    Example:
        ```python
        Dense(step.stream(target.name).signs(target.shape), 1e-3)
        ```
    """

    values: Tensor
    scale: float = 1.0

    def rows(self, rows: slice = slice(None)) -> Tensor:
        return self.values[rows].to(torch.float32, copy=True).mul_(self.scale)


@dataclass
class LowRank:
    """A change of `left @ right`, for a linear layer.

    Args:
        left: (outputs, rank).
        right: (rank, inputs).
        inputs: Some of the layer's, on which rounding errors should cancel.

    Example:
        ```python
        LowRank(-rate * output_gradients.T, inputs)
        ```
    """

    left: Tensor
    right: Tensor
    inputs: Tensor | None = None

    def rows(self, rows: slice = slice(None)) -> Tensor:
        return self.left[rows] @ self.right


@dataclass
class FactorSteps:
    """What to add to each of a `FactorTarget`'s factors."""

    left: Tensor
    right: Tensor


Change = Dense | LowRank | FactorSteps


class Target(ABC):
    """One tensor's worth of trainable values.

    Args:
        name: Unique in the model, so it can key a random stream.
        module: The layer that it belongs to.
        shape: Of a dense change.
        unit: What a dense change is multiplied by, so that one step size suits weights, factors and adapters alike.

    Example:
        ```python
        shapes = {target.name: target.shape for target in trainer.estimator.targets}
        ```
    """

    def __init__(self, name: str, module: nn.Module, shape: tuple[int, ...], unit: float = 1.0) -> None:
        self.name = name
        self.module = module
        self.shape = shape
        self.unit = unit

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @abstractmethod
    def perturbed(self, change: Callable[[], Dense]) -> contextlib.AbstractContextManager[None]:
        """Within the context the model computes as if changed. `change` may be called on each use, to save memory."""

    @abstractmethod
    def add(self, change: Change, stream: Stream) -> RoundingStats: ...

    def finish(self, stream: Stream) -> RoundingStats:
        """Round in whatever is pending beside the codes."""
        return RoundingStats()


class CodesTarget(Target):
    """A quantized layer whose codes take every update at once."""

    module: QuantLinear

    def __init__(self, name: str, layer: QuantLinear) -> None:
        super().__init__(name, layer, (layer.out_features, layer.in_features))

    @property
    def device(self) -> torch.device:
        return self.module.codes.device

    def perturbed(self, change: Callable[[], Dense]) -> contextlib.AbstractContextManager[None]:
        return self.module.overridden(lambda x, rows: self._product(x, rows, change()))

    def _product(self, x: Tensor, rows: Tensor | None, change: Dense) -> Tensor:
        """A perturbation is far finer than the grid, so it is added beside the codes: y = x·Wᵀ + ε·x·uᵀ."""
        layer = self.module
        values = change.values
        if layer.rounds_activations and values.dtype == torch.int8:
            scale = torch.full((len(values), 1), change.scale, device=values.device)
            beside = Int8Codes(GRIDS["int8"], layer.matrix.shape, values, scale)
            return layer.product(x, rows).add_(matmul.int8_product(x, beside, rows))

        def edit(tile: slice, weight: Tensor) -> None:
            weight.add_(values[tile], alpha=change.scale)

        x = matmul.round_activations(x) if layer.rounds_activations else x
        return layer.add_pending(x, matmul.float_product(x, layer.matrix, rows, edit))

    def add(self, change: Change, stream: Stream) -> RoundingStats:
        assert not isinstance(change, FactorSteps)
        self.module.tuned = True
        return add_to_codes(self.module.matrix, change.rows, stream)

    def finish(self, stream: Stream) -> RoundingStats:
        return round_pending(self.module, None, stream)


class FactorTarget(Target):
    """A linear layer whose change is a product of two factors, `left @ right`."""

    rounding_inputs: Tensor | None = None  # on which rounding errors are made to cancel

    @abstractmethod
    def factors(self) -> tuple[Tensor, Tensor]:
        """In fp32: (outputs, rank) and (rank, inputs)."""

    @abstractmethod
    def set_subspace(self, directions: Tensor, inputs: Tensor | None = None) -> None:
        """Use `directions` for the right factor, unless something has been learnt already.

        Rounding errors are made to cancel on `inputs`, or without any on the directions.
        """


class PendingTarget(FactorTarget):
    """A quantized layer whose updates accumulate in a low-rank factor and are rounded in once.

    A dense change has the shape of the left factor. The right one then stays fixed, with rows of length 1.

    Args:
        name: The layer's.
        layer: If it has factors pending already, they keep their rank.
        rank: Of the factors.
        seed: For the right factor, which is random unless `set_subspace` gives it.
    """

    module: QuantLinear

    def __init__(self, name: str, layer: QuantLinear, rank: int, seed: int) -> None:
        rank = min(rank, *layer.matrix.shape)
        if layer.pending_right is not None:
            rank = len(layer.pending_right)
        super().__init__(name, layer, (layer.out_features, rank), math.sqrt(layer.in_features / rank))
        self._seed = seed
        self._directions: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.module.codes.device

    def set_subspace(self, directions: Tensor, inputs: Tensor | None = None) -> None:
        self._directions = directions
        self.rounding_inputs = inputs
        self.unit = 1.0  # they hold most of the inputs, so nothing has to make up for the rest

    def factors(self) -> tuple[Tensor, Tensor]:
        layer = self.module
        if layer.pending_left is not None and layer.pending_right is not None:
            return layer.pending_left.float(), layer.pending_right.float()
        if self._directions is None:
            stream = Stream(self._seed, "factor", self.name, device=self.device)
            signs = stream.signs((self.shape[1], layer.in_features))
            self._directions = signs.float().div_(math.sqrt(layer.in_features))
        return torch.zeros(self.shape, device=self.device), self._directions

    def perturbed(self, change: Callable[[], Dense]) -> contextlib.AbstractContextManager[None]:
        def product(x: Tensor, rows: Tensor | None) -> Tensor:
            y = self.module.product(x, rows)
            _, right = self.factors()
            coordinates = x.to(y.dtype) @ right.T.to(y.dtype)
            left = change().rows().to(y.dtype)
            return y.addmm_(coordinates, left.T, alpha=self.unit)

        return self.module.overridden(product)

    def add(self, change: Change, stream: Stream) -> RoundingStats:
        left, right = self.factors()
        if isinstance(change, Dense):
            left = left.add(change.rows(), alpha=self.unit)
        elif isinstance(change, FactorSteps):
            left = left + change.left
            right = right + change.right
        else:
            left, right = truncated_sum(left, right, change.left, change.right)
            self.rounding_inputs = change.inputs
        self.module.pending_left = left.contiguous()
        self.module.pending_right = right.contiguous()
        return RoundingStats()

    def finish(self, stream: Stream) -> RoundingStats:
        inputs = self.module.pending_right if self.rounding_inputs is None else self.rounding_inputs
        self.rounding_inputs = None
        return round_pending(self.module, inputs, stream)


class FloatTarget(Target):
    """A float parameter of an adapter or of a new head."""

    def __init__(self, name: str, module: nn.Module, parameter: nn.Parameter, unit: float) -> None:
        super().__init__(name, module, tuple(parameter.shape), unit)
        self.parameter = parameter

    @property
    def device(self) -> torch.device:
        return self.parameter.device

    @contextlib.contextmanager
    def perturbed(self, change: Callable[[], Dense]) -> Iterator[None]:
        original = self.parameter.data  # set aside, because adding and subtracting again would not restore it
        self.parameter.data = original.float().add(change().rows(), alpha=self.unit).to(original.dtype)
        try:
            yield
        finally:
            self.parameter.data = original

    def add(self, change: Change, stream: Stream) -> RoundingStats:
        assert not isinstance(change, FactorSteps)
        unit = self.unit if isinstance(change, Dense) else 1.0
        changed = self.parameter.data.float().add(change.rows().view(self.shape), alpha=unit)
        store(self.parameter, changed, stream)
        return RoundingStats()


class LoraTarget(FactorTarget):
    """A LoRA layer's two matrices, as the factors that they are."""

    def __init__(self, name: str, layer: Any, adapter: str) -> None:
        super().__init__(name, layer, (layer.out_features, layer.in_features))
        self.down = layer.lora_A[adapter].weight
        self.up = layer.lora_B[adapter].weight
        self._scaling = layer.scaling[adapter]

    @property
    def device(self) -> torch.device:
        return self.up.device

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.up.data.float() * self._scaling, self.down.data.float()

    def set_subspace(self, directions: Tensor, inputs: Tensor | None = None) -> None:
        if not self.up.any():
            self.down.data.copy_(directions)

    def perturbed(self, change: Callable[[], Dense]) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError("Perturb the two matrices as float targets.")

    def add(self, change: Change, stream: Stream) -> RoundingStats:
        assert isinstance(change, FactorSteps)
        store(self.up, self.up.data.float() + change.left / self._scaling, stream)
        store(self.down, self.down.data.float() + change.right, stream)
        return RoundingStats()


def store(parameter: nn.Parameter, value: Tensor, stream: Stream) -> None:
    """Half precision is a grid too: rounding to nearest would drop every step below half its spacing."""
    if parameter.dtype.itemsize == 2:
        spacing = torch.exp2(torch.frexp(value).exponent - 1.0) * torch.finfo(parameter.dtype).eps
        steps = value / spacing
        whole = steps.floor()
        value = (whole + round_integer(steps - whole, stream.uniform(value.shape))) * spacing
    parameter.data.copy_(value.where(value.isfinite(), parameter.data))
