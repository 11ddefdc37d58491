"""How quickly we read and write with a GGUF file, beside llama.cpp, and the memory that prediction takes."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import commands, llama_cpp
from benchmarks.random_rows import loss_of, quickest, random_batch
from benchmarks.runner import LARGE, ROOT, SMALL, Result, Runner, clock
from benchmarks.tables import Cells, mebibytes
from hf_quzo import load_model
from hf_quzo.modeling.decoding import decode, most_likely

FILES = {"135M": f"{SMALL}-Instruct", "1.7B": LARGE}
REPEATS = 2
PROMPT = 32  # tokens in each row, before any is written
WRITTEN = 16


def measure(runner: Runner, row: Callable[[Runner], Cells]) -> Cells:
    return row(runner)


def _file(runner: Runner, size: str) -> str:
    return llama_cpp.gguf_of(runner, FILES[size], "Q4_K_M")


def rates(runner: Runner, size: str, ours: Callable[..., Result], theirs: Callable[..., Result], **call: int) -> Cells:
    own = runner.run(ours, file=_file(runner, size), **call)["rate"]
    rival = runner.run_once(theirs, file=_file(runner, size), **call)["rate"]
    yield "hf_quzo", f"{own:.1f}"
    yield "llama.cpp", f"{rival:.1f}"
    yield "ratio", f"{own / rival:.2f}"


@torch.no_grad()
def we_read(file: str, tokens: int) -> Result:
    model = load_model(file)
    batch = random_batch(model, 1, tokens)
    marks = []
    for _ in range(1 + REPEATS):
        loss_of(model, batch)
        marks.append(clock())
    return {"rate": tokens / quickest(marks)}


def they_read(file: str, tokens: int) -> Result:
    flags = ("-p", tokens, "-n", 0, "-t", 1, "-r", REPEATS, "-fa", "0,1", "--no-warmup", "-o", "json")
    runs = json.loads(llama_cpp.run("llama-bench", "-m", file, *flags))
    return {"rate": max(rate for run in runs for rate in run["samples_ts"])}


def we_write(file: str, rows: int) -> Result:
    model = load_model(file)
    prompts = random_batch(model, rows, PROMPT)["input_ids"].tolist()

    def seconds() -> float:
        marks = []

        def choose(logits: Tensor, numbers: list[int]) -> Tensor:
            marks.append(clock())
            return most_likely(logits, numbers)

        decode(model, prompts, 1 + WRITTEN, lambda _: False, choose)
        return marks[-1] - marks[0]

    return {"rate": rows * WRITTEN / min(seconds() for _ in range(REPEATS))}


def they_write(file: str, rows: int) -> Result:
    sizes = ("-npp", PROMPT, "-ntg", WRITTEN, "-npl", ",".join([str(rows)] * REPEATS), "-c", 256 * rows)
    flags = ("-m", file, *sizes, "-t", 1, "-tb", 1, "--output-format", "jsonl")
    reports = b"".join(llama_cpp.run("llama-batched-bench", *flags, "-fa", flash) for flash in ("off", "on"))
    return {"rate": max(json.loads(line)["speed_tg"] for line in reports.splitlines() if line.startswith(b"{"))}


def prediction_memory(runner: Runner, size: str) -> Cells:
    file = _file(runner, size)
    chats = (ROOT / "examples/data/company_chats.jsonl").read_text(encoding="utf-8").splitlines()[:4]
    data = Path(runner.path("gguf_speed", "chats.jsonl"))
    data.parent.mkdir(exist_ok=True)
    data.write_text("\n".join(chats), encoding="utf-8")
    options = {"model": file, "data": str(data), "max_new_tokens": WRITTEN}
    run = runner.run(commands.quzo, command="eval", after_imports=True, **options)
    used = run["peak"] - run["imports"]
    yield "hf_quzo", f"{mebibytes(used)} MiB"
    yield "ratio", f"{used / Path(file).stat().st_size:.2f}"


reading = partial(rates, ours=we_read, theirs=they_read)
writing = partial(rates, ours=we_write, theirs=they_write)
ROWS = {
    "1.7B: reading 512 tokens": partial(reading, size="1.7B", tokens=512),
    "1.7B: writing 1 row": partial(writing, size="1.7B", rows=1),
    "1.7B: writing 16 rows": partial(writing, size="1.7B", rows=16),
    "135M: reading 4,096 tokens": partial(reading, size="135M", tokens=4096),
    "135M: writing 1 row": partial(writing, size="135M", rows=1),
    "1.7B: `quzo eval`'s peak above the imports, over the file": partial(prediction_memory, size="1.7B"),
}
