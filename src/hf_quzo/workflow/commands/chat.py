"""`chat`: a conversation in the terminal."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import Corpus, Generation, UnusableRow
from hf_quzo.workflow.console import printable
from hf_quzo.workflow.decoding import Decoding
from hf_quzo.workflow.files.opening import model_name, open_model, open_tokenizer, saved_task
from hf_quzo.workflow.predictor import Predictor
from hf_quzo.workflow.reports.replies import untuned_model_of


def chat(
    model: str | Path,
    *,
    system: str | None = None,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    compare: bool | str | Path = False,
) -> list[dict[str, str]]:
    """Stream a reply to each line of standard input until it ends, and return the messages.

    A model that was tuned on prompts rather than chats is prompted as it was tuned, one line at a time.

    Args:
        model: Anything that `load_model` opens and that writes text.
        system: A system prompt.
        max_new_tokens: The longest reply.
        temperature: 0 is greedy. Unset, it is 1 with `top_p`, `top_k` or `min_p`, and otherwise 0.
        top_p: Sample among the likeliest tokens that have this much probability together.
        top_k: Sample among this many tokens. 0 is all.
        min_p: Sample among the tokens that have at least this share of the likeliest one's probability.
        repetition_penalty: Above 1, tokens of the conversation so far become less likely.
        seed: For sampling. Unset, each conversation differs.
        compare: Also show what the untuned model replies to the same conversation: True for the one that the run
            began with, or its name. Both models are in memory.

    Example:
        ```python
        workflow.chat("out", system="Be brief.", temperature=0.7, compare=True)
        ```
    """
    model = model_name(model)
    decoding = Decoding(temperature, top_p, top_k, min_p, repetition_penalty, seed)
    task = replace(_task_of(model), max_new_tokens=max_new_tokens, max_length=None)
    if system and not task.chat:
        raise QuZOError(f"{model} was tuned on prompts without a system prompt, and reads none. Leave out --system.")
    untuned_name = _untuned_model(model, compare)
    tuned = Predictor.from_pretrained(model, task=task)
    speakers = [_Speaker(tuned, decoding, "tuned:   " if untuned_name else "")]
    if untuned_name:
        untuned = Predictor(open_model(untuned_name), open_tokenizer(untuned_name), task)
        speakers.insert(0, _Speaker(untuned, decoding, "untuned: "))

    messages = [{"role": "system", "content": system}] if system else []
    while (line := _next_line()) is not None:
        asked = [*messages, {"role": "user", "content": line}]
        try:
            example = task.example({task.input_columns[0]: asked if task.chat else line}, labelled=False)
            replies = [speaker.reply(example) for speaker in speakers]
        except UnusableRow as reason:
            print(f"quzo: no answer: {reason}", file=sys.stderr)
            continue
        messages = [*asked, {"role": "assistant", "content": replies[-1]}]
    return messages


class _Speaker:
    """A model that prints its replies as it writes them."""

    def __init__(self, predictor: Predictor, decoding: Decoding, title: str) -> None:
        self.predictor = predictor
        self.processors = decoding.processors()
        self.title = title
        self._has_said_full = False

    def reply(self, example: Any) -> str:
        from transformers import TextStreamer

        class Printer(TextStreamer):
            def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
                print(printable(text), end="\n" if stream_end else "", flush=True)

        scorer: Any = self.predictor.scorer
        row = scorer.encode(example)
        if row.context.is_truncated and not self._has_said_full:
            print("quzo: the model's context is full, so it no longer reads all that was said", file=sys.stderr)
            self._has_said_full = True
        print(self.title, end="")
        printer = Printer(scorer.encoder.tokenizer, skip_prompt=True, skip_special_tokens=True)
        return scorer.stream(self.predictor.model, row, printer, logits_processor=self.processors)


def _task_of(model: str) -> Generation:
    task = saved_task(model)
    if task is None or isinstance(task, Corpus):
        return Generation(template="{messages}", label_column="messages", chat=True)
    if not isinstance(task, Generation):
        raise QuZOError(f"{model} was tuned for {task.kind.replace('_', ' ')}, not to write. Use `quzo predict`.")
    return task


def _untuned_model(model: str, compare: bool | str | Path) -> str | None:
    if not isinstance(compare, bool):
        return model_name(compare)
    if not compare:
        return None
    name = untuned_model_of(Path(model).parent if Path(model).is_file() else Path(model))
    if name is None:
        raise QuZOError(f"Cannot find the model that {model} was tuned from. Name it: --compare MODEL.")
    return name


def _next_line() -> str | None:
    try:
        while not (line := input("> " if sys.stdin.isatty() else "")).strip():
            pass
    except EOFError:
        return None
    return line
