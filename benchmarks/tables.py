"""The stored results, one JSON file for each suite, and the tables of docs/benchmarks.md that are made from them."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from filelock import FileLock

RESULTS = Path(__file__).resolve().parent / "results"
PAGE = RESULTS.parents[1] / "docs/benchmarks.md"
TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
AMOUNTS = ("loss", "mean_absolute_error")  # the other metrics are shares

Cells = Iterator[tuple[str, str]]  # each with the name of its column
Rows = dict[str, dict[str, str]]  # the cells, by the name of the row and then of the column


def read_results(suite: str) -> dict[str, Rows]:
    """By machine, since a table never mixes two."""
    path = RESULTS / f"{suite}.json"
    return json.loads(path.read_text(encoding="utf-8"))["machines"] if path.exists() else {}


def store_row(suite: str, machine: str, name: str, cells: dict[str, str], order: Sequence[str]) -> None:
    """It replaces that row on any machine, and rows that `order` no longer names are dropped.

    Several processes may store rows at once.
    """
    with FileLock(RESULTS / ".lock"):
        stored = read_results(suite)
        for rows in stored.values():
            rows.pop(name, None)
        stored.setdefault(machine, {})[name] = cells
        ordered = {where: {key: rows[key] for key in order if key in rows} for where, rows in stored.items()}
        results = {"version": 2, "machines": {where: rows for where, rows in ordered.items() if rows}}
        text = json.dumps(results, indent=1, ensure_ascii=False)
        (RESULTS / f"{suite}.json").write_text(text + "\n", encoding="utf-8")
        write_page()


def render(suite: str, machine: str, rows: Rows) -> str:
    fullest_first = sorted(rows.values(), key=len, reverse=True)
    columns = list(dict.fromkeys(column for cells in fullest_first for column in cells))
    lines = [f"`python -m benchmarks {suite}`, on {machine}:", "", _line(["", *columns])]
    lines.append("|---" * (len(columns) + 1) + "|")
    for name, cells in rows.items():
        lines.append(_line([name, *(cells.get(column, "") for column in columns)]))
    return "\n".join(lines)


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def fresh_page() -> str:
    """The page, with each table as the stored results give it."""

    def fill(match: re.Match[str]) -> str:
        opening, suite, closing = match.groups()
        rendered = [render(suite, machine, rows) for machine, rows in read_results(suite).items()]
        text = "\n\n".join(rendered) or f"`python -m benchmarks {suite}` has no stored results."
        return f"{opening}{text}\n\n{closing}"

    return TABLE.sub(fill, PAGE.read_text(encoding="utf-8"))


def write_page() -> None:
    PAGE.write_text(fresh_page(), encoding="utf-8")


def mean(runs: Sequence[dict[str, Any]], name: str) -> float:
    return fmean(run[name] for run in runs)


def score_cell(runs: Sequence[dict[str, Any]], metric: str) -> str:
    """The mean, in percent unless it is a loss or an error, and half the range if there are several runs."""
    if metric in AMOUNTS:
        scores = [run[metric] for run in runs]
        form = ".3f"
    else:
        scores = [100 * run[metric] for run in runs]
        form = ".1f"
    if len(scores) == 1:
        return f"{scores[0]:{form}}"
    return f"{fmean(scores):{form}} ± {(max(scores) - min(scores)) / 2:{form}}"


def mebibytes(count: float) -> str:
    return f"{count / 2**20:,.0f}"
