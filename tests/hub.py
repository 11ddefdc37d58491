"""A small Hub on loopback, enough for the real huggingface_hub client to push to and download from."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_POST(self):
        body, path = self.rfile.read(int(self.headers["Content-Length"])), urlparse(self.path).path
        repos = self.server.repos
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked.get('organization') or 'user'}/{asked['name']}"
            repos.setdefault(repo, [{}])
            return self.reply({"url": f"{self.server.url}/{repo}"})
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return self.reply(
                {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            )
        if found := re.fullmatch(r"/api/models/(.+)/commit/.+", path):
            lines = list(map(json.loads, body.splitlines()))
            if (found[1], lines[0]["value"]["summary"]) in self.server.refuses_once:
                self.server.refuses_once.remove((found[1], lines[0]["value"]["summary"]))
                return self.reply({"error": "Storage is full"}, 403)
            commits = repos[found[1]]
            files = dict(commits[-1])
            for line in lines:
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile" and files.pop(line["value"]["path"], None) is None:
                    return self.reply({}, 404, X_Error_Code="EntryNotFound")
            commits.append(files)
            commit = f"{len(commits) - 1:040x}"
            return self.reply({"commitUrl": f"{self.server.url}/{found[1]}/commit/{commit}", "commitOid": commit})
        return self.reply({})

    def do_GET(self):
        path, repos = unquote(urlparse(self.path).path), self.server.repos
        if (found := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)) and found[1] in repos:
            index = len(repos[found[1]]) - 1 if found[2] == "main" else int(found[2], 16)
            data, commit = repos[found[1]][index].get(found[3]), f"{index:040x}"
            if data is None:
                return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
            return self.reply(data, ETag=f'"{hashlib.sha256(data).hexdigest()}"', X_Repo_Commit=commit)
        if (found := re.match(r"/api/models/([^/]+/[^/]+)(.*)", path)) and found[1] in repos:
            files, commit = repos[found[1]][-1], f"{len(repos[found[1]]) - 1:040x}"
            if found[2].startswith("/tree/"):
                folder = found[2].split("/", 3)[3:]
                inside = [name for name in files if not folder or name.startswith(folder[0])]
                return self.reply(
                    [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in inside]
                )
            return self.reply({"id": found[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        return self.reply({}, 404, X_Error_Code="RepoNotFound")

    do_HEAD = do_GET


@contextlib.contextmanager
def running_hub(home):
    """Yields the server. `repos` maps an id to its files after each commit; `environment` points a process at it.

    `refuses_once` holds the (id, commit message) of commits that are to fail.
    """
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.repos = {}
    server.refuses_once = set()
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.environment = {"HF_ENDPOINT": server.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
    server.environment |= {
        "HF_TOKEN": "hf_test",
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_OFFLINE": "0",
        "NO_PROXY": "127.0.0.1",
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
