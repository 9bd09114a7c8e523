"""Probes of servers that share no code with layerdiff, with and without planted faults."""

import functools
import json

import pytest

import layerdiff
from engines import gguf_files
from engines.gguf_edits import edited
from engines.plain_engine import HEALTHY
from engines.plain_server import APIS, serving, speaking
from engines.plain_worker import Worker
from engines.planted import FAULTS
from engines.talking_model import talking
from engines.tiny_tokenizer import with_tokenizer

STAGES = ["tokens", "numbers", "state", "sampling", "haiku"]


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    return functools.cache(lambda bos=False: talking(tiny_model("llama3"), tmp_path_factory.mktemp("talking"), bos))


@pytest.fixture
def probe(folder):
    def run(api, *quirks, model=None, options=None, **settings):
        model = model or folder()
        with serving(speaking(api, Worker(model, quirks, **settings))) as url:
            return layerdiff.probe(url, model, seed=0, **options or {})

    return run


def causes(report):
    return [[(cause.id, cause.status) for cause in finding.causes] for finding in report.findings]


@pytest.mark.parametrize("api", APIS)
def test_a_healthy_server_agrees_on_every_api(probe, api):
    # Ollama's OpenAI API has no way to switch these off.
    defaults = {"top_k": 40, "repetition_penalty": 1.1} if api == "chats" else None
    report = probe(api, defaults=defaults, rounding=HEALTHY["bfloat16_fused"])
    assert (report.verdict, report.compared) == ("agrees", STAGES), report
    extensions = "" if api in ("chats", "bare") else "repetition_penalty, "
    assert any(note.startswith("These have their effect: temperature, ") for note in report.notes)
    assert any(note.endswith(f"seed, {extensions}stop.") for note in report.notes)
    assert any(note.startswith("The haiku lacks the word") for note in report.notes)
    assert api in ("bare", "execute") or report.calls[1:] == [1] * 15
    assert any("only its greedy text" in gap for gap in report.gaps) == (api in ("bare", "execute"))


@pytest.mark.parametrize("api", ["counts", "execute"])
def test_a_model_that_writes_broken_characters_does_not_alarm(probe, tiny_model, tmp_path, api):
    report = probe(api, model=with_tokenizer(tiny_model("llama3"), tmp_path))
    assert not report.findings, report


@pytest.mark.parametrize(
    ("api", "quirk", "fault"),
    [
        ("execute", "adds_bos", "tokens.bos_unwanted"),
        ("counts", "adds_space", "tokens.spaces"),
        ("counts", "splits_special", "tokens.special_split"),
        ("execute", "splits_special", "tokens.special_split"),
        ("counts", "no_pre_tokeniser", "tokens.boundaries"),
        ("chats", "other_template", "tokens.template"),
        ("execute", "undecoded", "tokens.undecoded"),
        ("full", "keeps_cache", "cache.earlier_request"),
        ("execute", "keeps_cache", "cache.earlier_request"),
        ("counts", "mixes_batch", "cache.concurrent_requests"),
        ("bare", "ignores_top_p", "sampling.top_p_ignored"),
        ("execute", "ignores_temperature", "sampling.temperature_ignored"),
        ("full", "always_greedy", "sampling.always_greedy"),
        ("full", "fixed_seed", "sampling.seed_ignored"),
        ("full", "one_token_more", "sampling.length_ignored"),
        ("bare", "one_token_more", "sampling.length_ignored"),
        ("execute", "pastes_word", "sampling.canned"),
    ],
)
def test_one_fault_is_one_finding(probe, api, quirk, fault):
    report = probe(api, quirk)
    assert causes(report) == [[(fault, "reproduced")]], report
    assert (report.exit_status, report.findings[0].source) == (1, "server")


@pytest.mark.parametrize(
    ("api", "quirk", "fault"),
    [("counts", "drops_bos", "tokens.bos_missing"), ("full", "adds_bos", "tokens.bos_doubled")],
)
def test_a_model_that_wants_bos_gets_one(probe, folder, api, quirk, fault):
    assert causes(probe(api, quirk, model=folder(bos=True))) == [[(fault, "reproduced")]]


def test_many_faults_are_all_named(probe):
    ignored = ("top_p", "min_p", "seed", "repetition_penalty")
    quirks = ["splits_special", "undecoded", *(f"ignores_{name}" for name in ignored)]
    report = probe("full", *quirks, "other_template")
    expected = ["tokens.undecoded", "tokens.special_split", "tokens.template"]
    assert [each[0][0] for each in causes(report)] == expected + [f"sampling.{name}_ignored" for name in ignored]
    assert "<|end|>[-\n-]<|start|>" in report.findings[2].causes[0].params["diff"]


