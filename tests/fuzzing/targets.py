"""A good input for each parser, and the work that is done with it."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

import layerdiff
from dump_writers import WRITERS, shaped_checkpoints
from engines import gguf_files
from engines.plain_engine import Engine
from engines.planted import FAULTS
from engines.tensor_parallel import run_ranks
from engines.tiny_tokenizer import with_tokenizer

CALLS = [[5, 300, 41], [7]]
OTHER_TARGETS = (
    *("shaped", "trace_folder", "converted.npz", "converted.safetensors", "llama_cpp_folder", "recorded"),
    *(
        "packed",
        "padded",
        "unnamed",
        "ranks",
        "gguf",
        "config",
        "shards",
        "tokenizer",
        "report",
        "names_file",
        "names",
        "tokens",
    ),
)
"""Besides one for each of `WRITERS`."""
_ONE_CALL = ("transformers_debugger", "sglang_dumper", "polygraphy", "llama_debug", "eval_callback")
_WIDTH = 32


@dataclass(frozen=True)
class Target:
    files: list[Path]
    """One of them is damaged in each case."""
    uses: list[Callable[[], object]]
    """The first is cheap, and parses. One of the others follows where that accepts the input."""


def small_model(folder):
    """A Llama that is checked in milliseconds."""
    shapes = {"model.embed_tokens": (512, _WIDTH), "model.norm": (_WIDTH,)}
    for layer in ("model.layers.0", "model.layers.1"):
        shapes |= {f"{layer}.{name}_layernorm": (_WIDTH,) for name in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{name}_proj": (_WIDTH, _WIDTH) for name in "qkvo"}
        shapes |= {f"{layer}.mlp.{name}_proj": (_WIDTH, _WIDTH) for name in ("gate", "up", "down")}
    generator = np.random.default_rng(0)
    weights = {f"{name}.weight": generator.normal(len(shape) == 1, 0.2, shape) for name, shape in shapes.items()}
    folder.mkdir(parents=True)
    safetensors.numpy.save_file(
        {name: each.astype("f4") for name, each in weights.items()}, folder / "model.safetensors"
    )
    config = {"model_type": "llama", "vocab_size": 512, "hidden_size": _WIDTH, "intermediate_size": _WIDTH}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "hidden_act": "silu"}
    config |= {"max_position_embeddings": 64, "rms_norm_eps": 1e-5, "tie_word_embeddings": True, "bos_token_id": 1}
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def build_targets(root):
    model = with_tokenizer(small_model(root / "bare"), root / "model")
    dump = Engine(model).run(CALLS)
    return _traces(root, model, dump) | _models(root, model, dump) | _texts(root, model, dump)


def _files(path):
    return sorted(each for each in path.rglob("*") if each.is_file()) if path.is_dir() else [path]


def _traces(root, model, dump):
    loaded, whole = layerdiff.load_model(model), [[token for call in CALLS for token in call]]
    one_call = Engine(model).run(whole)

    def target(path, good, calls, files):
        def convert():
            shutil.rmtree(root / "converted", ignore_errors=True)
            for name in ("a.npz", "a.safetensors", "a.trace"):
                layerdiff.read_trace(layerdiff.convert(path, root / "converted" / name))

        def check():
            return layerdiff.check(path, loaded, tokens=calls, budget=0, report=[root / "out.json", root / "out.md"])

        return Target(files, [lambda: layerdiff.show(path), check, check, lambda: layerdiff.diff(path, good), convert])

    targets = {}
    for name, write in WRITERS.items():
        (root / name).mkdir()
        good, calls = (one_call, whole) if name in _ONE_CALL else (dump, CALLS)
        path = write(good, root / name)
        files = [path] * 40 if name == "orch_manifest" else []
        targets[name] = target(path, good, calls, files + _files(root / name))
    (root / "shaped").mkdir()
    sampled = Engine(model).run(whole, sample=True)
    targets["shaped"] = target(
        shaped_checkpoints(sampled, root / "shaped", True), sampled, whole, _files(root / "shaped")
    )
    for name, source in {
        "trace_folder": "orch_manifest/run.manifest.json",
        "converted.npz": "printed_statistics/run.log",
        "converted.safetensors": "checkpoint_lines/run.jsonl",
        "llama_cpp_folder": "eval_callback/run.txt",
    }.items():
        path = layerdiff.convert(root / source, root / name)
        targets[name] = target(path, dump, CALLS, _files(path)[-1:] * 4 + _files(path))
    with layerdiff.Recorder(root / "recorded", engine="mine", precision="float32") as recorder:
        recorder.begin_call(whole[0])
        for name in ("embed", "layers.0.q_rope", "layers.0.k_cache", "layers.0.probs", "layers.1.out", "logits"):
            recorder.record(name, sampled[name])
        recorder.record("token_probs", sampled["token_probs"][-1:], positions=[3])
        recorder.record("next_token", sampled["next_token"][-1:])
    targets["recorded"] = target(recorder.path, sampled, whole, [recorder.path / "index.jsonl"])
    unnamed = {f"t{index}": values for index, values in enumerate(dump.values()) if values.ndim > 1 and index < 12}
    for name, arrays in (_batches(model) | {"unnamed": unnamed | {"tokens": dump["tokens"]}}).items():
        np.savez(path := root / f"{name}.npz", **arrays)
        targets[name] = target(path, arrays, None, [path])
    for rank, arrays in enumerate(run_ranks(model, 2, CALLS)):
        kept = [name for name in arrays if not name.startswith("layers.1.")]
        layerdiff.convert({name: arrays[name] for name in kept}, root / f"ranks/rank{rank}")
    targets["ranks"] = target(root / "ranks", dump, CALLS, sorted(root.glob("ranks/*/index.jsonl")))
    return targets


def _batches(model):
    first, second = (Engine(model).run([ids]) for ids in ([5, 300, 41], [9, 8]))
    names = ("tokens", "layers.0.out", "logits")
    packed = {name: np.concatenate([first[name], second[name]]) for name in names}
    padded = {name: values[[[0, 1, 2], [3, 3, 4]]] for name, values in packed.items()}
    return {
        "packed": packed | {"sequence": np.array([0, 0, 0, 1, 1]), "positions": np.array([0, 1, 2, 0, 1])},
        "padded": padded | {"steps": np.array([0, 0, 0]), "attention_mask": np.array([[1, 1, 1], [0, 1, 1]])},
    }


def _models(root, model, dump):
    def target(path, files):
        uses = [
            lambda: layerdiff.load_model(path),
            lambda: layerdiff.check(dump, path, budget=0),
            lambda: layerdiff.check({"logits": dump["logits"][-1]}, path, prompt="a b", budget=0),
            lambda: layerdiff.audit(path, model, tokens=CALLS),
        ]
        return Target(files, uses)

    folder = Path(shutil.copytree(model, root / "folder"))
    shard = (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(safetensors.numpy.load_file(shard), shard.name)}))
    gguf = gguf_files.convert(model, root / "model.gguf", "Q8_0")
    return {
        "gguf": target(gguf, [gguf]),
        "config": target(folder, [folder / "config.json"]),
        "shards": target(folder, [shard, shard, index]),
        "tokenizer": target(folder, [folder / "tokenizer.json", folder / "tokenizer_config.json"]),
    }


def _texts(root, model, dump):
    report, names, tokens = root / "report.json", root / "names.toml", root / "tokens.txt"
    faulty = Engine(model, faults=[FAULTS["gelu_for_silu"]]).run(CALLS)
    earlier = layerdiff.check(faulty, model, report=report, note="first")
    sparse = {"blk0": dump["layers.0.out"], "head": dump["logits"]}
    names.write_text('"blk{N}" = "layers.{N}.out"\nhead = ["logits"]\n')
    pairs = root / "pairs.txt"
    pairs.write_text("blk{N}=layers.{N}.out,head=logits")
    tokens.write_text("5, 300, 41; 7")

    def argument(path):
        return path.read_bytes().replace(b"\0", b"").decode(errors="surrogateescape")

    def check(**options):
        return layerdiff.check(sparse, model, budget=0, **{"tokens": CALLS, "names": names} | options)

    return {
        "report": Target(
            [report],
            [
                lambda: layerdiff.history(report, earlier, report=root / "out.md").to_text(80),
                lambda: layerdiff.history(earlier, report).to_text(80),
                lambda: check(baseline=report, report=root / "out.md"),
            ],
        ),
        "names_file": Target([names], [check]),
        "names": Target([pairs], [lambda: check(names=argument(pairs))]),
        "tokens": Target([tokens], [lambda: check(tokens=argument(tokens))]),
    }
