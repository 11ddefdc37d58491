"""What the user has settled about a task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import listed
from hf_quzo.tasks.task_file import KINDS

FOR_ANY_DATA = {"max_length", "max_new_tokens", "encoding"}  # the options that say nothing of columns or kinds


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    """What the user says about the task. Whatever is None is inferred.

    Args:
        task: The kind, such as "classification" or "generation".
        template: The prompt, with each column's name in braces.
        text_columns: The columns for the prompt, in place of a template.
        label_column: The column with the answers.
        label_words: A word for each label: in the labels' sorted order, or by label.
        choice_columns: One column that lists a row's options, or one column for each.
        answer_format: How answers name options: "key", "letter", "index", "number" or "text".
        max_length: The most tokens a row.
        max_new_tokens: The longest text to generate.
        encoding: Of text files.
        reward: Tune on this, and on no answer: "exact", "f1", "regex:PATTERN", "json", "json:SCHEMA.json" or
            "FILE.py:NAME". Several are added up.
        reward_weights: One for each reward.
        beta: With a reward, the weight of a KL penalty that holds the model near its start.
    """

    task: str | None = None
    template: str | None = None
    text_columns: Sequence[str] | None = None
    label_column: str | None = None
    label_words: Sequence[str] | Mapping[Any, str] | None = None
    choice_columns: Sequence[str] | None = None
    answer_format: str | None = None
    max_length: int | None = None
    max_new_tokens: int | None = None
    encoding: str | None = None
    reward: str | Sequence[str] | None = None
    reward_weights: Sequence[float] | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        if self.task is not None and self.task not in KINDS:
            raise QuZOError(f"The task must be one of {listed(KINDS)}, not {self.task!r}.")
        if self.template is not None and self.text_columns:
            raise QuZOError("A template names its own columns. Give --template or --text_columns, not both.")
        if not all(isinstance(spec, str) for spec in self.reward_specs):
            raise QuZOError("Name a reward function by its file, as FILE.py:NAME, or give it to QuZOGRPOTrainer.")
        if not self.reward and (self.reward_weights is not None or self.beta is not None):
            raise QuZOError("--beta and --reward_weights go with --reward. Give one, or leave them out.")
        for name in ("max_length", "max_new_tokens"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise QuZOError(f"{name} must be 1 or more, not {value}.")

    @property
    def reward_specs(self) -> tuple[str, ...]:
        specs: Any = self.reward or ()
        return tuple(specs) if isinstance(specs, list | tuple) else (specs,)

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}
