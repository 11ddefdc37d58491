"""`quzo cbp predict`"""

from pathlib import Path
from typing import Any

from hf_quzo import blackbox
from hf_quzo.blackbox.user.tuner import AUDIT_FILE
from hf_quzo.cli import cbp, flags
from hf_quzo.cli.parsing import Parser


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s --server URL --vector DIR --data FILE --output FILE [options]"
    parser.epilog = "Prediction sends the rows' texts to the server, even if the vector was tuned on public ones."
    parser.add_argument("--vector", required=True, metavar="DIR", help="a folder from `quzo cbp tune`")
    flags.add_data(parser)
    parser.add_argument("--output", required=True, metavar="FILE", help="the same rows, with a prediction column")
    parser.add_argument("--quiet", action="store_true", help="print no progress")
    cbp.add_backend(parser)


def run(arguments: dict[str, Any]) -> None:
    blackbox.predict(cbp.take_backend(arguments, Path(arguments["vector"], AUDIT_FILE)), **arguments)
