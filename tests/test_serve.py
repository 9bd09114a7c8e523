"""The real server, in a process of its own."""

import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import openai
import pytest

import layerdiff
from engines import tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of /v1/completions

QUEUE = 20
CONTEXT = 60_000
ENDLESS = {"prompt": "a", "max_tokens": CONTEXT, "ignore_eos": True}
SAMPLED = {"max_tokens": 24, "temperature": 0.9}


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    return tiny_tokenizer.with_tokenizer(tiny_model("llama"), tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def engine(folder):
    return layerdiff.load_engine(folder, threads=1)


@pytest.fixture(scope="module")
def http(folder, engine):
    options = ["--model", folder, "--port", "0", "--queue", str(QUEUE), "--context", str(CONTEXT), "--threads", "1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "layerdiff", "serve", *options], **pipes) as server:
        try:
            url = server.stdout.readline().rpartition(" ")[2].strip()
            assert url.startswith("http://127.0.0.1:"), server.stderr.read()
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                yield client
                with events(client, "/v1/completions", stream=True, **ENDLESS) as stream:
                    next(stream)
                    server.send_signal(signal.SIGINT)
                    assert "cancelled" in list(stream)[-1]["error"]["message"]
            assert server.communicate(timeout=60)[1] == ""
        finally:
            server.kill()


@pytest.fixture(scope="module")
def client(http):
    transport = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", max_retries=0, http_client=transport) as client:
        yield client


@contextmanager
def events(http, path="/execute", **body):
    with http.stream("POST", path, json=body) as response:
        assert response.headers["content-type"].startswith("text/event-stream"), response.read()
        yield (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line)


def execute(http, **body):
    with events(http, **{"job_id": "job"} | body) as stream:
        return list(stream)


def text_of(stream):
    return "".join(event["t"] for event in stream if event["type"] == "token")


@contextmanager
def busy(http):
    """Keeps the engine at work, until the connection drops."""
    with events(http, "/v1/completions", stream=True, **ENDLESS) as stream:
        next(stream)
        yield


def test_execute_streams_the_events_of_its_contract(http, engine, folder):
    expected = layerdiff.generate(engine, "def f", seed=42, **SAMPLED)
    started, *tokens, end = execute(http, prompt="def f", **SAMPLED)
    assert (started["type"], started["job_id"], started["model"]) == ("started", "job", folder.name)
    assert tokens == [{"type": "token", "t": token.text, "i": index} for index, token in enumerate(expected.tokens)]
    assert end.pop("decode_time_ms") >= 0
    assert end == {"type": "end", "tokens_out": 24, "stop_reason": "MAX_TOKENS"}

    stop = expected.text[10:13]
    stream = execute(http, prompt="def f", stop=[stop], **SAMPLED)
    assert text_of(stream) == expected.text.partition(stop)[0]
    assert (stream[-1]["stop_reason"], stream[-1]["stop_sequence_matched"]) == ("STOP_SEQUENCE", stop)
    assert execute(http, prompt="def f", max_tokens=2048, temperature=2)[-1]["stop_reason"] == "EOS"


def test_bad_values_are_all_reported_at_once(http):
    body = {"job_id": "", "max_tokens": 2049, "temperature": 2.1, "seed": -1, "top_k": 1.5, "stop": ["é" * 51]}
    response = http.post("/execute", json=body)
    assert response.status_code == 400
    assert {error["field"] for error in response.json()["errors"]} == {*body, "prompt"}
    assert all(error["constraint"] and error["message"] for error in response.json()["errors"])


@pytest.mark.parametrize(
    ("path", "content", "status", "words"),
    [
        ("/execute", "{", 400, "JSON"),
        ("/execute", " " * (1 << 21), 413, "too large"),
        ("/execute", json.dumps({"job_id": "a", "max_tokens": 1, "prompt": "東" * 30_000}), 400, "context holds"),
        ("/execute", json.dumps({"job_id": "a", "max_tokens": 1, "prompt": "\ud800"}), 400, "JSON"),
        ("/v1/completions", '{"prompt": [512]}', 400, "vocabulary"),
        ("/v1/completions", '{"prompt": []}', 400, "not empty"),
        ("/v1/completions", '{"prompt": "a", "n": 2}', 400, "n must be 1"),
        ("/v1/chat/completions", '{"messages": []}', 400, "messages must be"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_a_clear_refusal(path, content, status, words, http):
    response = http.post(path, content=content)
    assert response.status_code == status
    assert words in response.text


def test_the_openai_client_completes(client, engine, folder):
    assert [model.id for model in client.models.list()] == [folder.name]
    expected = layerdiff.generate(engine, "def f", seed=3, logprobs=2, **SAMPLED)
    request = {"model": folder.name, "prompt": "def f", "seed": 3, "logprobs": 2, **SAMPLED}
    reply = client.completions.create(**request)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (expected.text, "length", 24)
    assert choice.logprobs.token_logprobs == [token.logprob for token in expected.tokens]
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)) == choice.text

    whole = request | {"prompt": expected.prompt + expected.ids, "max_tokens": 0, "echo": True}
    (echoed,) = client.completions.create(**whole).choices
    assert echoed.text == "def f" + expected.text
    assert echoed.logprobs.token_logprobs[0] is None
    assert echoed.logprobs.token_logprobs[-24:] == choice.logprobs.token_logprobs


def test_the_openai_client_chats(client, engine):
    messages = [{"role": "user", "content": "Hello"}]
    expected = layerdiff.generate(engine, messages, max_tokens=8)
    request = {"model": "any", "messages": messages, "temperature": 0, "max_completion_tokens": 8, "stop": None}
    (choice,) = client.chat.completions.create(**request, logprobs=True, top_logprobs=3).choices
    assert choice.message.content == expected.text
    assert [bytes(entry.bytes) for entry in choice.logprobs.content] == list(map(engine.spell, expected.ids))
    assert all(entry.top_logprobs[0].logprob == entry.logprob for entry in choice.logprobs.content)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        final = stream.until_done().current_completion_snapshot
    assert (final.choices[0].message.content, final.usage.prompt_tokens) == (expected.text, len(expected.prompt))


def test_sixteen_clients_each_get_their_own_text(http, client, engine):
    prompts = [f"client {index} " * (1 + 3 * index) for index in range(16)]
    expected = [layerdiff.generate(engine, prompt, seed=index, **SAMPLED).text for index, prompt in enumerate(prompts)]

    def ask(index):
        request = {"prompt": prompts[index], "seed": index, **SAMPLED}
        with events(http, job_id=f"dropped {index}", **request | {"max_tokens": 2048, "temperature": 0}) as stream:
            next(stream)
            if index % 4 < 2:
                http.post("/cancel", json={"job_id": f"dropped {index}"})
        if index % 2:
            return client.completions.create(model="any", **request).choices[0].text
        return text_of(execute(http, **request))

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(16))) == expected


def test_health_and_cancel_answer_during_generation(http):
    with busy(http), events(http, job_id="waiting", prompt="a", max_tokens=5) as stream:
        assert next(stream)["type"] == "started"
        assert http.get("/health").json() == {"status": "healthy", "vram_bytes": 0}
        assert [http.post("/cancel", json={"job_id": "waiting"}).status_code for _ in range(2)] == [202, 202]
        assert [(event["type"], event["code"]) for event in stream] == [("error", "CANCELLED")]
    with events(http, job_id="running", prompt="a " * 16_000, max_tokens=2048, temperature=0) as stream:
        next(stream)
        http.post("/cancel", json={"job_id": "running"})
        assert list(stream)[-1]["code"] == "CANCELLED"


def test_the_queue_is_bounded_and_clients_that_leave_free_it(http):
    request = {"job_id": "a", "prompt": "a", "max_tokens": 1}
    with busy(http), ExitStack() as stack:
        for _ in range(QUEUE - 1):
            stack.enter_context(events(http, "/v1/completions", stream=True, **ENDLESS))
        assert http.post("/execute", json=request).status_code == 503
    while http.post("/execute", json=request).status_code == 503:
        time.sleep(0.05)
    with pytest.raises(httpx.ReadTimeout):
        http.post("/v1/completions", json=ENDLESS, timeout=0.2)
    assert execute(http, **request)[-1]["type"] == "end"


def test_a_port_that_is_taken_is_refused(folder, cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = cli("serve", "--model", folder, "--port", taken.getsockname()[1])
    assert outcome.status == 2
    assert "Choose another" in outcome.err
