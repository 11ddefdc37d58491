"""The HTTP routes. Nothing here logs or keeps a request, and no error quotes one."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, Field

from hf_quzo.blackbox.protocol import VERSION, Input, Refused
from hf_quzo.blackbox.provider.provider import Provider
from hf_quzo.blackbox.server.gate import Gate

Result = TypeVar("Result")
Text = Annotated[str, Field(min_length=1)]
Values = Annotated[list[float], Field(fail_fast=True)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Item(_Strict):
    text: Text
    candidates: list[Text] = Field(fail_fast=True)


class ScoreRequest(_Strict):
    vectors: list[Values] = Field(fail_fast=True)
    inputs: list[Item] = Field(fail_fast=True)
    truncate: bool = Field(False, description="Cut the middle out of a text that is too long, rather than refuse it.")
    fingerprint: str | None = Field(None, description="If given, it must be the server's.")


class ScoreReply(BaseModel):
    scores: list[list[list[float]]] = Field(description="Mean log-probability a token, by vector, input and candidate.")
    truncated: list[int] | None = Field(None, description="With `truncate`, the numbers of the inputs that were cut.")


class GenerateRequest(_Strict):
    vector: Values
    texts: list[Text] = Field(fail_fast=True)
    max_new_tokens: int = 32
    fingerprint: str | None = None


class GenerateReply(BaseModel):
    texts: list[str]


class PublicItem(BaseModel):
    fields: list[str] = Field(description="The cells that a template would take.")
    options: list[str] = Field(description="Of a multiple-choice question.")


class PublicTexts(BaseModel):
    texts: list[PublicItem]


class Info(BaseModel):
    version: int
    fingerprint: str = Field(description="Of the model and the generator. A vector is valid for one fingerprint.")
    layout: str = Field("prefix", description="If it is deep, the vectors of one request share the reading of a text.")
    z0: list[float]
    limits: dict[str, int]


def build_app(provider: Provider, token: str) -> FastAPI:
    app = FastAPI(title="hf_quzo black-box tuning", version=str(VERSION), docs_url=None, redoc_url=None)
    app.add_middleware(Gate, token=token, limits=provider.limits)
    app.include_router(_routes(provider))

    @app.exception_handler(Refused)
    async def refuse(_request: Request, refusal: Refused) -> JSONResponse:
        return JSONResponse({"detail": str(refusal)}, refusal.status)

    @app.exception_handler(RequestValidationError)
    async def explain(_request: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        place = first["loc"][:-1] if first["type"] == "extra_forbidden" else first["loc"]
        return JSONResponse({"detail": f"{'.'.join(map(str, place))}: {first['msg']}. See /openapi.json."}, 422)

    return app


def _routes(provider: Provider) -> APIRouter:
    routes = APIRouter(prefix="/v1", dependencies=[Depends(HTTPBearer(auto_error=False))])  # the gate enforces it
    worker = ThreadPoolExecutor(1)  # a queue of single passes, in which requests take turns

    async def in_turn(request: Request, run: Callable[[], Result]) -> Result:
        if await request.is_disconnected():
            raise Refused(400, "The client has gone.")
        return await asyncio.wrap_future(worker.submit(run))

    def check(fingerprint: str | None) -> None:
        if fingerprint not in (None, provider.fingerprint):
            raise Refused(409, "The server now has another model or generator. Tune a new vector for it.")

    @routes.get("/info", response_model=Info)
    async def info() -> dict[str, Any]:
        return provider.info()

    @routes.get("/public_texts", response_model=PublicTexts)
    def public_texts() -> dict[str, Any]:
        return {"texts": provider.public_texts()}

    @routes.post("/score", response_model_exclude_none=True)
    async def score(body: ScoreRequest, request: Request) -> ScoreReply:
        check(body.fingerprint)
        inputs = [Input(text=item.text, candidates=item.candidates) for item in body.inputs]
        plan = await run_in_threadpool(provider.plan, body.vectors, inputs, body.truncate)
        for run in plan.passes:
            await in_turn(request, run)
        return ScoreReply(scores=plan.scores, truncated=plan.scores.truncated if body.truncate else None)

    @routes.post("/generate")
    async def generate(body: GenerateRequest, request: Request) -> GenerateReply:
        check(body.fingerprint)
        passes = await run_in_threadpool(provider.plan_generation, body.vector, body.texts, body.max_new_tokens)
        return GenerateReply(texts=[await in_turn(request, run) for run in passes])

    return routes
