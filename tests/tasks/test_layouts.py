"""Files as other tools lay them out."""

import json

import pytest

from hf_quzo import QuZOError
from hf_quzo.tasks import Corpus, Generation, TaskOptions
from hf_quzo.tasks.cells import as_nested, as_number
from hf_quzo.workflow.files.data import prepare_training, rows_to_score

ASKED, TOOL = {"role": "user", "content": "Why?"}, {"type": "function", "function": {"name": "tide"}}


def first(make, earlier=None):
    """The task and the first example of 40 rows."""
    rows = [make(n) for n in range(40)]
    data = prepare_training(rows, rows, TaskOptions(), earlier=earlier)
    return data.task, data.train[0]


def said(example):
    return [(message["role"], message["content"]) for message in example.chat.messages]


def reply(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    "row",
    [
        {
            "input": {"messages": [ASKED], "tools": [TOOL]},
            "preferred_output": [reply("good")],
            "non_preferred_output": [reply("bad")],
        },
        {
            "conversations": [{"from": "human", "value": "Why?"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
            "tools": [TOOL],
        },
    ],
)
def test_a_preference_keeps_its_question_its_tools_and_its_sides(row):
    task, example = first(lambda _: row)
    assert (task.kind, example.chat.tools) == ("preference", (TOOL,))
    assert said(example) == [("user", "Why?"), ("assistant", "good")]
    assert said(example.target) == [("user", "Why?"), ("assistant", "bad")]


def test_a_preference_is_a_chat_after_chats_or_with_a_system_prompt():
    row, earlier = (
        {"prompt": "Why?", "chosen": "good", "rejected": "bad"},
        Generation(template="{m}", label_column="m", chat=True),
    )
    assert first(lambda _: row)[1].chat is None
    assert said(first(lambda _: row, earlier)[1]) == [("user", "Why?"), ("assistant", "good")]
    assert said(first(lambda _: row | {"system": "Be brief.", "input": "Rain"})[1])[:2] == [
        ("system", "Be brief."),
        ("user", "Why?\n\nRain"),
    ]


def test_a_reply_may_be_one_message():
    assert said(first(lambda n: {"prompt": f"Why {n}?", "completion": reply("ok")})[1])[-1] == ("assistant", "ok")


def test_a_column_that_repeats_the_row_with_its_answer_stays_out_of_the_prompt():
    task, _ = first(
        lambda n: {
            "instruction": f"Double {n} for me.",
            "output": f"It is {2 * n}.",
            "text": f"### Double {n} for me. ### It is {2 * n}.",
        }
    )
    assert task.input_columns == ["instruction"]
    task, _ = first(
        lambda n: {
            "context": f"The bus leaves at {n} today.",
            "question": f"When does bus {n} go?",
            "answer": f"at {n}",
        }
    )
    assert task.input_columns == ["context", "question"]


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    "answer", [[{"name": "Bob", "role": "CEO"}], [{"from": "Rome", "to": "Oslo"}], {"text": "Bob", "type": "PER"}]
)
def test_an_answer_in_json_is_taught_as_json(answer, as_text):
    _, example = first(lambda n: {"prompt": f"Who is {n}?", "completion": json.dumps(answer) if as_text else answer})
    assert json.loads(example.answer) == answer


@pytest.mark.parametrize(
    ("cells", "labels", "target"),
    [
        ([[1, 0, 1], [0, 0, 0], [0, 1, 0]], (0, 1, 2), (0, 2)),
        (["[1 0 1]", "[0 1 0]"], (0, 1, 2), (0, 2)),
        (["['joy' 'anger']", "['joy']"], ("anger", "joy"), (0, 1)),
        (["bills, urgent", "bills", "post, urgent", "post"], ("bills", "post", "urgent"), (0, 2)),
    ],
)
def test_several_labels_in_each_spelling(cells, labels, target):
    task, example = first(lambda n: {"text": f"This is text {n}", "tags": cells[n % len(cells)]})
    assert (task.kind, task.labels, example.target) == ("multi_label", labels, target)
    assert not task.multi_hot or task.label({}, target) == as_nested(cells[0])


@pytest.mark.parametrize("names", [("prompt", "completion"), ("instruction", "output")])
def test_replies_that_are_marked_false_are_left_out_of_generation(names):
    rows = [{names[0]: f"Why is it {n}?", names[1]: f"Because of {n}.", "label": n < 10} for n in range(40)]
    data = prepare_training(rows, rows, TaskOptions(task="generation"))
    assert [example.answer for example in data.train] == [f"Because of {n}." for n in range(10)]


def test_a_sign_may_come_before_the_currency():
    assert list(map(as_number, ["-$7.50", "$-7.50", "−7,5 €", "-$1,234.50"])) == [-7.5, -7.5, -7.5, -1234.5]


def test_a_call_among_a_replys_parts_is_refused():
    parts = [{"type": "text", "text": "Wait."}, {"type": "tool_use", "name": "tide", "input": {}}]
    with pytest.raises(QuZOError, match="use tool_calls"):
        first(lambda _: {"messages": [ASKED, reply(parts)]})


def test_prose_is_scored_as_prose(tmp_path):
    (path := tmp_path / "book.txt").write_text("First, it rained.\n\nThen, it stopped.\n")
    table = rows_to_score(path, Corpus(template="{content}", label_column="content"))
    assert table.rows == [{"content": "First, it rained."}, {"content": "Then, it stopped."}]
