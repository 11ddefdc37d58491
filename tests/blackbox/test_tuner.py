import json
import math
import random
import subprocess
import sys

import pytest
from processes import environment

from hf_quzo import QuZOError
from hf_quzo.blackbox import BlackBoxClient, CBPConfig, CBPTuner, Limits, Provider, create_app, predict
from hf_quzo.blackbox.user.requests import Requests
from hf_quzo.blackbox.user.search import Search
from hf_quzo.cli import main
from hf_quzo.tasks import Example
from hf_quzo.tasks.template import Prompt


class Counting:
    """A back end that counts evaluations, and dies once it has answered `lives` of them."""

    def __init__(self, provider, lives=None):
        self.provider = provider
        self.info = provider.info
        self.lives = lives
        self.count = 0

    def score(self, vectors, inputs, **options):
        if self.lives is not None and self.count >= self.lives:
            raise KeyboardInterrupt
        self.count += len(vectors) * math.ceil(len(inputs) / 32)
        return self.provider.score(vectors, inputs, **options)


def tune(backend, folder, rows, **settings):
    usual = {"budget": 50, "population": 8, "quiet": True, "send_texts": True}
    return CBPTuner(backend, CBPConfig(folder, **usual | settings)).tune(rows)


def vector_in(folder):
    return json.loads((folder / "vector.json").read_text())["vector"]


@pytest.mark.parametrize("budget", [0, 5, 7, 50])
def test_the_budget_holds_and_too_small_a_one_keeps_z0(budget, provider, private_rows, tmp_path):
    backend = Counting(provider)
    results = tune(backend, tmp_path, private_rows, budget=budget)
    assert results["evaluations"] == backend.count <= budget
    assert (backend.count > 0) == (budget > 5)
    assert (vector_in(tmp_path) == provider.info()["z0"]) == (results["kept"] == "z0")
    assert (tmp_path / "vector.json").stat().st_size < 6000
    with pytest.raises(QuZOError, match="finished run"):
        tune(backend, tmp_path, private_rows)


def accuracy(backend, folder, rows):
    return sum(row["prediction"] == row["label"] for row in predict(backend, folder, rows, quiet=True)) / len(rows)


@pytest.mark.parametrize("calibrate", [True, False])
@pytest.mark.parametrize("backend", ["provider", "prefix_provider"])
def test_tuning_beats_z0(backend, calibrate, private_rows, tmp_path, request):
    results = tune(request.getfixturevalue(backend), tmp_path, private_rows, budget=100, calibrate=calibrate)
    assert results["kept"] == "tuned"
    assert results["after"]["loss"] < results["calibrated" if calibrate else "before"]["loss"]
    assert calibrate or json.loads((tmp_path / "vector.json").read_text())["format_version"] == 1


class Biased(Counting):
    """Under z0 it tells the classes apart, yet always prefers one word. Any other vector only adds noise."""

    def score(self, vectors, inputs, **options):
        def margin(vector, text):
            return 1.0 * ("++" in text) + any(vector) * random.Random(f"{vector}{text}").gauss(0, 5)

        return [[[-9.0, margin(vector, item["text"]) - 3] for item in inputs] for vector in vectors]


def test_z0_is_kept_when_the_search_does_harm_and_predict_applies_its_calibration(provider, private_rows, tmp_path):
    backend = Biased(provider)
    results = tune(backend, tmp_path, private_rows)
    assert (results["kept"], vector_in(tmp_path)) == ("z0", provider.info()["z0"])
    assert (results["before"]["balanced_accuracy"], results["calibrated"]["balanced_accuracy"]) == (0.5, 1)
    assert accuracy(backend, tmp_path, private_rows) == 1


