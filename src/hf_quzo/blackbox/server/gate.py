"""What a request must pass before its body is parsed: the token, the rate, the queue and the size."""

import asyncio
import hmac
import math
from typing import Any

from limits import RateLimitItemPerMinute, storage, strategies
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hf_quzo.blackbox.protocol import Limits, Refused


class Gate:
    def __init__(self, app: ASGIApp, token: str, limits: Limits) -> None:
        self.app, self.limits, self._expected = app, limits, f"Bearer {token}".encode()
        self._rate, self._waiting = RateLimitItemPerMinute(limits.requests_per_minute), 0
        self._limiter = strategies.MovingWindowRateLimiter(storage.MemoryStorage())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/openapi.json":
            return await self.app(scope, receive, send)
        try:
            self._admit(dict(scope["headers"]), is_work=scope["method"] == "POST")
            body: list[Message] = [{"type": "http.request", "body": await self._read(receive)}]
        except Refused as refusal:
            wait = str(math.ceil(60 / self.limits.requests_per_minute))
            extras = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": wait}}
            headers = extras.get(refusal.status)
            return await JSONResponse({"detail": str(refusal)}, refusal.status, headers)(scope, receive, send)

        async def replay() -> Any:
            return body.pop() if body else await receive()

        self._waiting += 1
        try:
            return await self.app(scope, replay, send)
        finally:
            self._waiting -= 1

    def _admit(self, headers: dict[bytes, bytes], is_work: bool) -> None:
        if not hmac.compare_digest(headers.get(b"authorization", b""), self._expected):
            raise Refused(401, "The bearer token is missing or wrong. Set QUZO_API_TOKEN to the provider's.")
        if not self._limiter.hit(self._rate):
            raise Refused(429, f"Past the limit of {self._rate.amount} requests a minute. Wait, and try again.")
        if is_work and self._waiting >= self.limits.waiting:
            raise Refused(429, "The server is busy. Wait, and try again.")
        if (length := headers.get(b"content-length", b"")).isdigit():
            self._check_size(int(length[:20]))

    async def _read(self, receive: Receive) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(self.limits.read_seconds):
                while True:
                    message = await receive()
                    body += message.get("body", b"")
                    self._check_size(len(body))
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            raise Refused(408, f"The body took over {self.limits.read_seconds} s to arrive. Send it again.") from None

    def _check_size(self, size: int) -> None:
        if size > self.limits.body_bytes:
            raise Refused(413, f"The body is past the limit of {self.limits.body_bytes} bytes. Send less at a time.")
