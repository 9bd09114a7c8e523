"""Capture from a real llama.cpp, and its dialect."""

import functools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import layerdiff
from engines import gguf_edits, gguf_files, other_architectures
from engines.tiny_tokenizer import with_tokenizer
from layerdiff.analysis.check import examine
from layerdiff.capturing.llama_cpp.builds import find_build
from layerdiff.dialects import translate
from layerdiff.errors import InputError

QUANTISED_CACHE = {"flash_attention": True, "cache_type_k": "q8_0", "cache_type_v": "q8_0"}
SETTINGS = {
    "flash": {"flash_attention": True},
    "plain": {"flash_attention": False},
    "q8_0 cache": QUANTISED_CACHE,
    "q4_0 keys": {"flash_attention": False, "cache_type_k": "q4_0"},
}


@pytest.fixture(scope="module", autouse=True)
def bridge_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("bridges")
        patch.setattr("layerdiff.capturing.llama_cpp.compiling.user_cache_path", lambda name: folder)
        yield


@pytest.fixture(scope="module")
def location():
    """Where llama.cpp is. One that was asked for must work."""
    if os.environ.get("LAYERDIFF_TEST_LLAMA_CPP"):
        return Path(os.environ["LAYERDIFF_TEST_LLAMA_CPP"])
    try:
        find_build(None)
    except InputError:
        pytest.skip("llama.cpp is not installed, and LAYERDIFF_TEST_LLAMA_CPP does not name a build")
    return None


@pytest.fixture(scope="module")
def gguf_file(tiny_model, tmp_path_factory):
    def convert(name, type_name="F16", split=1):
        path = tmp_path_factory.mktemp("gguf") / f"{name}.gguf"
        folder = with_tokenizer(tiny_model(name), tmp_path_factory.mktemp(name))
        return gguf_files.convert(folder, path, type_name, split)

    return functools.cache(convert)


@pytest.fixture(scope="module")
def engine(location):
    return {"engine": "llama.cpp", "llama_cpp": location, "threads": 1}


@pytest.fixture
def plant(location, tmp_path, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("faults are planted with LD_PRELOAD")

    def preload(name):
        includes = [f"-I{folder}" for folder in find_build(location).includes]
        source = Path(gguf_files.__file__).with_name("llama_cpp_shim.c")
        subprocess.run(["cc", "-shared", "-fPIC", *includes, source, "-o", tmp_path / "shim.so", "-ldl"], check=True)
        monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "shim.so"))
        monkeypatch.setenv("PLANTED", name)

    return preload


def captured(engine, path, folder, **options):
    layerdiff.capture(model=path, output=folder / "trace", **engine, **options)
    return layerdiff.read_trace(folder / "trace"), layerdiff.load_model(path)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(
    ("name", "type_name"), [("llama", "F32"), ("llama3", "BF16"), ("gpt2", "F16"), ("qwen2", "Q8_0"), ("qwen3", "Q4_0")]
)
def test_every_node_of_a_healthy_run_is_captured_and_agrees(engine, gguf_file, name, type_name, settings):
    path = gguf_file(name, type_name)
    report = layerdiff.check(model=path, **engine, **SETTINGS[settings])
    assert report.verdict == "agrees", report
    inside_flash = ("scores", "probs") if SETTINGS[settings]["flash_attention"] else ()
    expected = {node.name for node in layerdiff.load_model(path).graph if node.role not in inside_flash}
    assert {node.name for node in report.nodes if node.status == "agrees"} == expected
    assert "--original" in report.gaps[0]


@pytest.mark.parametrize(("type_name", "settings"), [("F32", "plain"), ("Q4_0", "q8_0 cache")])
@pytest.mark.parametrize("name", ["gemma2", "gemma3", "phi3_long", "yarn", "mixtral", "qwen3_moe"])
def test_more_architectures(engine, gguf_file, name, type_name, settings):
    test_every_node_of_a_healthy_run_is_captured_and_agrees(engine, gguf_file, name, type_name, settings)


def test_llama_cpp_with_another_number_of_experts(engine, gguf_file, tmp_path):
    with gguf_edits.edited(gguf_file("qwen3_moe"), tmp_path / "wrong.gguf") as edit:
        edit.value("{}.expert_used_count")[0] = 3
    trace, _ = captured(engine, tmp_path / "wrong.gguf", tmp_path)
    (finding,) = layerdiff.check(trace, gguf_file("qwen3_moe")).findings
    assert [(cause.id, cause.params) for cause in finding.causes] == [("routing.count", {"count": 3})]


