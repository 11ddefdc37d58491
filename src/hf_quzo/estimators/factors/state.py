"""What `probe` and `backprop` carry from step to step."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class FactorState:
    """Dicts go by the names of the targets, and those about inputs by the first target that reads them."""

    steps: int = 0
    pace: float = 1.0  # of the learning rate
    scale: float = 1.0  # of the left factors, and of their steps
    largest_scale: float = 1.0
    rows_seen: int = 0
    learns_scale: bool = True
    largest_loss: float = 0.0
    left_moments: dict[str, Tensor] = field(default_factory=dict)
    right_moments: dict[str, Tensor] = field(default_factory=dict)
    output_sizes: dict[str, float] = field(default_factory=dict)
    input_names: dict[str, str] = field(default_factory=dict)
    input_components: dict[str, Tensor] = field(default_factory=dict)
    input_traces: dict[str, float] = field(default_factory=dict)
    step_weight: float = 1.0  # of one step's samples together, where the data's is 1
    input_weights: dict[str, float] = field(default_factory=dict)  # of the samples that have gone into those two
