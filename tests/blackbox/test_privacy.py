"""What crosses the wire, and what is left in the vector's folder."""

import copy
import json

import numpy as np
import pytest
import torch
from tiny import tiny_model, tiny_tokenizer

from hf_quzo import QuZOError
from hf_quzo.blackbox import BlackBoxClient, CBPConfig, CBPTuner, create_app, predict
from hf_quzo.blackbox.pool import read_pool
from hf_quzo.blackbox.server.serving import check_tls
from hf_quzo.blackbox.user import public
from hf_quzo.blackbox.user.client import checked_host
from hf_quzo.blackbox.user.local_model import LocalLabels, check_classes_occur
from hf_quzo.blackbox.user.report import measure
from hf_quzo.cli import main
from hf_quzo.tasks import Classification, MultipleChoice, write_table
from hf_quzo.tasks.files.table import table_from_records
from hf_quzo.tasks.scorers import scorer_for
from hf_quzo.workflow.console import Console


def publishing(provider, rows):
    with_pool = copy.copy(provider)
    with_pool.pool = read_pool([rows])
    return with_pool


def inputs_in(bodies):
    return [item for body in bodies if body for item in json.loads(body)["inputs"]]


def content_of(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def steerable(provider, monkeypatch):
    """A random model has nothing to steer. In this one, z's second value raises "bb", and "up" after a plus sign."""
    decode = tiny_tokenizer().decode

    def features(row):
        sign = 1.0 if "+" in decode(row.context) else -1.0
        return torch.tensor([{" up": sign, " bb": 1.0}.get(decode(tokens), 0.0) for tokens in row.candidates])

    def scores_under(vectors, rows):
        return [[z[1] * features(row) for row in rows] for z in vectors]

    monkeypatch.setattr(provider.model, "scores_under", scores_under)


@pytest.fixture
def tune(base, private_rows, tmp_path):
    def run(backend, rows=private_rows, **settings):
        usual = {"budget": 24, "local_model": base, "local_steps": 2, "quiet": True}
        return CBPTuner(backend, CBPConfig(tmp_path / "vector", **usual | settings)).tune(rows)

    return run


@pytest.fixture
def rows_file(private_rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table(
        table_from_records("rows", [row | {"id": f"patient-{n}"} for n, row in enumerate(private_rows)]), "rows.csv"
    )


@pytest.mark.usefixtures("rows_file")
def test_with_no_public_texts_tuning_is_refused_even_on_this_machine(provider, tapped, capsys):
    with tapped(provider) as (url, seen):
        assert main(f"cbp tune --server {url} --data rows.csv --output_dir vector".split()) == 2
    error = capsys.readouterr().err
    assert "--public_data" in error
    assert "--send_texts" in error
    assert not any(seen)


@pytest.mark.usefixtures("rows_file", "steerable")
def test_a_file_and_an_address_suffice_and_nothing_private_is_sent_or_kept(
    provider, base, private_rows, public_rows, tapped, tmp_path, capsys
):
    local = f"--local_model {base} --local_steps 40 --budget 100"
    with tapped(publishing(provider, public_rows)) as (url, seen):
        assert main(f"cbp tune --server {url} --data rows.csv --output_dir vector {local}".split()) == 0
    sent = inputs_in(seen)
    assert all(item.keys() == {"text", "candidates"} and item["candidates"] == ["no", "up"] for item in sent)
    assert len({item["text"] for item in sent}) == len(public_rows)
    for secret in (b"secret", b"patient", str(tmp_path).lower().encode(), base.lower().encode()):
        assert secret not in (b"".join(seen) + content_of(tmp_path / "vector")).lower()
    names = {path.name for path in (tmp_path / "vector").iterdir()}
    assert names == {"vector.json", "quzo_task.json", "results.json", "audit.jsonl"}

    results = json.loads((tmp_path / "vector/results.json").read_text())
    assert (results["scored_on"], results["metric"]) == ("local_model", "balanced_agreement")
    assert "comparison" not in results
    assert "accuracy" not in results["after"]
    assert results["local_model"]["balanced_accuracy"] == 1
    report = capsys.readouterr().out
    assert "agreement with the local model" in report
    assert "cannot be scored on your labels" in report
    answers = predict(provider, "vector", private_rows, quiet=True)
    assert all(row["prediction"] == row["label"] for row in answers)


def test_a_public_files_own_labels_score_the_vector_and_a_dry_run_shows_its_rows(
    provider, private_rows, public_rows, tapped, tune, tmp_path
):
    labelled = [row | {"label": "up" if "+" in row["text"] else "no"} for row in public_rows]
    labelled += [row | {"text": f" {row['text'].upper()}!"} for row in private_rows[:5]]
    with tapped(provider) as (url, seen):
        results = tune(BlackBoxClient(url), public_data=labelled)
    assert (results["scored_on"], results["metric"]) == ("public_labels", "balanced_accuracy")
    assert b"secret" not in b"".join(seen).lower()
    shown = CBPTuner(None, CBPConfig(tmp_path / "dry", public_data=labelled, quiet=True)).dry_run(private_rows)
    assert len(shown) == len(public_rows)
    assert all(item in shown for item in inputs_in(seen))
    assert not (tmp_path / "dry").exists()


def test_a_run_that_failed_before_any_work_does_not_block_the_next(provider, public_rows, tune, tmp_path):
    with pytest.raises(QuZOError, match="missing"):
        tune(provider, public_data=public_rows, local_model=str(tmp_path / "missing"))
    assert tune(provider, send_texts=True)["public_data"] is False
    assert not (tmp_path / "vector/_local_model").exists()


def test_public_texts_that_lack_a_class_are_named_and_those_of_one_class_are_refused(capsys):
    check_classes_occur(np.eye(3)[[0, 1, 1]], ("a", "b", "c"), Console())
    assert "No public text is of 'c'" in capsys.readouterr().out
    with pytest.raises(QuZOError, match="no public text of 'a', 'c'"):
        check_classes_occur(np.eye(3)[[1, 1, 1]], ("a", "b", "c"), Console())


def test_a_dry_run_lists_private_texts_only_if_they_would_be_sent(private_rows, tmp_path):
    assert CBPTuner(None, CBPConfig(tmp_path)).dry_run(private_rows) == []
    assert len(CBPTuner(None, CBPConfig(tmp_path, send_texts=True)).dry_run(private_rows)) == len(private_rows)
    with pytest.raises(QuZOError, match="True or False"):
        CBPConfig(tmp_path, send_texts="no")


def test_a_provider_in_this_process_scores_on_the_users_labels(provider, tune):
    results = tune(provider)
    assert (results["public_data"], results["scored_on"]) == (False, "private_labels")


@pytest.mark.usefixtures("steerable")
def test_multiple_choice_is_searched_on_the_pools_questions(provider, tune):
    def questions(kind, count):
        options = [["aa", "bb"], ["cc", "aa", "bb"], ["bb", "aa", "cc", "dd"]]
        return [{"question": f"{kind} {n}?", "choices": options[n % count], "answer": "bb"} for n in range(40)]

    results = tune(publishing(provider, questions("Open", 3)), questions("Secret", 2), local_steps=10)
    assert (results["public_data"], results["scored_on"]) == (True, "private_labels")
    assert results["before"]["accuracy"] < results["after"]["accuracy"] == 1


@pytest.mark.usefixtures("rows_file")
def test_predict_sends_only_the_prompts_columns_and_logs_them_beside_its_output(provider, tapped, tune, tmp_path):
    tune(provider, budget=0)
    with tapped(provider) as (url, seen):
        assert main(f"cbp predict --server {url} --vector vector --data rows.csv --output out.csv".split()) == 0
    assert inputs_in(seen)[0] == {"text": "Text: secret 0 --\nLabel:", "candidates": ["no", "up"]}
    assert b"patient" not in b"".join(seen)
    assert b"secret" not in content_of(tmp_path / "vector")
    assert "secret 0" in (tmp_path / "out.csv.audit.jsonl").read_text()


@pytest.mark.parametrize(
    "server",
    [
        "http://provider.example:8000",
        "HTTP://192.0.2.1",
        "http://[2001:db8::1]:8000",
        "http://127.0.0.1.provider.example",
        "http://127.0.0.1@provider.example",
    ],
)
def test_plain_http_to_another_machine_is_refused(server):
    with pytest.raises(QuZOError, match="plain http"):
        checked_host(server)
    with pytest.raises(QuZOError, match="plain http"):
        BlackBoxClient(server, "token")  # which connects to nothing until it is asked something


def test_tls_or_this_machine_is_accepted_on_both_sides():
    servers = ["https://provider.example", "http://localhost:1", "http://[::1]:1", "http://127.0.0.1:8000/"]
    assert list(map(checked_host, servers)) == ["provider.example", "localhost", "::1", "127.0.0.1"]
    for server in ("provider.example:8000", "https://", "https://provider.example:port", "https://a:99999"):
        with pytest.raises(QuZOError, match="not a server's address"):
            checked_host(server)
    check_tls("127.0.0.1", None, None)
    with pytest.raises(QuZOError, match="--tls_cert"):
        check_tls("0.0.0.0", None, None)


def test_a_server_can_publish_texts_for_a_generator_that_has_none(generator, public_rows, serving):
    with serving(create_app(generator, public_data=[public_rows])) as url:
        assert BlackBoxClient(url).public_texts() == [{"fields": [row["text"]], "options": []} for row in public_rows]


def test_the_texts_that_are_sent_are_the_same_whatever_the_private_rows(
    provider, private_rows, public_rows, tapped, tune, monkeypatch
):
    """The provider plants some rows of one user in its pool."""

    def by_sign(texts, *_):
        metrics = measure(np.eye(2), np.eye(2), True)
        return LocalLabels(np.eye(2)[[int("+" in str(text.prompt)) for text in texts]], [], metrics)

    monkeypatch.setattr("hf_quzo.blackbox.user.tuner.label_locally", by_sign)
    others = [row | {"text": row["text"].replace("secret", "other")} for row in private_rows[7:]]
    sent = []
    for rows in (private_rows, others):
        with tapped(publishing(provider, public_rows + private_rows[:30])) as (url, seen):
            tune(BlackBoxClient(url), rows, batch_size=8, overwrite=True)
        sent.append(inputs_in(seen))
    assert sent[0] == sent[1]
    assert 0 < len({item["text"] for item in sent[0] if "secret" in item["text"]}) < 30


def test_pool_texts_fill_a_template_only_where_they_fit_it():
    pool = [
        {"fields": ["alone"], "options": []},
        {"fields": ["the first", "x", "and the second"], "options": ["p", "q"]},
    ]
    labels = {"label_column": "y", "labels": (0, 1), "label_words": ("no", "yes")}
    choices = {"label_column": "y", "choice_columns": ("c",), "answer_format": "index"}

    def prompts(task):
        return [(str(example.prompt), example.candidates) for example in public.examples_from_pool(pool, task)]

    assert [text for text, _ in prompts(Classification(template="{a}:", **labels))] == ["alone:", "and the second:"]
    assert prompts(Classification(template="{a}|{b}", **labels)) == [("the first|and the second", ("no", "yes"))]
    assert prompts(MultipleChoice(template="{a}?", **choices)) == [("and the second?", ("p", "q"))]


def test_the_local_models_probabilities_are_those_that_it_predicts_by():
    words = ("card", "card lost", "cash", "up")
    task = Classification(template="{text}:", label_column="y", labels=words, label_words=words)
    model = tiny_model("llama")
    scorer = scorer_for(task, tiny_tokenizer(), model.config)
    rows = [scorer.encode(task.example({"text": text}, labelled=False)) for text in ("a", "longer text")]
    with torch.no_grad():
        probs = scorer.log_probs(model, rows).exp()
    assert probs.sum(1).tolist() == pytest.approx([1, 1], abs=1e-5)
    for row, prediction in zip(probs, scorer.predict(model, rows), strict=True):
        assert (row.argmax(), float(row.max())) == (prediction.answer, pytest.approx(prediction.confidence, abs=1e-4))