def test_a_real_model_from_llama_quantize_agrees_with_its_original(engine, location, smollm_folder, tmp_path):
    quantise = shutil.which("llama-quantize", path=find_build(location).libraries[0].parent.parent / "bin")
    if not quantise:
        pytest.skip("this build of llama.cpp has no llama-quantize")
    source, path = gguf_files.convert(smollm_folder, tmp_path / "f16.gguf", "F16"), tmp_path / "q4.gguf"
    subprocess.run([quantise, source, path, "Q4_K_M", "1"], check=True, capture_output=True)
    report = layerdiff.check(model=path, original=smollm_folder, length=24, **engine, **QUANTISED_CACHE)
    assert report.verdict == "agrees", report
    assert "KL divergence" in report.notes[0]


def test_a_split_file_runs_in_small_batches(engine, gguf_file):
    last_shard = sorted(gguf_file("llama", split=2).parent.iterdir())[-1]
    report = layerdiff.check(model=last_shard, batch_size=16, **engine)
    assert report.verdict == "agrees", report
    assert (max(report.calls), sum(report.calls)) == (16, 64)


def test_a_wrong_file_is_blamed_and_the_engine_is_not(cli, location, gguf_file, tiny_model, tmp_path):
    with gguf_edits.edited(gguf_file("llama"), tmp_path / "wrong.gguf") as edit:
        gguf_edits.MISTAKES["unpermuted"][0](edit)
    build = ["--llama-cpp", location] if location else []
    models = ["--model", tmp_path / "wrong.gguf", "--original", tiny_model("llama")]
    outcome = cli("check", "--engine", "llama.cpp", *build, "--threads", 1, *models, "--report", tmp_path / "r.json")
    (finding,) = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert (outcome.status, finding["source"], finding["causes"][0]["kind"]) == (1, "file", "rope_pairing")


def test_a_file_that_cannot_be_loaded_is_audited(engine, gguf_file, tiny_model, tmp_path):
    with gguf_edits.edited(gguf_file("llama"), tmp_path / "wrong.gguf") as edit:
        edit.transpose("blk.1.ffn_down.weight")
    report = layerdiff.check(model=tmp_path / "wrong.gguf", original=tiny_model("llama"), note="again", **engine)
    (finding,) = report.findings
    assert (finding.source, finding.causes[0].id) == ("file", "weight_layout.transposed")
    assert report.provenance.note == "again"


def test_a_wrong_engine_is_blamed_and_the_file_is_not(engine, gguf_file, tiny_model, plant):
    plant("base")
    report = layerdiff.check(model=gguf_file("llama", "Q4_0"), original=tiny_model("llama"), **engine)
    assert {finding.source for finding in report.findings} == {"engine"}
    assert {node.split(".")[-1] for finding in report.findings for node in finding.nodes} == {"q_rope", "k_rope"}


def test_a_crash_leaves_a_partial_trace_and_says_where(engine, gguf_file, plant):
    plant("crash")
    report = layerdiff.check(model=gguf_file("llama"), **engine)
    assert report.verdict == "inconclusive"
    assert {node.status for node in report.nodes} == {"agrees"}
    assert "(Segmentation fault) in forward call 2" in str(report)


@pytest.mark.parametrize(("fault", "verdict"), [("hidden", "diverges"), ("harmless", "agrees")])
def test_other_logits_without_capture_are_judged(engine, gguf_file, plant, tmp_path, fault, verdict):
    plant(fault)
    trace, model = captured(engine, gguf_file("llama"), tmp_path, flash_attention=True)
    assert examine(trace, model).report.verdict == "agrees"
    assert "other logits" in translate(trace, model).notes[-1]
    report = layerdiff.check(trace, model)
    assert report.verdict == verdict, report
    assert all(finding.title.startswith("Only without capture") for finding in report.findings)


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "mixtral"])
def test_a_trace_that_stops_anywhere_blames_nothing(engine, gguf_file, tmp_path, name):
    trace, model = captured(engine, gguf_file(name), tmp_path, flash_attention=False, length=4)
    for stop in range(6, 36):
        assert not layerdiff.check(replace(trace, records=trace.records[:stop], calls=trace.calls[:1]), model).findings


def test_nodes_are_found_without_their_names(engine, gguf_file, tmp_path):
    trace, model = captured(engine, gguf_file("qwen3"), tmp_path, **QUANTISED_CACHE)

    def renamed(name):
        return name if "." in name or "cache" in name else f"CUDA0#x{name[::-1].replace('-', '')}x#0"

    records = [
        replace(
            record,
            name=renamed(record.name),
            attributes={**record.attributes, "sources": list(map(renamed, record.attributes["sources"]))},
        )
        for record in trace.records
        if record.attributes
    ]
    before, after = (translate(each, model).records for each in (trace, replace(trace, records=records)))
    assert [(name, record.shape) for name, record in after] == [(name, record.shape) for name, record in before]


def test_the_bridge_is_compiled_once(engine, gguf_file, monkeypatch):
    layerdiff.check(model=gguf_file("llama"), length=2, **engine)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert layerdiff.check(model=gguf_file("llama"), length=2, **engine).verdict == "agrees"


