"""What the commands print while they work."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SECONDS_BETWEEN_LOG_LINES = 30


@dataclass(frozen=True)
class Console:
    quiet: bool = False
    to_stderr: bool = False  # where standard output carries the result

    def say(self, text: str) -> None:
        if not self.quiet:
            print(printable(text), flush=True, file=sys.stderr if self.to_stderr else sys.stdout)

    def bar(self, description: str, total: int, unit: str, initial: int = 0) -> tqdm:
        interval = 0.2 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOG_LINES
        return tqdm(
            desc=description,
            total=total,
            initial=initial,
            unit=unit,
            disable=self.quiet,
            dynamic_ncols=True,
            mininterval=interval,
            maxinterval=_SECONDS_BETWEEN_LOG_LINES,
        )


@contextmanager
def without_library_noise() -> Iterator[None]:
    """transformers draws a bar for every load and save, which would break ours up. Downloads keep theirs.

    Its Trainer also warns when it copies the tokenizer's special tokens into the config, which asks nothing of a user.
    """
    from transformers.utils import logging

    def is_news(record: Any) -> bool:
        return "PAD/BOS/EOS" not in record.getMessage()

    previous = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    logger = logging.get_logger("transformers.trainer_utils")
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)
        logging.set_tqdm_hook(previous)


def printable(text: str) -> str:
    """Text from a data file must not steer the terminal, nor fail on one that is not UTF-8."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return _CONTROL.sub(" ", text).encode(encoding, errors="backslashreplace").decode(encoding)


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]} ... {text[-length // 2 + 5 :]}"


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