def test_what_no_known_fault_explains_is_still_a_finding(probe):
    report = probe("full", "top_k_keeps_one_more", "stops_within_tokens", "garbage")
    assert [finding.title for finding in report.findings][:2] == [
        "top_k has another effect than it should",
        "Text goes on past a stop string",
    ]
    assert any("could not have written" in text for text in [*report.notes, report.findings[-1].title])


def test_min_p_on_logits_is_the_one_fault_of_a_sampler_in_another_order(probe):
    """After https://github.com/sgl-project/sglang-jax/pull/1563, whose order is also llama.cpp's."""
    report = probe("full", "min_p_on_logits", order=("top_k", "top_p", "min_p", "temperature"))
    assert [finding.title for finding in report.findings] == ["min_p has another effect than it should"]
    assert any("top_k, top_p, temperature, as in llama.cpp" in note for note in report.notes)


def test_a_garbage_haiku_fails_from_its_text_alone(probe):
    (finding,) = probe("execute", "garbage").findings
    assert (finding.title, finding.causes) == ("The model could not have written the haiku", [])


@pytest.mark.parametrize(
    ("order", "words"),
    [
        (("top_k", "top_p", "min_p", "temperature"), "top_k, top_p, min_p, temperature, as in llama.cpp."),
        (("top_p", "top_k", "temperature", "min_p"), "top_p, temperature, top_k, min_p."),
    ],
)
def test_any_order_of_filters_is_reported_and_is_no_fault(probe, order, words):
    report = probe("execute", order=order, options={"precision": "float32"})
    assert report.verdict == "agrees"
    assert f"The filters run in the order {words}" in report.notes


def test_a_fault_in_the_forward_pass_is_named_from_log_probabilities(probe, tmp_path):
    paths = [tmp_path / f"report.{suffix}" for suffix in ("json", "md", "html")]
    report = probe("counts", "ignores_top_k", faults=[FAULTS["rope_neighbours"]], options={"report": paths})
    assert causes(report) == [[("rope_pairing.adjacent", "reproduced")], [("sampling.top_k_ignored", "reproduced")]]
    assert json.loads(paths[0].read_text())["findings"][0]["nodes"] == ["top_logprobs"]
    assert all("rope_pairing.adjacent" in path.read_text() for path in paths)


def test_without_log_probabilities_it_is_found_in_the_text(probe):
    report = probe("execute", faults=[FAULTS["rope_neighbours"]])
    assert [finding.title for finding in report.findings] == ["The greedy text is not the model's"]
    assert "sampling" not in report.compared  # with no known probabilities, its filters cannot be judged


def test_length_reaches_a_fault_that_needs_a_long_input(probe):
    class Wrapping:
        def positions(self, role):
            return super().positions(role) % 256

    fault = type("Fault", (), {"change": Wrapping, "kind": "position"})
    (finding,) = probe("full", faults=[fault], options={"length": 270, "budget": 0}).findings
    assert "from position 256 on" in finding.shape


@pytest.mark.parametrize("api", ["counts", "execute"])
def test_a_quantised_server_is_inconclusive_against_the_original(probe, folder, tmp_path, api):
    report = probe(api, gguf=gguf_files.convert(folder(), tmp_path / "q4.gguf", "Q4_0"), options={"budget": 1})
    assert (report.exit_status, report.findings, "numbers" in report.compared) == (3, [], False)
    assert "Pass the file that the server loaded" in report.gaps[0]


def test_the_original_lends_its_tokenizer_to_a_file_with_an_unknown_one(folder, tmp_path):
    with edited(gguf_files.convert(folder(), tmp_path / "known.gguf"), tmp_path / "new.gguf") as edit:
        edit.value("tokenizer.ggml.pre")[:] = list(b"future")
    with serving(speaking("full", Worker(folder(), ["no_pre_tokeniser"]))) as url:
        report = layerdiff.probe(url, tmp_path / "new.gguf", original=folder(), seed=0)
    assert causes(report) == [[("tokens.boundaries", "reproduced")]], report


def test_a_fault_can_be_allowed_and_followed(folder, cli, tmp_path):
    def run(quirks, *options):
        with serving(speaking("bare", Worker(folder(), quirks))) as url:
            return cli("probe", f"{url}/v1", "--model", folder(), "--seed", 0, *options)

    done = run(["ignores_top_p"], "--allow", "sampling.top_p_ignored", "--report", tmp_path / "before.json")
    assert (done.status, done.out.split(" · ")[0]) == (0, "AGREES  1 allowed fault")
    assert "1 fixed" in run([], "--baseline", tmp_path / "before.json").out
