"""The settings of a user's search."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_quzo.blackbox.user.schedule import MIN_POPULATION
from hf_quzo.errors import QuZOError

_MINIMUMS = {"budget": 0, "population": MIN_POPULATION, "batch_size": 1, "step_size": 1e-6, "seed": 0, "local_steps": 1}


@dataclass(frozen=True)
class CBPConfig:
    """The settings of a user's search. By default it sends none of the user's texts.

    Args:
        output_dir: For the vector and the results.
        budget: Evaluations: one vector on one batch. The final comparison with z0 is paid from it too.
        population: Vectors in a generation. Unset, it grows with the budget, or is 20 for CMA-ES.
        batch_size: Rows in an evaluation.
        step_size: The length of the search's first steps.
        search: "guided", or "cma" for plain CMA-ES.
        seed: For the search and its batches.
        public_data: Texts that are no secret, to search on. Unset, those that the provider publishes.
        local_model: The model that is tuned on the private rows, on this machine, to label the public texts.
        local_steps: Its steps. Unset, as `quzo train` chooses.
        overwrite: Replace the run in `output_dir`.
        quiet: Print nothing.
        calibrate: For classes, fit an affine map of the label scores, which `predict` then applies.
        send_texts: Search on the private texts themselves, which sends them to the provider. With `public_data`, only
            some held-out ones are sent, to score the vector.

    Example:
        ```python
        CBPConfig("vector", budget=200, public_data="reviews.csv")
        ```
    """

    output_dir: str | Path
    budget: int = 600
    population: int | None = None
    batch_size: int = 32
    step_size: float = 1.0
    search: str = "guided"
    seed: int = 0
    public_data: Any = None
    local_model: str = "HuggingFaceTB/SmolLM2-135M"
    local_steps: int | None = None
    overwrite: bool = False
    quiet: bool = False
    calibrate: bool = True
    send_texts: bool = False

    def __post_init__(self) -> None:
        for name, minimum in _MINIMUMS.items():
            value = getattr(self, name)
            if value is not None and not minimum <= value < math.inf:
                raise QuZOError(f"{name} must be {minimum} or more, not {value}.")
        if self.search not in ("guided", "cma"):
            raise QuZOError(f"search must be guided or cma, not {self.search!r}.")
        if not isinstance(self.send_texts, bool):  # "no" would count as true
            raise QuZOError(f"send_texts must be True or False, not {self.send_texts!r}.")