def test_settings_that_llama_cpp_refuses_are_bad_input(engine, gguf_file):
    with pytest.raises(InputError, match=r"refused .*flash"):
        layerdiff.check(model=gguf_file("llama"), flash_attention=False, cache_type_v="q8_0", **engine)


CURRENT = {"include/llama.h": "flash_attn_type", "include/ggml-backend.h": ""}
LIBRARIES = dict.fromkeys(("lib/libllama.so", "lib/libggml.so", "lib/libggml-base.so"), "")


@pytest.mark.parametrize(
    ("files", "compiler", "message"),
    [
        (LIBRARIES, "cc", "has no llama.h"),
        (CURRENT | {"include/llama.h": ""}, "cc", "too old"),
        (CURRENT, "cc", "BUILD_SHARED_LIBS"),
        (CURRENT | LIBRARIES, "no-such-compiler", "needs a C compiler"),
        (CURRENT | LIBRARIES, "false", "does not compile"),
    ],
)
def test_an_unusable_build_says_what_to_install(cli, gguf_file, tmp_path, monkeypatch, files, compiler, message):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("CC", compiler)
    outcome = cli("check", "--engine", "llama.cpp", "--llama-cpp", tmp_path, "--model", gguf_file("llama"))
    assert outcome.status == 2
    assert message in outcome.err


def test_a_build_is_found_from_its_sources_its_build_folder_and_the_path(tmp_path, monkeypatch):
    names = ["include/llama.h", "ggml/include/ggml-backend.h", "build/bin/llama-cli"]
    for name in names + [name.replace("lib/", "build/bin/") for name in LIBRARIES]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("flash_attn_type")
    (tmp_path / "build/CMakeCache.txt").write_text(f"llama.cpp_SOURCE_DIR:STATIC={tmp_path}\n")
    (tmp_path / "build/bin/llama-cli").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "build/bin"))
    (build,) = {find_build(each) for each in (tmp_path, tmp_path / "build", tmp_path / "build/bin", None)}
    assert build.includes == (tmp_path / "include", tmp_path / "ggml/include")
    assert build.libraries[0] == tmp_path / "build/bin/libllama.so"


@pytest.mark.parametrize(
    ("gguf", "options", "message"),
    [
        (False, {}, "runs GGUF files"),
        (True, {"cache_type_k": "q9"}, "Unknown cache type"),
        (True, {"batch_size": 0}, "--batch-size is 0"),
        (True, {"threads": 10**6}, "1 to 256"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(gguf_file, tiny_model, gguf, options, message):
    with pytest.raises(InputError, match=message):
        layerdiff.check(model=gguf_file("llama") if gguf else tiny_model("llama"), engine="llama.cpp", **options)


@pytest.mark.parametrize(("name", "type_name"), [("granite", "Q4_0"), ("granite", "F16"), ("mamba", "Q8_0")])
def test_an_architecture_without_a_graph_agrees(name, type_name, engine, other_model, tmp_path):
    path = other_architectures.convert(other_model(name), tmp_path / "model.gguf", type_name)
    report = layerdiff.check(model=path, original=other_model(name), **engine)
    assert report.verdict == "agrees", report
    inside = {"granite": {"q_rope", "k_cache", "attn", "ffn_act"}, "mamba": {"mixer_x_in", "mixer_out_in"}}[name]
    assert {f"layers.2.{role}" for role in inside} < {node.name for node in report.nodes}


def test_a_setting_that_the_converter_lost_shows_without_a_graph(engine, other_model, tmp_path):
    path = other_architectures.convert(other_model("granite"), tmp_path / "model.gguf", "Q8_0")
    original = other_model("granite", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    (finding,) = layerdiff.check(model=path, original=original, **engine).findings
    assert (finding.causes[0].id, finding.causes[0].params["base"]) == ("rope_frequency.base", pytest.approx(1e4))


@pytest.mark.parametrize("short_length", [36, 1024])
def test_the_values_tell_which_rope_factors_a_log_used(engine, gguf_file, tmp_path, short_length):
    with gguf_edits.edited(gguf_file("phi3_long"), tmp_path / "model.gguf") as edit:
        edit.value("{}.rope.scaling.original_context_length")[0] = short_length
    trace, model = captured(engine, tmp_path / "model.gguf", tmp_path, tokens=list(range(3, 15)))

    def as_printed(record):
        attributes = {**record.attributes, "sources": record.attributes["sources"][:2]}
        return replace(record, attributes=attributes, positions=tuple(range(len(trace.calls[0]))))

    printed = replace(trace, records=[as_printed(each) for each in trace.records[:8]])
    for each in (trace, printed):
        assert bool(translate(each, model).changes) == (short_length < 256)  # the size of the context
