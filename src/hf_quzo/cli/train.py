"""`quzo train`"""

from typing import Any

from hf_quzo import workflow
from hf_quzo.cli import flags
from hf_quzo.cli.parsing import Parser


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s --model ID --data FILE --output_dir DIR [options]"
    flags.add_model(parser)
    flags.add_data(parser)
    parser.add_argument("--output_dir", metavar="DIR", help="for the model; repeat the command to resume a run")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in --output_dir")
    parser.add_argument("--dry_run", action="store_true", help="only show the task, label counts and examples")
    parser.add_argument("--quiet", action="store_true", help="print no progress and no report")
    flags.add_task(parser)
    add = flags.add_tuning(parser)
    add("--max_minutes", type=float, metavar="M", help="take only as many steps as fit in this time")


def run(arguments: dict[str, Any]) -> None:
    workflow.train(**arguments)
