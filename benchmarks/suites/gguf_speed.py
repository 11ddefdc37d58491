"""How quickly we read a prompt with a GGUF file, beside `llama-bench`."""

import json

from benchmarks import llama_cpp
from benchmarks.random_rows import forward_seconds
from benchmarks.runner import SMALL, Result, Runner
from benchmarks.tables import Cells
from hf_quzo import load_model

TOKENS = 512
ROWS = {kind: kind for kind in ("Q8_0", "Q4_K_M")}


def measure(runner: Runner, kind: str) -> Cells:
    rates = runner.run(token_rates, file=llama_cpp.gguf_of(runner, f"{SMALL}-Instruct", kind))
    yield "hf_quzo", f"{rates['ours']:.0f}"
    yield "`llama-bench`", f"{rates['theirs']:.0f}"
    yield "ratio", f"{rates['ours'] / rates['theirs']:.2f}"


def token_rates(file: str) -> Result:
    """Each side's best of a few passes over one row."""
    report = llama_cpp.run("llama-bench", "-m", file, "-p", TOKENS, "-n", 0, "-t", 1, "-o", "json")
    theirs = max(json.loads(report)[0]["samples_ts"])
    return {"ours": TOKENS / forward_seconds(load_model(file), 1, TOKENS), "theirs": theirs}
