"""Runs the benchmarks' own code, on tiny models and made-up data."""

import importlib
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from llama_cpp import needs_llama_cpp
from tiny import VOCABULARY, save_tiny

from benchmarks import __main__ as entry
from benchmarks import commands, large_inputs, llama_cpp, materials, stock_trl, tables, tuning
from benchmarks.contest import Contest, LoRA
from benchmarks.materials import MATERIALS, Material, Question, chat
from benchmarks.runner import ROOT, Runner
from benchmarks.suites import assistant, directions, paper_rule, quality, scale, steps


class InProcess(Runner):
    def _result(self, function, call, environment, source):
        return function(**call)


@pytest.fixture
def base(tmp_path, monkeypatch):
    """A tiny model, with a data set called sst2 that it can learn."""
    rows = [{"sentence": "ooo" if index % 2 else "xxx", "label": index % 2} for index in range(32)]
    (tmp_path / "sst2").mkdir()
    for split in ("train", "validation"):
        (tmp_path / f"sst2/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setenv("QUZO_DATA", str(tmp_path))
    return save_tiny("llama", tmp_path / "base")


def test_the_page_has_the_stored_results():
    page = tables.PAGE.read_text(encoding="utf-8")
    assert page == tables.fresh_page(), "Run `python -m benchmarks page`."
    assert sorted(match[2] for match in tables.TABLE.finditer(page)) == entry.SUITES
    assert {path.stem for path in tables.RESULTS.glob("*.json")} <= set(entry.SUITES)


@pytest.mark.parametrize("suite", entry.SUITES)
def test_stored_rows_are_rows_of_their_suite(suite):
    rows = importlib.import_module(f"benchmarks.suites.{suite}").ROWS
    assert rows
    assert {name for stored in tables.read_results(suite).values() for name in stored} <= rows.keys()


def test_a_table_is_filled_row_by_row_from_one_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "RESULTS", tmp_path)
    monkeypatch.setattr(tables, "PAGE", tmp_path / "page.md")
    monkeypatch.setattr(entry, "Runner", InProcess)
    monkeypatch.setattr(entry, "describe_machine", lambda device: "an abacus")
    monkeypatch.setattr(directions, "DRAWS", 2**20)
    monkeypatch.setattr(directions, "BITS", (8, 4))
    tables.PAGE.write_text("Above.\n<!-- table: directions -->\nstale\n<!-- end -->\nBelow.\n")
    entry.main(["directions", "qrge1", "--store"])
    entry.main(["directions", "--store", "qrge2", "--until", "8 bits: stretch, correlation"])
    page = tables.PAGE.read_text()
    assert page == (
        "Above.\n<!-- table: directions -->\n`python -m benchmarks directions`, on an abacus:\n\n"
        "|  | 8 bits: stretch, correlation | 4 bits: stretch, correlation |\n|---|---|---|\n"
        "| `qrge2` | 1.00, 1.00 |  |\n| `qrge1` | 1.00, 1.00 | 1.06, 1.00 |\n\n<!-- end -->\nBelow.\n"
    )
    monkeypatch.setattr(entry, "describe_machine", lambda device: "a slide rule")
    entry.main(["directions", "qrge1", "--store"])
    stored = {machine: list(rows) for machine, rows in tables.read_results("directions").items()}
    assert stored == {"an abacus": ["`qrge2`"], "a slide rule": ["`qrge1`"]}
    assert "| 1.00, 1.00 |\n\n`python -m benchmarks directions`, on a slide rule:" in tables.PAGE.read_text()
    entry.main(["directions", "qrge2", "--store"])
    assert "abacus" not in tables.PAGE.read_text()


def test_rows_are_selected_by_a_part_or_the_whole_of_their_name():
    names = ["TREC", "TREC, int4", "SST-2"]
    assert entry.select(names, []) == names
    assert entry.select(names, ["TREC"]) == ["TREC"]
    assert entry.select(names, ["sst", "trec", "int4"]) == ["SST-2", "TREC", "TREC, int4"]
    with pytest.raises(SystemExit, match="No row has 'COPA'"):
        entry.select(names, ["COPA"])


