"""The model card of a tuned model or adapter."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from hf_quzo.modeling.plugin import describe
from hf_quzo.modeling.structure import has_adapter, without_peft
from hf_quzo.storage import writing_file
from hf_quzo.training.preparation import base_model_name

_MARKUP = re.compile(r"[\\`*\[\]<>|#&!~$]|(?<![^\W_])_|_(?![^\W_])")
_TIMINGS = ("_runtime", "_per_second", "_preparation_time")


def write_model_card(trainer: Any, folder: Path | None = None, **details: Any) -> None:
    args, adapter = trainer.args, has_adapter(trainer.model)
    base = details.get("finetuned_from") or base_model_name(trainer.model)
    source = trainer.hub_model_id or args.hub_model_id or Path(args.output_dir).resolve().name
    record = describe(without_peft(trainer.model))
    tags = ["hf_quzo", "quzo", record.weights, *_as_list(details.get("tags"))]
    header = ModelCardData(
        base_model=base if _is_hub_id(base) else None,
        library_name="peft" if adapter else "transformers",
        license=details.get("license"),
        language=details.get("language"),
        datasets=_as_list(details.get("dataset_tags") or details.get("dataset_name")) or None,
        tags=list(dict.fromkeys(tags)),
    )
    shown_base = (base if _is_hub_id(base) else Path(base).name) or "a model built in memory"
    settings = {
        "base model": shown_base,
        "data": ", ".join(_as_list(details.get("dataset") or details.get("dataset_name"))) or None,
        "estimator": trainer.estimator.name,
        "weights": record.weights,
        "activations": record.activations,
        "trained": "an adapter over frozen codes" if adapter else "the quantized weights themselves",
        "steps": trainer.state.global_step,
        "batch size": args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
        "learning rate": trainer.peak_learning_rate,
        "schedule": args.lr_scheduler_type.value,
        **{name.replace("_", " "): value for name, value in vars(args.estimator_settings).items()},
    }
    loading = f"from hf_quzo import load_model\n\nmodel = load_model({_literal(source)})"
    if trainer.processing_class is not None:
        loading = f"from transformers import AutoTokenizer\n{loading}"
        loading += f"\ntokenizer = AutoTokenizer.from_pretrained({_literal(source)})"
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# {_text(details.get('model_name') or source.rpartition('/')[2])}",
        f"This is {_text(shown_base)} with {record.weights} weights, tuned with forward passes only by hf_quzo, an "
        "implementation of [QuZO](https://arxiv.org/abs/2502.12346).",
        f"## Use\n\n```python\n{loading}\n```",
        *([f"## Scores\n\n{_table('metric', scores)}"] if (scores := _scores(trainer)) else []),
        f"## Training\n\n{_table('setting', settings)}",
    ]
    with writing_file(Path(folder or args.output_dir, "README.md")) as draft:
        draft.write_text("\n\n".join(sections) + "\n", encoding="utf-8")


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


def _table(title: str, values: dict[str, Any]) -> str:
    shown = {name: f"{value:.4g}" if isinstance(value, float) else value for name, value in values.items()}
    rows = [f"| {_text(name)} | {_text(value)} |" for name, value in shown.items() if value is not None]
    return "\n".join([f"| {title} | value |", "|---|---|", *rows])


def _text(value: Any) -> str:
    """Names come from users, and must not turn into markup."""
    entities = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
    return _MARKUP.sub(lambda found: entities.get(found[0], f"\\{found[0]}"), " ".join(str(value).split()))


def _literal(text: str) -> str:
    escaped = repr(text).replace("`", r"\x60")
    return f'"{escaped[1:-1]}"' if '"' not in text and "'" not in text else escaped


def _as_list(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def _is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return not Path(name).exists()
