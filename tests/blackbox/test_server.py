import json
import logging
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from hf_quzo import QuZOError
from hf_quzo.blackbox import BlackBoxClient, Limits, create_app

ITEM = {"text": "confidential", "candidates": ["yes", "no"]}
ZERO = [0.0] * 500
GOOD = {"vectors": [ZERO], "inputs": [ITEM]}


def post(url, body, token="shared", route="score"):
    content = json.dumps(body) if isinstance(body, dict) else body
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    return httpx2.post(f"{url}/v1/{route}", content=content, headers=headers, trust_env=False)


def test_the_server_returns_scores_and_text_and_nothing_else(provider, serving):
    with serving(create_app(provider)) as url:
        assert post(url, GOOD).json() == {"scores": provider.score([ZERO], [ITEM])}
        assert BlackBoxClient(url).generate(ZERO, ["a", "b"], 5) == provider.generate(ZERO, ["a", "b"], 5)
        assert BlackBoxClient(url).info().keys() == {"version", "fingerprint", "layout", "z0", "limits"}
        schema = httpx2.get(f"{url}/openapi.json", trust_env=False).json()
    assert schema["paths"].keys() == {"/v1/info", "/v1/public_texts", "/v1/score", "/v1/generate"}


def test_a_token_is_required(provider, serving, monkeypatch):
    with serving(create_app(provider)) as url:
        assert post(url, GOOD, "wrong").status_code == 401
        assert httpx2.get(f"{url}/v1/public_texts", trust_env=False).status_code == 401
        with pytest.raises(QuZOError, match="QUZO_API_TOKEN"):
            BlackBoxClient(url, "wrong").info()
    monkeypatch.delenv("QUZO_API_TOKEN")
    with pytest.raises(QuZOError, match="Set QUZO_API_TOKEN"):
        create_app(provider)


def test_bad_requests_get_a_clear_4xx_that_is_not_logged_and_quotes_nothing(provider, serving, caplog):
    cases = [
        (GOOD | {"vectors": [[float("nan")] * 500]}, 422, "finite"),
        (GOOD | {"vectors": [[1e30] * 500]}, 422, "finite"),
        (GOOD | {"vectors": [[0.0] * 3]}, 422, "500 values"),
        (GOOD | {"vectors": []}, 422, "1 or more"),
        (GOOD | {"vectors": [ZERO] * 65}, 413, "vectors"),
        (GOOD | {"inputs": [ITEM] * 129}, 413, "inputs"),
        (GOOD | {"inputs": [ITEM | {"text": "confidential " * 60}]}, 413, "tokens"),
        (GOOD | {"inputs": [ITEM | {"text": "\ud800"}]}, 422, "text"),
        (GOOD | {"inputs": [ITEM | {"candidates": []}]}, 422, "candidates"),
        (GOOD | {"inputs": [ITEM | {"confidential": 1}]}, 422, "Extra"),
        ({"vectors": [ZERO] * 64, "inputs": [ITEM | {"text": "x" * 400}] * 128}, 413, "work"),
        (GOOD | {"fingerprint": "old"}, 409, "another model"),
        ('{"inputs": ["confidential"', 422, "JSON"),
        ("[" * 100_000, 400, "parsing"),
        (" " * (2**21 + 1), 413, "bytes"),
        (iter([b" " * 2**20] * 3), 413, "bytes"),
    ]
    caplog.set_level(logging.INFO)
    with serving(create_app(provider)) as url:
        for body, status, cause in cases:
            reply = post(url, body)
            assert (reply.status_code, cause in reply.text, "confidential" in reply.text) == (status, True, False), (
                reply.text
            )
        assert post(url, {"vector": ZERO, "texts": ["a"], "max_new_tokens": 999}, route="generate").status_code == 413
        assert post(url, GOOD).status_code == 200
    assert "confidential" not in caplog.text


def test_the_rate_is_limited(generator, serving):
    with serving(create_app(generator, limits=Limits(requests_per_minute=2))) as url:
        replies = [post(url, GOOD) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [200, 200, 429]
    assert replies[2].headers["Retry-After"] == "30"


def test_eight_clients_at_once_each_get_their_own_results(provider, serving):
    vectors = [[[(client + member) / 7] * 500 for member in range(4)] for client in range(8)]
    with serving(create_app(provider)) as url, ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda own: BlackBoxClient(url).score(own, [ITEM] * 40), vectors))
    assert found == [provider.score(own, [ITEM] * 40) for own in vectors]
    assert found[0] != found[1]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_is_served_and_verified(provider, serving, tmp_path):
    key = str(tmp_path / "key.pem")
    certificate = str(tmp_path / "cert.pem")
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *subject]
    subprocess.run(make, check=True, capture_output=True)
    with serving(create_app(provider), ssl_keyfile=key, ssl_certfile=certificate) as url:
        assert BlackBoxClient(url, ca_file=certificate).info() == provider.info()
        with pytest.raises(QuZOError, match="--ca_file"):
            BlackBoxClient(url).info()


def test_a_client_that_stalls_is_answered_and_disconnected(provider, serving, monkeypatch):
    monkeypatch.setattr(provider, "limits", Limits(read_seconds=1))
    start = b"POST /v1/score HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer shared\r\nContent-Length: 99\r\n\r\n{"
    with serving(create_app(provider)) as url:
        with socket.create_connection(("127.0.0.1", httpx2.URL(url).port), timeout=30) as stalled:
            stalled.sendall(start)
            assert stalled.makefile("rb").read().startswith(b"HTTP/1.1 408")
        assert post(url, GOOD).status_code == 200