def test_a_finished_run_is_repeated_only_after_the_source_changes(tmp_path, monkeypatch):
    moments = Runner(tmp_path).run(directions.moments, rule="qrge1")
    assert moments["2"] == pytest.approx([3.45, 1], rel=0.02)  # the grid's spacing, 4.32, times the mean of |u|
    monkeypatch.setattr("subprocess.run", lambda *args, **kwargs: SimpleNamespace(returncode=1))
    assert Runner(tmp_path).run(directions.moments, rule="qrge1") == moments
    monkeypatch.setattr("benchmarks.runner._source_digest", lambda: "changed")
    with pytest.raises(SystemExit, match="That run failed"):
        Runner(tmp_path).run(directions.moments, rule="qrge1")


def test_each_side_learns_in_a_benchmark_run(base):
    assert tuning.untuned("sst2", base)["accuracy"] <= 0.5
    runs = [tuning.tune("sst2", 20, base)]
    for method in ("lora", "straight-through"):
        runs.append(tuning.tune_rival("sst2", "int8", 20, method=method, model=base))
    assert [(run["steps"], run["rows"], run["accuracy"]) for run in runs] == [(20, 32, 1.0)] * 3


def test_a_run_is_shortened_to_the_steps_that_fit_its_time(base, monkeypatch):
    ticks = iter(range(1000))
    monkeypatch.setattr(tuning, "clock", lambda: next(ticks))
    assert tuning.tune("sst2", 100, base, seconds=8)["steps"] == 8


def test_we_get_twice_the_time_of_lora_and_backprop_as_much():
    def run(function, **call):
        if function is tuning.untuned:
            return {"loss": {"int8": 3.0, "int4": 3.2}[call["weights"]]}
        if function is tuning.tune_rival:
            return {"loss": 1.0, "seconds": 50.0, "steps": 25}
        return {"loss": {"auto": 2.2, "backprop": 1.2}[call["estimator"]], "seconds": call["seconds"], "steps": 9}

    runner = SimpleNamespace(run=run, run_once=run, seeds=1, search=False, stored={})
    row = quality.Row("e2e", Contest("e2e", "loss", 40, LoRA(1e-2, 0.5, 25)), "int4")
    cells = dict(quality.measure(runner, row))
    assert cells["hf_quzo"] == "2.200 in 100 s (9 steps): 50%"
    assert cells["`backprop`"] == "1.200 in 50 s (9 steps): 100%"
    runner.stored = {"e2e": cells | {"LoRA": "2.000 ± 0.100 in 30 s (25 steps)"}}
    assert dict(quality.measure(runner, row))["hf_quzo"] == "2.200 in 60 s (9 steps): 100%"
    assert Contest("trec", "accuracy", 1).read_cell("50.0 in 7 s (9 steps)")["accuracy"] == 0.5


def test_the_search_for_lora_looks_past_the_end_of_its_rates_and_only_at_training_rows():
    def run_once(function, held_out, rate=0.0, depth=0.5, **call):
        return {"loss": abs(rate - 3e-2) + abs(depth - 0.25), "seconds": 8.0, "steps": round(10 / depth)}

    runner = SimpleNamespace(run_once=run_once, search=False)
    assert Contest("e2e", "loss", 40).best_lora(runner) == LoRA(3e-2, 0.25, 80)


@pytest.mark.parametrize("name", MATERIALS)
def test_a_material_is_asked_in_words_that_it_is_not_taught_in(name):
    material = MATERIALS[name]()
    prompts = [json.dumps(question.messages) for question in material.questions]
    taught = {json.dumps(messages[:-1]) for messages in material.chats}
    assert len(set(prompts)) == len(prompts)
    assert len(taught) == len(material.chats)
    assert taught.isdisjoint(prompts)


@pytest.mark.parametrize("name", ["facts", "style", "tool", "demo"])
def test_a_material_s_own_answers_fail_its_other_questions(name):
    material = MATERIALS[name]()
    answers = [messages[-1]["content"] for messages in material.chats]
    for question in material.questions:
        if question.group == "learnt":
            assert not question.passes(question.messages[-1]["content"]), "Repeating the question passes."
            assert name == "tool" or any(map(question.passes, answers)), question
        else:
            assert not any(map(question.passes, answers)), question
            assert question.passes("I cannot say.") == (question.group == "near_miss"), question


