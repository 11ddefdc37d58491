"""Real llama.cpp, from the PATH or else from where `make llama-cpp` puts it, and the GGUF files that it quantizes."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx2

from benchmarks.runner import Result, Runner
from hf_quzo import load_model, load_tokenizer
from hf_quzo.formats import export_gguf

SLOTS = 32
SLOT_TOKENS = 384
# The grammar allows any text. Without it, a reply that is not UTF-8 fails the whole request.
GREEDY = {"temperature": 0, "top_k": 1, "grammar": "root ::= .*"}


def find(program: str) -> str:
    folders = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.prefix, "llama.cpp/bin"))])
    path = shutil.which(program, path=folders)
    if path is None:
        raise SystemExit(f"This suite needs {program}. Put llama.cpp on the PATH, or run `make llama-cpp`.")
    return path


def run(program: str, *arguments: Any) -> bytes:
    return subprocess.run([find(program), *map(str, arguments)], check=True, capture_output=True).stdout


def write_gguf(model: Any, tokenizer: Any, kind: str, path: Path) -> None:
    """A float model as a file of that type, such as Q4_K_M."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as folder:
        export_gguf(model, tokenizer, folder)
        run("llama-quantize", Path(folder, "model.gguf"), Path(folder, "quantized.gguf"), kind, 1)
        Path(folder, "quantized.gguf").replace(path)


def convert(model: str, kind: str, path: str) -> Result:
    write_gguf(load_model(model, "none"), load_tokenizer(model), kind, Path(path))
    return {}


def gguf_of(runner: Runner, model: str, kind: str) -> str:
    """The path of a Hub model's file, which is made unless it is there."""
    path = runner.path("models", f"{Path(model).name}-{kind}.gguf")
    if not Path(path).exists():
        runner.run(convert, model=model, kind=kind, path=path)
    return path


def greedy_replies(path: str, chats: list[list[dict[str, str]]], max_new_tokens: int) -> list[str]:
    """llama-server's reply to each chat, in the file's own template."""
    with _serving(path) as client:
        prompts = [_post(client, "/apply-template", messages=chat)["prompt"] for chat in chats]
        return _complete(client, prompts, GREEDY | {"n_predict": max_new_tokens})


def completions(path: str, prompts: list[str], request: dict[str, Any]) -> list[str]:
    """llama-server's answer to the request with each of these prompts."""
    with _serving(path) as client:
        return _complete(client, prompts, request)


def _complete(client: httpx2.Client, prompts: list[str], request: dict[str, Any]) -> list[str]:
    replies = []
    for start in range(0, len(prompts), SLOTS):
        batch = prompts[start : start + SLOTS]
        found = _post(client, "/completion", **request | {"prompt": batch})
        replies += [reply["content"] for reply in (found if len(batch) > 1 else [found])]
    return replies


def _post(client: httpx2.Client, route: str, **body: Any) -> Any:
    return client.post(route, json=body).raise_for_status().json()


@contextlib.contextmanager
def _serving(path: str) -> Iterator[httpx2.Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [find("llama-server"), "-m", path, "--host", "127.0.0.1", "--port", port, "-t", 1, "--no-warmup"]
    command += ["-np", SLOTS, "-c", SLOTS * SLOT_TOKENS, "--cache-ram", 0]
    with (
        subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=None) as client,
    ):
        try:
            while not _is_ready(client):
                if server.poll() is not None:
                    raise RuntimeError(f"llama-server cannot load {path}.")
                time.sleep(0.1)
            yield client
        finally:
            server.kill()


def _is_ready(client: httpx2.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx2.TransportError:
        return False
