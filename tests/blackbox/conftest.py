import contextlib
import threading
import time

import httpx2
import pytest
import uvicorn
from processes import free_port
from starlette.requests import Request
from starlette.responses import Response
from tiny import save_tiny

from hf_quzo.blackbox import Provider, create_app, pretrain


def sentences(kind, count):
    return [
        {"text": f"{kind} {index} {'++' if index % 3 else '--'}", "label": "up" if index % 3 else "no"}
        for index in range(count)
    ]


@pytest.fixture(scope="session")
def private_rows():
    return sentences("secret", 90)


@pytest.fixture(scope="session")
def public_rows():
    return [{"text": row["text"]} for row in sentences("public", 120)]


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("base"))


def pretrained(base, folder, layout):
    other_task = [{"text": f"item {index}", "label": "ab"[index % 2]} for index in range(20)]
    pretrain(base, [other_task], folder, layout=layout, max_steps=3, quiet=True)
    return folder


@pytest.fixture(scope="session")
def generator(base, tmp_path_factory):
    return pretrained(base, tmp_path_factory.mktemp("generator"), None)


@pytest.fixture(scope="session")
def prefix_provider(base, tmp_path_factory):
    return Provider.open(pretrained(base, tmp_path_factory.mktemp("prefix"), "prefix"))


@pytest.fixture(scope="session")
def provider(generator):
    return Provider.open(generator)


@pytest.fixture
def serving(monkeypatch):
    """Starts a real server for an ASGI app on loopback, and gives its address."""
    monkeypatch.setenv("QUZO_API_TOKEN", "shared")

    @contextlib.contextmanager
    def running(app, port=None, **options):
        port = port or free_port()
        # uvicorn's own log_config closes every handler, and absl's then closes pytest's stderr.
        quiet = {"log_config": None, "log_level": "error"}
        server = uvicorn.Server(uvicorn.Config(app, port=port, lifespan="off", **quiet, **options))
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        while not server.started and thread.is_alive():
            time.sleep(0.01)
        try:
            yield f"http{'s' * bool(options)}://127.0.0.1:{port}"
        finally:
            server.should_exit = True
            thread.join()

    return running


@pytest.fixture
def tapped(serving):
    """Serves a provider behind a proxy. Gives the proxy's address, and the list of the bodies that pass it."""

    @contextlib.contextmanager
    def running(provider, fail_every=0):
        seen = []

        async def forward(scope, receive, send):
            request = Request(scope, receive)
            seen.append(await request.body())
            if fail_every and len(seen) % fail_every == 0:
                return await Response(status_code=503)(scope, receive, send)
            url = upstream + scope["path"]
            headers = dict(request.headers)
            reply = httpx2.request(request.method, url, content=seen[-1], headers=headers, trust_env=False)
            return await Response(reply.content, reply.status_code)(scope, receive, send)

        with serving(create_app(provider)) as upstream, serving(forward) as url:
            yield url, seen

    return running
