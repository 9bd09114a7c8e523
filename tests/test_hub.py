"""Hugging Face ids, against a hub of our own on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from fuzzing.targets import small_model

COMMIT = "c" * 40
OPEN_EACH = """
import json, sys, layerdiff
def outcome(name):
    try:
        return f"{layerdiff.load_model(name).vocabulary} tokens"
    except layerdiff.InputError as error:
        return str(error)
print(json.dumps([outcome(name) for name in sys.argv[1:]]))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.server.hangs_up:
            return None
        _, name, action, *rest = f"{urlsplit(self.path).path}/".removeprefix("/api/models")[1:].split("/")
        files = self.server.files if name in ("open", "gated") else {"a.gguf": b""}
        if name not in ("open", "gated", "quantised"):
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if action == "tree":
            listing = [{"type": "file", "path": each, "size": len(data), "oid": "0"} for each, data in files.items()]
            return self.answer(200, {}, json.dumps(listing).encode())
        if action != "resolve":
            info = {"id": f"ours/{name}", "sha": COMMIT, "siblings": [{"rfilename": each} for each in files]}
            return self.answer(200, {}, json.dumps(info).encode())
        if name == "gated" or rest[1] not in files:
            status, code = (401, "GatedRepo") if name == "gated" else (404, "EntryNotFound")
            return self.answer(status, {"X-Error-Code": code})
        return self.answer(200, {"ETag": hashlib.sha1(files[rest[1]]).hexdigest()}, files[rest[1]])

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        files = {each.name: each.read_bytes() for each in small_model(tmp_path / "model").iterdir()}
        server.files, server.requests = files | {"own.py": b"", "pytorch_model.bin": b""}, []
        server.hangs_up = False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_what_each_kind_of_id_gets(hub, tmp_path):
    def opened(*names, **settings):
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache")}
        environment |= {"no_proxy": "127.0.0.1", **settings}
        return json.loads(subprocess.check_output([sys.executable, "-c", OPEN_EACH, *names], env=environment))

    good, gated, misspelt, quantised = opened("ours/open", "ours/gated", "ours/opne", "ours/quantised")
    assert good == "512 tokens"
    assert "ours/gated is gated" in gated and "no model of that name" in misspelt and "GGUF" in quantised
    assert not [path for path in hub.requests if path.endswith((".py", ".bin"))]
    hub.requests.clear()
    assert opened("ours/open") == [good] and not hub.requests
    hub.hangs_up = True
    cached, absent = opened("ours/open", "ours/other")
    assert cached == good and "could not be fetched" in absent
    assert len([path for path in hub.requests if "ours/" in path]) == 1
