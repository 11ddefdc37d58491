"""`quzo eval`"""

from typing import Any

from hf_quzo import workflow
from hf_quzo.cli import flags
from hf_quzo.cli.parsing import Parser


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s --model ID --data FILE [options]"
    parser.epilog = "A model from `quzo train` is scored on its own task, unless you define another."
    flags.add_model(parser)
    flags.add_data(parser)
    parser.add_argument("--output", metavar="JSON", help="also write the scores to this file")
    parser.add_argument("--overwrite", action="store_true", help="replace --output, even if it is a file of yours")
    parser.add_argument("--weights", metavar="TYPE", help=f"{flags.WEIGHTS}, or none for float (as saved, or int8)")
    parser.add_argument("--activations", metavar="TYPE", help="auto, int8 or float (as saved)")
    parser.add_argument("--batch_size", type=int, metavar="N", help="rows at a time (as in training, or 16)")
    parser.add_argument("--quiet", action="store_true", help="print no progress and no report")
    flags.add_task(parser)


def run(arguments: dict[str, Any]) -> None:
    workflow.evaluate(**arguments)
