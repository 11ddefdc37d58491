"""Runs each measurement in a process of its own, and keeps its result so that an interrupted suite resumes."""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

HERE = Path(__file__).resolve().parent
SMALL = "HuggingFaceTB/SmolLM2-135M"
SEEDS, LONGEST_REPEATED = 3, 300
Result = dict[str, Any]


class Suite:
    def __init__(self, description: str | None, needs_data: bool = True) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument(
            "--data", type=Path, required=needs_data, help="NAME/train.jsonl and validation.jsonl for each set"
        )
        parser.add_argument("--results", type=Path, default=Path("out/benchmarks"), help="delete it to measure afresh")
        parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
        parser.add_argument("--threads", type=int, default=1, help="in each process")
        parser.add_argument("--jobs", type=int, default=1, help="processes at a time")
        parser.add_argument("--only", default="", help="only the rows whose name holds this text")
        parser.add_argument("--seeds", type=int, default=SEEDS, help="of each quick run")
        parser.add_argument("--search", action="store_true", help="repeat the searches whose outcome is on record")
        self.options = parser.parse_args()
        self.options.results.mkdir(parents=True, exist_ok=True)

    def wants(self, row: str) -> bool:
        return self.options.only.lower() in row.lower()

    def run(self, function: str, **arguments: Any) -> Result:
        """`function` is "module.name" in this folder. It gets the device, and the arguments but `environment`."""
        return self._record(function, arguments)["result"]

    def run_seeds(self, function: str, **arguments: Any) -> list[Result]:
        """With several seeds, or with one if that takes five minutes or more, loading and scoring included."""
        quick = self._record(function, {**arguments, "seed": 0})["seconds"] < LONGEST_REPEATED
        return self.run_all(
            function, [{**arguments, "seed": seed} for seed in range(self.options.seeds if quick else 1)]
        )

    def run_all(self, function: str, calls: Iterable[dict[str, Any]]) -> list[Result]:
        with ThreadPoolExecutor(self.options.jobs) as pool:
            return list(pool.map(lambda arguments: self.run(function, **arguments), calls))

    def _record(self, function: str, arguments: dict[str, Any]) -> dict[str, Any]:
        options = self.options
        call = {"function": function, "device": options.device, "threads": options.threads, **arguments}
        path = options.results / f"{hashlib.sha256(json.dumps(call, sort_keys=True).encode()).hexdigest()[:16]}.json"
        if not path.exists():
            print(call, file=sys.stderr, flush=True)
            hidden = {"CUDA_VISIBLE_DEVICES": ""} if options.device == "cpu" else {}
            limits = {"OMP_NUM_THREADS": str(options.threads), "QUZO_DATA": str(options.data), **hidden}
            limits |= arguments.get("environment", {})
            command = [sys.executable, __file__, json.dumps(call), str(path)]
            subprocess.run(command, env=os.environ | limits, check=True, stdout=subprocess.DEVNULL)
        return json.loads(path.read_text())


def mean(results: Sequence[Result], name: str) -> float:
    return fmean(result[name] for result in results)


def summary(results: Sequence[Result], name: str) -> str:
    """The mean, in percent unless it is a loss, and half the range if there are several results."""
    scale, form = (1, ".3f") if name == "loss" else (100, ".1f")
    scores = [scale * result[name] for result in results]
    spread = f" ± {(max(scores) - min(scores)) / 2:{form}}" if len(scores) > 1 else ""
    return f"{fmean(scores):{form}}{spread}"


def print_row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print("|" + "---|" * len(names))


def _serve(call: dict[str, Any], path: Path) -> None:
    module, name = call["function"].split(".")
    arguments = {key: value for key, value in call.items() if key not in ("function", "threads", "environment")}
    start = time.perf_counter()
    result = getattr(__import__(module), name)(**arguments)
    record = {"call": call, "result": result, "seconds": time.perf_counter() - start}
    path.with_suffix(".draft").write_text(json.dumps(record))
    path.with_suffix(".draft").replace(path)


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]), Path(sys.argv[2]))
