"""Real llama.cpp, from the PATH or from where `make llama-cpp` puts it."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import pytest
import torch
from processes import free_port

FOLDERS = os.pathsep.join([str(Path(sys.prefix, "llama.cpp/bin")), os.environ.get("PATH", "")])
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server", path=FOLDERS), reason="run `make llama-cpp`")


def run(program, *arguments):
    command = [shutil.which(program, path=FOLDERS), *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True).stdout


@contextlib.contextmanager
def serving(path, *options):
    """Yields a function that posts JSON to a route of llama-server, on loopback."""
    port = free_port()
    program = shutil.which("llama-server", path=FOLDERS)
    command = [program, "-m", path, "--host", "127.0.0.1", "--port", port, "-t", 1, "-c", 512, "-np", 1, "--no-warmup"]
    command += options
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen(list(map(str, command)), **quiet) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client,
    ):
        try:
            for _ in range(1200):
                assert server.poll() is None, f"llama.cpp cannot load {path}"
                with contextlib.suppress(httpx2.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.05)
            yield lambda route, **body: client.post(route, json=body).raise_for_status().json()
        finally:
            server.kill()


def log_probs_after(ask, ids, size):
    """Of each of the `size` tokens. The grammar only keeps the sampled one from being half a character."""
    reply = ask("/completion", prompt=ids, n_predict=1, n_probs=size, grammar="root ::= <[40]>", cache_prompt=False)
    by_id = {item["id"]: item["logprob"] for item in reply["completion_probabilities"][0]["top_logprobs"]}
    return torch.tensor([by_id[index] for index in range(size)])
