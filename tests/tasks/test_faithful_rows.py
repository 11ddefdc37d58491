"""The model reads what the file says, and a row that is too long is never cut into something else."""

import json

import datasets
import pytest
from tiny import tiny_config, tiny_tokenizer

from hf_quzo import QuZOError
from hf_quzo.tasks import TaskOptions, UnusableRow, read_table
from hf_quzo.tasks.scorers import scorer_for
from hf_quzo.workflow.files.data import prepare_training
from hf_quzo.workflow.run.held_out import encode_data

ASK = "{% if add_generation_prompt %}<a>{% endif %}"
FILLER = "The lamps are lit at dusk. " * 30


def template(body="{{ m.content }}", ask=ASK):
    return "{% for m in messages %}<{{ m.role[0] }}>" + body + "</s>{% endfor %}" + ask


def chat(*texts):
    return [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(texts)]


class Read:
    """`texts` are the training rows as they decode, with the supervised tokens in brackets."""

    def __init__(self, rows, chat_template=None, hold_out=False, **options):
        self.tokenizer = tiny_tokenizer()
        self.tokenizer.chat_template = chat_template or template()
        self.data = prepare_training(rows, None if hold_out else rows, TaskOptions(**options))
        self.scorer = scorer_for(self.data.task, self.tokenizer, tiny_config("llama"))
        self.rows, self.held_out = encode_data(self.data, self.scorer)

    @property
    def texts(self):
        return [self.text(side) for row in self.rows for side in (row, row.rival) if side]

    def text(self, row):
        sequence = self.scorer.sequence_of(row)
        ids = [*sequence.input_ids, sequence.targets[-1]]
        tokens = [self.tokenizer.decode(token) for token in ids]
        marked = [f"[{token}]" if place - 1 in sequence.positions else token for place, token in enumerate(tokens)]
        return "".join(marked).replace("][", "")


@pytest.mark.parametrize("form", ["chat", "completion"])
@pytest.mark.parametrize(
    "prompt",
    [
        f"Key 7 is blue. {FILLER}\n\nWhat colour is key 7?",
        f"What colour is key 7?\n\nKey 7 is blue. {FILLER}",
        f"{FILLER}Key 7 is blue. What colour is key 7?",
    ],
    ids=["context first", "context last", "one paragraph"],
)
def test_a_long_prompt_keeps_its_question_and_what_the_answer_rests_on(form, prompt):
    row = {"messages": chat(prompt, "Blue.")} if form == "chat" else {"prompt": prompt, "completion": "Blue."}
    read = Read([row], max_length=120)
    assert "What colour is key 7?" in read.texts[0] and "Key 7 is blue." in read.texts[0]
    assert read.rows[0].length <= 120
    assert read.data.truncated


@pytest.mark.parametrize(
    "prompt",
    [f"{FILLER}Key 7 is blue. {FILLER}Name its colour.", f"Key 7 is blue. {FILLER}What colour is it? {FILLER}"],
    ids=["the fact", "the question"],
)
def test_a_row_that_a_cut_would_make_false_is_left_out_and_counted(prompt):
    read = Read([{"messages": chat(text, "Blue.")} for text in (prompt, "Sky?")], max_length=120)
    assert read.texts == ["<u>Sky?</s><a>[Blue.</s>]"]
    assert list(read.data.dropped) == ["more than 120 tokens that cannot be cut (--max_length)"]


def test_a_prompt_to_answer_never_loses_its_question():
    read = Read([{"prompt": "Sky?", "completion": "Blue."}], max_length=120)

    def prompt(text):
        row = read.scorer.encode(read.data.task.example({"prompt": text}, labelled=False))
        return read.tokenizer.decode(row.context.before)

    assert prompt(f"{FILLER}When are lamps lit?").endswith("When are lamps lit?")
    with pytest.raises(UnusableRow, match="cannot be cut"):
        prompt(f"{FILLER}Gate 4 is shut. {FILLER}Is gate 4 open?")


def test_a_text_to_label_keeps_both_its_ends():
    read = Read([{"text": f"first {'la ' * 400}last", "label": label} for label in "xy"], max_length=60)
    text = read.tokenizer.decode(read.rows[0].context.before)
    assert text.startswith("Text: first la") and text.endswith("la last\nLabel:")


