"""The interface between the trainer and a way of estimating updates."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hf_quzo.errors import QuZOError
from hf_quzo.estimators import selection
from hf_quzo.estimators.principal_components import set_principal_subspaces
from hf_quzo.estimators.targets import Change, Dense, Target
from hf_quzo.modeling.structure import has_adapter
from hf_quzo.quant.randomness import Stream

# Runs the model on one micro-batch. Its values over a step's micro-batches and processes add up to the step's loss.
Loss = Callable[[], Tensor]
Measurement = Any  # a `Measured`, or a dict of tensors that holds "loss"

DENSE_RANK = 8
RELATIVE_RATE = 0.01  # of the RMS of the weights


@dataclass(frozen=True)
class BatchLoss:
    """A `Loss` that tells an estimator more of its batch.

    Args:
        compute: Gives the loss.
        scored: The (batch, tokens) mask of the positions whose output enters the loss.
        by_row: Gives the loss in parts that add up to it: one for each row, or for each equal run of rows.
        input_weight: How much its tokens count, beside a step's data, among those that an update should spare.
        parts: Losses that add up to it, each on a few of its rows, for an estimator that can take one at a time.
        rows: How many rows of the training data it holds.
        inputs: Its batch, with `input_ids` and `attention_mask` if it has them.
        terms: How many it is the mean of, where that is not one for each scored token, as with options or pairs.
        noise: To add to the states that enter the tuned blocks, relative to the size of a typical feature.
    """

    compute: Loss
    scored: Tensor | None = None
    by_row: Loss | None = None
    input_weight: float = 1.0
    parts: Sequence[Loss] = ()
    rows: int = 0
    inputs: Mapping[str, Any] = field(default_factory=dict)
    terms: int | None = None
    noise: float = 0.0

    def __call__(self) -> Tensor:
        return self.compute()


class Unsupported(QuZOError):
    """An estimator is not valid for this model or this loss."""


@dataclass(frozen=True)
class Settings:
    """What an estimator is told of the run.

    Args:
        perturbation_scale: As in `QuZOConfig`, like the next five. None leaves the choice to the estimator.
        perturbation_bits: Of a direction.
        num_perturbations: Directions or copies in a step.
        target_modules: The layers to tune.
        pending_rank: In which updates accumulate before they are rounded.
        seed: The run's seed.
        train_rows: The length of the training set, if it has one.

    Example:
        ```python
        QRGE2().attach(model, Settings(perturbation_bits=8))
        ```
    """

    perturbation_scale: float | None = None
    perturbation_bits: int | None = None
    num_perturbations: int | None = None
    target_modules: selection.Patterns = None
    pending_rank: int | None = None
    seed: int = 0
    train_rows: int | None = None


@dataclass(frozen=True)
class Step:
    """Which update this is, and which of its shards (micro-batches, over all processes) is being measured.

    Args:
        seed: The run's seed.
        index: The number of updates before this one.
        shard: The shard that is being measured.
        num_shards: How many make up the step.

    Example:
        >>> Step(seed=0, index=3).stream("noise").signs((2, 4)).shape
        torch.Size([2, 4])
    """

    seed: int
    index: int
    shard: int = 0
    num_shards: int = 1

    def stream(self, *key: int | str, device: torch.device | str = "cpu") -> Stream:
        """The same random numbers for the same key, in every shard of this step.

        Args:
            key: What they are for, such as a target's name. Add `shard` to it for other numbers in each shard.
            device: Where they are drawn.
        """
        return Stream(self.seed, self.index, *key, device=device)


@dataclass
class Measured:
    """The base of a measurement's dataclass, whose fields are numbers, tensors, or lists and dataclasses of them.

    Args:
        loss: The shard's part of the step's loss.

    Example:
        >>> @dataclass
        ... class Rise(Measured):
        ...     rise: Tensor
    """

    loss: Tensor

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A measurement, or any part of one, with `function` applied to each of its tensors."""
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **map_tensors(function, vars(value)))
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    return function(value) if isinstance(value, Tensor) else value


