"""What strangers attach to bug reports gets a result or a refusal, under a cap on time and memory."""

import io
import json
import os
import shutil
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import layerdiff
from dump_writers import WRITERS
from engines.tiny_tokenizer import with_tokenizer
from fuzzing.targets import CALLS, OTHER_TARGETS, build_targets, small_model
from fuzzing.trials import capped, run_trial
from layerdiff import limits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the caps")

FIRST_LINE = {"format": "layerdiff-trace", "version": 1}
EMBED = {"name": "embed", "type": "float32", "shape": [2, 32], "offset": 0}


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    return build_targets(tmp_path_factory.mktemp("targets"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("small") / "model")


@pytest.mark.parametrize("name", [*WRITERS, *OTHER_TARGETS])
def test_random_damage(name, targets):
    for use in targets[name].uses:
        use()  # or every case could be refused for the same dull reason
    for seed in range(30):
        trial = run_trial(targets[name], f"{name} {seed}")
        assert trial.outcome != "failed", f"seed {seed}: {trial.detail}"


def written(path, data):
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def sparse(path, start, size):
    os.truncate(written(path, start), size)
    return path


def folder_of(folder, *entries):
    written(folder / "index.jsonl", "".join(json.dumps(each) + "\n" for each in (FIRST_LINE, *entries)))
    written(folder / "data.bin", bytes(256))
    return folder


def npy(shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "<f4", "fortran_order": True, "shape": shape})
    return file.getvalue()


def zipped(path, members, method=zipfile.ZIP_DEFLATED, declared=None):
    """`declared` stands in for gigabytes of zeros, which would take seconds to pack."""
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
            archive.getinfo(name).file_size = declared or len(data)
    return path


def safetensors_of(path, header):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    return written(path, struct.pack("<Q", len(text)) + text + bytes(4096))


def manifest(folder, *files):
    entries = [{"name": "embedding_output", "token_idx": n, "count": 8, "file": each} for n, each in enumerate(files)]
    (folder / "inner").mkdir()
    written(folder / "secret", bytes(32)), written(folder / "inner/good", bytes(32))
    (folder / "inner/link").symlink_to(folder / "secret")
    return written(folder / "inner/a.manifest.json", json.dumps({"checkpoints": entries}))


def linked_data(folder):
    (folder / "inner").mkdir()
    (folder_of(folder / "inner", EMBED) / "data.bin").rename(folder / "secret")
    (folder / "inner/data.bin").symlink_to(folder / "secret")
    return folder / "inner"


def endless_ranks(folder):
    for depth in range(30):
        (folder / str(depth)).mkdir()
        for rank in ("rank0", "rank1"):
            (folder / str(depth) / rank).symlink_to(folder / str(depth + 1))
    (folder / "30").mkdir()
    return folder_of(folder / "30", EMBED).with_name("0")


def pickled(path, content):
    torch.save(content, path)
    return path


def pipe(path):
    os.mkfifo(path)
    return path


