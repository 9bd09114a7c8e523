"""Checks llama.cpp on healthy and on spoilt files, all made by its own converter and llama-quantize.

    python benchmarks/llama_cpp_matrix.py --sources LLAMA_CPP_SOURCES --tools PREFIX/bin --files FOLDER BUILD...

Files that FOLDER already holds are used again. Exits 1 on a false alarm, or on a fault that is not named.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import layerdiff
from layerdiff.models.files import open_files

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from engines import gguf_edits, tiny_models

SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
FLOATS = ("F32", "F16", "BF16")
NEED_IMPORTANCE = ("IQ2_XXS",)
HEALTHY = {
    "smollm2": (*FLOATS, "Q8_0", "Q4_0", "Q4_K_M", "IQ4_XS", *NEED_IMPORTANCE),
    "gpt2": ("F16", "Q4_K_M"),
    "qwen2": ("F16", "Q4_K_M"),
    "qwen3": ("F16", "Q4_K_M"),
}
SETTINGS = {
    "flash, f16": {"flash_attention": True},
    "plain, f16": {"flash_attention": False},
    "flash, q8_0": {"flash_attention": True, "cache_type_k": "q8_0", "cache_type_v": "q8_0"},
    "plain, q8_0": {"flash_attention": False, "cache_type_k": "q8_0"},  # quantised values need flash attention
}


class Files:
    def __init__(self, folder: Path, sources: Path, tools: Path) -> None:
        self.folder, self.sources, self.tools = folder, sources, tools
        folder.mkdir(parents=True, exist_ok=True)

    def original(self, name: str) -> Path:
        if name in ("smollm2", "gpt2"):
            return open_files(SMOLLM if name == "smollm2" else GPT2).path
        return self._resaved(name)

    def healthy(self, name: str, file_type: str) -> Path:
        path = self.folder / f"{name}-{file_type}.gguf"
        if not path.exists() and file_type in FLOATS:
            source = self._resaved(name) if name == "gpt2" else self.original(name)
            converter = self.sources / "convert_hf_to_gguf.py"
            run(sys.executable, converter, source, "--outtype", file_type.lower(), "--outfile", path)
        elif not path.exists():
            self._quantise(self.healthy(name, "F16"), path, file_type)
        return path

    def spoilt(self, mistake: str, file_type: str) -> Path:
        path = self.folder / f"smollm2-{mistake}-{file_type}.gguf"
        if not path.exists() and file_type == "F16":
            with gguf_edits.edited(self.healthy("smollm2", "F16"), path) as edit:
                gguf_edits.MISTAKES[mistake][0](edit)
        elif not path.exists():
            self._quantise(self.spoilt(mistake, "F16"), path, file_type)
        return path

    def _quantise(self, source: Path, target: Path, file_type: str) -> None:
        options = []
        if file_type in NEED_IMPORTANCE:
            options = ["--imatrix", source.with_suffix(".imatrix.gguf")]
            text = self.sources / "README.md"
            run(self.tools / "llama-imatrix", "-m", source, "-f", text, "-o", options[1], "--chunks", 2, "-t", 1)
        run(self.tools / "llama-quantize", *options, source, target, file_type, 1)

    def _resaved(self, name: str) -> Path:
        """A folder that the converter takes: it refuses GPT-2's old mask buffers, and any unknown tokenizer."""
        folder = self.folder / name
        if not folder.exists():
            import transformers

            source = self.original(name) if name == "gpt2" else tiny_models.build(name, folder)
            model = transformers.AutoModelForCausalLM.from_pretrained(source)
            if name == "gpt2":
                tokenizer = transformers.AutoTokenizer.from_pretrained(source)
            else:
                # llama.cpp's sources hold Qwen's vocabulary, for their own tests.
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    self.sources / "models", gguf_file="ggml-vocab-qwen2.gguf"
                )
                model.resize_token_embeddings(len(tokenizer) + 100, mean_resizing=False)  # padded, as Qwen's is
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        return folder


def run(*command: object) -> None:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")


def check_healthy(files: Files, builds: list[Path], models: list[str]) -> list[bool]:
    passed = []
    for name in models:
        for file_type in HEALTHY[name]:
            path = files.healthy(name, file_type)
            audited = layerdiff.audit(path, files.original(name))
            passed.append(audited.verdict == "agrees")
            print(f"{path.name}: audit {audited.verdict}. {audited.notes[0] if passed[-1] else audited}", flush=True)
            for build in builds:
                for label, options in SETTINGS.items():
                    report = layerdiff.check(model=path, engine="llama.cpp", llama_cpp=build, threads=1, **options)
                    passed.append(report.verdict == "agrees")
                    worst = max(report.nodes, key=lambda node: node.excess)
                    outcome = f"{report.verdict}, at most {worst.excess:.2f} of a limit ({worst.name})"
                    print(f"  {build}, {label}: {outcome}", flush=True)
    return passed


def check_spoilt(files: Files, builds: list[Path]) -> list[bool]:
    passed = []
    for mistake, (_, kind) in gguf_edits.MISTAKES.items():
        for file_type in ("F16", "Q4_K_M"):
            path = files.spoilt(mistake, file_type)
            for build in builds:
                report = layerdiff.check(model=path, engine="llama.cpp", llama_cpp=build, threads=1, original=SMOLLM)
                named = [
                    (finding.source, [(cause.kind, cause.status) for cause in finding.causes])
                    for finding in report.findings
                ]
                passed.append(named == [("file", [(kind, "reproduced")])])
                titles = "; ".join(finding.title for finding in report.findings)
                print(f"{path.name}, {build}: {'named' if passed[-1] else 'NOT NAMED'}: {titles}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("builds", nargs="+", type=Path, help="as for --llama-cpp")
    parser.add_argument("--sources", type=Path, required=True, help="holds convert_hf_to_gguf.py")
    parser.add_argument("--tools", type=Path, required=True, help="holds llama-quantize and llama-imatrix")
    parser.add_argument("--files", type=Path, required=True, help="where the GGUF files are kept (5 GB)")
    parser.add_argument("--only", nargs="+", choices=[*HEALTHY, "spoilt"], default=[*HEALTHY, "spoilt"])
    arguments = parser.parse_args()
    files = Files(arguments.files, arguments.sources, arguments.tools)
    healthy = check_healthy(files, arguments.builds, [name for name in arguments.only if name in HEALTHY])
    spoilt = check_spoilt(files, arguments.builds) if "spoilt" in arguments.only else []
    print(f"Healthy: {sum(healthy)} of {len(healthy)} agree. Spoilt: {sum(spoilt)} of {len(spoilt)} named.")
    return 0 if all(healthy + spoilt) else 1


if __name__ == "__main__":
    sys.exit(main())
