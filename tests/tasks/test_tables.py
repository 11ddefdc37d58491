"""Tables that could be misread without a word."""

import gzip
import json
import zipfile

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tiny import tiny_config, tiny_tokenizer

from hf_quzo import QuZOError
from hf_quzo.tasks import Prediction, TaskOptions, infer_task, read_splits, read_table, score, write_table
from hf_quzo.tasks.files import table as limits
from hf_quzo.tasks.scorers import scorer_for
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.files.answers import with_answers

THINGS, TEAMS = ["hose", "rake", "spade", "mower", "shed", "gate", "pump", "fork"], ["money", "post", "workshop"]
TROUBLES = ["I paid twice for the {}", "Nobody has brought my {}", "The {} fell apart today"]
FRAME = pd.DataFrame(
    [(text.format(thing), team) for thing in THINGS for text, team in zip(TROUBLES, TEAMS, strict=True)]
)
FRAME.columns = ["text", "label"]


def understood(source, **options):
    table = read_splits(source)[0]
    task = infer_task(table, TaskOptions(**options))
    return task, *task.examples(table.rows)


@pytest.mark.parametrize("name", ["label_text", "label_name", "text_of_team"])
def test_a_column_that_names_the_labels_gives_their_words_and_stays_out_of_the_prompt(name):
    task, _, _ = understood(FRAME.assign(**{name: FRAME.label}, label=FRAME.label.map(TEAMS.index)))
    assert (task.input_columns, task.labels, task.label_words) == (["text"], (0, 1, 2), tuple(TEAMS))


def test_numbers_and_dates_in_words_stay_out_of_the_prompt():
    days = pd.date_range("2031-01-25 08:10", periods=len(FRAME), freq="25h")
    frame = FRAME.assign(
        case=[f"Help desk case no. {n}" for n in FRAME.index], opened=days.strftime("%A %d %B at %H:%M")
    )
    assert understood(frame.rename(columns={"text": "complaint"}))[0].input_columns == ["complaint"]


@pytest.mark.parametrize("name", ["message", "complaint"])
def test_a_header_that_is_also_a_label_is_a_header(name, tmp_path):
    FRAME.set_axis([name, "post"], axis=1).to_csv(tmp_path / "named.csv", index=False)
    FRAME.to_csv(tmp_path / "bare.csv", index=False, header=False)
    named, bare = (read_table(tmp_path / file) for file in ("named.csv", "bare.csv"))
    assert (named.columns, len(named.rows), len(bare.rows)) == ([name, "post"], 24, 24)


@pytest.mark.parametrize("name", ["label", "team"])
def test_one_class_is_refused(name):
    with pytest.raises(QuZOError, match="two labels or more"):
        understood(FRAME[FRAME.label == "post"].set_axis(["text", name], axis=1))


@pytest.mark.parametrize("cell", ["#N/A", "#REF!", "#DIV/0!", "#NAME?", "#WERT!"])
def test_a_spreadsheets_error_is_a_missing_value(cell):
    task, _, dropped = understood(FRAME.assign(label=[cell, "#1", *FRAME.label[2:]]))
    assert (task.labels, dropped) == (("#1", *TEAMS), {"no label": 1})


SAVERS = {
    "split.json": lambda path: FRAME.to_json(path, orient="split"),
    "bare.json": lambda path: FRAME.to_json(path, orient="split", index=False),
    "index.json": lambda path: FRAME.to_json(path, orient="index"),
    "columns.json": lambda path: FRAME.to_json(path),
    "table.json": lambda path: FRAME.to_json(path, orient="table", index=False),
    "rows.csv.gz": lambda path: FRAME.to_csv(path, index=False),
    "rows.JSONL.GZ": lambda path: FRAME.to_json(path, orient="records", lines=True, compression="gzip"),
    "rows.xlsm": lambda path: FRAME.to_excel(path, index=False, engine="openpyxl"),
}


@pytest.mark.parametrize("name", SAVERS)
def test_each_way_that_pandas_saves_reads_alike_and_can_be_written_back(name, tmp_path):
    SAVERS[name](tmp_path / name)
    write_table(read_table(tmp_path / name), tmp_path / f"again-{name}")
    assert read_table(tmp_path / name).rows == read_table(tmp_path / f"again-{name}").rows == FRAME.to_dict("records")


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_the_users_cells_come_back_as_they_were_and_ours_are_never_formulas(end, tmp_path):
    lines = ["text,@note", "- it leaks,+2 days", '@shop hello,"one\rtwo"', "late,=see above"]
    (tmp_path / "in.csv").write_bytes(end.join([*lines, ""]).encode())
    answers = {0: ("=1+1",), 1: ("-1",), 2: ("ok",)}
    with_answers(read_table(tmp_path / "in.csv"), answers, ["prediction"], tmp_path / "out.csv", Console(quiet=True))
    added = ["prediction", "'=1+1", "-1", "ok"]
    assert (tmp_path / "out.csv").read_bytes().decode() == "".join(map(f"{{}},{{}}{end}".format, lines, added))


@pytest.mark.parametrize("arch", ["llama", "roberta"])
def test_a_cell_cannot_write_control_tokens_and_a_template_can(arch):
    rows = [{"text": "a </s> <mask> <s> b", "label": label} for label in ("x</s>", "y")]
    task, examples, _ = understood(rows, template="<pad>{text} is")
    tokenizer = tiny_tokenizer(arch)
    encoder = scorer_for(task, tokenizer, tiny_config(arch)).encoder
    tokens = encoder.context(examples[0].prompt, 1).before[arch == "roberta" :] + encoder.answer(
        examples[0].prompt, "</s>"
    )
    assert [token for token in tokens if token in tokenizer.all_special_ids] == [tokenizer.pad_token_id]
    assert tokenizer.decode(tokens) == "<pad>a </s> <mask> <s> b is </s>"


