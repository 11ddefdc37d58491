"""`quzo cbp tune`"""

from dataclasses import fields
from pathlib import Path
from typing import Any

from hf_quzo import blackbox
from hf_quzo.blackbox.user.audit import AUDIT_FILE
from hf_quzo.cli import cbp, flags
from hf_quzo.cli.parsing import Parser


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s --server URL --data FILE --output_dir DIR [options]"
    parser.epilog = "None of your texts is sent without --send_texts. The search is on public ones, labelled locally."
    flags.add_data(parser)
    add = parser.add_argument
    add("--output_dir", required=True, metavar="DIR", help="for the vector; repeat the command to resume a run")
    add("--budget", type=int, metavar="N", help="evaluations of one vector on one batch; 0 keeps z0 (600)")
    add(
        "--public_data",
        metavar="FILE",
        help="texts that are no secret, to search on (those that the provider publishes)",
    )
    add("--send_texts", action="store_true", help="search on your own texts, which sends them to the provider")
    add("--local_model", metavar="ID", help="learns your rows, and labels the public ones (HuggingFaceTB/SmolLM2-135M)")
    add("--local_steps", type=int, metavar="N", help="steps to tune it for (chosen from the size of the data)")
    add("--search", metavar="HOW", help="guided, or cma for plain CMA-ES (guided)")
    add("--population", type=int, metavar="N", help="vectors a generation (grows with the budget; 20 for cma)")
    add("--batch_size", type=int, metavar="N", help="rows an evaluation (32)")
    add("--no_calibration", dest="calibrate", action="store_false", help="leave the label scores as they come")
    add("--seed", type=int, metavar="N")
    add("--dry_run", action="store_true", help="only print what would be sent")
    add("--overwrite", action="store_true", help="replace the run in --output_dir")
    add("--quiet", action="store_true", help="print no progress and no report")
    cbp.add_backend(parser, f"{AUDIT_FILE} in --output_dir")
    flags.add_task(parser, limits=False)


def run(arguments: dict[str, Any]) -> None:
    names = {field.name for field in fields(blackbox.CBPConfig)} & arguments.keys()
    config = blackbox.CBPConfig(**{name: arguments.pop(name) for name in names})
    backend_options = cbp.take_backend_options(arguments)
    if arguments.pop("dry_run", False):
        blackbox.CBPTuner(None, config).dry_run(**arguments)
    else:
        backend = cbp.open_backend(backend_options, Path(config.output_dir, AUDIT_FILE))
        blackbox.CBPTuner(backend, config).tune(**arguments)
