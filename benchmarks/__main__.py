"""Measure the rows of one table of docs/benchmarks.md."""

import argparse
import importlib
import pkgutil
from pathlib import Path

from benchmarks import suites, tables
from benchmarks.runner import Runner, describe_machine

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suite", choices=[*SUITES, "page"], help="`page` only rewrites the tables from stored results")
    parser.add_argument("rows", nargs="*", help="only rows whose name holds one of these texts, or that one names")
    parser.add_argument("--list", action="store_true", help="print the names of the rows, and measure nothing")
    parser.add_argument("--store", action="store_true", help="keep each cell in benchmarks/results, and on the page")
    parser.add_argument("--until", metavar="COLUMN", help="end each row after this column")
    parser.add_argument("--data", type=Path, help="a folder with NAME/train.jsonl and NAME/validation.jsonl")
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"), help="for models and finished runs")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--seeds", type=int, default=1, help="of each tuning run, where a suite takes several")
    parser.add_argument("--search", action="store_true", help="search again for a rival's settings that are on record")
    parser.add_argument(
        "--keep_lora", action="store_true", help="in `quality`, use LoRA's cell where this machine stored one"
    )
    parser.add_argument("--minutes", type=float, default=180.0, help="in `paper_trial`, the time that its rows share")
    return parser


def select(names: list[str], texts: list[str]) -> list[str]:
    """A row's whole name selects that row alone, though it may be part of others."""
    selected = []
    for text in texts or [""]:
        matches = [name for name in names if text.lower() in name.lower()]
        if not matches:
            raise SystemExit(f"No row has {text!r} in its name. --list prints them.")
        selected += [text] if text in names else matches
    return list(dict.fromkeys(selected))


def main(arguments: list[str] | None = None) -> None:
    options = make_parser().parse_intermixed_args(arguments)
    if options.suite == "page":
        tables.write_page()
        return
    suite = importlib.import_module(f"benchmarks.suites.{options.suite}")
    names = select(list(suite.ROWS), options.rows)
    if options.list:
        print("\n".join(names))
        return
    machine = describe_machine(options.device)
    runner = Runner(options.work, options.data, options.device, options.seeds, options.search, minutes=options.minutes)
    if options.keep_lora:
        runner.stored = tables.read_results(options.suite).get(machine, {})
    rows: tables.Rows = {}
    for name in names:
        rows[name] = {}
        for column, cell in suite.measure(runner, suite.ROWS[name]):
            rows[name][column] = cell
            print(f"{name}: {column}: {cell}", flush=True)
            if options.store:
                tables.store_row(options.suite, machine, name, rows[name], order=list(suite.ROWS))
            if column == options.until:
                break
    print(f"\n{tables.render(options.suite, machine, rows)}")


if __name__ == "__main__":
    main()
