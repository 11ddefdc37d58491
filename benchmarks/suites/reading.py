"""Time and memory to read a file, infer its task, split it and tokenize it, as `quzo train --dry_run` does."""

import csv
import json
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.materials import chat
from benchmarks.runner import ROOT, SMALL, Result, Runner, clock
from benchmarks.tables import Cells, mebibytes
from hf_quzo import workflow
from hf_quzo.workflow.run.memory import peak_memory_bytes

TICKETS = ROOT / "examples/data/tickets.csv"
FILES = {"short texts as CSV": "rows.csv", "chats of four turns as JSONL": "chats.jsonl"}
ROWS = {f"{count:,} {title}": (name, count) for title, name in FILES.items() for count in (10_000, 100_000)}


def measure(runner: Runner, row: tuple[str, int]) -> Cells:
    name, count = row
    run = runner.run(read_rows, name=name, count=count)
    yield "seconds", f"{run['seconds']:.1f}"
    yield "peak MiB added", mebibytes(run["bytes"])


def read_rows(name: str, count: int, model: str = f"{SMALL}-Instruct") -> Result:
    workflow.train(model, TICKETS, dry_run=True, quiet=True)  # loads the libraries
    with TemporaryDirectory() as folder:
        path = Path(folder, name)
        _write_rows(path, count)
        before = psutil.Process().memory_info().rss
        start = clock()
        workflow.train(model, path, dry_run=True, quiet=True)
        return {"seconds": clock() - start, "bytes": peak_memory_bytes() - before}


def _write_rows(path: Path, count: int) -> None:
    tickets = csv.DictReader(TICKETS.read_text(encoding="utf-8").splitlines())
    rows = ((f"{row['message']} Order {number}.", row["team"]) for number, row in zip(range(count), cycle(tickets)))
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([("message", "team"), *rows])
            return
        for message, team in rows:
            messages = chat(message, f"I have passed that on to {team}.", "Thank you.", "You are welcome.")
            print(json.dumps({"messages": messages}), file=file)