@pytest.mark.parametrize(
    ("calibration", "error"),
    [
        ({"matrix": [[1, 0]], "bias": [0, 0]}, "damaged"),
        ({"matrix": [[1]], "bias": 0}, "damaged"),
        ({"matrix": [[1, 0], [0, None]], "bias": [0, 0]}, "damaged"),
        ({"matrix": [[1]], "bias": [0]}, "calibrated for 1 labels"),
    ],
)
def test_a_calibration_that_does_not_fit_is_refused(calibration, error, provider, private_rows, tmp_path):
    tune(provider, tmp_path, private_rows, budget=0)
    path = tmp_path / "vector.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"calibration": calibration}))
    with pytest.raises(QuZOError, match=error):
        predict(provider, tmp_path, private_rows, quiet=True)


def test_multiple_choice_with_uneven_options_is_tuned_without_calibration(provider, tmp_path):
    options = [["aa", "bb"], ["cc", "aa", "bb"], ["bb", "aa"]]
    rows = [{"question": f"Which {index}?", "choices": options[index % 3], "answer": "bb"} for index in range(40)]
    results = tune(provider, tmp_path, rows, batch_size=8)
    assert "calibrated" not in results
    assert results["after"]["loss"] < results["before"]["loss"]


@pytest.mark.parametrize("limits", [Limits(vectors=2, inputs=2), Limits(work=30)])
def test_a_population_is_split_to_fit_the_servers_limits(limits, provider, generator):
    vectors = [[index / 50] * 500 for index in range(5)]
    examples = [Example(Prompt(("", ""), (f"text {index}",)), ("a", "b")) for index in range(3)]
    found = Requests(Provider.open(generator, limits=limits)).scores(vectors, examples)
    assert found == pytest.approx(Requests(provider).scores(vectors, examples), abs=1e-2)


def test_a_killed_run_resumes_without_paying_twice(provider, private_rows, tmp_path):
    whole = Counting(provider)
    first = Counting(provider, lives=21)
    second = Counting(provider)
    expected = tune(whole, tmp_path / "whole", private_rows)
    with pytest.raises(KeyboardInterrupt):
        tune(first, tmp_path / "broken", private_rows)
    with (tmp_path / "broken/journal.jsonl").open("a") as journal:
        journal.write('\n{"format_version": 1, "ke')
    with pytest.raises(QuZOError, match="unfinished run"):
        tune(second, tmp_path / "broken", private_rows, seed=1)
    with pytest.raises(QuZOError, match="unfinished run"):
        tune(second, tmp_path / "broken", private_rows[1:])
    assert tune(second, tmp_path / "broken", private_rows) == expected
    assert first.count + second.count == whole.count


def test_passing_faults_are_retried_and_every_attempt_is_in_the_audit_log(provider, private_rows, tapped, tmp_path):
    log = tmp_path / "audit.jsonl"
    with tapped(provider, fail_every=3) as (url, seen):
        found = tune(BlackBoxClient(url, audit_log=log), tmp_path / "far", private_rows, budget=20)
    assert found == tune(provider, tmp_path / "near", private_rows, budget=20)
    assert [json.loads(line)["body"] for line in log.read_text().splitlines()] == [
        json.loads(body or "null") for body in seen
    ]
    assert b"secret" in seen[1]  # as send_texts allows
    with pytest.raises(QuZOError, match="repeat the command"):
        BlackBoxClient(url, patience=0.2).info()


def test_a_vector_for_another_generator_and_a_task_that_would_send_answers_are_refused(
    provider, private_rows, tmp_path
):
    tune(provider, tmp_path, private_rows, budget=0)
    other = Counting(provider)
    other.info = lambda: provider.info() | {"fingerprint": "other"}
    with pytest.raises(QuZOError, match="another model or generator"):
        predict(other, tmp_path, private_rows)
    with pytest.raises(QuZOError, match="classification or multiple choice, not generation"):
        tune(provider, tmp_path / "free", [{"prompt": f"say {n}", "completion": f"it is {n}"} for n in range(9)])