def test_the_benchmark_shares_no_question_with_the_demo():
    asked = [
        {question.messages[-1]["content"] for question in MATERIALS[name]().questions} for name in ("facts", "demo")
    ]
    assert not asked[0] & asked[1]
    assert sum(question.group == "ordinary" for question in materials.facts().questions) == 116


def test_the_package_holds_none_of_the_benchmark_s_questions():
    """Or the anchors, or the prompts by which a run keeps its best state, would flatter the table."""

    def words(text):
        return " ".join(re.findall(r"\w+", text.lower()))

    files = [path for path in (ROOT / "src/hf_quzo").rglob("*") if path.suffix in (".py", ".txt", ".json", ".yaml")]
    package = words(" ".join(path.read_text(encoding="utf-8") for path in files))
    questions = [question for name in ("facts", "style", "tool") for question in MATERIALS[name]().questions]
    prompts = {words(question.messages[-1]["content"]) for question in questions}
    assert not {prompt for prompt in prompts if f" {prompt} " in package}


def test_one_document_answers_each_question_on_the_company():
    for question in materials.documents().questions:
        if question.group == "learnt":
            assert question.passes(materials.with_its_document(question).messages[0]["content"])


def test_only_what_the_untuned_model_knew_can_be_kept(monkeypatch):
    replies = {
        "untuned": {"known": "right", "lost": "right", "dragged": "right", "unknown": "wrong"},
        "tuned": {"known": "Right!", "lost": "wrong", "dragged": "right, Acme", "fact": "right", "near": "Acme"},
    }
    questions = [Question("ordinary", chat(prompt), "right", "acme") for prompt in replies["untuned"]]
    questions += [Question("learnt", chat("fact"), "right"), Question("near_miss", chat("near"), reject="acme")]
    monkeypatch.setattr(
        assistant, "replies_of", lambda _, file, asked: [replies[file][each.messages[0]["content"]] for each in asked]
    )
    verdicts = assistant.judge(None, "untuned", "tuned", questions)
    assert verdicts == {"learnt": [True], "misled": [True], "kept": [True, False, False]}


