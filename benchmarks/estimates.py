"""What `quzo estimate` predicts for each kind of task, beside what `quzo train` then takes."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from derived import DERIVED, rows_of
from harness import HERE, SMALL, Result, Suite, print_header, print_row

TASKS = ("trec", "copa", "e2e", *DERIVED)
FLAGS = {"text": ["--max_length", 64]}
STEPS, HELD_OUT = 20, 16


def compare(device: str, task: str) -> Result:
    """Each command has a process of its own, since the estimate counts what its process has imported."""
    with TemporaryDirectory() as name:
        folder, recipe = Path(name), HERE.parent / f"examples/recipes/{task}.yaml"
        for split, count in (("train", None), ("validation", HELD_OUT)):
            rows = DERIVED[task](split) if task in DERIVED else rows_of(task, split)
            (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:count]))
        flags = ["--model", SMALL, "--data", "train.jsonl", "--eval_data", "validation.jsonl", "--max_steps", STEPS]
        flags += [*["--config", recipe] * recipe.exists(), *FLAGS.get(task, ())]
        for command in (["estimate", "--output", "estimate.json"], ["train", "--output_dir", "out", "--quiet"]):
            subprocess.run([sys.executable, "-m", "hf_quzo.cli", *map(str, command + flags)], check=True, cwd=folder)
        found = [json.loads((folder / file).read_text()) for file in ("estimate.json", "out/results.json")]
    return {key: [part[key] for part in found] for key in ("peak_memory_bytes", "train_seconds")}


def main() -> None:
    suite = Suite(__doc__)
    print_header("task", "MiB", "estimate over that", "seconds", "estimate over that")
    for task in filter(suite.wants, TASKS):
        (said_peak, peak), (said_seconds, seconds) = suite.run("estimates.compare", task=task).values()
        print_row(
            task, f"{peak / 2**20:.0f}", f"{said_peak / peak:.2f}", f"{seconds:.0f}", f"{said_seconds / seconds:.2f}"
        )


if __name__ == "__main__":
    main()
