import csv
import io
import json

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_quzo import QuZOError
from hf_quzo.tasks import Table, infer_task, read_splits, read_table, write_table
from hf_quzo.tasks.files import table as limits

LABELS = ["None", "NA", "007"]
ROWS = [
    {"text": f"Café number {n}, with a {{brace}}; crème brûlée, très sucrée", "label": LABELS[n % 3]} for n in range(12)
]


def delimited(delimiter=",", newline="\n", header=("text", "label"), rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=newline).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


SAVED = {
    "semicolons": delimited(";").encode(),
    "tabs": delimited("\t").encode(),
    "BOM and CRLF": delimited(newline="\r\n").encode("utf-8-sig"),
    "UTF-16": delimited("\t").encode("utf-16"),
    "Windows": delimited(";").encode("cp1252"),
    "Excel's hint": ("sep=;\n" + delimited(";")).encode(),
    "a title": ("Export of May,\n\n" + delimited()).encode(),
    "empty rows": delimited().replace("\n", "\n,\n\n").encode(),
    "stray spaces in the header": delimited(header=(" Text ", "LABEL ")).encode(),
    "a full stop and wide letters": delimited(rows=[ROWS[0] | {"label": "\uff2eone."}, *ROWS[1:]]).encode(),
    "stray case in a label": delimited(rows=[ROWS[0] | {"label": " none "}, *ROWS[1:]]).encode(),
}


def meaning(path):
    table = read_table(path)
    task = infer_task(table)
    return task.labels, [(str(example.prompt), example.gold) for example in task.examples(table.rows)[0]]


EXPECTED = ("007", "NA", "None"), [(f"Text: {row['text']}\nLabel:", 2 - n % 3) for n, row in enumerate(ROWS)]


@pytest.mark.parametrize("how", SAVED)
def test_a_file_means_the_same_however_it_was_saved(how, tmp_path):
    (tmp_path / "rows.csv").write_bytes(SAVED[how])
    assert meaning(tmp_path / "rows.csv") == EXPECTED


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "parquet", "xlsx"])
def test_every_format_reads_back_what_was_written(suffix, tmp_path):
    write_table(Table("rows", ["text", "label"], ROWS), tmp_path / f"rows.{suffix}")
    assert read_table(tmp_path / f"rows.{suffix}").rows == ROWS


@pytest.mark.parametrize("how", ["semicolons", "BOM and CRLF", "UTF-16", "Windows"])
def test_a_file_is_written_back_as_it_was_saved(how, tmp_path):
    (tmp_path / "in.csv").write_bytes(SAVED[how])
    write_table(read_table(tmp_path / "in.csv"), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_bytes() == SAVED[how]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.text('ab ,;"\n\t{é', max_size=12), min_size=3, max_size=6), st.sampled_from(",;\t"))
def test_any_text_survives_a_delimited_file(tmp_path_factory, texts, delimiter):
    rows = [{"text": f"x{n}{text}", "label": "uv"[n % 2]} for n, text in enumerate(texts)]
    path = tmp_path_factory.mktemp("any") / "rows.csv"
    path.write_bytes(delimited(delimiter, rows=rows).encode())
    assert read_table(path).rows == rows


def test_text_never_becomes_a_formula(tmp_path):
    table = Table(
        "rows", ["text", "n"], [{"text": text, "n": n} for n, text in enumerate(["=1+1", "@x", "-2+3", "-5"])]
    )
    write_table(table, tmp_path / "out.csv")
    write_table(table, tmp_path / "out.xlsx")
    assert (tmp_path / "out.csv").read_text().split() == ["text,n", "'=1+1,0", "'@x,1", "'-2+3,2", "-5,3"]
    cell = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"", "has no rows"),
        ("a.csv", b"text,label\na,x\nb,y\nc,d,x\n", "line 4: 3 cells"),
        ("a.csv", b'text,label\na,x\n"b,y,\nc,x\n', "line 3: a quoted cell"),
        ("a.csv", b"text,Text\na,b\n", "more than once"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "not valid JSON"),
        ("a.xlsx", b"PK\x03\x04 cut short", "not a readable xlsx"),
        ("a.parquet", b"PAR1 cut short", "not a readable Parquet"),
        ("a.pkl", b"anything", "not in a supported format"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(QuZOError, match=message):
        read_table(tmp_path / name)


def test_input_past_a_limit_is_refused(tmp_path, monkeypatch):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)
    with pytest.raises(QuZOError, match="limit of 512 MiB"):
        read_table(tmp_path / "large.csv")
    monkeypatch.setattr(limits, "MAX_ROWS", 5)
    (tmp_path / "long.csv").write_text(delimited(), encoding="utf-8")
    with pytest.raises(QuZOError, match="limit of 5 rows"):
        read_table(tmp_path / "long.csv")


def test_a_folder_gives_its_splits(tmp_path):
    for name, rows in {"train": ROWS[:8], "dev": ROWS[8:11], "test": ROWS[11:]}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
    assert [table.rows for table in read_splits(tmp_path)] == [ROWS[:8], ROWS[8:11]]


def test_a_hub_id_is_read_through_datasets_with_its_class_names(tmp_path, monkeypatch):
    import datasets

    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    rows = datasets.Dataset.from_list([{"text": row["text"], "label": n % 2} for n, row in enumerate(ROWS)], features)
    rows.to_parquet(tmp_path / "train.parquet")
    for name in ("load_dataset", "load_dataset_builder"):  # the same functions, aimed at a folder in place of the Hub
        real = getattr(datasets, name)
        monkeypatch.setattr(
            datasets, name, lambda *_, real=real: real(str(tmp_path), cache_dir=str(tmp_path / ".cache"))
        )
    assert infer_task(read_splits("someone/reviews")[0]).label_words == ("bad", "good")
