"""The start that texts, or rows of tokens, have in common."""

import os
from collections.abc import Sequence
from typing import Any


def shared_length(*sequences: Sequence[Any]) -> int:
    """How many tokens or characters they all begin with."""
    return len(os.path.commonprefix(sequences))  # type: ignore[arg-type]  # noqa: RUF071
