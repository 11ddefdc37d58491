"""Documents, and several files at once."""

import json
import re

import pytest
from tiny import save_tiny, tiny_model, tiny_tokenizer

from hf_quzo import QuZOError, workflow
from hf_quzo.cli import main
from hf_quzo.tasks import TaskOptions, questions
from hf_quzo.tasks.files.documents import PASSAGE_CHARACTERS, Passage, is_document, passages_of, read_passages
from hf_quzo.workflow.files.data import prepare_training
from hf_quzo.workflow.run import questions as writing

MILL = Passage("Orrin Mill", "The wheel was built by Una Frey. Tours cost 4 crowns. Dogs are not allowed.")


def test_a_passage_has_the_headings_above_it(tmp_path):
    text = (
        "---\ntitle: Mill\n---\nHello.\n\n## Tours\n\nDaily.\n\n```\n# code\n```\n\n### Fees\nFour.\n## Shop\nFlour.\n"
    )
    (tmp_path / "a.md").write_text(text, newline="\r\n")
    assert read_passages(tmp_path / "a.md") == [
        Passage("Mill", "Hello."),
        Passage("Mill: Tours", "Daily.\n\n```\n# code\n```"),
        Passage("Mill: Tours: Fees", "Four."),
        Passage("Mill: Shop", "Flour."),
    ]


@pytest.mark.parametrize(
    ("header", "line", "statement"),
    [
        ("", "Sack {} holds\nrye flour. ", "Sack {} holds rye flour."),
        ("", "- Sack {} holds **rye**\n", "Sack {} holds rye"),
        ("| Sack | Grain |\n|---|---|\n", "| {} | rye |\n", "Sack: {}; Grain: rye"),
    ],
)
def test_a_long_block_is_cut_between_its_statements(header, line, statement):
    passages = passages_of(header + "".join(map(line.format, range(99))))
    assert max(len(passage.body) for passage in passages) <= PASSAGE_CHARACTERS + len(header)
    found = [text for passage in passages for text in questions.statements_of(passage)]
    assert found == list(map(statement.format, range(99)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("We mill rye, and sell it.\nOn Sundays, we rest.\n", True),
        ("One line only", True),
        ("ham\tSee you, then.\nspam\tWin now\n", False),
        ("text,label\nhello,a\nbye,b\n", False),
    ],
)
def test_a_text_file_is_prose_unless_it_is_laid_out_as_a_table(text, expected, tmp_path):
    (tmp_path / "a.txt").write_text(text)
    assert is_document(tmp_path / "a.txt") == expected


def test_a_question_must_stand_without_its_passage():
    reply = "1. Who built the wheel?\n2. What tours does the text list?\n3. Is it Max Wheel?\n4. Why?\n5. Wheel"
    assert questions.questions_in(reply, MILL) == ["Who built the wheel?"]


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("According to the text, it was built by Una Frey. Enjoy!", "It was built by Una Frey."),
        ("It was built by Max Frey.", None),
        ("Una Frey built it from seasoned northern oak.", None),
        ("Una Frey did not build it.", None),
        ("Tours cost 4 crowns.", None),
        ("", None),
    ],
)
def test_an_answer_that_the_passage_does_not_support_gives_way_to_the_statement(reply, answer):
    statement = "The wheel was built by Una Frey."
    pairs = questions.supported_pairs({"Who built the wheel?": reply}, statement, MILL)
    assert pairs == [("Who built the wheel?", answer or statement)]


def test_a_question_with_two_answers_is_left_out():
    pairs = [("When?", "At 1."), ("Who?", "Una."), ("when?", "At 2."), ("Who?", "Una.")]
    assert questions.unambiguous(pairs) == [("Who?", "Una.")]


def test_holding_questions_out_leaves_every_fact_one_to_be_taught_by():
    lone = [[(f"What is in sack {n}?", f"Sack {n} holds quinoa.")] for n in range(30)]
    two_facts = [("Who built the wheel?", "Una Frey built it."), ("When was it built?", "It was built in 1840.")]
    reworded = [("What do tours cost?", "Tours cost 4 crowns."), ("How much is a tour?", "A tour is 4 crowns.")]
    assert questions.to_score_on([*lone, two_facts, reworded]) == {reworded[0]}
    assert len(questions.to_score_on(lone)) == 3


@pytest.fixture
def documents(tmp_path):
    (tmp_path / "docs/stores").mkdir(parents=True)
    (tmp_path / "docs/mill.md").write_text("# Mill\n\n" + "".join(f"Sack {n} holds quinoa.\n" for n in range(12)))
    (tmp_path / "docs/stores/training.txt").write_text("".join(f"Sack {n} holds quinoa. " for n in range(12, 24)))
    (tmp_path / "docs/plan.pdf").write_text("%PDF")
    return tmp_path / "docs"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("base"))


