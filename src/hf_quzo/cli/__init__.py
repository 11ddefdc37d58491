"""The `quzo` command. Each command's module has `add_arguments(parser)` and `run(options)`, and nothing else."""

import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from hf_quzo.cli.allocator import return_freed_memory
from hf_quzo.cli.parsing import Parser, parse_options
from hf_quzo.errors import QuZOError

# name: (module, summary)
COMMANDS = {
    "train": ("hf_quzo.cli.train", "tune a model on a data file, and score it before and after"),
    "predict": ("hf_quzo.cli.predict", "add a tuned model's predictions to a file"),
    "chat": ("hf_quzo.cli.chat", "talk to a model in the terminal"),
    "eval": ("hf_quzo.cli.evaluate", "score any model on any task"),
    "export": ("hf_quzo.cli.export", "write a model for transformers, llama.cpp or vLLM"),
    "estimate": ("hf_quzo.cli.estimate", "predict the memory and the time of a run"),
    "cbp": ("", "customise a provider's model through its API"),
}
CBP_COMMANDS = {
    "pretrain": ("hf_quzo.cli.cbp.pretrain", "provider: train a prompt generator on a domain's tasks"),
    "serve": ("hf_quzo.cli.cbp.serve", "provider: score users' inputs under their vectors, over HTTP"),
    "tune": ("hf_quzo.cli.cbp.tune", "user: search for a vector that suits your task"),
    "predict": ("hf_quzo.cli.cbp.predict", "user: add the provider's predictions under your vector to a file"),
}

_MISTAKE = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    if argv is None:  # the process is ours
        return_freed_memory()
    try:
        _run(list(sys.argv[1:] if argv is None else argv))
    except (QuZOError, OSError, MemoryError, RuntimeError) as error:
        if os.environ.get("QUZO_DEBUG") or not (isinstance(error, QuZOError | OSError) or _is_out_of_memory(error)):
            raise
        print(f"quzo: error: {_one_line(error)}", file=sys.stderr)
        return _MISTAKE if isinstance(error, QuZOError) else 1
    except KeyboardInterrupt:
        print("quzo: interrupted. A training run resumes when you repeat its command.", file=sys.stderr)
        return _INTERRUPTED
    return 0


def _run(argv: list[str], prog: str = "quzo", table: dict[str, tuple[str, str]] = COMMANDS) -> None:
    parser = Parser(prog=prog, description="Fine-tune quantized language models with forward passes only.")
    parser.add_argument("--version", action="version", version=f"hf_quzo {version('hf_quzo')}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, (_, summary) in table.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).command
    if name is None:
        parser.print_help()
        return
    if name == "cbp":
        _run(argv[1:], "quzo cbp", CBP_COMMANDS)
        return
    module, summary = table[name]
    command = import_module(module)
    parser = Parser(prog=f"{prog} {name}", description=f"{summary[0].upper()}{summary[1:]}.")
    command.add_arguments(parser)
    command.run(parse_options(parser, argv[1:]))


def _is_out_of_memory(error: BaseException) -> bool:
    """torch raises a RuntimeError, in other words for each device."""
    said = isinstance(error, RuntimeError) and re.search(r"out of memory|DefaultCPUAllocator", str(error))
    return isinstance(error, MemoryError) or bool(said)


def _one_line(error: BaseException) -> str:
    if _is_out_of_memory(error):
        return "Out of memory. Try a smaller --batch_size or --max_length, or --weights int4."
    text = str(error)
    if isinstance(error, OSError) and error.filename and error.strerror:
        text = f"{error.filename}: {error.strerror}."
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
