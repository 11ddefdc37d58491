"""The user's connection to a provider."""

import json
import logging
import os
import ssl
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
import tenacity

from hf_quzo.blackbox.protocol import VERSION, Input, Refused, Scores, Vector, api_token, is_loopback
from hf_quzo.errors import QuZOError, check_format_version

logger = logging.getLogger(__name__)

AUDIT_VERSION = 1
LONGEST_WAIT = 30.0
_PASSING = {408, 429, 500, 502, 503, 504}


class _PassingFault(Exception):
    def __init__(self, cause: str, retry_after: str = "") -> None:
        super().__init__(cause)
        self.wait = min(float(retry_after), 60.0) if retry_after.isdecimal() else 0.0


def _back_off(attempts: Any) -> float:
    return max(tenacity.wait_exponential(0.25, LONGEST_WAIT)(attempts), attempts.outcome.exception().wait)


class BlackBoxClient:
    """The user's end of the API.

    Args:
        server: Its address, such as https://host:8000.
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
        self.server, self.audit_log, self.patience = server.rstrip("/"), audit_log, patience
        self._info: dict[str, Any] | None = None
        try:
            address = urlsplit(server)
            if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
                raise ValueError
        except ValueError:
            raise QuZOError(f"{server!r} is not a server's address. Write it as https://host:port.") from None
        local = is_loopback(address.hostname)
        if address.scheme == "http" and not local:
            logger.warning("%s does not use TLS, so your texts and the token cross the network unencrypted.", server)
        self._http = httpx2.Client(
            headers={"Authorization": f"Bearer {api_token(token)}"},
            verify=ssl.create_default_context(cafile=ca_file) if ca_file else True,
            timeout=httpx2.Timeout(900, connect=10),
            trust_env=not local,  # a proxy from the environment must not see what was meant for this machine
        )

    def info(self) -> dict[str, Any]:
        """The server's fingerprint, z0 and limits. Later requests are refused if the fingerprint changes."""
        if self._info is None:
            info = self._call("info", None, "fingerprint")
            check_format_version(info.get("version"), VERSION, f"The API at {self.server}")
            self._info = info
        return self._info

    def score(self, vectors: Sequence[Vector], inputs: Sequence[Input], *, truncate: bool = False) -> Scores:
        body = {
            "vectors": [list(map(float, vector)) for vector in vectors],
            "inputs": list(inputs),
            "truncate": truncate,
        }
        return self._call("score", body | {"fingerprint": self.info()["fingerprint"]}, "scores")["scores"]

    def generate(self, vector: Vector, texts: Sequence[str], max_new_tokens: int = 32) -> list[str]:
        body = {"vector": list(map(float, vector)), "texts": list(texts), "max_new_tokens": max_new_tokens}
        return self._call("generate", body | {"fingerprint": self.info()["fingerprint"]}, "texts")["texts"]

    def _call(self, route: str, body: dict[str, Any] | None, expected: str) -> dict[str, Any]:
        url = f"{self.server}/v1/{route}"
        # A server that has never answered is more likely a wrong address than a passing fault.
        patience = self.patience if self._info else min(self.patience, 15)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_PassingFault),
            wait=_back_off,
            stop=lambda attempts: attempts.idle_for >= patience,
            reraise=True,
        )
        try:
            return self._reply(retrying(self._attempt, url, body), expected)
        except _PassingFault as fault:
            message = f"{self.server} does not answer ({fault}). Check it, and repeat the command to resume."
            raise QuZOError(message) from None

    def _attempt(self, url: str, body: dict[str, Any] | None) -> httpx2.Response:
        self._audit(url, body)
        content, headers = json.dumps(body) if body else None, {"Content-Type": "application/json"}
        try:
            response = self._http.request("POST" if body else "GET", url, content=content, headers=headers)
        except httpx2.TransportError as error:
            if "CERTIFICATE" in str(error):
                raise QuZOError(f"{self.server} has a certificate that is not trusted. Give --ca_file.") from None
            raise _PassingFault(str(error) or type(error).__name__) from error
        if response.status_code in _PASSING:
            raise _PassingFault(f"status {response.status_code}", response.headers.get("Retry-After", ""))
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

    def _audit(self, url: str, body: dict[str, Any] | None) -> None:
        if self.audit_log is not None:
            entry = {"format_version": AUDIT_VERSION, "time": datetime.now(UTC).isoformat(), "url": url, "body": body}
            Path(self.audit_log).parent.mkdir(parents=True, exist_ok=True)
            with open(
                self.audit_log, "a", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)
            ) as log:
                log.write(json.dumps(entry, ensure_ascii=False) + "\n")
