"""What a probe sends, and what it says of a server that it cannot use."""

import threading
from urllib.parse import quote

import pytest

import layerdiff
from engines.plain_server import free_port, serving, speaking
from engines.plain_worker import Worker
from engines.talking_model import talking
from layerdiff.servers import connection

KEY = "sk-0123456789/abcde="
STARTED, TOKEN, END = {"type": "started"}, {"type": "token", "t": "a", "i": 0}, {"type": "end"}


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    return talking(tiny_model("llama3"), tmp_path_factory.mktemp("talking"))


@pytest.fixture
def refusal(folder, cli):
    """The one line that a probe prints about a server."""

    def run(respond, *options, path=""):
        with serving(respond) as url:
            done = cli("probe", url + path, "--model", folder, *options)
        assert (done.status, done.out, done.err.count("\n")) == (2, "", 1), done
        return done.err

    return run


def test_a_model_with_no_tokenizer(tiny_model):
    with pytest.raises(layerdiff.InputError, match="needs the model's tokenizer"):
        layerdiff.probe(f"127.0.0.1:{free_port()}", tiny_model("llama3"))


def test_a_refused_connection(folder):
    with pytest.raises(layerdiff.InputError, match="Cannot connect"):
        layerdiff.probe(f"127.0.0.1:{free_port()}", folder)


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "", "http://", "http://127.0.0.1:99999", "http://127.0.0.1:x"])
def test_a_url_that_is_no_http_address(folder, url):
    with pytest.raises(layerdiff.InputError, match="not an HTTP address"):
        layerdiff.probe(url, folder)


@pytest.mark.parametrize(
    "option", [{"length": 0}, {"length": 10**6}, {"timeout": 0}, {"timeout": 1e300}, {"budget": -1}, {"seed": -1}]
)
def test_a_bad_number_is_refused_before_any_request(folder, option):
    paths = []
    with serving(lambda handler, _: paths.append(handler.path)) as url, pytest.raises(layerdiff.InputError):
        layerdiff.probe(url, folder, **option)
    assert not paths


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (({"error": "out of memory"}, 500), 'HTTP 500 ({"error": "out of memory"})'),
        (({}, 401), "Set LAYERDIFF_API_KEY"),
        (({}, 404), "has no working /completion"),
        ((b"<html>Welcome</html>",), "malformed reply"),
        (({"data": 5},), "malformed reply"),
        ((b"[" * 100_000,), "malformed reply"),
    ],
)
def test_a_server_that_answers_everything_alike(refusal, answer, words):
    assert words in refusal(lambda handler, _: handler.answer(*answer))


@pytest.mark.parametrize(
    ("events", "words"),
    [
        ([STARTED, TOKEN], "no end event"),
        ([STARTED, {"type": "token", "t": 5}, END], "malformed reply"),
        (b'data: {"type": "started"}\n\ndata: {"ty', "not JSON"),
        ([STARTED, {"type": "error", "code": "VRAM_OOM", "message": "\x1b[2Jfull"}], "VRAM_OOM: \\x1b[2Jfull"),
    ],
)
def test_a_broken_stream(refusal, events, words):
    assert words in refusal(lambda handler, _: handler.answer(events), path="/execute")


def test_an_id_that_no_tokenizer_can_hold(refusal, folder):
    healthy = speaking("full", Worker(folder))

    def respond(handler, body):
        handler.answer({"tokens": [1 << 40]}) if handler.path == "/tokenize" else healthy(handler, body)

    assert "is no id" in refusal(respond)


@pytest.mark.parametrize("drip", [b"", b": still here\n\n"])
def test_a_stalled_stream(refusal, drip):
    done = threading.Event()

    def respond(handler, _):
        handler.answer([STARTED])
        while not done.wait(0.02):
            handler.wfile.write(drip)

    try:
        assert "stalled" in refusal(respond, "--timeout", 0.2, path="/execute")
    finally:
        done.set()


def test_replies_and_requests_are_bounded(refusal, folder, monkeypatch):
    monkeypatch.setattr(connection, "_MOST_BYTES", 1 << 20)
    assert "more than 1 MiB" in refusal(lambda handler, _: handler.answer(b" " * (2 << 20)))
    monkeypatch.setattr(connection, "MOST_REQUESTS", 5)
    assert "5 requests, the most" in refusal(speaking("execute", Worker(folder)))


def test_no_other_host_is_contacted(refusal, monkeypatch):
    paths = []
    with serving(lambda handler, _: paths.append(handler.path)) as other:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, other)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert "redirects to another host" in refusal(lambda handler, _: handler.answer({}, 307, Location=other))
    assert not paths


def test_a_redirect_within_the_server_is_followed_but_not_for_ever(refusal):
    def respond(handler, _):
        handler.answer([STARTED]) if handler.path == "/moved" else handler.answer({}, 307, Location="/moved")

    assert "no end event" in refusal(respond, path="/execute")
    assert "HTTP 307" in refusal(lambda handler, _: handler.answer({}, 307, Location="/again"), path="/execute")


def test_the_key_is_sent_and_never_written(refusal, folder, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERDIFF_API_KEY", KEY)
    assert KEY not in refusal(lambda handler, _: handler.answer({"wrong": handler.headers["Authorization"]}, 401))
    escaped = KEY.replace("/", "\\/").replace("=", "\\u003D")
    assert "0123456789" not in refusal(lambda handler, _: handler.answer(f'{{"wrong": "{escaped}"}}'.encode(), 401))
    monkeypatch.setattr("sys.argv", ["own_script.py", KEY])
    healthy = speaking("execute", Worker(folder))

    def respond(handler, body):
        if handler.headers["Authorization"] != f"Bearer {KEY}":
            handler.answer({}, 401)
        elif "haiku" in body["prompt"]:
            handler.answer([STARTED, TOKEN | {"t": f"your key is {KEY}"}, END])
        else:
            healthy(handler, body)

    with serving(respond) as url:
        done = cli("probe", f"{url}/execute", "--model", folder, "--report", tmp_path / "report.json")
        with_password = cli("probe", url.replace("//", f"//me:{quote(KEY, safe='')}@"), "--model", folder)
    assert ("your key is ***" in done.out, with_password.status) == (True, 2)
    assert "0123456789" not in done.out + done.err + with_password.err + (tmp_path / "report.json").read_text()


def test_one_of_several_models_must_be_chosen(refusal):
    def respond(handler, _):
        handler.answer({"data": [{"id": "small"}, {"id": "large"}]})

    assert "Give --served-model one of: small, large" in refusal(respond)
    assert "does not serve 'medium'" in refusal(respond, "--served-model", "medium")


@pytest.mark.parametrize("api", ["full", "counts"])
def test_a_wrong_model(folder, gpt2_folder, api):
    with (
        serving(speaking(api, Worker(folder))) as url,
        pytest.raises(layerdiff.InputError, match="model, tiny, is not"),
    ):
        layerdiff.probe(url, gpt2_folder)