def test_by_default_a_row_may_fill_the_models_context():
    read = Read([{"prompt": "x" * 480, "completion": "y"}])
    assert (read.data.task.max_length, read.data.truncated, read.rows[0].length) == (None, 0, 483)


@pytest.mark.parametrize("max_length", [None, 90])
def test_every_reply_of_a_long_chat_is_learnt_once_after_the_system_prompt_and_the_turn_before(max_length):
    messages = [{"role": "system", "content": "Hi."}, *chat(*(f"{side}{n}." for n in range(100) for side in "QA"))]
    read = Read([{"messages": messages}], max_length=max_length)
    whole = "\n".join(read.texts)
    assert [whole.count(f"[A{n}.</s>]") for n in range(100)] == [1] * 100
    assert all(text.startswith("<s>Hi.</s><u>Q") for text in read.texts)
    assert all(text.index("<a>A") < text.index("[") for text in read.texts[1:])
    assert max(row.length for row in read.rows) <= (max_length or 512)
    assert read.data.summary()["replies"] == 100


def test_one_reply_that_is_too_long_costs_only_itself():
    read = Read([{"messages": chat("a", "b", "c", "d" * 900, "e", "f")}])
    assert read.texts == ["<u>a</s><a>[b</s>]", "<u>e</s><a>[f</s>]"]
    assert "left out 1 replies with more than 512 tokens" in read.data.notes[-1]


@pytest.mark.parametrize("long", range(12))
def test_one_long_row_never_stops_a_run(long):
    rows = [{"instruction": f"Path {n}?", "output": f"Flat {n}. " * (200 if n == long else 1)} for n in range(12)]
    read = Read(rows, hold_out=True)
    assert (len(read.rows), len(read.held_out), read.data.dropped.total()) == (10, 1, 1)
    assert read.data.held_out[0].prompt not in [example.prompt for example in read.data.train]


@pytest.mark.parametrize("long", ["chosen", "rejected"])
@pytest.mark.parametrize("form", ["chat", "text"])
def test_both_sides_of_a_pair_have_one_prompt(form, long):
    row = {"chosen": "Yes.", "rejected": "No."}
    row[long] *= 12
    row["prompt"] = chat("An early question that is long.", "Noted.", "Now?") if form == "chat" else "It is late. " * 7
    read = Read([row], max_length=90)
    chosen, rejected = read.texts
    assert chosen.partition("[")[0] == rejected.partition("[")[0]
    assert f"{row['chosen']}</s>]" in chosen
    assert read.rows[0].length <= 90


def test_pairs_whose_prompts_differ_are_left_out():
    rows = [{"chosen": chat("Q", "a"), "rejected": chat(asked, "b")} for asked in "QR"]
    assert set(Read(rows).data.dropped) == {"another prompt for each reply"}


def test_what_two_transcripts_share_is_their_prompt():
    shared = "\n\nHuman: Is the lift on?\n\nAssistant:"
    read = Read([{"chosen": f"{shared} It is on.", "rejected": f"{shared} It is not."}])
    assert read.texts == [f"{shared}[ It is on.</s>]", f"{shared}[ It is not.</s>]"]


def test_an_answer_gets_room_by_its_tokens():
    read = Read([{"prompt": f"{n}", "completion": f" {n}{'7' * 300}"} for n in range(3)])
    assert read.data.task.max_new_tokens == read.scorer.max_new_tokens > 302


SYSTEM = {"role": "system", "content": "Be brief."}
IN_LAST_TURN = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}<u>"
    "{{ messages[0].content + '|' if loop.last else '' }}{{ m.content }}<a>"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)


def test_a_system_prompt_is_where_a_server_puts_it():
    read = Read([{"messages": [SYSTEM, *chat(*"abcd")]}], IN_LAST_TURN)
    assert read.texts == ["<u>Be brief.|a<a>[ b</s>]", "<u>a<a> b</s><u>Be brief.|c<a>[ d</s>]"]


@pytest.mark.parametrize("opening", ["", "{{ raise_exception('no') if messages[0].role == 'system' else '' }}"])
def test_a_system_prompt_without_a_place_opens_the_users_turn(opening):
    dropping = opening + template().replace("in messages", "in messages if m.role != 'system'")
    read = Read([{"messages": [SYSTEM, *chat("Why?", "So.")]}], dropping)
    assert read.texts == ["<u>Be brief.\n\nWhy?</s><a>[So.</s>]"]
    assert "system prompt" in read.data.notes[-1]


