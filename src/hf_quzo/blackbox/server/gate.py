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
        self.app = app
        self.limits = limits
        self._authorization = f"Bearer {token}".encode()
        self._waiting = 0
        self._rate = RateLimitItemPerMinute(limits.requests_per_minute)
        self._limiter = strategies.MovingWindowRateLimiter(storage.MemoryStorage())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/openapi.json":
            return await self.app(scope, receive, send)
        try:
            self._admit(dict(scope["headers"]), is_work=scope["method"] == "POST")
            body: list[Message] = [{"type": "http.request", "body": await self._read(receive)}]
        except Refused as refusal:
            respond = self._response_to(refusal)
            return await respond(scope, receive, send)

        async def replay() -> Any:
            return body.pop() if body else await receive()

        self._waiting += 1
        try:
            return await self.app(scope, replay, send)
        finally:
            self._waiting -= 1

    def _response_to(self, refusal: Refused) -> JSONResponse:
        wait = math.ceil(60 / self.limits.requests_per_minute)
        headers = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": str(wait)}}
        return JSONResponse({"detail": str(refusal)}, refusal.status, headers.get(refusal.status))

    def _admit(self, headers: dict[bytes, bytes], is_work: bool) -> None:
        if not hmac.compare_digest(headers.get(b"authorization", b""), self._authorization):
            raise Refused(401, "The bearer token is missing or wrong. Set QUZO_API_TOKEN to the provider's.")
        if not self._limiter.hit(self._rate):
            raise Refused(429, f"Past the limit of {self._rate.amount} requests a minute. Wait, and try again.")
        if is_work and self._waiting >= self.limits.waiting:
            raise Refused(429, "The server is busy. Wait, and try again.")
        length = headers.get(b"content-length", b"")
        if length.isdigit():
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
