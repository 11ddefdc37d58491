"""`chat`: a conversation in the terminal."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import Generation, UnusableRow
from hf_quzo.workflow.console import printable
from hf_quzo.workflow.opening import model_name, saved_task
from hf_quzo.workflow.predictor import Predictor


def chat(model: str | Path, *, system: str | None = None, max_new_tokens: int = 256) -> list[dict[str, str]]:
    """Stream a greedy reply to each line of standard input until it ends, and return the messages.

    A model that was tuned on prompts rather than chats is prompted as it was tuned, one line at a time.

    Args:
        model: Anything that `load_model` opens and that writes text.
        system: A system prompt.
        max_new_tokens: The longest reply.

    Example:
        ```python
        workflow.chat("out", system="Be brief.")
        ```
    """
    from transformers import TextStreamer

    class Printer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            print(printable(text), end="\n" * stream_end, flush=True)

    task = saved_task(model_name(model)) or Generation(template="{messages}", label_column="messages", chat=True)
    if not isinstance(task, Generation):
        raise QuZOError(f"{model} was tuned for {task.kind.replace('_', ' ')}, not to write. Use `quzo predict`.")
    task = replace(task, max_new_tokens=max_new_tokens, max_length=max(task.max_length, 8 * max_new_tokens))
    predictor = Predictor.from_pretrained(model, task=task)
    scorer: Any = predictor.scorer
    messages = [{"role": "system", "content": system}] if system else []
    while (line := _next_line()) is not None:
        asked = [*messages, {"role": "user", "content": line}]
        try:
            row = scorer.encode(task.example({task.input_columns[0]: asked if task.chat else line}, labelled=False))
        except UnusableRow as reason:
            print(f"quzo: no answer: {reason}", file=sys.stderr)
            continue
        printer = Printer(scorer.encoder.tokenizer, skip_prompt=True, skip_special_tokens=True)
        messages = [*asked, {"role": "assistant", "content": scorer.stream(predictor.model, row, printer)}]
    return messages


def _next_line() -> str | None:
    try:
        while not (line := input("> " if sys.stdin.isatty() else "")).strip():
            pass
    except EOFError:
        return None
    return line
