"""Time and memory to read a file, infer its task, split it and tokenize it, at 10,000 and 100,000 rows or chats."""

import json
import tempfile
import time
from pathlib import Path

import psutil
from harness import HERE, SMALL, Result, Suite, print_header, print_row


def read_rows(device: str, rows: int, chats: bool) -> Result:
    from hf_quzo.tasks import TaskOptions, read_table, write_table
    from hf_quzo.workflow.data import prepare_training
    from hf_quzo.workflow.job import Job

    def prepare(path: Path) -> Job:
        return Job.prepare(SMALL + "-Instruct", prepare_training(path, None, TaskOptions()), {}, None)

    tickets = HERE.parent / "examples/data/tickets.csv"
    prepare(tickets)  # loads the libraries and the tokenizer
    table = read_table(tickets)
    table.rows = [
        row | {"message": f"{row['message']} Order {n}."} for n in range(rows) for row in [table.rows[n % 360]]
    ]
    with tempfile.TemporaryDirectory() as folder:
        if chats:
            (path := Path(folder, "chats.jsonl")).write_text("\n".join(json.dumps(_chat(row)) for row in table.rows))
        else:
            write_table(table, path := Path(folder, "rows.csv"))
        start, before = time.perf_counter(), psutil.Process().memory_info().rss
        job = prepare(path)
    added = psutil.Process().memory_info().rss - before
    return {"seconds": time.perf_counter() - start, "bytes": added, "rows": job.data.rows}


def _chat(row: dict[str, str]) -> dict[str, list[dict[str, str]]]:
    turns = [row["message"], f"I have passed that on to {row['team']}.", "Thank you.", "You are welcome."]
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]}


def main() -> None:
    suite = Suite(__doc__, needs_data=False)
    print_header("file", "rows", "seconds", "MiB added")
    for name, chats in {"CSV of short texts": False, "JSONL of chats with four turns": True}.items():
        for run in suite.run_all("reading.read_rows", [{"rows": rows, "chats": chats} for rows in (10_000, 100_000)]):
            print_row(name, f"{run['rows']:,}", f"{run['seconds']:.1f}", f"{run['bytes'] / 2**20:.0f}")


if __name__ == "__main__":
    main()
