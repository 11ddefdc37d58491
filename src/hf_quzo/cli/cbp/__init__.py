"""`quzo cbp`: the two sides of black-box tuning."""

from typing import Any

from hf_quzo import blackbox
from hf_quzo.cli.parsing import Parser
from hf_quzo.errors import QuZOError


def add_backend(parser: Parser) -> None:
    add = parser.add_argument_group("the provider (its token is read from QUZO_API_TOKEN)").add_argument
    add("--server", metavar="URL", help="such as https://provider.example:8000")
    add("--ca_file", metavar="PEM", help="trust this certificate for the server")
    add("--audit_log", metavar="FILE", help="where every request is recorded (audit.jsonl beside the vector)")
    add("--generator", metavar="DIR", help="in place of --server: run a generator in this process, for a trial")


def take_backend(arguments: dict[str, Any], audit_log: Any) -> Any:
    """Moves the options of `add_backend` out of the arguments."""
    server, generator = arguments.pop("server", None), arguments.pop("generator", None)
    ca_file, audit_log = arguments.pop("ca_file", None), arguments.pop("audit_log", audit_log)
    if (server is None) == (generator is None):
        raise QuZOError("Give --server, or --generator for a trial in this process.")
    if generator is not None:
        return blackbox.Provider.open(generator)
    return blackbox.BlackBoxClient(server, ca_file=ca_file, audit_log=audit_log)
