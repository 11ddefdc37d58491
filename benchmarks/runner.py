"""Runs each measurement in a process of its own, and keeps its result so that an interrupted suite resumes."""

import hashlib
import importlib
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch

import hf_quzo

ROOT = Path(__file__).resolve().parents[1]
SMALL = "HuggingFaceTB/SmolLM2-135M"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
EPYC_GENERATIONS = {("25", "1"): "Zen 3", ("25", "17"): "Zen 4", ("26", "2"): "Zen 5"}  # by CPU family and model

Result = dict[str, Any]


@dataclass
class Runner:
    work: Path
    data: Path | None = None
    device: str = "cpu"
    seeds: int = 1
    search: bool = False
    stored: dict[str, dict[str, str]] = field(default_factory=dict)  # with --keep_lora, the table's rows
    minutes: float = 180.0  # of tuning, in a suite that runs for a given time

    def run(self, function: Callable[..., Result], *, environment: dict[str, str] | None = None, **call: Any) -> Result:
        """A measurement of hf_quzo. It is made again once the package's source has changed."""
        return self._result(function, call, environment or {}, _source_digest())

    def run_once(self, function: Callable[..., Result], **call: Any) -> Result:
        """A measurement of a rival or of an untuned model, which outlasts changes to the package."""
        return self._result(function, call, {}, None)

    def path(self, *parts: str) -> str:
        return str(self.work.resolve().joinpath(*parts))

    def _result(
        self, function: Callable[..., Result], call: dict[str, Any], environment: dict[str, str], source: str | None
    ) -> Result:
        request = {"module": function.__module__, "function": function.__name__, "call": call}
        key = json.dumps([request, environment, self.device, source], sort_keys=True)
        path = Path(self.path("runs", f"{function.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:12]}.json"))
        if not path.exists():
            print(f"Running {function.__name__} with {call}", file=sys.stderr, flush=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            command = [sys.executable, "-m", __name__, json.dumps(request), str(path)]
            variables = self._environment() | environment
            if subprocess.run(command, cwd=ROOT, env=variables, stdout=subprocess.DEVNULL).returncode:
                raise SystemExit("That run failed. The runs before it are kept.")
        return json.loads(path.read_text())["result"]

    def _environment(self) -> dict[str, str]:
        variables = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        if self.data:
            variables["QUZO_DATA"] = str(self.data.resolve())
        if self.device == "cpu":
            variables["CUDA_VISIBLE_DEVICES"] = ""
        return variables


@cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(hf_quzo.__file__).parent.rglob("*")):
        if path.is_file() and path.suffix != ".pyc":
            digest.update(path.read_bytes())
    return digest.hexdigest()


def device() -> str:
    """Within a run. The runner hides the GPU unless it was asked for."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def clock() -> float:
    """On one CPU thread, the processor's time, which other programs on the machine do not add to."""
    if device() == "cuda":
        torch.cuda.synchronize()
    elif torch.get_num_threads() == 1:
        return time.process_time()
    return time.perf_counter()


def describe_machine(kind: str) -> str:
    name = torch.cuda.get_device_name() if kind == "cuda" else _processor()
    release = ".".join(torch.__version__.split(".")[:2])
    return f"{name} with torch {release}"


def _processor() -> str:
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    if name == "AMD EPYC" and sys.platform == "linux":  # a virtual machine gives no more of a name
        numbers = re.findall(r"^(?:cpu family|model)\s+: (\d+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        return f"{name} {EPYC_GENERATIONS.get(tuple(numbers[:2]), '/'.join(numbers[:2]))}"
    return name


def _answer(request: dict[str, Any], path: Path) -> None:
    function = getattr(importlib.import_module(request["module"]), request["function"])
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(request | {"result": function(**request["call"])}))
    draft.replace(path)


if __name__ == "__main__":
    _answer(json.loads(sys.argv[1]), Path(sys.argv[2]))
