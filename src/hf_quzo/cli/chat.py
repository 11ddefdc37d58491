"""`quzo chat`"""

from typing import Any

from hf_quzo import workflow
from hf_quzo.cli import flags
from hf_quzo.cli.parsing import Parser


def add_arguments(parser: Parser) -> None:
    parser.epilog = "Type a line and press Enter. Ctrl-D ends the conversation."
    flags.add_model(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument("--max_new_tokens", type=int, metavar="N", help="the longest reply (256)")


def run(arguments: dict[str, Any]) -> None:
    workflow.chat(**arguments)
