"""What the two sides agree on."""

import ipaddress
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypedDict

from hf_quzo.errors import QuZOError

VERSION = 1
TOKEN_VARIABLE = "QUZO_API_TOKEN"
LARGEST_VALUE = 1e4  # in a vector
DECIMALS = 4  # of a vector's values, as sent and as stored

Vector = list[float]
Scores = list[list[list[float]]]  # by vector, input and candidate


class Input(TypedDict):
    text: str
    candidates: list[str]


@dataclass(frozen=True)
class Limits:
    """The most that a server takes.

    Args:
        body_bytes: Of a request.
        vectors: In a request.
        inputs: In a request.
        candidates: For an input.
        tokens: Of an input with its longest candidate.
        new_tokens: To generate.
        work: Tokens through the model, for a whole request.
        requests_per_minute: From all users together.
        waiting: Requests in progress.
        read_seconds: For a request's body to arrive.

    Example:
        ```python
        serve("generator", limits=Limits(tokens=256))
        ```
    """

    body_bytes: int = 2**21
    vectors: int = 64
    inputs: int = 128
    candidates: int = 128
    tokens: int = 512
    new_tokens: int = 256
    work: int = 2**19
    requests_per_minute: int = 1200
    waiting: int = 32
    read_seconds: int = 30

    def __post_init__(self) -> None:
        if low := [name for name, value in vars(self).items() if value < 1]:
            raise QuZOError(f"The limit on {low[0]} must be 1 or more.")

    @property
    def characters(self) -> int:
        """Of one text, which spares the tokenizer what could never fit."""
        return 16 * self.tokens


class Refused(QuZOError):
    """A request that the provider will not serve. The message never quotes the request."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Backend(Protocol):
    """A `BlackBoxClient`, or a `Provider` in the same process."""

    def info(self) -> dict[str, Any]: ...

    def score(self, vectors: Sequence[Vector], inputs: Sequence[Input], *, truncate: bool = False) -> Scores: ...


def api_token(given: str | None) -> str:
    token = (given or os.environ.get(TOKEN_VARIABLE, "")).strip()
    if not token or not (token.isascii() and token.isprintable()):
        raise QuZOError(f"Set {TOKEN_VARIABLE} to the secret that the server and its users share, in plain ASCII.")
    return token


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
