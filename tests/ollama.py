"""Real Ollama, from the PATH or from where `make ollama` puts it: on loopback, with a store of its own."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx2
import pytest
from processes import free_port

PROGRAM = shutil.which(
    "ollama", path=os.pathsep.join([str(Path(sys.prefix, "ollama/bin")), os.environ.get("PATH", "")])
)
needs_ollama = pytest.mark.skipif(not PROGRAM, reason="run `make ollama`")


@dataclass
class Ollama:
    environment: dict
    client: httpx2.Client

    @property
    def store(self):
        return Path(self.environment["OLLAMA_MODELS"])

    def run(self, *arguments):
        command = [PROGRAM, *map(str, arguments)]
        done = subprocess.run(command, env=self.environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        return done.stdout

    def create(self, name, modelfile):
        """Only from files and models that are there, since Ollama would try to pull any other name."""
        present = [model["name"] for model in self.client.get("/api/tags").json()["models"]]
        for source in re.findall(r"(?m)^FROM (.*)", modelfile.read_text()):
            assert source in present or (modelfile.parent / source).is_file()
        self.run("create", name, "-f", modelfile)

    def chat(self, name, messages, options=(), **more):
        options = {"num_thread": 1, "num_ctx": 512, "temperature": 0, "repeat_penalty": 1} | dict(options)
        body = {"model": name, "messages": messages, "stream": False, "options": options, **more}
        reply = self.client.post("/api/chat", json=body)
        assert reply.is_success, reply.text
        return reply.json()

    def prompt(self, name, messages, **more):
        return self.chat(name, messages, _debug_render_only=True, **more)["_debug_info"]["rendered_template"]


@contextlib.contextmanager
def running_ollama(home):
    address = f"127.0.0.1:{free_port()}"
    environment = {"PATH": f"{Path(PROGRAM).parent}{os.pathsep}{os.environ.get('PATH', '')}", "HOME": str(home)}
    environment |= {"OLLAMA_HOST": address, "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    with (
        (home / "ollama.log").open("w") as log,
        subprocess.Popen([PROGRAM, "serve"], env=environment, stdout=log, stderr=log) as server,
        httpx2.Client(base_url=f"http://{address}", trust_env=False, timeout=120) as client,
    ):
        try:
            for _ in range(1200):
                assert server.poll() is None, (home / "ollama.log").read_text()[-2000:]
                with contextlib.suppress(httpx2.TransportError):
                    if client.get("/api/version").is_success:
                        break
                time.sleep(0.05)
            yield Ollama(environment, client)
        finally:
            server.terminate()  # so that it stops its runners too
