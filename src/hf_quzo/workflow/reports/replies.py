"""Replies before and after tuning: a few for the terminal, and all in a file that is never pushed."""

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hf_quzo.errors import check_format_version
from hf_quzo.sharing import public_name
from hf_quzo.tasks import Example
from hf_quzo.workflow.console import clipped
from hf_quzo.workflow.files.output import REPLIES_FILE

_VERSION = 1
_SHOWN = 3
_TITLES = {"prompt": "Prompt", "right": "Right", "before": "Before", "after": "After"}
_WRITTEN = ("before", "after")  # shown even if empty


def collect_replies(
    examples: Sequence[Example], before: Sequence[str], after: Sequence[str], ordinary: Sequence[Any]
) -> dict[str, list[dict[str, Any]]]:
    """`before` and `after` are empty for a task that is scored without writing."""
    return {
        "held_out": [
            {"prompt": _question(example), "right": example.answer, "before": old, "after": new}
            for example, old, new in zip(examples, before, after, strict=False)
        ],
        "ordinary": [
            {"prompt": pair.prompt, "before": pair.before, "after": pair.after, "kept": pair.is_kept}
            for pair in ordinary
        ],
    }


def replies_document(replies: dict[str, Any], model: str, folder: Path) -> dict[str, Any]:
    """It also says where the untuned model is, as seen from the run's folder."""
    untuned = {"name": public_name(model)}
    if Path(model).exists():
        with contextlib.suppress(ValueError):  # on another drive
            untuned = {"relative": os.path.relpath(Path(model).resolve(), folder.resolve())}
    return {"version": _VERSION, "untuned": untuned, **replies}


def untuned_model_of(folder: Path) -> str | None:
    path = folder / REPLIES_FILE
    if not path.is_file():
        return None
    document = json.loads(path.read_bytes())
    check_format_version(document.get("version"), _VERSION, str(path))
    untuned = document["untuned"]
    if "name" in untuned:
        return untuned["name"]
    model = (folder / untuned["relative"]).resolve()
    return str(model) if model.exists() else None


def report_replies(replies: dict[str, list[dict[str, Any]]]) -> str:
    """Of the ordinary prompts, those whose answers were lost come first."""
    parts = {
        "Held-out prompts": replies["held_out"][:_SHOWN],
        "Ordinary prompts": sorted(replies["ordinary"], key=lambda reply: reply["kept"])[:_SHOWN],
    }
    lines = []
    for heading, shown in parts.items():
        if shown:
            lines += ["", heading]
        for reply in shown:
            lines.append("")
            shown_parts = [(key, title) for key, title in _TITLES.items() if reply.get(key) or key in _WRITTEN]
            lines += [f"{title:<10}{_one_line(reply[key])}" for key, title in shown_parts]
    return "\n".join(lines)


def _question(example: Example) -> str:
    return example.prompt.values[-1] if example.prompt.roles else str(example.prompt)


def _one_line(text: str) -> str:
    return clipped(" ".join(text.split()), 200)