STRIPS = "{{ m.content.split('</think>')[-1] }}"


@pytest.mark.parametrize(
    ("chat_template", "reply", "text"),
    [
        (template(STRIPS), {"content": "<think>Add.</think>Two."}, "<a>[<think>Add.</think>Two.</s>]"),
        (template(), {"content": "Two.", "reasoning": "Add."}, "<a>[<think>\nAdd.\n</think>\n\nTwo.</s>]"),
        (
            template(STRIPS, ASK.replace("<a>", "<a><think>\n")),
            {"content": "<think>\nAdd.</think>Two."},
            "<a><think>\n[Add.</think>Two.</s>]",
        ),
    ],
    ids=["stripped", "no place for it", "opened by the prompt"],
)
def test_reasoning_that_a_template_drops_is_learnt(chat_template, reply, text):
    messages = [*chat("Sum?"), {"role": "assistant", **reply}]
    assert Read([{"messages": messages}], chat_template).texts == [f"<u>Sum?</s>{text}"]


def test_each_reply_is_learnt_with_its_reasoning_where_a_template_keeps_only_the_last():
    messages = [
        message | {"reasoning_content": f"R{n}"} if n % 2 else message for n, message in enumerate(chat(*"abcd"))
    ]
    read = Read([{"messages": messages}], template("{{ m.reasoning_content if loop.last else '' }}{{ m.content }}"))
    assert read.texts == ["<u>a</s><a>[R1b</s>]", "<u>a</s><a>b</s><u>c</s><a>[R3d</s>]"]


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"messages": [*chat("Go."), {"role": "assistant", "content": "", "tool_calls": [call]}]}


CALLS = "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"


@pytest.mark.parametrize(
    ("chat_template", "row", "named"),
    [
        (template(CALLS.replace(" | tojson", ".name")), calling("dim", room="attic"), "a tool's argument"),
        (template("{{ m.content[:9] }}"), {"messages": chat("A question of some length.", "So.")}, "a user's turn"),
        (
            template("{{ m.content if m.role != 'tool' else '' }}"),
            {"messages": [*chat("Go."), {"role": "tool", "content": "Sunny"}, chat("", "So.")[1]]},
            "a tool's result",
        ),
    ],
)
def test_anything_else_that_a_template_drops_is_named(chat_template, row, named):
    with pytest.raises(QuZOError, match=f"1 with {named} that the chat template leaves out"):
        Read([row], chat_template)


@pytest.mark.parametrize("source", ["parquet", "dataset", "frame"])
def test_arguments_come_without_the_nulls_that_arrow_adds(source, tmp_path):
    data = datasets.Dataset.from_list([calling("dim", room="attic"), calling("ring", who="Ann")])
    data.to_parquet(tmp_path / "calls.parquet")
    rows = {"parquet": tmp_path / "calls.parquet", "dataset": data, "frame": data.to_pandas()}[source]
    assert Read(rows, template(CALLS)).texts[0].endswith('"arguments": {"room": "attic"}}</s>]')


def test_a_null_that_was_written_is_kept():
    assert '{"room": null}' in Read([calling("dim", room=None)], template(CALLS)).texts[0]


@pytest.mark.parametrize("mask", [{"loss": False}, {"loss_weight": 0.0}, {"train": False}, {"masked": True}])
def test_a_masked_reply_is_read_and_not_learnt(mask):
    messages = [{**message, "content": [{"type": "text", "value": message["content"]}]} for message in chat(*"abcd")]
    messages[1] |= mask
    assert Read([{"messages": messages}]).texts == ["<u>a</s><a>b</s><u>c</s><a>[d</s>]"]


def test_a_field_that_makes_no_difference_is_named():
    messages = chat("a", "b")
    messages[1] |= {"skip_me": True, "weight": 0.5}
    assert "'skip_me', 'weight' cannot be learnt from" in Read([{"messages": messages}]).data.notes[0]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat([{"type": "image", "image": "a.png", "text": ""}, {"type": "text", "text": "What?"}], "b")},
        {"image": {"bytes": b"PNG", "path": None}, "question": "What is it?", "answer": "A cat."},
        {"messages": chat("<image>What?", "b"), "images": ["a.png"]},
        {"messages": [chat("What?")[0] | {"images": ["a.png"]}, chat("", "b")[1]]},
        {"contents": [{"role": "user", "parts": [{"fileData": {"fileUri": "a.png"}}]}, chat("", "b")[1]]},
    ],
)
def test_an_image_is_refused(row):
    with pytest.raises(QuZOError, match="only text can be learnt"):
        Read([row])


