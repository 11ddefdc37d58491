"""The user's connection to a provider."""

import json
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx2
import tenacity

from hf_quzo.blackbox.pool import checked_pool
from hf_quzo.blackbox.protocol import VERSION, Input, PublicText, Refused, Scores, Vector, api_token, is_loopback
from hf_quzo.blackbox.user.audit import record_attempt
from hf_quzo.errors import QuZOError, check_format_version

MAX_BACK_OFF = 30.0  # seconds, as are the next two
MAX_RETRY_AFTER = 60.0
FIRST_PATIENCE = 15.0  # a server that has never answered is more likely a wrong address than a passing fault
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}


class _TransientFault(Exception):
    def __init__(self, cause: str, retry_after: str = "") -> None:
        super().__init__(cause)
        self.wait = min(float(retry_after), MAX_RETRY_AFTER) if retry_after.isdecimal() else 0.0


def _back_off(attempts: Any) -> float:
    exponential = tenacity.wait_exponential(0.25, MAX_BACK_OFF)
    return max(exponential(attempts), attempts.outcome.exception().wait)


def checked_host(server: str) -> str:
    """The host of an address that texts and the token may go to."""
    try:
        address = httpx2.URL(server)
    except httpx2.InvalidURL:
        address = httpx2.URL()
    has_port = address.port is None or 0 < address.port < 2**16
    if address.scheme not in ("http", "https") or not address.host or not has_port:
        raise QuZOError(f"{server!r} is not a server's address. Write it as https://host:port.")
    if address.scheme == "http" and not is_loopback(address.host):
        raise QuZOError(
            f"{server} is plain http to another machine, so the requests and the token would cross the network "
            "unencrypted. Use https://, or an SSH tunnel to 127.0.0.1."
        )
    return address.host


class BlackBoxClient:
    """The user's end of the API.

    Args:
        server: Its address, such as https://host:8000. Plain http is for this machine only.
        token: The bearer token. Unset, it is read from QUZO_API_TOKEN.
        ca_file: A certificate to trust, for a server with one of its own.
        audit_log: A file to which every attempt is written before it is sent.
        patience: Seconds for which a failed request is retried, with back-off.

    Example:
        ```python
        client = BlackBoxClient("http://127.0.0.1:8000")
        client.generate(client.info()["z0"], ["Hello"], 8)
        ```
    """

    def __init__(
        self,
        server: str,
        token: str | None = None,
        *,
        ca_file: str | None = None,
        audit_log: str | Path | None = None,
        patience: float = 120.0,
    ) -> None:
        host = checked_host(server)
        self.server = server.rstrip("/")
        self.audit_log = audit_log
        self.patience = patience
        self._info: dict[str, Any] | None = None
        self._http = httpx2.Client(
            headers={"Authorization": f"Bearer {api_token(token)}", "Content-Type": "application/json"},
            verify=ssl.create_default_context(cafile=ca_file) if ca_file else True,
            timeout=httpx2.Timeout(900, connect=10),
            trust_env=not is_loopback(host),  # a proxy must not see what was meant for this machine
        )

    def info(self) -> dict[str, Any]:
        """The server's fingerprint, z0 and limits. Later requests are refused if the fingerprint changes."""
        if self._info is None:
            info = self._reply(self._request("info"), "fingerprint")
            check_format_version(info.get("version"), VERSION, f"The API at {self.server}")
            self._info = info
        return self._info

    def public_texts(self) -> list[PublicText]:
        """The whole of the provider's pool, so that the request says nothing of what the user wants from it."""
        response = self._request("public_texts")
        if response.status_code == 404:  # a server that has no such route
            return []
        return checked_pool(self._reply(response, "texts")["texts"], self.server)

    def score(self, vectors: Sequence[Vector], inputs: Sequence[Input], *, truncate: bool = False) -> Scores:
        """Send inputs, and return each candidate's mean log-probability a token, by vector, input and candidate.

        Args:
            vectors: Each as long as z0.
            inputs: Each a `text` and its `candidates`.
            truncate: Cut the middle out of a text that is too long, rather than refuse it.
        """
        body = {
            "vectors": [list(map(float, vector)) for vector in vectors],
            "inputs": list(inputs),
            "truncate": truncate,
            "fingerprint": self.info()["fingerprint"],
        }
        reply = self._reply(self._request("score", body), "scores")
        return Scores(reply["scores"], reply.get("truncated", ()))

    def generate(self, vector: Vector, texts: Sequence[str], max_new_tokens: int = 32) -> list[str]:
        """Send texts, and return their greedy continuations.

        Args:
            vector: As long as z0.
            texts: To continue.
            max_new_tokens: The longest continuation.
        """
        body = {
            "vector": list(map(float, vector)),
            "texts": list(texts),
            "max_new_tokens": max_new_tokens,
            "fingerprint": self.info()["fingerprint"],
        }
        return self._reply(self._request("generate", body), "texts")["texts"]

    def _request(self, route: str, body: dict[str, Any] | None = None) -> httpx2.Response:
        patience = self.patience if self._info else min(self.patience, FIRST_PATIENCE)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_TransientFault),
            wait=_back_off,
            stop=lambda attempts: attempts.idle_for >= patience,
            reraise=True,
        )
        try:
            return retrying(self._attempt, f"{self.server}/v1/{route}", body)
        except _TransientFault as fault:
            message = f"{self.server} does not answer ({fault}). Check it, and repeat the command to resume."
            raise QuZOError(message) from None

    def _attempt(self, url: str, body: dict[str, Any] | None) -> httpx2.Response:
        if self.audit_log is not None:
            record_attempt(Path(self.audit_log).expanduser(), url, body)
        try:
            response = self._http.get(url) if body is None else self._http.post(url, content=json.dumps(body))
        except httpx2.TransportError as error:
            if "CERTIFICATE" in str(error):
                raise QuZOError(f"{self.server} has a certificate that is not trusted. Give --ca_file.") from None
            raise _TransientFault(str(error) or type(error).__name__) from error
        if response.status_code in _TRANSIENT_STATUSES:
            raise _TransientFault(f"status {response.status_code}", response.headers.get("Retry-After", ""))
        return response

    def _reply(self, response: httpx2.Response, expected: str) -> dict[str, Any]:
        try:
            reply = dict(response.json())
        except (ValueError, TypeError):
            reply = {}
        if response.is_client_error and response.status_code != 404 and "detail" in reply:
            raise Refused(response.status_code, f"The server refused: {str(reply['detail'])[:300]}")
        if expected not in reply:
            raise QuZOError(f"{self.server} is not a `quzo cbp serve` server (status {response.status_code}).")
        return reply
