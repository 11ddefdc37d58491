"""Reading safetensors files without keeping them in memory."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import modeling_utils

from hf_quzo.errors import QuZOError


def open_weights(path: str | Path, **options: Any) -> Any:
    """Reads without mapping the file. Mapped pages stay resident, which would hold a whole float checkpoint."""
    try:
        return safe_open(path, **{"framework": "pt", **options, "backend": "pread"})
    except SafetensorError as error:
        raise QuZOError(f"{path} is truncated or damaged ({error}). Use another copy of it.") from error


@contextlib.contextmanager
def reading_without_mmap() -> Iterator[None]:
    """`from_pretrained` has no option for this that also streams."""
    original, modeling_utils.safe_open = modeling_utils.safe_open, open_weights
    try:
        yield
    finally:
        modeling_utils.safe_open = original
