"""What goes beside a GGUF file, so that llama.cpp and Ollama prompt it as it was tuned."""

from pathlib import Path
from typing import Any

from hf_quzo.repositories import GGUF_FILE, MODELFILE, MODELFILE_MARK
from hf_quzo.storage import write_json, writing_file
from hf_quzo.tasks import Classification, Generation, Task
from hf_quzo.tasks.scorers import Scorer
from hf_quzo.tasks.scorers.label_words import LabelWordScorer
from hf_quzo.tasks.template import parse, render

GRAMMAR_FILE, REQUEST_FILE = "labels.gbnf", "request.json"


def write_prompting_files(folder: Path, task: Task, scorer: Scorer) -> None:
    """A Modelfile, and where a completion is the answer an example of a request to llama-server's /completion."""
    lines = [MODELFILE_MARK, f"FROM ./{GGUF_FILE}"]
    if isinstance(task, Classification | Generation) and not getattr(task, "chat", False):
        fixed, fields = parse(task.template)
        prompt = render(task.template, {name: f"<{name}>" for name in fields}).around_answer()[0].rstrip(" ")
        request: dict[str, Any] = {"prompt": prompt, "temperature": 0, "n_predict": getattr(task, "max_new_tokens", 64)}
        lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
        if len(fields) == 1:
            lines.append(f'TEMPLATE """{_literal(fixed[0])}{{{{ .Prompt }}}}{_literal(fixed[1].rstrip(" "))}"""')
        if isinstance(task, Generation) and task.single_line:
            request["stop"] = ["\n"]
        if isinstance(scorer, LabelWordScorer):
            request["grammar"] = _grammar(scorer.label_tokens)
            _write(folder / GRAMMAR_FILE, request["grammar"])
        write_json(folder / REQUEST_FILE, request)
    _write(folder / MODELFILE, "\n".join(lines) + "\n")


def _grammar(labels: list[tuple[int, ...]]) -> str:
    """By token, since a label's text could also be spelled with tokens that were never tuned."""
    return "root ::= " + " | ".join(" ".join(f"<[{token}]>" for token in tokens) for tokens in labels) + "\n"


def _literal(text: str) -> str:
    """A Go template that prints the text, with no quote or line break in it to end the Modelfile's string."""
    escaped = "".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text)
    return f'{{{{ "{escaped}" }}}}' if text else ""


def _write(path: Path, text: str) -> None:
    with writing_file(path) as draft:
        draft.write_text(text, encoding="utf-8")
