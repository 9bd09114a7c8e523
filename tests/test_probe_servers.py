"""Probes of the real llama-server and of `layerdiff serve`, on tiny models."""

import functools
import os
import shutil
import sys

import pytest

import layerdiff
from engines import gguf_files
from engines.plain_server import running
from engines.talking_model import talking
from engines.tiny_tokenizer import with_tokenizer
from layerdiff.analysis.probe.subject import user_says
from layerdiff.numerics.sampling import Filters
from layerdiff.servers.discovery import connect
from layerdiff.servers.server import Request


@pytest.fixture(scope="module")
def file(tiny_model, tmp_path_factory):
    def convert(type_name="F16", make=talking, name="llama3"):
        folder = make(tiny_model(name), tmp_path_factory.mktemp("model"))
        return gguf_files.convert(folder, folder / "model.gguf", type_name)

    return functools.cache(convert)


@pytest.fixture(scope="module")
def llama_server():
    location = os.environ.get("LAYERDIFF_TEST_LLAMA_CPP")
    program = shutil.which("llama-server", path=location and os.path.join(location, "bin"))
    if not (program or location):
        pytest.skip("llama-server is not installed, and LAYERDIFF_TEST_LLAMA_CPP does not name a build")
    return lambda path, *options: running([program, "--model", path, "--threads", 1, "--ctx-size", 1024, *options])


@pytest.mark.parametrize(("type_name", "path"), [("F16", ""), ("Q4_0", ""), ("Q8_0", "/v1")])
def test_a_healthy_llama_server_agrees(llama_server, file, type_name, path):
    with llama_server(file(type_name)) as url:
        report = layerdiff.probe(url + path, file(type_name), seed=0)
    assert (report.verdict, len(report.compared)) == ("agrees", 5), report
    assert report.summary.endswith("the OpenAI-compatible API" if path else "llama.cpp's API")
    assert any(note.endswith("as in llama.cpp.") for note in report.notes)


def test_text_that_llama_server_cannot_send_is_no_failure(llama_server, file):
    with llama_server(file(make=with_tokenizer)) as url:
        assert layerdiff.probe(url, file(make=with_tokenizer), seed=0).verdict == "agrees"
        with connect(f"{url}/v1", 60) as server:  # where the failure comes inside a stream
            reply = server.complete(Request(user_says("Hello"), 200, Filters(temperature=2.0), seed=1))
    assert len(reply.tokens) < 100


def test_stacked_experts_count_once_in_the_size_of_a_model(llama_server, file):
    with llama_server(file("Q8_0", name="mixtral")) as url:
        report = layerdiff.probe(url, file("Q8_0", name="mixtral"), seed=0)
    assert report.verdict == "agrees", report


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        (["--rope-freq-base", 10000], "rope_frequency.base"),
        (["--no-jinja", "--chat-template", "llama3"], "tokens.template"),
        (["--override-kv", "tokenizer.ggml.add_bos_token=bool:true"], "tokens.bos_unwanted"),
        (["--override-kv", "tokenizer.ggml.pre=str:llama3"], "tokens.boundaries"),
        (["--samplers", "penalties;top_k;min_p;temperature"], "sampling.top_p_ignored"),
    ],
)
def test_a_misconfigured_llama_server_is_diagnosed(llama_server, file, options, fault):
    with llama_server(file(), *options) as url:
        report = layerdiff.probe(url, file(), seed=0)
    assert [[(each.id, each.status) for each in finding.causes] for finding in report.findings] == [
        [(fault, "reproduced")]
    ]


def test_llama_server_says_which_file_it_has(llama_server, file, gpt2_folder):
    with llama_server(file("Q4_0")) as url:
        report = layerdiff.probe(url, file("F16"), seed=0)
        with pytest.raises(layerdiff.InputError, match="128 for its width, not 768"):
            layerdiff.probe(url, gpt2_folder)
        with pytest.raises(layerdiff.InputError, match="at most 1024 tokens"):
            layerdiff.probe(url, file("Q4_0"), length=1000)
    assert (report.verdict, "numbers" in report.compared) == ("inconclusive", False)


def test_the_built_in_server_agrees_on_both_apis(file):
    with running([sys.executable, "-m", "layerdiff", "serve", "--model", file(), "--threads", 1]) as url:
        reports = [layerdiff.probe(url + path, file(), seed=0) for path in ("", "/execute")]
        with pytest.raises(layerdiff.InputError, match="for its parameters"):
            layerdiff.probe(url, file(name="mixtral"))
    assert [(each.verdict, len(each.compared)) for each in reports] == [("agrees", 5)] * 2, reports
    assert reports[0].calls[1:] == [1] * 15
    assert all(any("as in transformers" in note for note in each.notes) for each in reports)
