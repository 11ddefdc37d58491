"""The flags that several commands share."""

import argparse
import json
from typing import Any

from hf_quzo.cli.parsing import Parser

WEIGHTS = "int8, int4, int2 or float8"
_REWARDS = "exact, f1, regex:PATTERN, json, json:SCHEMA.json or FILE.py:NAME"


class _OneOrSeveral(argparse.Action):
    """Stores one value as it is, and several as a list. A list in a YAML file arrives as JSON."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if len(values) == 1 and values[0].startswith('["'):
            values = json.loads(values[0])
        setattr(namespace, self.dest, values[0] if len(values) == 1 else values)


class _AddedUp(argparse.Action):
    """Gathers the values of a flag that may be repeated."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if len(values) == 1 and values[0].startswith('["'):
            values = json.loads(values[0])
        setattr(namespace, self.dest, [*getattr(namespace, self.dest, ()), *values])


def add_model(parser: Parser, description: str = "a Hub id, a folder, a .gguf file or owner/repo:Q4_K_M") -> None:
    parser.add_argument("--model", required=True, metavar="ID", help=description)


def add_data(parser: Parser, *, required: bool = True) -> None:
    description = "CSV, TSV, JSON, JSONL, Parquet, xlsx, Markdown or text files, a folder of them, or a Hub id"
    parser.add_argument("--data", required=required, nargs="+", action=_OneOrSeveral, metavar="FILE", help=description)
    add_encoding(parser)
    parser.add_argument("--config", metavar="YAML", help="read any of these options from a file")


def add_encoding(parser: Parser) -> None:
    parser.add_argument("--encoding", metavar="NAME", help="of text files, such as utf-8 or cp1251 (detected)")


def add_task(parser: Parser, *, limits: bool = True) -> None:
    add = parser.add_argument_group("the task (inferred unless given)").add_argument
    add(
        "--task",
        metavar="KIND",
        help="classification, multiple_choice, multi_label, regression, generation, preference, feedback or text",
    )
    add("--template", type=_template, metavar="TEXT", help=r"the prompt, such as 'Q: {text}\nType:'")
    add("--text_columns", type=_names, metavar="A,B", help="the columns for the prompt, instead of a template")
    add("--label_column", metavar="NAME", help="the column with the answers")
    add("--label_words", type=_words, metavar="A,B", help="a word for each label in sorted order, or 0=bad,1=good")
    add("--choice_columns", type=_names, metavar="A,B", help="the column or columns with the options")
    add("--answer_format", metavar="HOW", help="how answers name options: key, letter, index, number or text")
    if limits:
        add_limits(add)
        add("--reward", nargs="+", action=_AddedUp, metavar="HOW", help=f"judge generated text by {_REWARDS}")


def add_limits(add: Any) -> None:
    add("--max_length", type=int, metavar="N", help="tokens a row (what the model's context and the memory allow)")
    add("--max_new_tokens", type=int, metavar="N", help="the longest text to generate (from the training answers)")
    add("--task_file", metavar="FILE", help="use the task that was saved with another model")


def add_tuning(parser: Parser) -> Any:
    parser.takes_config_fields = True
    parser.epilog = "Any other field of QuZOConfig or TrainingArguments works as a flag too, such as --seed 1."
    add = parser.add_argument_group("tuning").add_argument
    add("--eval_data", metavar="FILE", help="rows to score on (the validation split, or else a tenth of --data)")
    add("--weights", metavar="TYPE", help=f"{WEIGHTS} (int8)")
    add("--estimator", metavar="NAME", help="such as probe, qrge2, qrge1 or mezo (auto)")
    add("--peft", metavar="lora", help="train a LoRA adapter, and leave the weights as they are")
    add("--chat_template", metavar="JINJA", help="use and save this chat template in place of the model's")
    add("--beta", type=float, metavar="B", help="with --reward, a KL penalty that holds the model near its start (0)")
    add("--shots", type=int, metavar="K", help="train on K rows of each class")
    add("--batch_size", type=int, metavar="N", help="rows a step (16)")
    add("--max_steps", type=int, metavar="N", help="steps to take (chosen from the size of the data)")
    return add


def _template(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t")


def _names(text: str) -> Any:
    """A list with commas, or JSON for items that contain commas themselves."""
    return json.loads(text) if text[:2] in ('["', '{"') else [item.strip() for item in text.split(",")]


def _words(text: str) -> Any:
    words = _names(text)
    if isinstance(words, list) and all("=" in str(word).strip("=") for word in words):
        return dict(word.rsplit("=", 1) for word in words)
    return words
