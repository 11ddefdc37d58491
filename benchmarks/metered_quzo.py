"""The `quzo` command, which also writes down its memory and the time of each step.

python -m benchmarks.metered_quzo REPORT.json [--after_imports] train --model ...
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from hf_quzo.cli import main as quzo
from hf_quzo.cli.allocator import return_freed_memory
from hf_quzo.workflow.files.libraries import import_ahead

# All that any command imports, some of it only when it comes to need it.
IMPORTS = (
    *("hf_quzo.workflow.run.stages", "matplotlib.figure", "scipy.stats"),
    *("sklearn.metrics", "rouge_score.rouge_scorer", "sacrebleu"),
)


def main(path: str, *arguments: str) -> None:
    return_freed_memory()
    report: dict[str, Any] = {"steps": []}
    if arguments[0] == "--after_imports":
        arguments = arguments[1:]
        import_ahead(*IMPORTS)
        report["imports"] = psutil.Process().memory_info().rss
    if arguments[0] == "train":
        import_ahead(IMPORTS[0])
        _time_steps(report["steps"])
    if status := quzo(arguments):
        raise SystemExit(status)
    from hf_quzo.workflow.run.memory import peak_memory_bytes

    report["peak"] = peak_memory_bytes()
    Path(path).write_text(json.dumps(report))


def _time_steps(seconds: list[float]) -> None:
    from hf_quzo.workflow.run import stages

    class Timed(stages.TimeLimit):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            super().on_step_begin(*args, **kwargs)
            self.begun = time.process_time()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            seconds.append(time.process_time() - self.begun)
            super().on_step_end(*args, **kwargs)

    stages.TimeLimit = Timed  # type: ignore[misc]


if __name__ == "__main__":
    main(*sys.argv[1:])
