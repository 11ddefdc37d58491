"""`quzo export`"""

from typing import Any

from hf_quzo import workflow
from hf_quzo.cli import flags
from hf_quzo.cli.parsing import Parser


def add_arguments(parser: Parser) -> None:
    flags.add_model(parser, "a tuned model or adapter: a folder or a Hub id")
    parser.add_argument("--output_dir", required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--format", metavar="KIND", help="float, or with the same codes gguf, gguf-lora or compressed-tensors (float)"
    )
    parser.add_argument("--dtype", metavar="TYPE", help="float32, bfloat16 or float16 (the model's own)")


def run(arguments: dict[str, Any]) -> None:
    workflow.export(**arguments)