def gguf_of(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


KEY = struct.pack("<Q", 1) + b"k"
BLOCK = {"dtype": "F32", "shape": [1024], "data_offsets": [0, 4096]}
TRACES = {
    "zip bomb": (lambda at: zipped(at / "a.npz", {"embed.npy": npy((1 << 28,))}, declared=1 << 31), "packed over"),
    "many small bombs": (
        lambda at: zipped(at / "a.npz", {f"{n}.npy": npy((1 << 24,)) for n in range(40)}, declared=1 << 27),
        "once unpacked",
    ),
    "bzip2": (lambda at: zipped(at / "a.npz", {"embed.npy": npy((0,))}, zipfile.ZIP_BZIP2), "not deflate"),
    "bomb in a .pt": (lambda at: zipped(at / "a.pt", {"a/data.pkl": b"."}, declared=1 << 31), "packed over"),
    "repeating view": (lambda at: pickled(at / "a.pt", torch.zeros(1).expand(1 << 20, 1 << 20)), "packed over"),
    "absurd array": (lambda at: zipped(at / "a.npz", {"embed.npy": npy((1 << 20, 1 << 20))}), "does not fit in its"),
    "absurd empty array": (lambda at: written(at / "a.npy", npy((0, 1 << 60))), "has the shape"),
    "many axes": (lambda at: written(at / "a.npy", npy((1,) * 30) + bytes(4)), "axes"),
    "absurd header": (lambda at: sparse(at / "a.safetensors", struct.pack("<Q", 1 << 31), 1 << 32), "of metadata"),
    "deep header": (lambda at: safetensors_of(at / "a.safetensors", "[" * 100_000), "nested too deeply"),
    "shared bytes": (lambda at: safetensors_of(at / "a.safetensors", {"a": BLOCK, "b": BLOCK}), "overlap"),
    "shared data": (lambda at: folder_of(at, EMBED, EMBED), "overlap"),
    "offset": (lambda at: folder_of(at, EMBED, EMBED | {"offset": 1 << 40}), "ends at byte"),
    "deep metadata": (lambda at: folder_of(at, {"metadata": {"a": json.loads("[" * 99 + "]" * 99)}}), "nesting"),
    "two runs": (lambda at: folder_of(at, *[{"call": 0, "tokens": [1]}] * 2), "comes twice"),
    "fraction for an id": (lambda at: folder_of(at, {"call": 0, "tokens": [1.5]}), "whole numbers"),
    "endless input": (lambda at: folder_of(at, {"call": 0, "tokens": [1] * 300_000}), "300,000 tokens"),
    "linked data": (linked_data, "leaves its folder"),
    "endless ranks": (endless_ranks, "ranks inside ranks"),
    "path upward": (lambda at: manifest(at, "good", "../secret"), "outside its folder"),
    "absolute path": (lambda at: manifest(at, "good", str(at / "secret")), "outside its folder"),
    "linked file": (lambda at: manifest(at, "good", "link"), "leaves its folder"),
    "huge log": (lambda at: sparse(at / "a.log", "embed: 0.1 0.2 0.3\n", 1 << 34), "bytes of text"),
    "empty lines": (lambda at: written(at / "a.log", "\n" * 6_000_000), "6,000,000 lines"),
    "pipe": (lambda at: pipe(at / "a.npz"), "not a plain file"),
    "pointer": (lambda at: written(at / "a.npz", "version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "model": (lambda at: written(at / "a.gguf", gguf_of(0, 0)), "is a model"),
}
GGUF_FILES = {
    "many tensors": (gguf_of(1 << 40, 0), "keys or tensors"),
    "long array": (gguf_of(0, 1, KEY + struct.pack("<IIQ", 9, 0, 1 << 31)), "values of metadata"),
    "long string": (gguf_of(0, 1, KEY + struct.pack("<IQ", 8, 1 << 31)), "string of its header"),
    "deep array": (gguf_of(0, 1, KEY + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000), "nesting"),
    "offset": (gguf_of(1, 0, KEY + struct.pack("<IQIQ", 1, 8, 0, 1 << 60)), "ends at byte"),
    "future type": (gguf_of(1, 0, KEY + struct.pack("<IQIQ", 1, 8, 999, 0)), "unknown type 999"),
}


def assert_refused(cli, arguments, *words):
    with capped(seconds=3, memory=1 << 28):
        outcome = cli(*arguments)
    assert outcome.status == 2 and outcome.err.count("\n") == 1, outcome
    assert all(each in outcome.err for each in words), outcome.err


@pytest.mark.parametrize("name", TRACES)
def test_a_hostile_trace(name, cli, model, tmp_path):
    make, cause = TRACES[name]
    assert_refused(cli, ("check", make(tmp_path), "--model", model), str(tmp_path), cause)


@pytest.mark.parametrize("name", GGUF_FILES)
def test_a_hostile_gguf_file(name, cli, model, tmp_path):
    start, cause = GGUF_FILES[name]
    assert_refused(cli, ("audit", sparse(tmp_path / "a.gguf", start, 1 << 32), "--original", model), "a.gguf", cause)


@pytest.mark.parametrize("key", ["num_hidden_layers", "num_labels", "hidden_size", "head_dim", "vocab_size"])
def test_a_config_of_absurd_sizes(key, cli, model, tmp_path):
    folder = Path(shutil.copytree(model, tmp_path / "model"))
    written(folder / "config.json", json.dumps(json.loads((model / "config.json").read_text()) | {key: 1 << 40}))
    assert_refused(cli, ("check", folder_of(tmp_path, EMBED), "--model", folder, "--tokens", "1,2"), "config.json")


def test_shards_stay_in_their_folder(cli, model, tmp_path):
    shutil.copy(model / "config.json", tmp_path)
    written(tmp_path / "model.safetensors.index.json", json.dumps({"weight_map": {"a": f"{model}/model.safetensors"}}))
    assert_refused(cli, ("audit", tmp_path, "--original", model), "index.json", "outside its folder")


def test_no_other_file_is_read_in_place_of_the_one_given(cli, model, tmp_path):
    folder = Path(shutil.copytree(model, tmp_path / "model"))
    tuned = shutil.copy(folder / "model.safetensors", folder / "tuned.safetensors")
    assert layerdiff.load_model(folder / "model.safetensors").files.path == folder
    assert_refused(cli, ("audit", tuned, "--original", model), "tuned.safetensors", "not among")
    (folder / "model.safetensors").rename(folder / "base.safetensors")
    assert_refused(cli, ("audit", folder, "--original", model), "both hold")
    np.savez(tmp_path / "run.npz", embed=np.ones(4))
    written(tmp_path / "run.bin", bytes(8)), written(tmp_path / "run-tokens.bin", bytes(4))
    assert layerdiff.read_trace(tmp_path / "run.npz").records[0].name == "embed"


@pytest.mark.parametrize("name", ["trace", "trace.npz"])
def test_the_folder_of_keep_stands_for_its_trace_and_not_its_log(name, tmp_path):
    written(tmp_path / "engine.log", "logits: 0.1 0.2 0.3\n")
    layerdiff.convert({"embed": np.ones(4)}, tmp_path / name)
    assert layerdiff.read_trace(tmp_path).records[0].name == "embed"


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAA"}},
        {"normalizer": {"type": "Replace", "pattern": {"Regex": r"(.*.*)*(.+)+\1\2\d{9}"}, "content": ""}},
        {"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "absent"}},
    ],
    ids=["panic in loading", "endless pattern", "error in use"],
)
def test_a_tokenizer_that_fails_is_not_taken_for_a_divergence(change, cli, model, tmp_path):
    path = with_tokenizer(model, tmp_path) / "tokenizer.json"
    written(path, json.dumps(json.loads(path.read_bytes()) | change))
    outcome = cli("check", "--model", tmp_path, "--prompt", "some words", "--", "true")
    assert outcome.status == 2 and "tokenizer.json is cut short or damaged" in outcome.err


def test_odd_paths(cli, model):
    assert_refused(cli, ("check", model, "--model", model), "is a model")
    assert_refused(cli, ("audit", "", "--original", model), "path is empty")
    assert_refused(cli, ("audit", "~draft.gguf", "--original", model), "~draft.gguf does not exist")


def test_an_absurd_length(cli, model):
    assert_refused(cli, ("check", "--model", model, "--length", 10**12, "--", "true"), "--length", "the limit")


@pytest.mark.parametrize(
    "line",
    [
        '{"chk":"C1","tok":1,"values":[' + "-0.125000," * 5000,
        "ggml_debug: a = (f32) ADD(b{1, 1}}) = {1, 1}\n[ 0.5000 ],\n[" + "0.5000, " * 5000 + "oops ],",
        "ggml_debug: a = (f32) ADD(" * 5000,
        "[" + " " * 200_000,
        "a=" + " " * 200_000,
        "a: " * 100_000 + "0.1 0.2 0.3",
        "token ids: " + "1" * 200_000 + "x",
    ],
    ids=range(7),
)
def test_no_line_of_a_log_takes_long(line, tmp_path):
    log = written(tmp_path / "a.log", f"{line}\nembed: 0.1 0.2 0.3\n")
    with capped(seconds=3):
        assert layerdiff.read_trace(log).records[-1].name in ("embed", "a")


def test_a_pickle_that_holds_one_list_a_billion_times(tmp_path):
    content = [torch.ones(3)]
    for _ in range(9):
        content = [content] * 10
    with capped(seconds=3):
        assert len(layerdiff.read_trace(pickled(tmp_path / "a.pt", content)).records) == 1


def test_constant_tensors_of_real_sizes_are_no_bomb(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", logits=np.full((64, 49_152), np.nan, np.float32))
    assert layerdiff.show(tmp_path / "a.npz").tensors[0].nan == 64 * 49_152


@pytest.mark.parametrize("engine", ["by_value", "translation", "__init__", "os.path"])
def test_the_name_of_an_engine_selects_nothing_but_a_dialect(engine, model, tmp_path):
    folder_of(tmp_path, {"metadata": {"engine": engine}}, EMBED)
    assert layerdiff.check(tmp_path, model, tokens=CALLS[0][:2], budget=0).nodes[0].name == "embed"


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_convert_keeps_any_name_but_lets_none_steer_the_archive(suffix, tmp_path):
    names = ["../../up", "/root", "_root", "a\0b", "\ud800", "layerdiff", "__metadata__", "x" * 70_000]
    path = layerdiff.convert({name: np.full(2, index) for index, name in enumerate(names)}, tmp_path / f"a{suffix}")
    assert [(each.name, each.load()[0]) for each in layerdiff.read_trace(path).records] == list(
        zip(names, range(8), strict=True)
    )
    assert suffix != ".npz" or not [name for name in np.load(path) if name.startswith(("/", ".."))]


def test_every_limit_is_documented():
    page = (Path(__file__).parents[1] / "docs/limits.md").read_text(encoding="utf-8")
    assert not [
        each for each in vars(limits).values() if isinstance(each, limits.Limit) and f"{each.most:,}" not in page
    ]
