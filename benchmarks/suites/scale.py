"""The time and the memory of whole commands at the sizes that people tune, each beside what it is judged by."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import commands, llama_cpp
from benchmarks.contest import Contest
from benchmarks.large_inputs import LLAMA_2_7B, TICKETS, write_long_rows, write_many_chats, write_random_model
from benchmarks.public_data import training_flags
from benchmarks.runner import LARGE, ROOT, SMALL, Result, Runner
from benchmarks.suites.quality import CONTESTS
from benchmarks.suites.steps import time_method
from benchmarks.tables import Cells, mean, mebibytes

MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEMO = {"model": SMALL, "data": str(TICKETS)}
COMPANY = str(ROOT / "examples/data/company_chats.jsonl")
LONG_ROW = 1024  # tokens
LONG_STEPS = 3
ROWS_A_LONG_STEP = 2
POINT = 0.01

Figures = tuple[str, str, str]  # ours, what it is judged by, and the first over the second


@dataclass(frozen=True)
class Race:
    contest: Contest
    lengths: tuple[int, ...]  # our steps, tried in turn


RACES = {
    "labels (TREC)": Race(CONTESTS["TREC"], (60, 120, 240)),
    "JSON (snips_json)": Race(CONTESTS["snips_json, exact match"], (125, 250, 500)),
}


def measure(runner: Runner, row: Callable[[Runner], Figures]) -> Cells:
    yield from zip(("hf_quzo", "beside", "ratio"), row(runner), strict=True)


def _train(runner: Runner, name: str, **options: Any) -> Result:
    return runner.run(commands.train, output_dir=runner.path("scale", name), **options)


def _ratio(ours: float, theirs: float) -> str:
    return f"{ours / theirs:.2f}"


def race_lora(runner: Runner, race: Race) -> Figures:
    runs = race.contest.lora_runs(runner)
    theirs = {name: mean(runs, name) for name in (race.contest.metric, "seconds")}
    return _race(runner, race, theirs, "train_seconds")


def race_trl(runner: Runner, race: Race) -> Figures:
    task = {"task": race.contest.task, "model": SMALL}
    folder = runner.path("scale", f"trl-{race.contest.task}")
    settings = race.contest.best_lora(runner)._asdict()
    run = runner.run_once(commands.train_by_trl, tokens_of=task, model=SMALL, folder=folder, **settings)
    scores = runner.run_once(commands.score_saved, **task, folder=folder, is_adapter=True)
    return _race(runner, race, scores | run, "seconds")


def _race(runner: Runner, race: Race, theirs: Result, clock: str) -> Figures:
    task = race.contest.task
    metric = race.contest.metric
    inputs = {"model": SMALL, **training_flags(runner, task)}
    for steps in race.lengths:
        name = f"{task}-{steps}"
        seconds = _train(runner, name, **inputs, max_steps=steps)[clock]
        score = runner.run(commands.score_saved, task=task, model=SMALL, folder=runner.path("scale", name))[metric]
        is_level = score >= theirs[metric] - POINT - 1e-9
        if is_level:
            break
    ours = f"{100 * score:.1f} in {seconds:.0f} s ({steps} steps)"
    rival = f"{100 * theirs[metric]:.1f} in {theirs['seconds']:.0f} s"
    return ours, rival, _ratio(seconds, theirs["seconds"]) if is_level else "not reached"


def _file_of(runner: Runner, size: str) -> str:
    if size != "7B":
        return llama_cpp.gguf_of(runner, {"135M": f"{SMALL}-Instruct", "1.7B": LARGE}[size], "Q4_K_M")
    folder = runner.path("models", "random-7B")
    runner.run_once(write_random_model, folder=folder, shape=LLAMA_2_7B)
    return str(Path(folder, "model.gguf"))


def _long_rows(runner: Runner, model: str, count: int, tokens: int, as_chats: bool = False) -> dict[str, Any]:
    """Each is read once, so that no step gains from kept states. One more is scored, with a short reply."""
    paths = {}
    for flag, rows in {"data": count, "eval_data": 1}.items():
        paths[flag] = runner.path("scale", f"{Path(model).stem}-{rows}x{tokens}.jsonl")
        runner.run_once(write_long_rows, path=paths[flag], model=model, count=rows, tokens=tokens, as_chats=as_chats)
    return {"model": model, **paths, "max_new_tokens": 8}


def long_run(runner: Runner, size: str) -> dict[str, Any]:
    rows = _long_rows(runner, _file_of(runner, size), LONG_STEPS * ROWS_A_LONG_STEP, LONG_ROW)
    return rows | {"max_steps": LONG_STEPS, "batch_size": ROWS_A_LONG_STEP, "anchor_weight": 0}


def peak_beside_file(runner: Runner, size: str) -> Figures:
    options = long_run(runner, size)
    peak = _train(runner, f"long-{size}", **options)["peak"]
    file = Path(options["model"]).stat().st_size
    return f"{mebibytes(peak)} MiB: the file and {mebibytes(peak - file)}", f"{mebibytes(file)} MiB", _ratio(peak, file)


def _trl_on_long_rows(runner: Runner, size: str, checkpointing: bool) -> Result:
    """One row at a time, which is its least memory."""
    options = long_run(runner, size)
    model = str(Path(options["model"]).with_name("shape")) if size == "7B" else LARGE
    return runner.run_once(
        commands.train_by_trl,
        tokens_of={"model": options["model"], "data": options["data"]},
        model=model,
        random_weights=size == "7B",
        folder=runner.path("scale", f"trl-{size}"),
        steps=2,
        batch_size=1,
        checkpointing=checkpointing,
    )


def peak_beside_trl(runner: Runner, size: str, checkpointing: bool) -> Figures:
    ours = _train(runner, f"long-{size}", **long_run(runner, size))["peak"]
    theirs = _trl_on_long_rows(runner, size, checkpointing)["peak"]
    return f"{mebibytes(ours)} MiB", f"{mebibytes(theirs)} MiB", _ratio(ours, theirs)


def _tuned_tokens_a_second(runner: Runner, size: str) -> float:
    return ROWS_A_LONG_STEP * LONG_ROW / min(_train(runner, f"long-{size}", **long_run(runner, size))["steps"])


def rate_beside_trl(runner: Runner, size: str, checkpointing: bool) -> Figures:
    ours = _tuned_tokens_a_second(runner, size)
    theirs = LONG_ROW / min(_trl_on_long_rows(runner, size, checkpointing)["steps"])
    return f"{ours:.1f}", f"{theirs:.1f}", _ratio(ours, theirs)


def rate_beside_llama_bench(runner: Runner, size: str) -> Figures:
    ours = _tuned_tokens_a_second(runner, size)
    theirs = runner.run_once(prompt_rate, file=_file_of(runner, size), tokens=LONG_ROW)["rate"]
    return f"{ours:.1f}", f"{theirs:.1f}", _ratio(ours, theirs)


def prompt_rate(file: str, tokens: int) -> Result:
    """The better of with and without flash attention."""
    flags = ("-p", tokens, "-n", 0, "-t", 1, "-r", 1, "-fa", "0,1", "--no-warmup", "-o", "json")
    return {"rate": max(run["avg_ts"] for run in json.loads(llama_cpp.run("llama-bench", "-m", file, *flags)))}


def train_beside_predict(runner: Runner) -> Figures:
    rows = training_flags(runner, "rte", 16)
    flags = {"model": MEDIUM, "weights": "int4", "eval_data": rows["data"], "max_steps": 2}
    runs = [
        _train(runner, "rte", after_imports=True, **rows, **flags),
        runner.run(commands.quzo, command="predict", after_imports=True, **_predicting(runner, "rte", rows["data"])),
    ]
    ours, theirs = (run["peak"] - run["imports"] for run in runs)
    return f"{mebibytes(ours)} MiB", f"{mebibytes(theirs)} MiB", _ratio(ours, theirs)


def _predicting(runner: Runner, name: str, data: str) -> dict[str, Any]:
    output = runner.path("scale", f"{name}-answers.csv")
    return {"model": runner.path("scale", name), "data": data, "output": output, "overwrite": True}


def four_long_chats(runner: Runner) -> Figures:
    options = _long_rows(runner, _file_of(runner, "135M"), 4, 3_800, as_chats=True)
    run = _train(runner, "four-chats", after_imports=True, **options, max_steps=1, batch_size=4)
    return f"{mebibytes(run['peak'] - run['imports'] - Path(options['model']).stat().st_size)} MiB", "", ""


def default_run(runner: Runner, name: str) -> dict[str, Any]:
    if name == "demo":
        return DEMO
    size, data = name.split(", ")
    return {"model": _file_of(runner, size), "data": COMPANY if data == "chats" else str(TICKETS)}


def outside_the_steps(runner: Runner, name: str) -> Figures:
    run = _train(runner, name, **default_run(runner, name))
    outside = run["seconds"] - run["train_seconds"]
    return f"{outside:.0f} s", f"{run['seconds']:.0f} s", _ratio(outside, run["seconds"])


def demo(runner: Runner) -> Figures:
    tuning = _train(runner, "demo", **DEMO)
    new_tickets = str(TICKETS.with_name("new_tickets.csv"))
    predicting = runner.run(commands.quzo, command="predict", **_predicting(runner, "demo", new_tickets))
    return f"{tuning['seconds'] + predicting['seconds']:.0f} s", "", ""


def estimate_beside_run(runner: Runner, name: str) -> Figures:
    options = long_run(runner, name.removeprefix("long-")) if name.startswith("long-") else default_run(runner, name)
    said = runner.run(commands.estimate, **options)
    run = _train(runner, name, **options)
    ratios = f"{_ratio(said['seconds'], run['seconds'])}; {_ratio(said['peak_memory_bytes'], run['peak'])}"
    estimated = f"{said['seconds']:.0f} s; {mebibytes(said['peak_memory_bytes'])} MiB"
    return estimated, f"{run['seconds']:.0f} s; {mebibytes(run['peak'])} MiB", ratios


def two_threads(runner: Runner, method: str) -> Figures:
    call = {"model": SMALL, "weights": "int8", "method": method}
    one = runner.run(time_method, **call)["seconds"]
    two = runner.run(time_method, **call, environment={"OMP_NUM_THREADS": "2"})["seconds"]
    return f"{1 / two:.2f} a second", f"{1 / one:.2f} a second", _ratio(one, two)


def many_chats(runner: Runner) -> Figures:
    path = runner.path("scale", "many-chats.jsonl")
    runner.run_once(write_many_chats, path=path, count=100_000)
    run = runner.run(commands.quzo, command="train", model=f"{SMALL}-Instruct", data=path, dry_run=True)
    return f"{run['seconds']:.0f} s; {mebibytes(run['peak'])} MiB", "", ""


ROWS: dict[str, Callable[[Runner], Figures]] = {
    **{f"{kind}: steps, beside LoRA's on our kernels": partial(race_lora, race=race) for kind, race in RACES.items()},
    **{f"{kind}: the command, beside stock TRL's": partial(race_trl, race=race) for kind, race in RACES.items()},
    "7B: peak, beside the file": partial(peak_beside_file, size="7B"),
    "7B: peak, beside TRL's with checkpointing": partial(peak_beside_trl, size="7B", checkpointing=True),
    "7B: tuned tokens a second, beside TRL's with it": partial(rate_beside_trl, size="7B", checkpointing=True),
    "7B: tuned tokens a second, beside `llama-bench`'s read": partial(rate_beside_llama_bench, size="7B"),
    "1.7B: peak, beside the file": partial(peak_beside_file, size="1.7B"),
    "1.7B: peak, beside TRL's with checkpointing": partial(peak_beside_trl, size="1.7B", checkpointing=True),
    "1.7B: peak, beside TRL's without it": partial(peak_beside_trl, size="1.7B", checkpointing=False),
    "1.7B: tuned tokens a second, beside TRL's without it": partial(rate_beside_trl, size="1.7B", checkpointing=False),
    "1.7B: tuned tokens a second, beside `llama-bench`'s read": partial(rate_beside_llama_bench, size="1.7B"),
    "RTE: peak above the imports, beside `quzo predict`'s": train_beside_predict,
    "four chats of 3,800 tokens: peak above the file and the imports": four_long_chats,
    "1.7B on the tickets: outside the steps, beside the whole run": partial(outside_the_steps, name="1.7B, tickets"),
    "135M on the chats: outside the steps, beside the whole run": partial(outside_the_steps, name="135M, chats"),
    "two threads beside one: forward passes": partial(two_threads, method="forward pass"),
    "two threads beside one: steps": partial(two_threads, method="probe"),
    "`make demo`": demo,
    "`--dry_run` on 100,000 chats": many_chats,
    "`quzo estimate` beside the run: the demo": partial(estimate_beside_run, name="demo"),
    "`quzo estimate` beside the run: 135M on the chats": partial(estimate_beside_run, name="135M, chats"),
    "`quzo estimate` beside the run: 1.7B on the tickets": partial(estimate_beside_run, name="1.7B, tickets"),
    "`quzo estimate` beside the run: 1.7B on long rows": partial(estimate_beside_run, name="long-1.7B"),
    "`quzo estimate` beside the run: 7B on long rows": partial(estimate_beside_run, name="long-7B"),
}
