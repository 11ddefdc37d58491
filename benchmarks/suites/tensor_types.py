"""One model in GGUF files of fewer and fewer bits: what it learns, how quickly it is read, and its memory."""

import json
from pathlib import Path
from statistics import fmean

from benchmarks import commands, llama_cpp
from benchmarks.public_data import options_of, rows_of, training_flags
from benchmarks.runner import LARGE, Result, Runner
from benchmarks.suites.gguf_speed import they_read, we_read
from benchmarks.tables import Cells, mebibytes, score_cell

ROWS = {kind: kind for kind in ("Q8_0", "IQ4_XS", "Q3_K_M", "Q2_K")}
TASK = "trec"
STEPS = 40
FEW_ROWS = 16
SCORED_ROWS = 200
READ_TOKENS = 256


def measure(runner: Runner, kind: str) -> Cells:
    file = llama_cpp.gguf_of(runner, LARGE, kind)
    size = Path(file).stat().st_size
    yield "file, MiB", mebibytes(size)

    folder = runner.path("tensor_types", kind)
    few = training_flags(runner, TASK, FEW_ROWS)["data"]
    flags = training_flags(runner, TASK) | {"model": file, "eval_data": few}
    runner.run(commands.train, output_dir=folder, max_steps=STEPS, **flags)
    yield "TREC through llama.cpp", score_cell([runner.run(served_accuracy, folder=folder)], "accuracy")

    ours = runner.run(we_read, file=file, tokens=READ_TOKENS)["rate"]
    theirs = runner.run_once(they_read, file=file, tokens=READ_TOKENS)["rate"]
    yield "tokens read a second, over `llama-bench`'s", f"{ours:.1f} over {theirs:.1f}: {ours / theirs:.2f}"

    run = runner.run(commands.quzo, command="predict", after_imports=True, model=folder, data=few)
    yield "`quzo predict`'s peak above the imports, over the file", f"{(run['peak'] - run['imports']) / size:.2f}"


def served_accuracy(folder: str) -> Result:
    """By the request that the run has written for llama-server."""
    request = json.loads(Path(folder, "request.json").read_text(encoding="utf-8"))
    options = options_of(TASK)
    rows = rows_of(TASK, "validation")[:SCORED_ROWS]
    prompts = [request["prompt"].replace("<text>", row["text"]) for row in rows]
    answers = llama_cpp.completions(str(Path(folder, "model.gguf")), prompts, request)
    rights = [options["label_words"][row[options["label_column"]]] for row in rows]
    return {"accuracy": fmean(answer.strip() == right for answer, right in zip(answers, rights, strict=True))}
