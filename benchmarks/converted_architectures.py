"""Audits and checks tiny Gemma, Phi-3, YaRN and MoE models that llama.cpp's own converter and llama-quantize made.

    python benchmarks/converted_architectures.py --sources LLAMA_CPP_SOURCES --tools PREFIX/bin BUILD...

Exits 1 on a false alarm.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from llama_cpp_matrix import SETTINGS, run

import layerdiff

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from engines import tiny_models
from engines.tiny_tokenizer import with_tokenizer

# The converter runs as it is, except that it is told the kind of a tokenizer that it has never seen.
CONVERT = """
import json, sys
from pathlib import Path
sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
import conversion, gguf

def set_vocab(model):
    if model.model_arch == gguf.MODEL_ARCH.GEMMA3:  # whose table it trims
        tokenizer = json.loads((model.dir_model / "tokenizer.json").read_text())
        model.hparams["vocab_size"] = len(tokenizer["model"]["vocab"]) + len(tokenizer["added_tokens"])
    model.get_vocab_base_pre = lambda tokenizer: "smollm"
    model._set_vocab_gpt2()

for folder, target, file_type, options in json.loads(sys.argv[2]):
    kind = conversion.get_model_class(json.loads(Path(folder, "config.json").read_text())["architectures"][0])
    kind.set_vocab = set_vocab
    kind(Path(folder), gguf.LlamaFileType[file_type], Path(target), model_name="tiny", **options).write()
"""


def made_files(scratch: Path, sources: Path, tools: Path) -> Iterator[tuple[Path, Path, bool]]:
    """Each original, a file made from it, and whether every build can run that."""
    jobs = []
    for name in tiny_models.MORE_NAMES:
        folder = str(with_tokenizer(tiny_models.build(name, scratch / "plain" / name), scratch / name))
        jobs += [(folder, f"{folder}-{kind}.gguf", kind, {}) for kind in ("ALL_F32", "MOSTLY_BF16")]
        jobs += [(folder, f"{folder}-fused.gguf", "ALL_F32", {"fuse_qkv": True})] * (name in ("mixtral", "qwen3_moe"))
    run(sys.executable, "-c", CONVERT, sources, json.dumps(jobs))
    for folder, target, kind, options in jobs:
        yield Path(folder), Path(target), not options
        if kind == "MOSTLY_BF16":
            run(tools / "llama-quantize", target, quantised := f"{folder}-Q4_0.gguf", "Q4_0", 1)
            yield Path(folder), Path(quantised), True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("builds", nargs="+", type=Path, help="as for --llama-cpp")
    parser.add_argument("--sources", type=Path, required=True, help="holds convert_hf_to_gguf.py")
    parser.add_argument("--tools", type=Path, required=True, help="holds llama-quantize")
    arguments = parser.parse_args()
    audits, checks = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for folder, path, runs in made_files(Path(scratch), arguments.sources, arguments.tools):
            reports = {"audit": layerdiff.audit(path, folder)}
            for build, label in product(arguments.builds * runs, ("plain, f16", "flash, q8_0")):
                options = {"engine": "llama.cpp", "llama_cpp": build, "threads": 1, **SETTINGS[label]}
                reports[f"{build}, {label}"] = layerdiff.check(model=path, **options)
            for label, report in reports.items():
                (audits if label == "audit" else checks).append(report.verdict == "agrees")
                print(f"{path.name}, {label}: {report.verdict}", *(each.title for each in report.findings), flush=True)
    print(f"{sum(audits)} of {len(audits)} audits and {sum(checks)} of {len(checks)} checks agree.")
    return 0 if all(audits + checks) else 1


if __name__ == "__main__":
    sys.exit(main())
