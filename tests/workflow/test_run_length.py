"""How much a run reads: the rows that it scores, how many at a time, and when it ends."""

import logging
import os
import re
import signal
from collections import Counter
from types import SimpleNamespace

import pytest
from runs import same
from tiny import save_tiny, tiny_model, tiny_tokenizer

from hf_quzo import Predictor, QuZOTrainer, load_model, workflow
from hf_quzo.modeling import batch_sizes
from hf_quzo.tasks import Generation, MultipleChoice
from hf_quzo.tasks.metrics import Prediction, score_classes, score_loss
from hf_quzo.workflow.files.job_inputs import read_job
from hf_quzo.workflow.run import progress
from hf_quzo.workflow.run.early_end import has_levelled_off
from hf_quzo.workflow.run.forecast import Forecast
from hf_quzo.workflow.run.job import Job
from hf_quzo.workflow.run.standings import Standing
from hf_quzo.workflow.run.work import Work


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("base"))


def labelled(count, rare_every=2):
    return [{"text": f"{n} {'+#'[n % rare_every > 0]}", "label": "ab"[n % rare_every > 0]} for n in range(count)]


@pytest.mark.parametrize(
    ("rare_every", "steps", "scored"), [(2, 100, [100, 100]), (80, 100, [5, 395]), (2, 2, [16, 16])]
)
def test_the_rows_that_are_scored_are_as_many_as_their_interval_needs(rare_every, steps, scored, base):
    data, settings = read_job(labelled(4_000, rare_every), None, None, None, {"max_steps": steps})
    job = Job.prepare(base, data, settings, None)
    assert sorted(Counter(row.example.gold for row in job.held_out_rows).values()) == scored
    assert job.data.summary()["held_out_rows"] == sum(scored)


@pytest.mark.parametrize(("rows", "steps"), [(10, 40), (48, 48), (200, 100), (1_000, 114)])
def test_few_chats_get_many_epochs(rows, steps, base):
    data = [{"prompt": f"{n}", "completion": f"it is {n}"} for n in range(rows)]
    assert Job.prepare(base, *read_job(data, None, None, None, {}), None).planned_steps() == steps


def test_rows_that_the_user_gave_are_all_scored(base):
    found = workflow.train(base, labelled(20), eval_data=labelled(300), max_steps=2, dry_run=True, quiet=True)
    assert found["data"]["held_out_rows"] == 300


@pytest.mark.parametrize(
    "task",
    [
        Generation(template="{text}", label_column="answer", max_new_tokens=4),
        MultipleChoice(template="{text}", label_column="answer", choice_columns=("x", "y"), answer_format="index"),
    ],
    ids=["written", "chosen"],
)
def test_with_little_free_memory_fewer_tokens_go_at_a_time_and_give_the_same_answers(task, monkeypatch):
    model = tiny_model()
    rows = [{"text": "abcdefg"[n % 7] * (3 + 5 * n), "x": "yes", "y": "no"} for n in range(12)]
    predictor = Predictor(model, tiny_tokenizer(), task)
    sizes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    at_once = predictor(rows)
    assert max(sizes) > 300
    sizes.clear()
    free = 2 * 150 * batch_sizes.activation_bytes(model)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=free))
    assert predictor(rows) == at_once
    assert 50 < max(sizes) <= 150


def test_a_run_says_its_memory_and_its_time_before_it_scores_or_calibrates(base, tmp_path, monkeypatch, capsys):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("hf_quzo.modeling.loading.calibrate", stop)
    with pytest.raises(KeyboardInterrupt):
        workflow.train(base, labelled(40), tmp_path, weights="int4", max_steps=7)
    assert re.search(r"Memory +about [\d.]+ GiB\nTime +roughly \d+ s for 7 steps", capsys.readouterr().out)


