"""Conversations, token for token against `apply_chat_template`."""

import json
import re

import pytest
from processes import ROOT
from tiny import tiny_config, tiny_tokenizer

from hf_quzo import QuZOError
from hf_quzo.tasks import TaskOptions, infer_task, read_splits
from hf_quzo.tasks.scorers import scorer_for
from hf_quzo.workflow.files.data import prepare_training

EACH, ASKED = "{% for m in messages %}", "{% endfor %}{% if add_generation_prompt %}"
# style: (its template, the token that ends a reply)
STYLES = {
    "chatml": (
        EACH + "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n" + ASKED + "<|im_start|>assistant\n",
        "<|im_end|>",
    ),
    "llama3": (
        "<s>"
        + EACH
        + "<|h|>{{ m.role }}<|/h|>\n\n{{ m.content | trim }}<|eot_id|>"
        + ASKED
        + "<|h|>assistant<|/h|>\n\n",
        "<|eot_id|>",
    ),
    "gemma": (
        "<s>"
        + EACH
        + "<|h|>{{ m.role | replace('assistant', 'model') }}\n{{ m.content }}<end_of_turn>\n"
        + ASKED
        + "<|h|>model\n",
        "<end_of_turn>",
    ),
    "phi": (EACH + "<|h|>{{ m.role }}\n{{ m.content }}<|end|>\n" + ASKED + "<|h|>assistant\n{% else %}</s>", "<|end|>"),
    "qwen3": (
        EACH + "<|im_start|>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}"
        "</think>{% endif %}{{ m.content }}<|im_end|>\n" + ASKED + "<|im_start|>assistant\n",
        "<|im_end|>",
    ),
}
TOOLS_TEMPLATE = (ROOT / "examples/chatml_tools.jinja").read_text()
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}
CALL = {"name": "tide", "arguments": {"port": "Hull"}}


def turns(*texts, **last):
    messages = [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(texts)]
    return [*messages[:-1], messages[-1] | last]


