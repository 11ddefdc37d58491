"""`create_app` and `serve`, which need the `server` extra."""

import importlib.util
import logging
import socket
import ssl
from pathlib import Path
from typing import Any

from hf_quzo.blackbox.protocol import Limits, api_token, is_loopback
from hf_quzo.errors import QuZOError

logger = logging.getLogger(__name__)


def create_app(
    generator: Any, token: str | None = None, *, model: str | None = None, limits: Limits | None = None
) -> Any:
    """The FastAPI app, for a server of your own.

    Args:
        generator: A generator's folder, or a `Provider`.
        token: What users must send. Unset, it is read from QUZO_API_TOKEN.
        model: Where the generator's model is, if it has moved.
        limits: What a request may hold.

    Example:
        ```python
        uvicorn.run(create_app("generator"))
        ```
    """
    token = api_token(token)
    if not all(map(importlib.util.find_spec, ("fastapi", "limits", "uvicorn"))):
        raise QuZOError('Serving needs the server extra. In a clone of hf_quzo, run: pip install ".[server]"')
    from hf_quzo.blackbox.provider.provider import Provider
    from hf_quzo.blackbox.server.api import build_app

    return build_app(generator if isinstance(generator, Provider) else Provider.open(generator, model, limits), token)


def serve(
    generator: str | Path,
    port: int = 8000,
    host: str = "127.0.0.1",
    *,
    model: str | None = None,
    tls_cert: str | None = None,
    tls_key: str | None = None,
    limits: Limits | None = None,
) -> None:
    """Serve until interrupted, to users who send the token in QUZO_API_TOKEN.

    Args:
        generator: A generator's folder.
        port: The port to listen on.
        host: The address to listen on.
        model: Where the generator's model is, if it has moved.
        tls_cert: A PEM certificate, to serve HTTPS.
        tls_key: Its key.
        limits: What a request may hold.

    Example:
        ```python
        serve("generator", port=8000)
        ```
    """
    api_token(None)
    if tls_cert or tls_key:
        try:
            ssl.create_default_context(ssl.Purpose.CLIENT_AUTH).load_cert_chain(tls_cert or "", tls_key)
        except OSError as error:
            raise QuZOError(
                f"Cannot use --tls_cert and --tls_key ({error}). Give a matching pair of PEM files."
            ) from None
    elif not is_loopback(host):
        logger.warning("Without --tls_cert, users' texts and the token cross the network unencrypted.")
    app = create_app(generator, model=model, limits=limits)
    import uvicorn

    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise QuZOError(f"Cannot listen on {host}, port {port} ({error}). Give another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"Serving on {'https' if tls_cert else 'http'}://{host}:{listener.getsockname()[1]}", flush=True)
    config = uvicorn.Config(app, ssl_certfile=tls_cert, ssl_keyfile=tls_key, access_log=False, log_level="warning")
    uvicorn.Server(config).run([listener])
