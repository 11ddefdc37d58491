"""`quzo cbp`: the two sides of black-box tuning."""

from pathlib import Path
from typing import Any

from hf_quzo import blackbox
from hf_quzo.cli.parsing import Parser
from hf_quzo.errors import QuZOError


def add_backend(parser: Parser, audit_log: str) -> None:
    add = parser.add_argument_group("the provider (its token is read from QUZO_API_TOKEN)").add_argument
    add("--server", metavar="URL", help="such as https://provider.example:8000; http only on this machine")
    add("--ca_file", metavar="PEM", help="trust this certificate for the server")
    add("--audit_log", metavar="FILE", help=f"where every request is recorded ({audit_log})")
    add("--generator", metavar="DIR", help="in place of --server: run a generator in this process, for a trial")


def take_backend_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Moves the options of `add_backend` out of the arguments."""
    return {name: arguments.pop(name, None) for name in ("server", "ca_file", "audit_log", "generator")}


def open_backend(options: dict[str, Any], usual_audit_log: Path) -> Any:
    server = options["server"]
    generator = options["generator"]
    if (server is None) == (generator is None):
        raise QuZOError("Give --server, or --generator for a trial in this process.")
    if generator is not None:
        return blackbox.Provider.open(generator)
    audit_log = options["audit_log"] or usual_audit_log
    return blackbox.BlackBoxClient(server, ca_file=options["ca_file"], audit_log=audit_log)
