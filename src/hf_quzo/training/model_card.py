"""The model card of a tuned model or adapter."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from hf_quzo.card_file import signed
from hf_quzo.modeling.gguf import gguf_source
from hf_quzo.modeling.plugin import describe
from hf_quzo.modeling.structure import has_adapter, without_peft
from hf_quzo.repositories import GGUF_FILE
from hf_quzo.sharing import is_hub_id, is_remote, public_name
from hf_quzo.training.preparation import base_model_name

_MARKUP = re.compile(r"[\\`*\[\]<>|#&!~$]|(?<![^\W_])_|_(?![^\W_])")
_TIMINGS = ("_runtime", "_per_second", "_preparation_time")
_TOOL = "hf_quzo, an implementation of [QuZO](https://arxiv.org/abs/2502.12346)"


@dataclass(frozen=True)
class Outcome:
    """How a run compares with the untuned model, where that was measured."""

    is_tuned: bool  # false if the untuned model was kept
    table: Sequence[Sequence[str]]  # its first row is the header
    remarks: Sequence[str]


def model_card(trainer: Any, outcome: Outcome | None = None, **details: Any) -> str:
    """`details` are those of `create_model_card`."""
    args = trainer.args
    base = str(details.get("finetuned_from") or base_model_name(trainer.model))
    shown_base = public_name(base) or "a model built in memory"
    source = trainer.hub_model_id or args.hub_model_id or Path(args.output_dir).resolve().name
    weights = describe(without_peft(trainer.model)).weights
    datasets = _as_list(details.get("dataset_tags") or details.get("dataset_name"))
    tags = _as_list(details.get("tags")) + _as_list(getattr(trainer.model, "model_tags", None))
    header = ModelCardData(
        base_model=base if is_hub_id(base) else None,
        library_name="peft" if has_adapter(trainer.model) else "transformers",
        license=details.get("license"),
        language=details.get("language"),
        datasets=list(map(public_name, datasets)) or None,
        tags=list(dict.fromkeys(["hf_quzo", "quzo", weights, *tags])),
    )
    if outcome is None or outcome.is_tuned:
        history = f"tuned by {_TOOL}."
    else:
        history = f"**untuned**. A run of {_TOOL}, made it worse, so the untuned model was kept."
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# {_text(details.get('model_name') or source.rpartition('/')[2])}",
        f"This is {_text(shown_base)} with {weights} weights, {history}",
        "## Use",
        *_use(trainer, source, base),
        *_score_sections(trainer, outcome),
        "## Training",
        _table([("setting", "value"), *_settings(trainer, shown_base, details).items()]),
    ]
    return signed("\n\n".join(sections) + "\n\n")


def _use(trainer: Any, source: str, base: str) -> list[str]:
    calls = {"model": "load_model"}
    if trainer.processing_class is not None:
        calls["tokenizer"] = "load_tokenizer"
    lines = [f"from hf_quzo import {', '.join(calls.values())}", ""]
    lines += [f"{name} = {call}({_literal(source)})" for name, call in calls.items()]
    sections = ["\n".join(["```python", *lines, "```"])]
    if gguf_source(trainer.model) and not has_adapter(trainer.model):
        commands = ["ollama create NAME -f Modelfile && ollama run NAME", f"llama-server -m {GGUF_FILE}"]
        sections.insert(0, "\n".join(["```bash", *commands, "```"]))
    if has_adapter(trainer.model) and base and not is_remote(base):
        sections.append(
            "The base is not on the Hub. If this repository has no `base/` folder, run that code in a folder that "
            f"holds the base as {_text(public_name(base))}."
        )
    return sections


def _settings(trainer: Any, base: str, details: dict[str, Any]) -> dict[str, Any]:
    args = trainer.args
    record = describe(without_peft(trainer.model))
    data = _as_list(details.get("dataset") or details.get("dataset_name"))
    return {
        "base model": base,
        "data": ", ".join(map(public_name, data)) or None,
        "estimator": trainer.estimator.name,
        "weights": record.weights,
        "activations": record.activations,
        "trained": "an adapter over frozen codes" if has_adapter(trainer.model) else "the quantized weights themselves",
        "steps": trainer.state.global_step,
        "batch size": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
        "learning rate": trainer.peak_learning_rate,
        "schedule": args.lr_scheduler_type.value,
        **{name.replace("_", " "): value for name, value in vars(args.estimator_settings).items()},
    }


def _score_sections(trainer: Any, outcome: Outcome | None) -> list[str]:
    if outcome is not None:
        return ["## Scores", _table(outcome.table), *map(_text, outcome.remarks)]
    scores = _scores(trainer)
    return ["## Scores", _table([("metric", "value"), *scores.items()])] if scores else []


def _scores(trainer: Any) -> dict[str, Any]:
    """Those set on the trainer, or else the latest evaluation's, and the latest training loss."""
    history = trainer.state.log_history
    evaluations = [entry for entry in history if any(name.startswith("eval_") for name in entry)]
    if trainer.args.load_best_model_at_end:
        evaluations = [entry for entry in evaluations if entry["step"] == trainer.state.best_global_step] or evaluations
    latest = {
        k: v for e in evaluations[-1:] for k, v in e.items() if k.startswith("eval_") and not k.endswith(_TIMINGS)
    }
    losses = [entry["loss"] for entry in history if "loss" in entry]
    return (trainer.model_card_scores or latest) | ({"last training loss": losses[-1]} if losses else {})


def _table(rows: Sequence[Sequence[Any]]) -> str:
    """The first row is the header. A row without a value is left out."""

    def line(cells: Iterable[Any]) -> str:
        shown = (f"{cell:.4g}" if isinstance(cell, float) else cell for cell in cells)
        return f"| {' | '.join(map(_text, shown))} |"

    header, *body = rows
    return "\n".join([line(header), "|---" * len(header) + "|", *(line(row) for row in body if row[-1] is not None)])


def _text(value: Any) -> str:
    """Names come from users, and must not turn into markup."""
    entities = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
    return _MARKUP.sub(lambda found: entities.get(found[0], f"\\{found[0]}"), " ".join(str(value).split()))


def _literal(text: str) -> str:
    escaped = repr(text).replace("`", r"\x60")
    return f'"{escaped[1:-1]}"' if '"' not in text and "'" not in text else escaped


def _as_list(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())