def test_a_forecast_follows_the_tokens_and_a_trial_on_long_rows_takes_few_of_them(base, monkeypatch):
    def job_on(length):
        rows = [{"text": f"{n} {'x' * length}", "label": "ab"[n % 2]} for n in range(40)]
        return Job.prepare(base, *read_job(rows, None, None, None, {}), None)

    short, long = (Work(job_on(length), is_held=False) for length in (100, 400))
    assert long.of_step(3) > 3 * short.of_step(3)
    assert long.of_step(3) < long.of_step(2) < Work(job_on(400), is_held=True).of_step(2)

    sizes = []
    step = QuZOTrainer.training_step

    def counting(trainer, model, inputs, *args):
        sizes.append(len(inputs["input_ids"]))
        return step(trainer, model, inputs, *args)

    monkeypatch.setattr(QuZOTrainer, "training_step", counting)
    forecast = Forecast.from_a_trial(job_on(400), patience=1e-6)
    assert sizes == [1]
    assert forecast.steps_within(forecast.train_seconds(9), most=60) == 9


def test_a_run_has_levelled_off_only_where_the_rows_can_tell():
    def accuracy(rows, wrong):
        golds = [n % 2 for n in range(rows)]
        return Standing(score_classes(["a", "b"], golds, [gold ^ (n in wrong) for n, gold in enumerate(golds)]), [])

    def loss(mean, spread):
        return Standing(score_loss([Prediction("", token_losses=[mean + spread * (-1) ** n]) for n in range(100)]), [])

    assert has_levelled_off(accuracy(200, [1, 2]), accuracy(200, [1, 2]))
    assert not has_levelled_off(accuracy(200, [1, 2]), accuracy(200, [1]))
    assert not has_levelled_off(accuracy(200, range(10)), accuracy(200, range(10, 20)))
    assert has_levelled_off(loss(1.0, 0), loss(1.01, 0.05))
    assert not has_levelled_off(loss(1.0, 0), loss(1.01, 0.5))


def test_a_run_that_levels_off_is_the_run_of_half_its_length_even_if_interrupted(base, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("hf_quzo.workflow.run.early_end._FEWEST_STEPS", 16)
    monkeypatch.setattr("hf_quzo.workflow.run.early_end.has_levelled_off", lambda *_: True)
    monkeypatch.setattr(Job, "planned_steps", lambda job, *_: job.settings.get("max_steps", 16))
    data = {"data": labelled(40), "eval_data": labelled(100), "save_total_limit": 1}
    step = QuZOTrainer.training_step

    def interrupted(trainer, *args):
        if trainer.state.global_step == 5:
            os.kill(os.getpid(), signal.SIGINT)
        return step(trainer, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(QuZOTrainer, "training_step", interrupted)
        workflow.train(base, output_dir=tmp_path / "halved", **data)
    assert "ends at step 8" in capsys.readouterr().out
    assert workflow.train(base, output_dir=tmp_path / "halved", **data)["steps"] == 8
    assert workflow.train(base, output_dir=tmp_path / "short", max_steps=8, **data)["steps"] == 8
    assert same(load_model(tmp_path / "halved"), load_model(tmp_path / "short"))


@pytest.mark.parametrize(("step_seconds", "saved"), [(1, []), (250, [3, 6, 7]), (600, [1, 2, 3, 4, 5, 6, 7])])
def test_checkpoints_go_by_the_time(step_seconds, saved, monkeypatch):
    state = SimpleNamespace(global_step=0, max_steps=7)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: state.global_step * step_seconds))
    clock = progress.CheckpointClock()
    clock.on_train_begin(None, state, None)
    found = []
    for step in range(1, 8):
        state.global_step = step
        control = SimpleNamespace(should_save=step % 2 == 0)
        clock.on_step_end(None, state, control)
        if control.should_save:
            found.append(step)
            clock.on_save(None, state, control)
    assert found == saved


def test_a_tokenizer_that_pads_otherwise_than_the_config_draws_no_warning(tmp_path, monkeypatch, caplog):
    tiny_model().save_pretrained(tmp_path / "base")
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = "<mask>"
    tokenizer.save_pretrained(tmp_path / "base")
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    workflow.train(tmp_path / "base", labelled(20), tmp_path / "out", max_steps=1, quiet=True)
    assert load_model(tmp_path / "out").config.pad_token_id == tokenizer.pad_token_id
    assert "PAD" not in caplog.text
