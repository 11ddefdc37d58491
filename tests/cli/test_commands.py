import json
import os
import signal

import pytest
import torch
import transformers
from runs import same
from tiny import save_tiny

from hf_quzo import QuZOTrainer, load_model, workflow
from hf_quzo.cli import main
from hf_quzo.estimators import Probe, Unsupported
from hf_quzo.estimators.targets import FactorSteps
from hf_quzo.tasks import read_table
from hf_quzo.tasks.metrics import score_classes
from hf_quzo.workflow.reports.plot import draw_run
from hf_quzo.workflow.run import stages

TEMPLATE = ["--template", "{text}"]
QUICKLY = ["--learning_rate", "4"]  # a tiny random model bears more than a pretrained one


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("base"))


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [f"{n};row {n} is {'+' if n % 2 else '#'};{'None' if n % 2 else '007'}\n" for n in range(200)]
    (tmp_path / "rows.csv").write_text("id;text;label\n" + "".join(lines))


def train(base, *flags, folder="out"):
    return main(["train", "--model", base, "--data", "rows.csv", "--output_dir", folder, *TEMPLATE, *flags])


def results(folder="out"):
    with open(f"{folder}/results.json") as file:  # noqa: PTH123
        return json.load(file)


@pytest.mark.parametrize("flags", [[], ["--weights", "int4", "--peft", "lora"]], ids=["codes", "lora"])
def test_train_predict_eval_and_export(flags, base, tmp_path, capsys):
    assert train(base, "--max_steps", "25", *QUICKLY, *flags) == 0
    found = results()
    assert "Tuning helped" in capsys.readouterr().out
    assert (found["steps"], found["data"]["rows"], found["data"]["labels"]) == (25, 200, ["007", "None"])
    assert found["before"]["accuracy"] < found["after"]["accuracy"] == 1
    assert found["kept_step"] == 25
    assert found["train_seconds"] > 0 < found["peak_memory_bytes"]
    assert (tmp_path / "out/report.png").read_bytes().startswith(b"\x89PNG")

    assert main(["predict", "--model", "out", "--data", "rows.csv", "--output", "answers.csv"]) == 0
    assert (tmp_path / "answers.csv").read_text().startswith("id;text;label;prediction;confidence\n")
    assert all(row["prediction"] == row["label"] for row in read_table("answers.csv").rows)
    assert main(["export", "--model", "out", "--output_dir", "plain"]) == 0
    assert not hasattr(transformers.AutoConfig.from_pretrained("plain"), "quantization_config")
    assert main(["eval", "--model", "plain", "--weights", "none", "--data", "rows.csv", "--output", "scores.json"]) == 0
    assert json.loads((tmp_path / "scores.json").read_text())["accuracy"] == 1


@pytest.mark.parametrize("arch", ["llama", "roberta", "t5"])
@pytest.mark.parametrize("kind", ["classification", "multiple_choice", "generation"])
def test_each_kind_of_task_runs_on_each_family_of_model(kind, arch, tmp_path):
    answer = {"classification": {"label": "x"}, "multiple_choice": {"choices": ["x", "yz"], "answer": "A"}}
    data = [{"prompt": f"n {n}", **answer.get(kind, {"completion": "x"})} for n in range(20)]
    data[0] |= {"label": "y"} if kind == "classification" else {}
    model = save_tiny(arch, tmp_path / "base")
    if (kind, arch) == ("generation", "roberta"):
        with pytest.raises(ValueError, match="cannot generate"):
            workflow.train(model, data, "out")
        return
    found = workflow.train(model, data, "out", max_steps=3, quiet=True)
    assert found["task"] == kind
    assert ("exact_match" if kind == "generation" else "accuracy") in found["after"]
    assert same(load_model("out"), load_model(model)) == (found["kept"] == "untuned")
    assert len([row["prediction"] for row in workflow.predict("out", data, quiet=True)]) == 20


