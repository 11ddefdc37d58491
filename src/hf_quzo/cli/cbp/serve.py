"""`quzo cbp serve`"""

from typing import Any

from hf_quzo import blackbox
from hf_quzo.cli.parsing import Parser

LIMITS = vars(blackbox.Limits())


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s --generator DIR [options]"
    parser.epilog = "Users must send the token in QUZO_API_TOKEN."
    parser.add_argument("--generator", required=True, metavar="DIR", help="a folder from `quzo cbp pretrain`")
    parser.add_argument("--model", metavar="ID", help="where the generator's model is, if it has moved")
    parser.add_argument("--public_data", nargs="+", metavar="FILE", help="publish these texts, not the generator's")
    parser.add_argument("--host", help="the address to listen on; any but this machine's own needs TLS (127.0.0.1)")
    parser.add_argument("--port", type=int, metavar="N", help="(8000)")
    parser.add_argument("--tls_cert", metavar="PEM", help="serve HTTPS with this certificate")
    parser.add_argument("--tls_key", metavar="PEM", help="and this key")
    limits = parser.add_argument_group("limits")
    for name, value in LIMITS.items():
        limits.add_argument(f"--max_{name}", type=int, metavar="N", help=f"({value})")


def run(arguments: dict[str, Any]) -> None:
    limits = blackbox.Limits(**{name: arguments.pop(f"max_{name}", value) for name, value in LIMITS.items()})
    blackbox.serve(**arguments, limits=limits)
