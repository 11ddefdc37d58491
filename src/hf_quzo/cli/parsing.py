"""From the command line and a YAML file to a command's keyword arguments."""

import argparse
import difflib
import json
from pathlib import Path
from typing import Any, NoReturn

import yaml

from hf_quzo.errors import QuZOError


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, and leaves out of the options whatever was not given."""

    takes_config_fields = False  # may any QuZOConfig field be given as a flag?

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"allow_abbrev": False, "argument_default": argparse.SUPPRESS, **kwargs})

    def error(self, message: str) -> NoReturn:
        raise QuZOError(f"{message}. See `{self.prog} --help`.")

    @property
    def flags(self) -> list[str]:
        return list(self._option_string_actions)


def parse_options(parser: Parser, argv: list[str]) -> dict[str, Any]:
    argv = [_with_underscores(argument) for argument in argv]
    if "--config" in parser.flags:
        finder = Parser(prog=parser.prog, add_help=False)
        finder.add_argument("--config", default=None)
        found, argv = finder.parse_known_args(argv)
        # The file's flags come first, so that those of the command line win.
        argv = _flags_from_yaml(Path(found.config), parser) + argv if found.config else argv
    known, rest = parser.parse_known_args(argv)
    if rest and not parser.takes_config_fields:
        _refuse(rest[0], parser, parser.flags)
    config_fields = _config_fields(rest, parser) if rest else {}
    return config_fields | vars(known)


def _with_underscores(argument: str) -> str:
    """--output-dir means --output_dir."""
    name, equals, value = argument.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if name.startswith("--") and " " not in name else argument


def _flags_from_yaml(path: Path, parser: Parser) -> list[str]:
    try:
        # Every scalar stays text, as on the command line: YAML would read the label words yes and no as booleans.
        settings = yaml.load(path.read_bytes(), Loader=yaml.BaseLoader) or {}
    except yaml.YAMLError as error:
        raise QuZOError(f"{path} is not valid YAML (quote a template that starts with a brace): {error}") from None
    if not isinstance(settings, dict):
        raise QuZOError(f"{path} must hold one option a line, such as `max_steps: 100`.")
    flags = []
    for name, value in settings.items():
        flag = _with_underscores(f"--{name}")
        action = parser._option_string_actions.get(flag)
        if value in ("", "null", "~"):
            continue
        if action is not None and action.nargs == 0:
            if str(value).lower() in ("true", "yes", "on", "1"):
                flags.append(flag)
        elif action is None and isinstance(value, list):
            flags += [flag, *map(str, value)]
        else:
            flags.append(f"{flag}={value if isinstance(value, str) else json.dumps(value)}")
    return flags


def _config_fields(argv: list[str], parser: Parser) -> dict[str, Any]:
    from transformers import HfArgumentParser

    from hf_quzo.training import QuZOConfig

    fields = HfArgumentParser(QuZOConfig, allow_abbrev=False, add_help=False)
    fields.error = parser.error
    for action in fields._actions:
        action.default = argparse.SUPPRESS
    known, rest = fields.parse_known_args(argv)
    if rest:
        with_underscores = [flag for flag in fields._option_string_actions if "-" not in flag[2:]]
        _refuse(rest[0], parser, parser.flags + with_underscores)
    return vars(known)


def _refuse(argument: str, parser: Parser, flags: list[str]) -> NoReturn:
    name = argument.partition("=")[0]
    nearest = difflib.get_close_matches(name, flags, 1) if name.startswith("-") else []
    parser.error(f"unknown option {name}" + "".join(f" (did you mean {flag}?)" for flag in nearest))
