"""Logs of single replies that are marked good or bad."""

import json

import pytest
from tiny import save_tiny

from hf_quzo import QuZOError, load_model, workflow
from hf_quzo.cli import main
from hf_quzo.tasks import TaskOptions, infer_task, read_splits
from hf_quzo.tasks.feedback import is_good
from hf_quzo.tasks.mixing import as_chats
from hf_quzo.workflow.files.job_inputs import read_job
from hf_quzo.workflow.run.job import Job


def log(marks, names=("question", "response", "feedback"), count=12):
    cells = ((f"Why is it {n}?", f"Because of {n}.", marks[n % len(marks)]) for n in range(count))
    return [dict(zip(names, row, strict=True)) for row in cells]


def read(rows, **options):
    table = read_splits(rows)[0]
    task = infer_task(table, TaskOptions(**options))
    return task, *task.examples(table.rows)


@pytest.mark.parametrize(
    ("marks", "names"),
    [
        ((True, False), ("prompt", "completion", "label")),
        ((1, 0), ("prompt", "completion", "label")),
        (("TRUE", "False"), ("instruction", "output", "kto_tag")),
        (("good", "Bad."), ("Question", "Answer", "Label")),
        (("👍🏽", "👎"), ("user_message", "bot_reply", "reaction")),
        (("thumbs_up", "Thumbs Down"), ("query", "response_text", "userFeedback")),
        ((":+1:", ":-1:"), ("prompt", "response", "vote")),
        (("1.0", "−1"), ("input", "output", "rating")),
        (("Yes", "no"), ("user", "assistant", "Was this helpful?")),
        (("like", "dislike"), ("question", "reply", "thumbs")),
    ],
)
def test_marks_are_read_as_people_spell_them(marks, names):
    rows = [row | {"comment": f"I think that this is number {n}"} for n, row in enumerate(log(marks, names))]
    task, examples, dropped = read(rows)
    assert (task.kind, task.input_columns, task.label_column) == ("feedback", [names[0]], names[1])
    assert (list(map(is_good, examples)), dropped) == ([True, False] * 6, {})


@pytest.mark.parametrize("marks", [(1, -1, 0), ("up", "down", ""), ("up", "down", "neutral")])
def test_a_reply_without_a_mark_is_counted_and_left_out(marks):
    _, examples, dropped = read(log(marks))
    assert (list(map(is_good, examples)), dropped.total()) == ([True, False] * 4, 4)


def test_other_tables_keep_their_kind():
    assert read(log((0, 1), ("question", "answer", "label")))[0].kind == "classification"
    assert read(log(("up", "down")), label_column="feedback")[0].kind == "classification"
    assert read(log(("up",)))[0].kind == "generation"


def test_among_other_data_a_bad_reply_is_never_taught():
    examples, dropped = as_chats(read_splits(log(("up", "down"), count=4))[0])
    assert ([example.answer for example in examples], dropped.total()) == (["Because of 0.", "Because of 2."], 2)


@pytest.mark.parametrize(
    ("marks", "message"), [((1, 2, 3, 4, 5), "good or bad, up or down"), (("down",), "No reply is")]
)
def test_marks_that_cannot_be_used_are_refused(marks, message):
    with pytest.raises(QuZOError, match=message):
        read(log(marks), task="feedback")


def test_only_the_last_reply_of_a_chat_is_marked(tmp_path):
    def chat(n):
        texts = (f"{n}", "earlier", "and?", "last")
        return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]

    data, settings = read_job([{"messages": chat(n), "label": n % 2} for n in range(12)], None, None, None, {})
    text = Job.prepare(save_tiny("llama", tmp_path), data, settings, None).as_read(1)[0]
    assert (text.count("⟦"), text.endswith("⟦last</s>⟧")) == (1, True)


def test_good_replies_rise_and_bad_ones_fall(tmp_path, capsys):
    base = save_tiny("llama", tmp_path / "base")
    rows = [{"question": f"{n}?", "response": ("yes", "no")[n % 4 > 0], "thumbs": "👍👎"[n % 4 > 0]} for n in range(64)]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = [f"--{flag}={tmp_path / 'log.jsonl'}" for flag in ("data", "eval_data")]
    main(
        ["train", "--model", base, *files, "--output_dir", str(tmp_path / "out"), "--max_steps=10", "--learning_rate=4"]
    )
    assert "32 good and 96 bad" in capsys.readouterr().out
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert (results["task"], results["comparison"]["verdict"]) == ("feedback", "better")
    assert workflow.evaluate(tmp_path / "out", rows[:8], quiet=True)["good_above_bad"] == 1
    assert "prediction" in workflow.predict(tmp_path / "out", [{"question": "1?"}], quiet=True)[0]

    job = Job.prepare(base, *read_job(rows[:2], rows[:2], None, None, {}), None)
    before, after = (
        job.scorer.with_baselines(load_model(path), job.train_rows, 2) for path in (base, tmp_path / "out")
    )
    assert after[0].baseline > before[0].baseline + 0.5
    assert after[1].baseline < before[1].baseline - 0.5
