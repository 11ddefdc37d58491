import json
import os
from pathlib import Path

import pytest
import yaml
from processes import ROOT

from hf_quzo import QuZOError
from hf_quzo.tasks import (
    Prediction,
    TaskOptions,
    hold_out,
    infer_task,
    load_task,
    read_splits,
    save_task,
    score,
    take_shots,
)
from hf_quzo.tasks.metrics import compare
from hf_quzo.tasks.task_file import task_as_json

DATA = Path(os.environ.get("QUZO_DATA", ROOT.parent / "shared/data"))
KINDS = {
    "classification": "sst2 trec rte financial_phrasebank fiqa_sa fomc medical_questions_pairs pubmedqa",
    "multiple_choice": "arc_easy commonsense_qa copa piqa medmcqa mmlu_medical",
    "generation": "alpaca squad",
}


def read(rows, **options):
    table = read_splits(rows)[0]
    task = infer_task(table, TaskOptions(**options))
    return task, *task.examples(table.rows)


def tickets(count=40):
    return [{"id": n, "message": f"this is ticket {n} of many", "team": "abcd"[n % 4]} for n in range(count)]


@pytest.mark.skipif(not DATA.is_dir(), reason="set QUZO_DATA to the benchmark data")
@pytest.mark.parametrize(("name", "kind"), [(name, kind) for kind, names in KINDS.items() for name in names.split()])
def test_every_benchmark_set_is_understood_and_no_row_is_lost(name, kind):
    recipe = ROOT / f"examples/recipes/{name}.yaml"
    task, _, dropped = read(DATA / name, **yaml.load(recipe.read_text(), yaml.BaseLoader) if recipe.exists() else {})
    assert (task.kind, dict(dropped)) == (kind, {})
    assert not {"long_answer", "score", task.label_column} & set(task.input_columns)


@pytest.mark.parametrize(
    ("row", "kind", "prompt", "answer"),
    [
        ({"premise": "P", "hypothesis": "H", "label": 1}, "classification", "Premise: P\nHypothesis: H\nLabel:", "1"),
        ({"question": "Q", "choices": ["x", "y", "z"], "answer": "C"}, "multiple_choice", "Question: Q\nAnswer:", "z"),
        (
            {"question": "Q", "option_a": "x", "option_b": "y", "label": 0},
            "multiple_choice",
            "Question: Q\nAnswer:",
            "x",
        ),
        ({"prompt": "Say {it}", "completion": "it"}, "generation", "Say {it}", "it"),
        ({"instruction": "Add", "input": "1 2", "output": "3"}, "generation", "User: Add\n\n1 2\nAssistant:", "3"),
        (
            {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]},
            *("generation", "User: Hi\nAssistant:", "Yo"),
        ),
        (
            {"question": "Who?", "context": "Al ran", "answers": {"text": ["Al"], "answer_start": [0]}},
            *("generation", "Context: Al ran\nQuestion: Who?\nAnswer:", "Al"),
        ),
    ],
)
def test_the_task_is_inferred_and_can_be_saved(row, kind, prompt, answer, tmp_path):
    task, examples, _ = read([row, row | ({"label": 0} if kind == "classification" else {})])
    assert (task.kind, str(examples[0].prompt), examples[0].answer) == (kind, prompt, answer)
    save_task(task, tmp_path)
    assert load_task(tmp_path) == task


def test_label_words_follow_the_labels_in_numeric_order():
    task, _, _ = read([{"text": "t", "label": label} for label in ("10", "9", "2")], label_words=["two", "nine", "ten"])
    assert dict(zip(task.labels, task.label_words, strict=True)) == {"2": "two", "9": "nine", "10": "ten"}


def test_unusable_rows_are_counted_by_reason():
    _, examples, dropped = read([*tickets(), {"message": " ", "team": "a"}, {"message": "no team given here"}])
    assert (len(examples), dict(dropped)) == (40, {"no text": 1, "no label": 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_column": "tem"}, "no column 'tem'"),
        ({"template": "{message} {team}", "label_column": "team"}, "give the answer away"),
        ({"template": "{message"}, "lone '{'"),
        ({"label_words": ["x", "y"]}, "2 label words for 4 labels"),
    ],
)
def test_a_mistaken_option_is_explained(options, message):
    with pytest.raises(QuZOError, match=message):
        read(tickets(), **options)


def test_a_tenth_is_held_out_evenly_and_repeats_stay_on_one_side():
    train, held_out = hold_out(read(tickets(200) * 2)[1])
    assert [sum(example.gold == gold for example in held_out) for gold in range(4)] == [10] * 4
    assert set(train).isdisjoint(held_out)
    assert sorted(example.gold for example in take_shots(train, 2)) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_class_metrics_and_their_comparison():
    task, examples, _ = read(tickets())
    always_first = score(task, examples, [Prediction(0)] * 40)
    perfect = score(task, examples, [Prediction(example.gold) for example in examples])
    assert [always_first.metrics[name] for name in ("accuracy", "macro_f1", "majority_baseline")] == [0.25, 0.1, 0.25]
    assert always_first.metrics["accuracy_interval"] == pytest.approx([0.142, 0.402], abs=1e-3)
    pairs = [(always_first, perfect), (perfect, always_first), (perfect, perfect)]
    assert [compare(*pair)["verdict"] for pair in pairs] == ["better", "worse", "unclear"]


def test_text_metrics():
    task, examples, _ = read(
        [{"prompt": "a", "completion": "The Red Fox"}, {"prompt": "b", "completion": "one two"}], task="generation"
    )
    metrics = score(
        task, examples, [Prediction("red fox.", token_losses=[1, 1, 1]), Prediction("one", token_losses=[5])]
    ).metrics
    assert [metrics[name] for name in ("exact_match", "f1", "loss")] == pytest.approx([0, 5 / 6, 2])


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/stored/v*/tasks/*.json")), ids=lambda path: path.stem)
def test_a_stored_task_keeps_every_field_and_reads_control_tokens_as_it_did(path):
    stored = json.loads(path.read_text())
    again = json.loads(task_as_json(load_task(path)))
    assert again | stored | {"version": max(stored["version"], 3)} == again
    assert again.get("control_tokens", False) == stored.get("control_tokens", False)
