import json
import subprocess
import sys

import httpx2
import numpy as np
import pytest
from processes import environment, run_python
from starlette.requests import Request
from starlette.responses import Response

from hf_quzo import QuZOError
from hf_quzo.blackbox import BlackBoxClient, CBPConfig, CBPTuner, create_app, predict
from hf_quzo.blackbox.search import Search, cross_entropy
from hf_quzo.cli import main


class Counting:
    """A back end that counts evaluations, and dies after `lives` of them."""

    def __init__(self, provider, lives=None):
        self.provider, self.info, self.lives, self.count = provider, provider.info, lives, 0

    def score(self, vectors, inputs, **options):
        if self.count == self.lives:
            raise KeyboardInterrupt
        self.count += len(vectors)
        return self.provider.score(vectors, inputs, **options)


def tune(backend, folder, rows, **settings):
    return CBPTuner(backend, CBPConfig(folder, **{"budget": 50, "population": 8, "quiet": True} | settings)).tune(rows)


def vector_in(folder):
    return json.loads((folder / "vector.json").read_text())["vector"]


def proxy(upstream, seen, fail_every=0):
    async def forward(scope, receive, send):
        request = Request(scope, receive)
        seen.append(await request.body())
        if fail_every and len(seen) % fail_every == 0:
            return await Response(status_code=503)(scope, receive, send)
        reply = httpx2.request(
            request.method, upstream + scope["path"], content=seen[-1], headers=dict(request.headers), trust_env=False
        )
        return await Response(reply.content, reply.status_code)(scope, receive, send)

    return forward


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


def test_tuning_beats_z0(provider, private_rows, tmp_path):
    results = tune(provider, tmp_path, private_rows, budget=100)
    assert results["kept"] == "tuned"
    assert results["after"]["loss"] < results["before"]["loss"]


def test_z0_is_kept_when_the_search_does_harm(provider, private_rows, tmp_path):
    class Hostile(Counting):
        def score(self, vectors, inputs, **options):
            sign = 1 if vectors[0] == provider.info()["z0"] else -1
            return [[[0.0, sign * (1.0 if "++" in item["text"] else -1.0)] for item in inputs]]

    assert tune(Hostile(provider), tmp_path, private_rows)["kept"] == "z0"
    assert vector_in(tmp_path) == provider.info()["z0"]


def test_the_guided_search_beats_plain_cma_es_and_leaves_numpys_generator_alone():
    chance, state = np.random.default_rng(0), np.random.get_state()[1].copy()
    effect = chance.normal(size=(64, 3, 4)) @ chance.normal(size=(4, 500)) / 200
    golds, weights = (effect @ chance.normal(size=500)).argmax(1), np.ones(64)
    losses = []
    for guided in (True, False):
        search = Search([0.0] * 500, 1.0, 20, 0, guided)
        for _ in range(5):
            search.tell(np.stack([effect @ z for z in search.ask()]), golds, weights)
        losses.append(cross_entropy(effect @ search.best_guess, golds, weights)[0])
    assert losses[0] < 0.8 * losses[1]
    assert (np.random.get_state()[1] == state).all()


def test_a_killed_run_resumes_without_paying_twice(provider, private_rows, tmp_path):
    whole, first, second = Counting(provider), Counting(provider, lives=21), Counting(provider)
    expected = tune(whole, tmp_path / "whole", private_rows)
    with pytest.raises(KeyboardInterrupt):
        tune(first, tmp_path / "broken", private_rows)
    with (tmp_path / "broken/journal.jsonl").open("a") as journal:
        journal.write('\n{"format_version": 1, "ke')
    with pytest.raises(QuZOError, match="unfinished run"):
        tune(second, tmp_path / "broken", private_rows, seed=1)
    assert tune(second, tmp_path / "broken", private_rows) == expected
    assert first.count + second.count == whole.count


def test_passing_faults_are_retried_and_every_attempt_is_in_the_audit_log(provider, private_rows, serving, tmp_path):
    seen, log = [], tmp_path / "audit.jsonl"
    with serving(create_app(provider)) as upstream, serving(proxy(upstream, seen, fail_every=9)) as url:
        found = tune(BlackBoxClient(url, audit_log=log), tmp_path / "far", private_rows, budget=20)
    assert found == tune(provider, tmp_path / "near", private_rows, budget=20)
    assert [json.loads(line)["body"] for line in log.read_text().splitlines()] == [
        json.loads(body or "null") for body in seen
    ]
    assert b"secret" in seen[1]  # without public data, the server does see the texts
    with pytest.raises(QuZOError, match="repeat the command"):
        BlackBoxClient(url, patience=0.2).info()


def test_with_public_data_no_private_row_or_label_crosses_the_wire(
    provider, base, private_rows, public_rows, serving, tmp_path
):
    seen, local = [], {"public_data": public_rows + private_rows[:5], "local_model": base, "local_steps": 5}
    with serving(create_app(provider)) as upstream, serving(proxy(upstream, seen)) as url:
        tune(BlackBoxClient(url), tmp_path, private_rows, budget=20, **local)
    sent = [item for body in seen if body for item in json.loads(body)["inputs"]]
    assert b"secret" not in b"".join(seen)
    assert len(sent) > 100
    assert all(item.keys() == {"text", "candidates"} and item["candidates"] == ["no", "up"] for item in sent)
    shown = CBPTuner(None, CBPConfig(tmp_path / "dry", **local)).dry_run(private_rows)
    assert all(item in shown for item in sent)
    assert not (tmp_path / "dry").exists()


def test_a_vector_for_another_generator_and_a_task_that_would_send_answers_are_refused(
    provider, private_rows, tmp_path
):
    tune(provider, tmp_path, private_rows, budget=0)
    other = Counting(provider)
    other.info = lambda: provider.info() | {"fingerprint": "other"}
    with pytest.raises(QuZOError, match="another model or generator"):
        predict(other, tmp_path, private_rows)
    with pytest.raises(QuZOError, match="would send your answers"):
        tune(provider, tmp_path / "free", [{"prompt": f"say {n}", "completion": f"it is {n}"} for n in range(9)])


def test_the_commands_run_as_separate_processes(base, private_rows, tmp_path, monkeypatch):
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
    quzo = ["-m", "hf_quzo.cli", "cbp"]
    command = [sys.executable, *quzo, "serve", "--generator", "generator", "--port", "0"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            run_python(*quzo, *f"tune --server {url} --data rows.csv --output_dir z --budget 22".split(), cwd=tmp_path)
            run_python(
                *quzo, *f"predict --server {url} --vector z --data rows.csv --output out.csv".split(), cwd=tmp_path
            )
        finally:
            server.kill()
    header, *lines = (tmp_path / "out.csv").read_text().splitlines()
    assert header == "text;label;prediction;confidence"
    assert len(lines) == 90
    assert {line.split(";")[2] for line in lines} <= {"up", "no"}