def test_repeating_an_interrupted_command_resumes_it(base, monkeypatch, capsys):
    step = QuZOTrainer.training_step

    def interrupted(trainer, *args):
        if trainer.state.global_step == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return step(trainer, *args)

    with monkeypatch.context() as patch:
        patch.setattr(QuZOTrainer, "training_step", interrupted)
        assert train(base, "--max_steps", "6") == 130
    assert train(base, "--max_steps", "7") == 2
    assert "differs in max_steps" in capsys.readouterr().err
    assert train(base, "--max_steps", "6") == train(base, "--max_steps", "6", folder="unbroken") == 0
    assert "checkpoint-3" in capsys.readouterr().out
    assert same(load_model("out"), load_model("unbroken"))


def test_a_finished_run_is_kept_unless_asked_and_no_gain_is_said_plainly(base, capsys):
    assert train(base, "--max_steps", "1", "--learning_rate", "0") == 0
    assert "Tuning did not help" in capsys.readouterr().out
    assert train(base, "--max_steps", "2") == 2
    assert results()["steps"] == 1
    assert train(base, "--max_steps", "2", "--overwrite") == 0
    assert results()["steps"] == 2


def test_a_time_limit_shortens_the_run(base):
    assert train(base, "--max_steps", "100000", "--max_minutes", "0.01") == 0
    assert 1 <= results()["steps"] < 100_000


def test_a_dry_run_shows_examples_from_a_recipe_and_writes_nothing(base, tmp_path, capsys):
    (tmp_path / "run.yaml").write_text('template: "Q: {text}\\nA:"\nlabel_words: [no, yes]\nseed: 3\n')
    assert (
        main(
            ["train", "--model", base, "--data", "rows.csv", "--output_dir", "out", "--config", "run.yaml", "--dry_run"]
        )
        == 0
    )
    shown = capsys.readouterr().out
    assert "Q: row 0 is #\n  A:\n  => no" in shown
    assert "None -> yes      90      10" in shown
    assert not (tmp_path / "out").exists()


def test_estimate_needs_only_a_config_for_memory_and_a_trial_for_time(base, tmp_path):
    transformers.LlamaConfig(dtype="bfloat16").save_pretrained(tmp_path / "7b")
    int8, int4 = (workflow.estimate("./7b", weights=weights)["peak_memory_bytes"] for weights in ("int8", "int4"))
    assert int8 - int4 == pytest.approx(6.48e9 * (1 - 5 / 8) + 2.62e8 * (2 - 34 / 32), rel=0.01)
    assert main(["estimate", "--model", base, "--data", "rows.csv", "--max_steps", "50", "--output", "cost.json"]) == 0
    cost = json.loads((tmp_path / "cost.json").read_text())
    assert cost["seconds"] > cost["train_seconds"] == pytest.approx(50 * cost["seconds_per_step"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "absent.csv"], "There is no file absent.csv"),
        (["--model", "./absent"], "There is no model folder"),
        (["--max_step", "3"], "did you mean --max_steps"),
        (["--weights", "int3"], "Choose one of"),
        (["--learning_rate", "5e-5"], "Leave learning_rate unset"),
        (["--label_column", "team"], "Its columns are"),
        (["--target_modules", "nothing"], "matches no quantized layer"),
        (["--max_steps", "many"], "invalid int value"),
    ],
)
def test_a_mistake_ends_in_one_line(flags, message, base, capsys):
    assert train(base, *flags, "--quiet") == 2
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert line.startswith("quzo: error: ")
    assert message in line


def test_a_run_that_falls_back_on_qrge2_is_planned_for_it(base, monkeypatch):
    def refuse(*_):
        raise Unsupported("of this test")

    planned = []
    monkeypatch.setattr(Probe, "check", refuse)
    monkeypatch.setattr(QuZOTrainer, "train", lambda trainer, **_: planned.append(trainer.args.max_steps))
    assert train(base) == 0
    assert (planned, results()["estimator"]) == ([500], "qrge2")