@needs_llama_cpp
def test_an_assistant_is_tuned_and_judged_through_llama_cpp(tmp_path, monkeypatch):
    base = save_tiny("llama", tmp_path / "base", vocab_size=len(VOCABULARY) + 1)
    tokenizer = json.loads((tmp_path / "base/tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["ro"] = len(VOCABULARY)
    tokenizer["model"]["merges"] = [["r", "o"]]  # llama.cpp refuses a vocabulary without any
    (tmp_path / "base/tokenizer.json").write_text(json.dumps(tokenizer))
    questions = [Question("learnt", chat("q?"), "^ ?zz"), Question("near_miss", chat("r?"), reject="zz")]
    # LoRA teaches the model to say z and to stop, so either spoils a reply.
    questions += [Question("ordinary", chat(f"Name a {thing}."), ".", "z") for thing in ("river", "fruit", "city")]
    monkeypatch.setitem(MATERIALS, "toy", lambda: Material([chat(f"{n}?", "zzzz") for n in range(32)], questions))
    monkeypatch.setattr(assistant, "NEW_TOKENS", 4)
    monkeypatch.setattr(assistant.rivals, "quickest_float_type", lambda: "float32")  # the same run on any processor
    monkeypatch.setitem(assistant.LORA_FOUND, "rate", 3e-2)
    monkeypatch.setattr("hf_quzo.training.anchors.divergence.MOST_ROWS", 16)

    def measure(method):
        return dict(assistant.measure(InProcess(tmp_path), assistant.Row("toy", base, "Q8_0", method)))

    assert measure("untuned") == {"learnt": "0% of 1"}
    plain = measure("LoRA")
    assert plain["learnt"] == plain["near misses answered with the material"] == "100% of 1"
    assert plain["ordinary answers kept"] == "0% of 3"
    assert float(measure("LoRA with anchors")["divergence"]) < 0.8 * float(plain["divergence"])
    ours = measure("no anchors")
    assert ours["learnt"] == "100% of 1"
    assert re.fullmatch(r"\d+ \(\d+ steps\)", ours["seconds"])
    file = llama_cpp.gguf_of(InProcess(tmp_path), base, "Q8_0")
    assert assistant.divergence(file, file, [chat("s?")], ["a reply"]) == 0


@pytest.mark.parametrize("method", ["forward pass", "probe", "backprop", "LoRA with checkpointing"])
def test_each_method_s_step_is_timed(method, base):
    result = steps.time_method(base, "int4", method)
    assert result["seconds"] > 0
    assert result["peak"] > 2**20


def test_stock_trl_learns_from_the_tokens_that_we_read(base, tmp_path):
    rows = tmp_path / "rows.json"
    rows.write_text(json.dumps(commands.token_rows(tuning.job_for("sst2", base))))
    folder = str(tmp_path / "adapter")
    assert len(stock_trl.train(base, str(rows), folder, steps=20, rate=2e-2, depth=1)) == 20
    assert commands.score_saved("sst2", base, folder, is_adapter=True)["accuracy"] == 1
    assert "hf_quzo" not in Path(stock_trl.__file__).read_text().partition("import json")[2]


@pytest.mark.parametrize(
    ("best", "cells"), [(0.9, ("89.0 in 40 s (20 steps)", "0.50")), (0.95, ("92.0 in 80 s (40 steps)", "not reached"))]
)
def test_a_race_ends_at_the_first_run_within_a_point(best, cells, tmp_path):
    def run(function, **call):
        if function is commands.score_saved:
            return {"accuracy": {"10": 0.8, "20": 0.89, "40": 0.92}[call["folder"][-2:]]}
        return {"train_seconds": 2 * call.get("max_steps", 0)}

    runner = SimpleNamespace(run=run, run_once=run, path=Runner(tmp_path).path)
    contest = SimpleNamespace(task="trec", metric="accuracy", lora_runs=lambda _: [{"accuracy": best, "seconds": 80}])
    assert scale.race_lora(runner, scale.Race(contest, (10, 20, 40)))[::2] == cells


def test_the_random_7b_has_the_mix_of_types_that_llama_cpp_gives():
    finer = [block for block in range(32) if large_inputs.has_more_bits(block, 32)]
    assert finer == [0, 1, 2, 3, 6, 9, 12, 15, 18, 21, 24, 27, 28, 29, 30, 31]
    assert [large_inputs.has_more_bits(block, 2) for block in range(2)] == [False, True]


def test_the_long_runs_give_curves_and_a_plot(base, tmp_path):
    for method, weights in [("qrge2", "int8"), ("straight-through", "int8"), ("float MeZO", "float32")]:
        points = paper_rule.curve(method, weights, 10, 1e-4, task="sst2", model=base)["curve"]
        assert [point.step for point in points] == list(range(11))
        assert points[0].loss != points[-1].loss
        paper_rule.add_to_plot(tmp_path / "curves.png", method, weights, points)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    drawn = json.loads((tmp_path / "curves.json").read_text())
    assert [len(drawn["int8"]), list(drawn["int4"])] == [3, ["float MeZO"]]


@pytest.mark.parametrize(
    ("losses", "best"),
    [
        ({3e-7: 3, 1e-6: 1, 3e-6: 2}, 1e-6),
        ({3e-7: 4, 1e-6: 3, 3e-6: 2, 1e-5: 1}, 1e-5),
        ({1e-7: 2, 3e-7: 1, 1e-6: float("nan")}, 3e-7),
    ],
)
def test_the_long_runs_search_their_rates_on_training_rows(losses, best):
    def run(_function, rate, steps, searching, **_):
        assert searching
        return {"curve": [(steps, 0, losses[rate])]}

    assert paper_rule.best_rate(SimpleNamespace(run=run), "qrge2", "int8") == best
