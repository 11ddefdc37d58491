"""`quzo predict`"""

from typing import Any

from hf_quzo import workflow
from hf_quzo.cli import flags
from hf_quzo.cli.parsing import Parser


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s --model DIR [--data FILE] [--output FILE] [options]"
    parser.epilog = "Without --data, rows or lines of text are read from standard input."
    flags.add_model(parser, "a folder or Hub id from `quzo train`")
    flags.add_data(parser, required=False)
    parser.add_argument("--output", metavar="FILE", help="the same rows, with a prediction column (standard output)")
    parser.add_argument("--overwrite", action="store_true", help="replace --output, even if it is a file of yours")
    parser.add_argument("--batch_size", type=int, metavar="N", help="rows at a time (as in training)")
    flags.add_limits(parser.add_argument)
    parser.add_argument("--quiet", action="store_true", help="print no progress")


def run(arguments: dict[str, Any]) -> None:
    arguments = {"data": "-", "output": "-"} | arguments
    workflow.predict(**arguments)
