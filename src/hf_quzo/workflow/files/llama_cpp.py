"""What goes into and beside a GGUF file, so that llama.cpp and Ollama prompt it as its task did."""

from pathlib import Path
from typing import Any

from hf_quzo.gguf_file import TASK_KEY
from hf_quzo.modeling.gguf.modelfile import modelfile, parameter_lines, quoted, sources_in
from hf_quzo.modeling.gguf.ollama_templates import go_text
from hf_quzo.modeling.gguf.templates import MARKS
from hf_quzo.modeling.gguf.vocabulary import CHAT_TEMPLATE
from hf_quzo.repositories import MODELFILE
from hf_quzo.storage import write_json, writing_file
from hf_quzo.tasks import Classification, Generation, Task
from hf_quzo.tasks.scorers import Scorer
from hf_quzo.tasks.scorers.chat_text import PLAIN_TEMPLATE
from hf_quzo.tasks.scorers.label_words import LabelWordScorer
from hf_quzo.tasks.task_file import task_as_json
from hf_quzo.tasks.template import parse, render

GRAMMAR_FILE = "labels.gbnf"
REQUEST_FILE = "request.json"
_LAST_MESSAGE = '{{ $text := "" }}{{ range .Messages }}{{ $text = .Content }}{{ end }}'


def gguf_texts(task: Task, tokenizer: Any) -> dict[str, str]:
    """The metadata that a file gains from its task: the task itself, and the chat template that it was tuned with."""
    texts = {TASK_KEY: task_as_json(task)}
    template = tokenizer.chat_template or (PLAIN_TEMPLATE if getattr(task, "chat", False) else None)
    if isinstance(template, str):
        texts[CHAT_TEMPLATE] = template
    return texts


def write_prompting_files(folder: Path, task: Task, scorer: Scorer) -> None:
    """Where a completion of the task's prompt is the answer: a request to llama-server, and a Modelfile to match.

    The folder's Modelfile is that of a chat model until then.
    """
    if not isinstance(task, Classification | Generation) or getattr(task, "chat", False):
        return
    _, fields = parse(task.template)
    prompt = render(task.template, {name: f"<{name}>" for name in fields}).around_answer()[0].rstrip(" ")
    request: dict[str, Any] = {
        "prompt": prompt,
        "temperature": 0,
        "n_predict": getattr(task, "max_new_tokens", 0) or 64,
    }
    parameters: dict[str, Any] = {"temperature": 0, "repeat_penalty": 1, "num_predict": request["n_predict"]}
    if isinstance(task, Generation) and task.single_line:
        request["stop"] = parameters["stop"] = ["\n"]
    if isinstance(scorer, LabelWordScorer):
        request["grammar"] = _grammar(scorer.label_tokens)
        _write(folder / GRAMMAR_FILE, request["grammar"])
        parameters["num_predict"] = max(map(len, scorer.label_tokens)) + 1
    write_json(folder / REQUEST_FILE, request)
    before = after = ""  # with several columns, a message must be the whole prompt
    if len(fields) == 1:
        before, _, after = render(task.template, {fields[0]: MARKS["user"]}).around_answer()[0].partition(MARKS["user"])
    template = _LAST_MESSAGE + go_text(before) + "{{ $text }}" + go_text(after.rstrip(" "))
    # Without a parser, newer versions of Ollama take the file's chat template in place of this one.
    settings = [f"TEMPLATE {quoted(template)}", "PARSER passthrough", *parameter_lines(parameters)]
    sources = sources_in((folder / MODELFILE).read_text(encoding="utf-8"))
    _write(folder / MODELFILE, modelfile(sources, settings))


def _grammar(labels: list[tuple[int, ...]]) -> str:
    """By token, since a label's text could also be spelled with tokens that were never tuned."""
    return "root ::= " + " | ".join(" ".join(f"<[{token}]>" for token in tokens) for tokens in labels) + "\n"


def _write(path: Path, text: str) -> None:
    with writing_file(path) as draft:
        draft.write_bytes(text.encode())
