"""What the two sides agree on."""

import ipaddress
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypedDict, TypeVar

from hf_quzo.errors import QuZOError

VERSION = 1
TOKEN_VARIABLE = "QUZO_API_TOKEN"
LARGEST_VALUE = 1e4  # in a vector
DECIMALS = 4  # of a vector's values, as sent and as stored

Vector = list[float]
Cuttable = TypeVar("Cuttable", str, list[int])


class Input(TypedDict):
    text: str
    candidates: list[str]


class PublicText(TypedDict):
    """A row that a provider publishes, without its label."""

    fields: list[str]  # the cells that a template would take
    options: list[str]  # of a multiple-choice question


class Scores(list[list[list[float]]]):
    """By vector, input and candidate. `truncated` has the numbers of the inputs that were cut to fit."""

    def __init__(self, scores: Iterable[list[list[float]]], truncated: Iterable[int] = ()) -> None:
        super().__init__(scores)
        self.truncated = list(truncated)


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
        for name, value in vars(self).items():
            if value < 1:
                raise QuZOError(f"The limit on {name} must be 1 or more.")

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

    def public_texts(self) -> list[PublicText]: ...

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


def without_middle(items: Cuttable, length: int) -> Cuttable:
    """At most `length` characters or tokens. A prompt's question is at one of its ends."""
    if len(items) <= length:
        return items
    head = length // 2
    return items[:head] + items[len(items) - (length - head) :]
