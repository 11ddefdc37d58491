"""Membership tests against the searches of `black_box` on Financial PhraseBank, as AUCs."""

from typing import Any

from benchmarks.membership import membership
from benchmarks.runner import Runner
from benchmarks.suites.black_box import DEFAULT_BUDGET, FINANCE, SENDING, generator_for, search
from benchmarks.tables import Cells, mean

ROWS = {"nothing private sent": ("private", DEFAULT_BUDGET), "`--send_texts`": ("sending", DEFAULT_BUDGET | SENDING)}


def measure(runner: Runner, row: tuple[str, dict[str, Any]]) -> Cells:
    way, settings = row
    ours = {"generator": generator_for(runner, FINANCE)}
    runs = []
    for seed in range(runner.seeds):
        folder = search(runner, FINANCE, way, ours, settings, seed)[0]
        runs.append(runner.run(membership, task=FINANCE.held_out, folder=folder, seed=seed, **ours))
    yield "from the requests", f"{mean(runs, 'requests'):.2f}"
    yield "from the vector", f"{mean(runs, 'vector'):.2f}"
    if way == "private":
        yield "by planting the row in the pool", f"{mean(runs, 'planted'):.2f}"