def test_the_commands_run_against_a_server_in_another_process(base, private_rows, tmp_path, monkeypatch):
    monkeypatch.setenv("QUZO_API_TOKEN", "shared")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text(
        "text;label\n" + "".join(f"{row['text']};{row['label']}\n" for row in private_rows)
    )
    (tmp_path / "rows.yaml").write_text("template: 'News: {text} So'")
    assert (
        main(f"cbp pretrain --model {base} --data rows.csv --recipes . --output_dir generator --max_steps 2".split())
        == 0
    )
    command = [sys.executable, "-m", "hf_quzo.cli", "cbp", "serve", "--generator", "generator", "--port", "0"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            assert main(f"cbp tune --server {url} --data rows.csv --output_dir z --budget 22 --send_texts".split()) == 0
            assert main(f"cbp predict --server {url} --vector z --data rows.csv --output out.csv".split()) == 0
        finally:
            server.kill()
    header, *lines = (tmp_path / "out.csv").read_text().splitlines()
    assert header == "text;label;prediction;confidence"
    assert len(lines) == 90
    assert {line.split(";")[2] for line in lines} <= {"up", "no"}


@pytest.mark.parametrize("name", ["results.json", "vector.json", "quzo_task.json", "journal.jsonl"])
def test_a_users_file_in_the_folder_is_never_replaced(name, provider, private_rows, tmp_path):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(QuZOError, match="was not written by"):
        tune(provider, tmp_path, private_rows, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"mine": 1}']


def test_a_file_that_the_user_adds_to_an_unfinished_run_stays(provider, private_rows, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tune(Counting(provider, lives=1), tmp_path, private_rows)
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(QuZOError, match="was not written by"):
        tune(provider, tmp_path, private_rows)
    assert (tmp_path / "results.json").read_text() == "mine"


def test_the_audit_log_is_not_appended_to_a_users_file(provider, serving, tmp_path):
    mine = tmp_path / "rows.jsonl"
    mine.write_text('{"text": "a"}\n')
    with serving(create_app(provider)) as url, pytest.raises(QuZOError, match="no audit log"):
        BlackBoxClient(url, audit_log=mine).info()
    assert mine.read_text() == '{"text": "a"}\n'


def test_predict_replaces_a_users_file_only_when_told_to(provider, private_rows, tmp_path):
    tune(provider, tmp_path / "vector", private_rows, budget=0)
    mine = tmp_path / "mine.csv"
    mine.write_text("text,label\nmy own,up\n")
    backend = Counting(provider)
    with pytest.raises(QuZOError, match="--overwrite"):
        predict(backend, tmp_path / "vector", private_rows, mine)
    assert (mine.read_text(), backend.count) == ("text,label\nmy own,up\n", 0)
    predict(backend, tmp_path / "vector", private_rows, mine, overwrite=True)
    assert mine.read_text().startswith("text,label,prediction,confidence")


def test_predict_counts_the_texts_that_were_cut(provider, private_rows, serving, tmp_path, capsys):
    tune(provider, tmp_path, private_rows, budget=0)
    rows = [{"text": "x" * length} for length in (10, 400, 600, 2_000, 2_000, 20_000)]  # a token is a byte
    with serving(create_app(provider)) as url:
        assert all(row["prediction"] for row in predict(BlackBoxClient(url), tmp_path, rows))
    assert "Truncated 4 rows" in capsys.readouterr().out


def test_a_row_that_was_cut_is_counted_and_teaches_nothing(provider, private_rows, tmp_path, monkeypatch):
    rows = [row | {"text": row["text"] + " x" * 300} for row in private_rows[:9]] + private_rows[9:]
    told = set()
    tell = Search.tell

    def watched(search, scores, targets, weights, numbers):
        told.update(numbers)
        return tell(search, scores, targets, weights, numbers)

    monkeypatch.setattr(Search, "tell", watched)
    with pytest.raises(KeyboardInterrupt):  # the journal must remember the cuts too
        tune(Counting(provider, lives=9), tmp_path, rows)
    assert tune(provider, tmp_path, rows)["data"]["truncated"] == 9
    assert min(told) >= 9
    assert len(told) > 40
    with pytest.raises(QuZOError, match="raise --max_tokens"):
        tune(provider, tmp_path / "all", rows[:9], budget=6)
