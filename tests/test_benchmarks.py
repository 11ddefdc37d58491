"""Runs the benchmarks' own code on a tiny model and a made-up data set."""

import importlib
import json
from types import SimpleNamespace

import pytest
from processes import ROOT
from tiny import save_tiny


@pytest.fixture
def benchmark(tmp_path, monkeypatch):
    rows = [{"sentence": "xxx" if index % 2 else "ooo", "label": index % 2} for index in range(32)]
    (tmp_path / "sst2").mkdir()
    for split in ("train", "validation"):
        (tmp_path / f"sst2/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setenv("QUZO_DATA", str(tmp_path))
    monkeypatch.setattr("sys.argv", ["accuracy.py", "--data", str(tmp_path), "--results", str(tmp_path / "results")])
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize("method", ["auto", "ceiling", "lora", "ste"])
def test_each_method_learns_in_a_benchmark_run(method, benchmark, tmp_path):
    result = benchmark("tuning").tune("cpu", "sst2", method, 20, save_tiny("llama", tmp_path / "base"))
    assert (result["steps"], result["rows"], result["accuracy"]) == (20, 32, 1.0)


def test_a_suite_keeps_a_finished_run_and_does_not_repeat_it(benchmark, monkeypatch):
    harness = benchmark("harness")
    moments = harness.Suite("").run("passes.direction_moments", method="qrge1", bits=[2])
    assert moments["2"] == pytest.approx([3.45, 1], rel=0.02)  # the grid's spacing, 4.32, times the mean of |u|
    monkeypatch.setattr(harness.subprocess, "run", None)
    assert harness.Suite("").run("passes.direction_moments", method="qrge1", bits=[2]) == moments


@pytest.mark.parametrize("method", ["forward pass", "probe", "LoRA, checkpointing"])
def test_the_check_for_a_gpu_times_each_method(method, benchmark, tmp_path):
    result = benchmark("gpu_check").measure("cpu", save_tiny("llama", tmp_path / "base"), "int4", method)
    assert result["seconds"] > 0
    assert result["peak"] > 2**20


def test_the_long_runs_give_curves_and_a_plot(benchmark, tmp_path):
    long_runs, base = benchmark("long_runs"), save_tiny("llama", tmp_path / "base")
    cells = [("qrge2", "int8"), ("ste", "int8"), ("float", "float32")]
    runs = {cell: long_runs.curve("cpu", *cell, 10, 1e-4, task="sst2", model=base)["curve"] for cell in cells}
    assert [[point.step for point in points] for points in runs.values()] == [list(range(11))] * 3
    assert all(points[0].loss != points[-1].loss for points in runs.values())
    long_runs.plot(runs, tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("losses", "best"),
    [
        ({3e-7: 3, 1e-6: 1, 3e-6: 2}, 1e-6),
        ({3e-7: 4, 1e-6: 3, 3e-6: 2, 1e-5: 1}, 1e-5),
        ({1e-7: 2, 3e-7: 1, 1e-6: float("nan")}, 3e-7),
    ],
)
def test_the_long_runs_search_their_rates_on_training_rows(losses, best, benchmark):
    def run(_function, rate, steps, searching, **_):
        assert searching
        return {"curve": [(steps, 0, losses[rate])]}

    assert benchmark("long_runs").best_rate(SimpleNamespace(run=run), "qrge2", "int8", 100) == best


def test_bbt_takes_the_step_size_that_did_best_on_training_rows_at_the_small_budget(benchmark, tmp_path):
    held_out, scored = {1.0: 0.5, 0.3: 0.7, 3.0: 0.6}, []

    def answer(function, call):
        if function == "prompting.validated":
            scored.extend(call["folders"])
            return {"scores": [0.4 + 0.2 * call["seed"]]}
        return {"metric": "accuracy", "after": {"accuracy": held_out[call["step_size"]] * (call["budget"] == 100)}}

    def run_all(function, calls):
        return [answer(function, call) for call in calls]

    cbp, suite = benchmark("cbp"), SimpleNamespace(options=SimpleNamespace(results=tmp_path), run_all=run_all)
    assert cbp.with_bbt(suite, cbp.Trial("financial", 600, 32, bbt=2)) == "50.0 ± 10.0 (2), step size 0.3"
    assert scored == [str(tmp_path / f"cbp-financial/bbt-0.3-600-{seed}") for seed in (0, 1)]