@pytest.mark.parametrize("flags", [[], ["--peft", "lora"]], ids=["codes", "lora"])
def test_a_run_that_ends_worse_keeps_the_untuned_model_and_says_so(flags, base, tmp_path, capsys):
    assert train(base, "--max_steps", "25", *QUICKLY, folder="good") == 0
    lines = (tmp_path / "rows.csv").read_text()
    (tmp_path / "true.csv").write_text(lines)
    (tmp_path / "rows.csv").write_text(lines.replace("#", "_").replace("+", "#").replace("_", "+"))
    assert train("good", "--max_steps", "40", "--eval_data", "true.csv", *QUICKLY, *flags) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("The untuned model, results.json")
    assert "**untuned**" in (tmp_path / "out/README.md").read_text()
    assert draw_run(results(), []).get_suptitle().startswith("The untuned model was kept")
    assert workflow.evaluate("out/not-kept", "rows.csv", quiet=True)["accuracy"] > 0.9
    assert results()["tuned"]["accuracy"] < results()["after"]["accuracy"] == 1
    assert workflow.evaluate("out", "true.csv", quiet=True)["accuracy"] == 1
    assert train(base, "--max_steps", "1", "--overwrite") == 0
    assert not (tmp_path / "out/not-kept").exists()


def test_a_fall_within_noise_keeps_the_tuned_model(base, monkeypatch, capsys):
    def few_right(job, model, console, title):
        wrong = 3 if "untuned" in title else 4
        return score_classes(["007", "None"], [0, 1] * 10, [1 - n % 2 if n < wrong else n % 2 for n in range(20)])

    monkeypatch.setattr(stages, "_score", few_right)
    assert train(base, "--max_steps", "2") == 0
    assert (results()["kept"], results()["after"]["accuracy"]) == ("tuned", 0.8)
    assert "could be chance on 20 rows" in capsys.readouterr().out
    assert not same(load_model("out"), load_model(base))


@pytest.mark.parametrize(
    "flags", [["--weights", "int4"], ["--peft", "lora"], ["--task", "generation"]], ids=["int4", "lora", "generation"]
)
def test_a_run_that_was_better_earlier_keeps_that_state_and_says_so(flags, base, monkeypatch, capsys):
    usual = Probe.updates

    def ruinous_at_the_end(self, measurements, step, rate):
        yield from usual(self, measurements, step, rate)
        for target in self.layers if step.index >= 56 else ():
            noise = step.stream(target.name)
            yield target, FactorSteps(*(noise.normal(factor.shape) for factor in target.factors()))

    monkeypatch.setattr(Probe, "merge_fraction", 0.05)
    monkeypatch.setattr(Probe, "updates", ruinous_at_the_end)
    assert train(base, "--max_steps", "64", *QUICKLY, *flags) == 0
    assert results()["kept_step"] in ((16, 32, 48) if "generation" in flags else (32,))
    assert f"that of step {results()['kept_step']}" in capsys.readouterr().out
    assert results()["comparison"]["change"] > 0.2


def test_running_out_of_memory_ends_in_one_line_and_other_faults_do_not(monkeypatch, capsys):
    command = ["predict", "--model", "any", "--data", "any.csv", "--output", "other.csv"]
    monkeypatch.setattr(workflow, "predict", lambda **_: torch.empty(2**60, dtype=torch.uint8))
    assert main(command) == 1
    assert capsys.readouterr().err.startswith("quzo: error: Out of memory. Try a smaller --batch_size")
    monkeypatch.setattr(workflow, "predict", lambda **_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        main(command)


def test_a_dry_run_lets_no_text_steer_the_terminal(base, capsys):
    workflow.train(base, [{"text": f"\x1b[2J\u202e row {n}", "label": "ab"[n % 2]} for n in range(20)], dry_run=True)
    shown = capsys.readouterr().out
    assert "[2J" in shown
    assert not {"\x1b", "\u202e"} & set(shown)
