"""Calls reward functions as TRL's `GRPOTrainer` does, and checks what they return."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hf_quzo.errors import QuZOError

RewardFunc = Callable[..., Sequence[float | None]]
Rows = list[Mapping[str, Any]]
_FORM = "def reward(prompts, completions, **columns) -> list[float]"


class RewardCalls:
    """A run's reward functions.

    Args:
        funcs: One function or several.
        weights: One for each function. None weighs them all by 1.
    """

    def __init__(self, funcs: RewardFunc | Sequence[RewardFunc], weights: Sequence[float] | None) -> None:
        self.funcs: list[Any] = list(funcs) if isinstance(funcs, list | tuple) else [funcs]
        if not self.funcs:
            raise QuZOError(f"reward_funcs is empty. Give one function or more: {_FORM}.")
        for func in self.funcs:
            is_model = hasattr(func, "named_parameters")
            if not callable(func) or is_model or inspect.iscoroutinefunction(func):
                raise QuZOError(
                    f"reward_funcs takes plain functions, not {getattr(func, '__name__', type(func).__name__)}. Call a "
                    f"reward model or a coroutine from inside one: {_FORM}."
                )
        if weights is not None and (len(weights) != len(self.funcs) or not all(map(math.isfinite, weights))):
            raise QuZOError(f"reward_weights={weights} must hold a number for each of {len(self.funcs)} reward_funcs.")
        self.weights = list(weights or [1.0] * len(self.funcs))
        names = [_name_of(func) for func in self.funcs]
        self.names = [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]

    def call(self, rows: Rows, texts: list[str], **extras: Any) -> list[list[float]]:
        """Each function's rewards, with NaN where it returned None because it does not apply to the row.

        Args:
            rows: One for each completion, with its `prompt` and any other columns.
            texts: The completions.
            extras: Further arguments, for the functions that take them.
        """
        keys = dict.fromkeys(key for row in rows for key in row)
        arguments: dict[str, Any] = {key: [row.get(key) for row in rows] for key in keys}
        prompts = arguments.pop("prompt")
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        arguments |= {"prompts": prompts, "completions": completions, **extras}
        return [_call(func, name, arguments, rows) for func, name in zip(self.funcs, self.names, strict=True)]


def _name_of(func: Any) -> str:
    inner = getattr(func, "func", func)  # of a `functools.partial`
    return getattr(inner, "__name__", type(func).__name__)


def _call(func: Any, name: str, arguments: dict[str, Any], rows: Rows) -> list[float]:
    signature = inspect.signature(func)
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    given = {key: value for key, value in arguments.items() if takes_all or key in signature.parameters}
    if "data_rows" in signature.parameters:
        given["data_rows"] = rows
    try:
        signature.bind(**given)
    except TypeError as error:
        raise QuZOError(
            f"The reward function {name} cannot be called: {error}. It may take {', '.join(arguments)}, by name."
        ) from None
    values = func(**given)
    if hasattr(values, "tolist"):
        values = values.tolist()
    count = len(arguments["prompts"])
    if not isinstance(values, list | tuple) or len(values) != count:
        found = f"a list of {len(values)}" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
        raise QuZOError(f"The reward function {name} returned {found}. Return a list of {count}, one a completion.")
    return [_number(value, name) for value in values]


def _number(value: Any, name: str) -> float:
    if value is None:
        return math.nan
    try:
        if not isinstance(value, str) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError):
        pass
    raise QuZOError(f"The reward function {name} returned {value!r}. Return finite numbers, or None to skip a row.")