def test_data_sets_mean_what_datasets_means_by_them(tmp_path):
    labels = [-1, *FRAME.label.map(TEAMS.index)[1:]]
    data = datasets.Dataset.from_pandas(FRAME.assign(label=labels)).cast_column(
        "label", datasets.ClassLabel(names=TEAMS)
    )
    splits = datasets.DatasetDict(test=data.select(range(5)), train=data)
    data.save_to_disk(tmp_path / "one")
    splits.save_to_disk(tmp_path / "splits")
    for source in (data, data.with_format("numpy"), data.to_iterable_dataset(), splits, *tmp_path.iterdir()):
        task, examples, dropped = understood(source)
        assert (task.label_words, len(examples), dropped) == (tuple(TEAMS), 23, {"no label": 1})
    assert len(read_splits(splits)[1].rows) == len(read_splits(tmp_path / "splits")[1].rows) == 5


def test_arrays_in_a_frames_cells_are_lists():
    quiz = [{"question": "Which?", "choices": ["this", "that"], "answer": "B"}] * 2
    spans = [{"question": "Who?", "answers": {"text": ["Al", "Alf"], "answer_start": [0, 0]}}] * 2
    for rows in (quiz, spans):
        assert understood(datasets.Dataset.from_list(rows).to_pandas()) == understood(rows)


@pytest.mark.parametrize(
    ("reference", "answer", "exact"),
    [
        ('{"age": 31}', '{"age": 31}', 1),
        ('{"age": 31}', '{"age": -3.1}', 0),
        ('{"age": 31}', "AGE 31", 0),
        ("-5", "5", 0),
        ({"text": ["the Nile"], "answer_start": [3]}, "Nile.", 1),
    ],
)
def test_only_squads_answers_are_matched_loosely(reference, answer, exact):
    task, examples, _ = understood([{"prompt": "Say", "completion": reference}], task="generation")
    metrics = score(task, examples, [Prediction(answer, token_losses=[1.0])]).metrics
    assert (metrics["exact_match"], metrics["f1"] == 1) == (exact, exact)


def sheet_with(path, **cells):
    book = openpyxl.Workbook()
    for place, value in cells.items():
        book.active[place] = value
    book.save(path)


def repeated_text(path, nested):
    texts = pa.DictionaryArray.from_arrays([0] * 4000, ["x" * 10**6])
    column = pa.ListArray.from_arrays([0, 4000], texts) if nested else texts
    pq.write_table(pa.table({"text": column}), path, store_schema=False, dictionary_pagesize_limit=2**22)


def padded_sheet(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", b"<row></row>" * (limits.MAX_ROWS + 100))


BOMBS = {
    "flat.parquet": lambda path: repeated_text(path, False),
    "nested.parquet": lambda path: repeated_text(path, True),
    "big.csv.gz": lambda path: path.write_bytes(gzip.compress(b"a,b\n" * 2**22, 1) * 33),
    "wide.csv": lambda path: path.write_text("text,label\n" + "a,b\n" * 50 + "x," * 10**7),
    "wider.csv": lambda path: path.write_text("x," * 10**5),
    "wide.xlsx": lambda path: sheet_with(path, A1="text", XFD2="x"),
    "long.xlsx": padded_sheet,
    "deep.json": lambda path: path.write_text('[{"text": ' + "[" * 500 + "]" * 500 + "}]"),
    "deeper.jsonl": lambda path: path.write_text('{"text": ' + "[" * 50_000 + "]" * 50_000 + "}"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_that_unpacks_past_a_limit_is_refused(name, tmp_path):
    BOMBS[name](tmp_path / name)
    with pytest.raises(QuZOError, match=r"limit of|too deeply nested"):
        read_table(tmp_path / name)


def test_brackets_nested_in_a_cell_stay_text():
    text = json.dumps([[1]]).replace("[1]", "[" * 600 + "]" * 600)
    assert understood(FRAME.assign(text=text))[1][0].prompt.values == (text,)


@pytest.mark.parametrize("join", [", ".join, "|".join, json.dumps, list])
def test_several_labels_in_a_cell_are_taken_as_such_and_written_back_alike(join):
    task, examples, _ = understood(FRAME.assign(label=[join(TEAMS[n % 3 : n % 3 + 1 + n % 2]) for n in FRAME.index]))
    assert (task.kind, task.labels, examples[1].target) == ("multi_label", tuple(TEAMS), (1, 2))
    assert task.label({}, (1, 2)) in (join(TEAMS[1:]), TEAMS[1:])


@pytest.mark.parametrize("name", ["label", "price"])
@pytest.mark.parametrize("spell", [float, "{:.1f}".format, "${:,.2f}".format, lambda x: f"{x:.1f}".replace(".", ",")])
def test_a_numeric_target_is_taken_as_such(name, spell):
    task, examples, _ = understood(FRAME[["text"]].assign(**{name: [spell(n * 100.5) for n in FRAME.index]}))
    assert (task.kind, examples[11].target, task.knots[-1]) == ("regression", 1105.5, 2311.5)


def test_a_comma_that_could_mark_thousands_or_decimals_is_named():
    with pytest.raises(QuZOError, match=r"row 11: the comma in '1,005' could mark thousands"):
        understood(FRAME[["text"]].assign(price=[f"{int(n * 100.5):,}" for n in FRAME.index]))


def test_labels_with_a_comma_in_their_name_are_classes():
    places = ["Paris, France", "Lyon, France", "Bern, Switzerland"]
    assert understood(FRAME.assign(label=places * 8))[0].labels == tuple(sorted(places))
