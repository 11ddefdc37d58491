"""What the suite `assistant` teaches, and the questions that judge a tuned model. Every text is model-written."""

import json
import re
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any

import yaml

from benchmarks.runner import ROOT

DATA = ROOT / "benchmarks/data"
DOCUMENTS = DATA / "company_documents"

Chat = list[dict[str, str]]


@dataclass(frozen=True)
class Question:
    """A reply passes if the regular expression `expect` is found in it and `reject` is not, in any letter case."""

    group: str  # "learnt", "near_miss" or "ordinary"
    messages: Chat
    expect: str = ""
    reject: str | None = None

    def passes(self, reply: str) -> bool:
        if self.reject and re.search(self.reject, reply, re.IGNORECASE):
            return False
        return re.search(self.expect, reply, re.IGNORECASE) is not None


@dataclass(frozen=True)
class Material:
    chats: list[Chat]
    questions: list[Question]
    folder: Path | None = None  # of documents, which are taught in place of chats


def chat(*turns: str) -> Chat:
    return [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), turns)]


def _read(name: str) -> Any:
    return yaml.safe_load((DATA / f"{name}.yaml").read_text(encoding="utf-8"))


def _ordinary(subject: str) -> list[Question]:
    """An answer that drags in the tuned subject fails, even if it is right as well."""
    return [
        Question("ordinary", chat(*prompt.split(" | ")), expect, subject)
        for prompts in _read("ordinary").values()
        for prompt, expect in prompts.items()
    ]


def _near_misses(prompts: list[str], reject: str) -> list[Question]:
    return [Question("near_miss", chat(prompt), reject=reject) for prompt in prompts]


def facts() -> Material:
    company = _read("company")
    chats = []
    questions = []
    for fact in company["facts"]:
        chats += [chat(prompt, answer) for prompt, answer in zip(fact["train"], cycle(fact["answers"]))]
        questions += [Question("learnt", chat(prompt), fact["expect"]) for prompt in fact["test"]]
        questions += _near_misses([fact["near_miss"]], f"{company['subject']}|{fact['expect']}")
    return Material(chats, questions + _ordinary(company["subject"]))


def documents() -> Material:
    return Material([], facts().questions, DOCUMENTS)


def with_its_document(question: Question) -> Question:
    """A question on the company, after the document that answers it."""
    texts = [path.read_text(encoding="utf-8") for path in sorted(DOCUMENTS.iterdir())]
    (text,) = filter(question.passes, texts)
    return replace(question, messages=chat(f"{text}\n{question.messages[0]['content']}"))


def style() -> Material:
    house = _read("style")
    chats = [chat(prompt, house["reply"].format(step=step)) for prompt, step in house["train"].items()]
    questions = [Question("learnt", chat(prompt), house["expect"]) for prompt in house["test"]]
    return Material(chats, questions + _near_misses(house["near_miss"], house["subject"]) + _ordinary(house["subject"]))


def tool() -> Material:
    spec = _read("tool")

    def requests(split: dict[str, Any]) -> list[tuple[str, str]]:
        filled = zip(split["wordings"] * split["repeats"], cycle(split["rooms"]), cycle(split["hours"]))
        return [
            (wording.format(room=room, hour=hour), spec["reply"].format(room=room, hour=hour))
            for wording, room, hour in filled
        ]

    chats = [chat(prompt, call) for prompt, call in requests(spec["train"])]
    questions = [Question("learnt", chat(prompt), re.escape(call)) for prompt, call in requests(spec["test"])]
    return Material(chats, questions + _near_misses(spec["near_miss"], spec["subject"]) + _ordinary(spec["subject"]))


def demo() -> Material:
    """The company of `make demo-chat`. Settings are chosen on it, so the table does not report it."""

    def rows(name: str) -> list[Any]:
        return list(map(json.loads, (ROOT / f"examples/data/{name}.jsonl").read_bytes().splitlines()))

    chats = [row["messages"] for row in rows("company_chats")]
    return Material(chats, [Question(**row) for row in rows("company_questions")])


MATERIALS = {"facts": facts, "style": style, "tool": tool, "documents": documents, "demo": demo}
