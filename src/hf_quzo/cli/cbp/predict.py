"""`quzo cbp predict`"""

from pathlib import Path
from typing import Any

from hf_quzo import blackbox
from hf_quzo.blackbox.user.audit import AUDIT_FILE
from hf_quzo.cli import cbp, flags
from hf_quzo.cli.parsing import Parser


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s --server URL --vector DIR --data FILE --output FILE [options]"
    parser.epilog = "The server must read a text to answer it, so this sends the prompt's columns, and no other."
    parser.add_argument("--vector", required=True, metavar="DIR", help="a folder from `quzo cbp tune`")
    flags.add_data(parser)
    parser.add_argument("--output", required=True, metavar="FILE", help="the same rows, with a prediction column")
    parser.add_argument("--overwrite", action="store_true", help="replace a file of your own at --output")
    parser.add_argument("--quiet", action="store_true", help="print no progress")
    cbp.add_backend(parser, f"OUTPUT.{AUDIT_FILE}")


def run(arguments: dict[str, Any]) -> None:
    # The log holds the rows' texts, so it goes beside the output, which does too, and not into the vector's folder.
    audit_log = Path(f"{arguments['output']}.{AUDIT_FILE}")
    backend = cbp.open_backend(cbp.take_backend_options(arguments), audit_log)
    blackbox.predict(backend, **arguments)