def node(role, text, rank=None, *replies):
    return {"role": role, "text": text, "rank": rank, "replies": list(replies)}


@pytest.mark.parametrize(
    "row",
    [
        {
            "contents": [{"role": ["user", "model"][n % 2], "parts": [{"text": t}]} for n, t in enumerate("abcd")],
            "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
        },
        {
            "tree_state": "ready",
            "system_prompt": "Be brief.",
            "prompt": node(
                *("prompter", "a", None),
                node("assistant", "worse", 1),
                node("assistant", "b", 0, node("prompter", "c", None, node("assistant", "d"))),
            ),
        },
    ],
    ids=["gemini", "tree"],
)
def test_other_forms_of_a_conversation(row):
    assert Read([row]).texts == ["<s>Be brief.</s><u>a</s><a>[b</s>]<u>c</s><a>[d</s>]"]


@pytest.mark.parametrize("row", [{"text": "<s>Q</s>A</s>"}, {"prompt": "<s>Q</s>", "completion": "A</s>"}])
def test_text_that_is_formatted_already_keeps_its_control_tokens(row):
    read = Read([row])
    sequence = read.scorer.sequence_of(read.rows[0])
    assert [token for token in sequence.input_ids + sequence.targets[-1:] if token < 4] == [0, 2, 2]
    assert read.data.task.control_tokens


def test_a_control_token_within_a_text_stays_text_and_is_noted():
    read = Read([{"text": "Use </s> to strike out."}])
    assert read.rows[0].answers[0].count(2) == 1
    assert "read as plain text" in read.data.notes[-1]


@pytest.mark.parametrize("answers", [["if a:\n    b()", "c()"], ["Not yet, I fear.", "Yes, it is done."]])
def test_a_few_replies_that_recur_are_not_labels(answers):
    read = Read([{"prompt": f"# {n}\n", "completion": answers[n % 2]} for n in range(40)])
    assert read.texts[0].startswith(f"# 0\n[{answers[0]}")


@pytest.mark.parametrize("join", [list, json.dumps, " ".join])
@pytest.mark.parametrize("tags", [["O", "B-LOC"], ["0", "1"]])
def test_token_tagging_is_refused_by_name(join, tags):
    rows = [
        {"tokens": join(["to"] * (2 + n % 3) + [f"Town{n}"]), "ner_tags": join(tags[:1] * (2 + n % 3) + tags[1:])}
        for n in range(12)
    ]
    with pytest.raises(QuZOError, match="Token tagging is not supported"):
        Read(rows)


@pytest.mark.parametrize(
    ("first", "has_header"),
    [
        ("Who keeps the key to the loft?,Ask at the porter's desk for it.", False),
        ("Where did you put the 2 cups?,Member 7 has them in his locker.", False),
        ("What did the visitor ask us?,reply", True),
    ],
)
def test_a_first_row_of_sentences_is_no_header(first, has_header, tmp_path):
    things = ["oar", "net", "map", "saw", "pot", "axe", "rug", "urn"]
    lines = [first, *(f"Where did you put the {thing}?,The {thing} is under the stairs." for thing in things)]
    (tmp_path / "qa.csv").write_text("\n".join(lines))
    assert len(read_table(tmp_path / "qa.csv").rows) == 9 - has_header


def test_the_stored_account_of_dropped_rows_quotes_no_cell():
    rows = [{"text": f"t {n}", "label": "xy"[n % 2]} for n in range(9)]
    data = prepare_training(rows, [*rows, {"text": "t", "label": "it's secret"}], TaskOptions())
    assert data.summary()["dropped"] == {"unknown label": 1}


def test_a_column_of_reasoning_stays_out_of_the_prompt_and_is_named():
    read = Read([{"instruction": "Add 2 and 2.", "reasoning": "Two and two make four.", "output": "4"}])
    assert read.texts == ["<u>Add 2 and 2.</s><a>[4</s>]"]
    assert "'reasoning' is not learnt" in read.data.notes[0]
