"""HTTP servers on loopback: any handler, a worker behind one of several APIs, and the real llama-server."""

import json
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

APIS = {
    "full": "as vLLM: ids in and out, /tokenize, and log-probabilities of the prompt",
    "counts": "text prompts only, counts of their tokens, and log-probabilities by the text of each token",
    "chats": "as Ollama: every prompt goes through the template, and only chats have log-probabilities",
    "bare": "OpenAI's own fields and no others, with no counts and no log-probabilities",
    "execute": "llama-orch's",
}
_OPENAI_FIELDS = {"model", "prompt", "messages", "max_tokens", "temperature", "top_p", "seed", "stop", "stream"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.respond(self, None)

    def do_POST(self):
        self.server.respond(self, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def answer(self, content, status=200, **headers):
        """A list is a stream of events, and bytes go out as they are."""
        if isinstance(content, list):
            content = "".join(f"data: {json.dumps(each)}\n\n" for each in content).encode()
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(respond):
    """Gives the URL of a server that calls `respond(handler, body)`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.respond, server.handle_error = respond, lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def speaking(api, worker):
    """A `respond` for one of `APIS`."""

    def respond(handler, body):
        path = handler.path
        if api == "execute" and path == "/execute":
            handler.answer(_execute(worker, body))
        elif api != "execute" and path == "/v1/models":
            handler.answer({"data": [{"id": "tiny", "owned_by": "vllm" if api == "full" else "someone"}]})
        elif api == "full" and path == "/tokenize":
            handler.answer({"tokens": _prompt(api, worker, body)})
        elif api == "execute" or path not in ("/v1/completions", "/v1/chat/completions"):
            handler.answer({"error": "not found"}, 404)
        elif (api != "full" and isinstance(body.get("prompt"), list)) or (
            api == "bare" and body.keys() - _OPENAI_FIELDS
        ):
            handler.answer({"error": "unknown field, or a wrong type"}, 400)
        else:
            handler.answer(_complete(api, worker, body))

    return respond


def _execute(worker, body):
    steps, _ = worker.generate(worker.encode(body["prompt"]), body)
    tokens = [{"type": "token", "t": step.text, "i": index} for index, step in enumerate(steps)]
    return [{"type": "started", "model": "tiny"}, *tokens, {"type": "end", "tokens_out": len(steps)}]


def _prompt(api, worker, body):
    if "messages" in body or api == "chats":
        return worker.encode_chat(body.get("messages") or [{"role": "user", "content": body["prompt"]}])
    return body["prompt"] if isinstance(body["prompt"], list) else worker.encode(body["prompt"])


def _complete(api, worker, body):
    chat, prompt = "messages" in body, _prompt(api, worker, body)
    if api == "chats":
        body = {name: value for name, value in body.items() if name in {*_OPENAI_FIELDS, "top_logprobs"}}
    steps, prompt_rows = worker.generate(prompt, body)
    if body.get("stream"):
        choices = [{"delta": {"content": step.text}} if chat else {"text": step.text} for step in steps]
        choices[-1]["finish_reason"] = "stop"
        return [{"choices": [choice]} for choice in choices]
    text = worker.tokenizer.decode(prompt) * body.get("echo", False) + "".join(step.text for step in steps)
    choice = {"message": {"content": text}} if chat else {"text": text}

    def name(token):
        return f"token_id:{token}" if api == "full" and body.get("return_tokens_as_token_ids") else worker.spell(token)

    def top(row):
        return {name(token): round(row[token], 6) for token in np.argsort(-row)[:count].tolist()}

    if (count := body.get("top_logprobs" if chat else "logprobs")) and steps[0].token is not None:
        names, tops = [name(step.token) for step in steps], [top(step.log_probabilities) for step in steps]
        if body.get("echo"):
            names, tops = [*map(name, prompt), *names], [None, *map(top, prompt_rows[:-1]), *tops]
        entries = [
            {"token": each, "top_logprobs": [{"token": key, "logprob": value} for key, value in (table or {}).items()]}
            for each, table in zip(names, tops, strict=True)
        ]
        choice["logprobs"] = {"content": entries} if chat else {"tokens": names, "top_logprobs": tops}
    return {"choices": [choice]} | ({} if api == "bare" else {"usage": {"prompt_tokens": len(prompt)}})


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running(command):
    """Starts a server that takes `--port` and has `/health`, and gives its URL."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    arguments = [*map(str, command), "--port", str(port)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                assert process.poll() is None, f"{arguments} ended with status {process.returncode}"
                try:
                    direct.open(f"{url}/health", timeout=60).close()
                    break
                except OSError:
                    time.sleep(0.05)
            yield url
        finally:
            process.kill()
