"""`quzo estimate`"""

from typing import Any

from hf_quzo import workflow
from hf_quzo.cli import flags
from hf_quzo.cli.parsing import Parser


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s --model ID [--data FILE] [options]"
    flags.add_model(parser)
    flags.add_data(parser, required=False)
    parser.add_argument("--no_trial", action="store_true", help="give the memory alone, and never load the weights")
    parser.add_argument("--output", metavar="JSON", help="also write the figures to this file")
    parser.add_argument("--overwrite", action="store_true", help="replace --output, even if it is a file of yours")
    flags.add_task(parser)
    flags.add_tuning(parser)


def run(arguments: dict[str, Any]) -> None:
    workflow.estimate(**arguments)
