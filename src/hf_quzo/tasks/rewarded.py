"""Prompts whose completions are judged by reward functions. No answer is trained on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import Row, lookup
from hf_quzo.tasks.chat_forms import is_conversation
from hf_quzo.tasks.generation import Generation, read_references
from hf_quzo.tasks.task import Example, UnusableRow


@dataclass(frozen=True)
class RewardedExample(Example):
    columns: Mapping[str, Any] = field(default_factory=dict, hash=False)  # for the functions, with `prompt`


@dataclass(frozen=True, kw_only=True)
class Rewarded(Generation):
    """`label_column` holds the right answers if a built-in reward needs them, and is otherwise the prompt's."""

    kind = "reward"

    rewards: tuple[str, ...]  # as `--reward` takes them
    rewards_digest: str  # of their files, so that a run is not resumed under an edited reward
    needs_answers: bool = False
    reward_weights: tuple[float, ...] | None = None
    beta: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.beta < math.inf:
            raise QuZOError(f"beta must be 0 or more, not {self.beta}.")

    def example(self, row: Row, *, labelled: bool = True) -> Example:
        example = super().example(row, labelled=False)
        if labelled and self.needs_answers and not read_references(lookup(row, self.label_column)):
            raise UnusableRow("no answer")
        prompt: Any = str(example.prompt)
        if example.chat is not None:
            messages = list(example.chat.messages)
            prompt = messages if is_conversation(lookup(row, self.input_columns[0])) else messages[-1]["content"]
        return RewardedExample(**vars(example), columns={**row, "prompt": prompt})

    @property
    def as_saved(self) -> Generation:
        """A model's task file names no code, so that using a stranger's model runs none."""
        kept = {option.name: getattr(self, option.name) for option in fields(Generation)}
        return Generation(**kept if self.needs_answers else kept | {"label_column": "answer"})
