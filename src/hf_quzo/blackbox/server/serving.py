"""`create_app` and `serve`, which need the `server` extra."""

import importlib.util
import socket
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hf_quzo.blackbox.pool import TaskSource, read_pool
from hf_quzo.blackbox.protocol import Limits, api_token, is_loopback
from hf_quzo.errors import QuZOError


def create_app(
    generator: Any,
    token: str | None = None,
    *,
    model: str | None = None,
    limits: Limits | None = None,
    public_data: Sequence[TaskSource] = (),
) -> Any:
    """The FastAPI app, for a server of your own.

    Args:
        generator: A generator's folder, or a `Provider`.
        token: What users must send. Unset, it is read from QUZO_API_TOKEN.
        model: Where the generator's model is, if it has moved.
        limits: What a request may hold.
        public_data: Sources of texts to publish, in place of those that the generator was saved with.

    Example:
        ```python
        uvicorn.run(create_app("generator"))
        ```
    """
    token = api_token(token)
    if not all(map(importlib.util.find_spec, ("fastapi", "limits", "uvicorn"))):
        raise QuZOError('Serving needs the server extra. In a clone of hf_quzo, run: pip install ".[server]"')
    pool = read_pool(public_data)
    from hf_quzo.blackbox.provider.provider import Provider
    from hf_quzo.blackbox.server.api import build_app

    provider = generator if isinstance(generator, Provider) else Provider.open(generator, model, limits)
    if pool:
        provider.pool = pool
    return build_app(provider, token)


def serve(
    generator: str | Path,
    port: int = 8000,
    host: str = "127.0.0.1",
    *,
    model: str | None = None,
    tls_cert: str | None = None,
    tls_key: str | None = None,
    limits: Limits | None = None,
    public_data: Sequence[TaskSource] = (),
) -> None:
    """Serve until interrupted, to users who send the token in QUZO_API_TOKEN.

    Args:
        generator: A generator's folder.
        port: The port to listen on.
        host: The address to listen on. One that other machines can reach needs TLS.
        model: Where the generator's model is, if it has moved.
        tls_cert: A PEM certificate, to serve HTTPS.
        tls_key: Its key.
        limits: What a request may hold.
        public_data: Sources of texts to publish, in place of those that the generator was saved with.

    Example:
        ```python
        serve("generator", port=8000)
        ```
    """
    token = api_token(None)
    check_tls(host, tls_cert, tls_key)
    app = create_app(generator, token, model=model, limits=limits, public_data=public_data)
    import uvicorn

    listener = _listen(host, port)
    scheme = "https" if tls_cert else "http"
    print(f"Serving on {scheme}://{host}:{listener.getsockname()[1]}", flush=True)
    config = uvicorn.Config(
        app, ssl_certfile=tls_cert, ssl_keyfile=tls_key, access_log=False, log_config=None, log_level="warning"
    )
    uvicorn.Server(config).run([listener])


def check_tls(host: str, certificate: str | None, key: str | None) -> None:
    if certificate or key:
        try:
            ssl.create_default_context(ssl.Purpose.CLIENT_AUTH).load_cert_chain(certificate or "", key)
        except OSError as error:
            message = f"Cannot use --tls_cert and --tls_key ({error}). Give a matching pair of PEM files."
            raise QuZOError(message) from None
    elif not is_loopback(host):
        raise QuZOError(
            f"On {host}, requests and the token would cross the network unencrypted. Give --tls_cert and --tls_key, "
            "or listen on 127.0.0.1 behind a proxy that has TLS."
        )


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise QuZOError(f"Cannot listen on {host}, port {port} ({error}). Give another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