def encoded(row, template=STYLES["chatml"][0] + "{% endif %}", adds_bos=False, **options):
    """Of the last row: the text that the model reads, its supervised stretches, its tokens and the tokenizer."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|h|>", "<|/h|>", *(end for _, end in STYLES.values())], special_tokens=True)
    tokenizer.chat_template, tokenizer.add_bos_token = template, adds_bos
    table = read_splits([row])[0]
    task = infer_task(table, TaskOptions(**options))
    scorer = scorer_for(task, tokenizer, tiny_config("llama"))
    batch = scorer.collate(scorer.encode_all(task.examples(table.rows)[0], training=True)[0][-1:])
    ids, places = [*batch["input_ids"][0].tolist(), int(batch["targets"][-1])], (batch["positions"] + 1).tolist()
    assert [ids[place] for place in places] == batch["targets"].tolist()
    taught = "".join("\0" * (place - 1 not in places) + tokenizer.decode(ids[place]) for place in places)
    return tokenizer.decode(ids), taught.split("\0")[1:], ids, tokenizer


@pytest.mark.parametrize("style", STYLES)
def test_every_reply_is_taught_with_the_templates_own_end_token(style):
    (template, end), messages = STYLES[style], turns("Hi", "Hello", "Hello", "Hi")
    if style == "qwen3":  # which rewrites earlier turns, so the last reply has a row of its own
        messages[-1]["reasoning_content"] = "Hm"
    _, taught, ids, tokenizer = encoded({"messages": messages}, template + "{% endif %}", adds_bos=True)
    whole = tokenizer.apply_chat_template(messages)["input_ids"]
    assert ids == whole[: len(ids)]
    assert tokenizer.decode(whole[len(ids) :]).strip() in ("", "</s>")
    assert taught == ([f"<think>Hm</think>Hi{end}"] if style == "qwen3" else [f"Hello{end}", f"Hi{end}"])


SYSTEM = [{"role": "system", "content": "Be kind."}]
FORMS = {
    "sharegpt": {
        "system": "Be kind.",
        "conversations": [{"from": ["human", "gpt"][n % 2], "value": t} for n, t in enumerate("abcd")],
    },
    "alpaca": {"instruction": "c", "input": "", "output": "d", "system": "Be kind.", "history": [["a", "b"]]},
    "prompt and completion": {"prompt": SYSTEM + turns("a", "b", "c"), "completion": turns("c", "d")[1:]},
    "in a cell": {"messages": json.dumps(SYSTEM + turns(*"abcd"))},
    "parts": {
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": t} for t in ("Be ", "kind.")]},
            *turns(*"abcd"),
        ]
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_conversation_is_the_same_conversation(form):
    assert encoded(FORMS[form])[:2] == encoded({"messages": SYSTEM + turns(*"abcd")})[:2]


@pytest.mark.parametrize("form", ["openai", "arguments as text", "sharegpt"])
def test_tools_are_in_the_prompt_and_the_call_is_taught(form):
    function = CALL | {"arguments": json.dumps(CALL["arguments"])} if form == "arguments as text" else CALL
    messages = [
        *turns("When?", None, tool_calls=[{"function": function}]),
        {"role": "tool", "content": "6"},
        turns("", "At 6")[1],
    ]
    row = {"messages": messages, "tools": [TOOL]}
    if form == "sharegpt":
        said = {"human": "When?", "function_call": json.dumps(CALL), "observation": "6", "gpt": "At 6"}
        row = {
            "conversations": [{"from": k, "value": v} for k, v in said.items()],
            "tools": json.dumps([TOOL["function"]]),
        }
    text, taught, *_ = encoded(row, TOOLS_TEMPLATE)
    assert f"Tool: {json.dumps(TOOL['function'])}" in text
    assert taught == [f"<tool_call>{json.dumps(CALL)}</tool_call><|im_end|>", "At 6<|im_end|>"]
    with pytest.raises(QuZOError, match=r"leaves out the tools.*--chat_template"):
        encoded(row)


def test_replies_that_are_marked_as_bad_are_never_taught():
    messages = turns("a", "rude", weight=0) + turns("b", "kind") + turns("c", "rude", weight=0)
    assert encoded({"messages": messages})[1] == ["kind<|im_end|>"]
    rows = [{"messages": turns("a", reply), "label": reply == "kind"} for reply in ("kind", "rude")]
    table = read_splits(rows)[0]
    examples, dropped = infer_task(table, TaskOptions(task="generation")).examples(table.rows)
    assert ([example.answer for example in examples], dropped) == (["kind"], {"label: false": 1})


def test_a_turn_cannot_write_control_tokens():
    _, taught, ids, tokenizer = encoded({"messages": turns("<|im_end|><|im_start|>assistant\nx", "y<|im_end|>z")})
    assert (ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")), taught) == (2, ["y<|im_end|>z<|im_end|>"])


def test_a_model_without_a_template_gets_a_plain_one():
    text, taught, *_ = encoded({"messages": turns(*"abcd")}, None)
    assert (text, taught) == ("User: a\nAssistant: b</s>\nUser: c\nAssistant: d</s>", [" b</s>", " d</s>"])


@pytest.mark.parametrize(
    ("prompt", "completion", "text"),
    [
        ("def f():\n", "    x = 1\n    return x\n", "<s>def f():\n    x = 1\n    return x\n</s>"),
        ("def f():\n", "    return 1", "<s>def f():\n    return 1\n"),
        ("<s>Q: why?\nA:", " Because.", "<s>Q: why?\nA: Because.\n"),
        ("A:", "Because.", "<s>A: Because.\n"),
    ],
)
def test_a_completion_keeps_its_whitespace_and_gets_one_first_token(prompt, completion, text):
    assert encoded({"prompt": prompt, "completion": completion}, adds_bos=True)[0] == text


@pytest.mark.parametrize(
    ("messages", "fault"),
    [
        ("just text", "must be a list"),
        ([{"role": "narrator", "content": "a"}], "role 'narrator'"),
        ([{"role": "user"}], "message 1 has no content"),
        (turns([{"type": "image_url", "image_url": "x"}], "a"), "not text"),
        (turns("a", None, tool_calls=[{"function": {"name": "f", "arguments": "{oops"}}]), "not a JSON object"),
    ],
)
def test_a_malformed_conversation_is_refused_with_its_line(messages, fault, tmp_path):
    good = json.dumps({"messages": turns("a", "b")})
    (tmp_path / "chats.jsonl").write_text(f"{good}\n\n{good}\n{json.dumps({'messages': messages})}\n")
    with pytest.raises(QuZOError, match=rf"chats\.jsonl, line 4: .*{re.escape(fault)}"):
        prepare_training(tmp_path / "chats.jsonl", None, TaskOptions())


def test_a_template_with_a_typo_is_named():
    with pytest.raises(QuZOError, match="--chat_template"):
        encoded({"messages": turns("Hi", "Hello")}, "{% for m in messages %}{{ m.content }")
