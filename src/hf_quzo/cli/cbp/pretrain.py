"""`quzo cbp pretrain`"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_quzo import blackbox
from hf_quzo.cli import flags
from hf_quzo.cli.parsing import Parser, parse_options
from hf_quzo.tasks import TaskOptions


def add_arguments(parser: Parser) -> None:
    flags.add_model(parser)
    parser.add_argument(
        "--data", required=True, nargs="+", metavar="TASK", help="a file, folder or Hub id for each task"
    )
    parser.add_argument(
        "--recipes", metavar="DIR", help="holds NAME.yaml, with its task's options, for data called NAME"
    )
    parser.add_argument(
        "--public_data", nargs="+", metavar="FILE", help="publish these texts, for users who send none of their own"
    )
    parser.add_argument("--output_dir", required=True, metavar="DIR", help="for the generator")
    flags.add_encoding(parser)
    parser.add_argument("--weights", metavar="TYPE", help=f"{flags.WEIGHTS} (int8)")
    parser.add_argument("--method", metavar="HOW", help="backprop, or forward for forward passes only (backprop)")
    parser.add_argument("--layout", metavar="WHERE", help="deep, or prefix for soft tokens before the input (deep)")
    parser.add_argument("--max_steps", type=int, metavar="N", help="steps of about 512 tokens (200)")
    parser.add_argument("--seed", type=int, metavar="N")
    parser.add_argument("--overwrite", action="store_true", help="replace the generator in --output_dir")
    parser.add_argument("--quiet", action="store_true", help="print no progress")


def run(arguments: dict[str, Any]) -> None:
    recipes = arguments.pop("recipes", None)
    given = {"encoding": arguments.pop("encoding")} if "encoding" in arguments else {}
    for name in ("data", "public_data"):
        arguments[name] = [(source, replace(_recipe(recipes, source), **given)) for source in arguments.get(name, ())]
    blackbox.pretrain(**arguments)


def _recipe(folder: str | None, source: str) -> TaskOptions:
    files = {path.stem: path for path in Path(folder).iterdir() if path.suffix == ".yaml"} if folder else {}
    recipe = files.get(Path(source).stem)
    if recipe is None:
        return TaskOptions()
    parser = Parser(prog="quzo cbp pretrain")
    parser.add_argument("--config")
    flags.add_encoding(parser)
    flags.add_task(parser, limits=False)
    return TaskOptions(**parse_options(parser, ["--config", str(recipe)]))