class Estimator(ABC):
    """Implement `measure` and `updates`. Accumulation, several processes, rounding and resuming then come for free.

    Attributes:
        targets: What is being tuned.
        state: Numbers and small tensors to carry from step to step. They are saved with each checkpoint.
        learning_rate: The default rate. Unless a subclass sets one, a hundredth of `weight_size`.
        weight_size: The typical RMS of the model's weights, from which to derive step sizes.

    Example:
        >>> class Idle(Estimator):
        ...     def measure(self, loss, step):
        ...         return Measured(loss())
        ...
        ...     def updates(self, measurements, step, learning_rate):
        ...         return []
    """

    learning_rate: float
    merge_fraction = 0.25  # the last part of a run, over which pending updates are rounded in from the bottom layer up
    frozen_blocks = 0  # the lowest ones, if it neither changes them nor looks inside, so that their output can be kept

    @property
    def name(self) -> str:
        """What settings and checkpoints call it."""
        return type(self).__name__.lower()

    @property
    def algorithm(self) -> str:
        """What it runs. That is its name, unless it chooses among several on the first batches."""
        return self.name

    def attach(self, model: nn.Module, settings: Settings) -> None:
        """Called before training. Raises `Unsupported` if the model does not suit.

        Args:
            model: The quantized model, with its adapter if it has one.
            settings: What the user has set.
        """
        self.settings = settings
        self.weight_size = selection.weight_size(model)
        self._model = model
        if not hasattr(type(self), "learning_rate") and "learning_rate" not in vars(self):
            self.learning_rate = RELATIVE_RATE * self.weight_size
        self.state: Any = {}
        self.targets = self.find_targets(model)

    def find_targets(self, model: nn.Module) -> list[Target]:
        """What to tune in `model`: its adapter, or else its quantized layers and any task head."""
        settings = self.settings
        floats = selection.float_targets(model, selection.float_parameters(model))
        if has_adapter(model):
            return floats
        layers = selection.chosen_layers(model, settings.target_modules)
        return selection.layer_targets(model, layers, settings.pending_rank, settings.seed, DENSE_RANK) + floats

    def check(self, loss: Loss, step: Step) -> bool:
        """Called before the first step. Raises `Unsupported` for a loss that does not suit. False asks for more.

        Args:
            loss: That of one of the run's first micro-batches.
            step: The step that it belongs to.
        """
        set_principal_subspaces(self._model, self.targets)
        return True

    def conclude(self) -> bool:
        """Called if the batches run out while `check` still asks for more. True if `state` is settled even so."""
        return False

    def state_dict(self) -> dict[str, Any]:
        """`state` as `adopt` takes it. It is a plain dict, since checkpoints are read without unpickling classes."""
        return dict(self.state) if isinstance(self.state, dict) else dict(vars(self.state))

    def adopt(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint's state, or from the one that all processes agree on after `check`.

        Args:
            state: What `state_dict` gave.
        """
        self.state = state

    def check_learning_rate(self, learning_rate: float) -> None:  # noqa: B027
        """Raises `QuZOError` if this estimator could not learn at `learning_rate`, which the user has set."""

    @abstractmethod
    def measure(self, loss: Loss, step: Step) -> Measurement:
        """Look at one micro-batch, without changing the model. Returns a `Measured`, or a dict that holds `"loss"`.

        Args:
            loss: Runs the model on the micro-batch, as often as it is called, and gives its part of the step's loss.
            step: Which update and which shard this is, and the source of random numbers.
        """

    @abstractmethod
    def updates(
        self, measurements: list[Measurement], step: Step, learning_rate: float
    ) -> Iterable[tuple[Target, Change]]:
        """Yield each target with its change. Each process computes the same.

        Args:
            measurements: What `measure` gave for every shard, over all processes.
            step: Gives the same random numbers as it did in `measure`.
            learning_rate: This step's, from the schedule.
        """

    @contextlib.contextmanager
    def perturbed(self, change: Callable[[Target], Dense]) -> Iterator[None]:
        """Within the context, the model computes as if `change(target)` were added to each target.

        Args:
            change: Is called at each use of a target, to save memory, and must give the same every time.
        """
        with contextlib.ExitStack() as stack:
            for target in self.targets:
                stack.enter_context(target.perturbed(partial(change, target)))
            yield


ESTIMATORS: dict[str, type[Estimator]] = {}
Kind = TypeVar("Kind", bound=type[Estimator])


def register(estimator: Kind) -> Kind:
    """Let `QuZOConfig` and the command line ask for an estimator by its class's name, in lower case.

    Every module of `hf_quzo.estimators` is imported, so a new estimator there needs no other change.

    Args:
        estimator: The class, which must take no required argument.

    Example:
        ```python
        @register
        class Signs(DirectionEstimator):
            def direction(self, stream, shape, for_update):
                return Dense(stream.signs(shape))
        ```
    """
    ESTIMATORS[estimator.__name__.lower()] = estimator
    return estimator