@pytest.fixture
def asked(monkeypatch):
    """A random model writes no questions, so its replies are scripted. Holds the sacks that it was asked about."""
    sacks = []

    def replies(self, chats, length, single_line=False):
        numbers = [re.findall(r"[Ss]ack (\d+)", chat.messages[-1]["content"])[-1] for chat in chats]
        if single_line:
            return [f"Sack {number} has quinoa." for number in numbers]
        sacks.extend(numbers)
        return [f"1. What is in sack {number}?" for number in numbers]

    monkeypatch.setattr(writing._Writer, "_replies", replies)
    return sacks


def test_documents_are_learnt_as_questions_and_text_and_an_interruption_loses_none(base, documents, asked, monkeypatch):
    def train(name):
        return workflow.train(base, documents, documents.parent / name, max_steps=3, quiet=True)

    unbroken = train("unbroken")
    assert [unbroken["data"][name] for name in ("replies", "held_out_rows", "train_rows")] == [22, 2, 24]
    for name in ("results.json", "README.md", "quzo_task.json"):
        assert "quinoa" not in (documents.parent / "unbroken" / name).read_text()

    asked.clear()
    pairs_for = writing._Writer.pairs_for

    def interrupted(self, statements):
        if asked:
            raise KeyboardInterrupt
        return pairs_for(self, statements)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writing._Writer, "pairs_for", interrupted)
        train("broken")
    assert train("broken")["after"] == unbroken["after"]
    assert sorted(map(int, asked)) == list(range(24))


def test_a_few_documents_get_as_many_steps_as_a_few_chats(base, documents, capsys):
    """24 statements give about 48 chats, which with the passages are four batches."""
    assert main(["train", "--model", base, "--data", str(documents), "--dry_run"]) == 0
    assert "would take 64 steps" in capsys.readouterr().out


def test_a_dry_run_warns_of_a_small_model_and_names_what_it_left_out(base, documents, capsys):
    assert main(["train", "--model", base, "--data", str(documents), "--dry_run"]) == 0
    shown = capsys.readouterr().out
    assert "24 statements" in shown and "small for documents" in shown and "left out 'plan.pdf'" in shown


def test_a_model_that_writes_no_usable_question_is_refused(base, tmp_path):
    (tmp_path / "a.md").write_text("Sack 1 holds quinoa.")
    with pytest.raises(QuZOError, match=r"only 0 questions.*--task text"):
        workflow.train(base, tmp_path / "a.md", tmp_path / "out", quiet=True)


def test_a_model_that_cannot_chat_learns_the_text(documents, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path / "plain")
    tiny_model().save_pretrained(tmp_path / "plain")
    assert workflow.train(tmp_path / "plain", documents, tmp_path / "out", max_steps=1, quiet=True)["task"] == "text"


def save(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_documents_chats_and_questions_with_answers_mix(documents, tmp_path):
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    chats = save(tmp_path / "chats.jsonl", [{"conversations": turns}])
    table = save(tmp_path / "faq.jsonl", [{"question": f"Is gate {n} open?", "answer": f"From {n}."} for n in range(3)])
    data = prepare_training([documents, chats, table], None, TaskOptions())
    said = [[message["content"] for message in example.chat.messages] for example in data.train if example.chat]
    assert (said[:2], len(said), len(data.passages)) == ([["Hi", "Hello"], ["Is gate 0 open?", "From 0."]], 4, 2)
    labelled = save(tmp_path / "labels.jsonl", [{"text": f"t {n}", "label": n % 2} for n in range(9)])
    with pytest.raises(QuZOError, match=r"labels\.jsonl holds classification data, which cannot be mixed"):
        prepare_training([documents, labelled], None, TaskOptions())


def test_files_with_like_columns_are_one_table(base, tmp_path, capsys):
    good = save(tmp_path / "good.jsonl", [{"text": f"fine {n}", "label": "good"} for n in range(10)])
    (tmp_path / "bad.csv").write_text("Text,Label\n" + "".join(f"poor {n},bad\n" for n in range(10)))
    assert main(["train", "--model", base, "--data", str(good), str(tmp_path / "bad.csv"), "--dry_run"]) == 0
    assert "20 read" in capsys.readouterr().out


def test_a_readme_beside_a_data_set_is_no_document(tmp_path):
    save(tmp_path / "rows.jsonl", [{"text": f"t {n}", "label": n % 2} for n in range(9)])
    (tmp_path / "README.md").write_text("About the rows.")
    assert prepare_training(tmp_path, None, TaskOptions()).task.kind == "classification"
