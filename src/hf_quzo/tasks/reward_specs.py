"""From what `--reward` takes to a reward function: one that is built in, or one in the user's Python file."""

import hashlib
import json
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import listed, lookup
from hf_quzo.tasks.generation import read_references
from hf_quzo.tasks.reward_calls import RewardFunc
from hf_quzo.tasks.task import Example
from hf_quzo.tasks.template import Prompt
from hf_quzo.tasks.text_match import is_exact, word_f1

FORMS = "exact, f1, regex:PATTERN, json, json:SCHEMA.json or FILE.py:NAME"
AGAINST_ANSWERS: dict[str, Callable[[str, Example], float]] = {"exact": is_exact, "f1": word_f1}
OFF_SCHEMA = 0.5  # for an object or a list that parses, and breaks the schema


def load_reward(spec: str, answer_column: str) -> RewardFunc:
    """Runs the user's file, if it names one."""
    kind, _, argument = spec.partition(":")
    if spec in AGAINST_ANSWERS:
        return _against_answers(spec, answer_column)
    if kind == "regex":
        return _of_each_text("regex", _matcher(argument))
    if kind == "json":
        return _of_each_text("json", _json_scorer(_file_of(spec)))
    return _function_in_file(spec)


def digest_of(specs: Sequence[str]) -> str:
    """Of the files that they name. Raises for a spec of no known form, or a file that is not there."""
    paths = filter(None, map(_file_of, specs))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()


def _file_of(spec: str) -> Path | None:
    kind, _, argument = spec.partition(":")
    if spec in (*AGAINST_ANSWERS, "json") or (kind == "regex" and argument):
        return None
    name = argument if kind == "json" else spec.rpartition(":")[0]
    if kind != "json" and spec.endswith(".py"):
        raise QuZOError(f"Name the function too: --reward {spec}:NAME.")
    if kind != "json" and not name.endswith(".py"):
        raise QuZOError(f"--reward takes {FORMS}, not {spec!r}.")
    path = Path(name).expanduser()
    if not path.is_file():
        raise QuZOError(f"There is no file {name}, which --reward names.")
    return path


def _text_of(completion: Any) -> str:
    return (completion if isinstance(completion, str) else completion[-1]["content"]).strip()


def _of_each_text(name: str, score: Callable[[str], float]) -> RewardFunc:
    def reward(completions: list[Any]) -> list[float]:
        return [score(_text_of(completion)) for completion in completions]

    reward.__name__ = name
    return reward


def _against_answers(name: str, column: str) -> RewardFunc:
    def reward(completions: list[Any], data_rows: list[Any]) -> list[float]:
        examples = (Example(Prompt(("",), ()), references=read_references(lookup(row, column))) for row in data_rows)
        return list(map(AGAINST_ANSWERS[name], map(_text_of, completions), examples))

    reward.__name__ = name
    return reward


def _matcher(pattern: str) -> Callable[[str], float]:
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise QuZOError(f"--reward regex:{pattern} is not a regular expression ({error}).") from None
    return lambda text: float(compiled.fullmatch(text) is not None)


def _json_scorer(schema_file: Path | None) -> Callable[[str], float]:
    fits = _schema_check(schema_file) if schema_file else lambda value: isinstance(value, dict | list)

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    def score(text: str) -> float:
        try:
            value = json.loads(text, parse_constant=refuse)
        except (ValueError, RecursionError):
            return 0.0
        if fits(value):
            return 1.0
        return OFF_SCHEMA if isinstance(value, dict | list) else 0.0

    return score


def _schema_check(path: Path) -> Callable[[Any], bool]:
    import jsonschema  # slow to import
    import referencing.exceptions

    try:
        schema = json.loads(path.read_bytes())
        kind = jsonschema.validators.validator_for(schema)
        kind.check_schema(schema)
    except (ValueError, TypeError, jsonschema.SchemaError) as error:
        raise QuZOError(f"{path} is not a JSON schema: {getattr(error, 'message', error)}.") from None
    validator = kind(schema, registry=referencing.Registry())  # which fetches nothing

    def fits(value: Any) -> bool:
        try:
            return validator.is_valid(value)
        except referencing.exceptions.Unresolvable as error:
            raise QuZOError(f"{path} refers to {error.ref}, which it does not hold. Put that under $defs.") from None

    return fits


def _function_in_file(spec: str) -> RewardFunc:
    """As in a script, the file can import those beside it."""
    path = _file_of(spec)
    assert path is not None
    name = spec.rpartition(":")[2]
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        defined = runpy.run_path(str(path))
    except Exception as error:
        raise QuZOError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    if not callable(defined.get(name)):
        names = [key for key, value in defined.items() if callable(value) and not key.startswith("_")]
        raise QuZOError(f"{path} has no function {name!r}. It has: {listed(names) or 'none'}.")
    return defined[name]
