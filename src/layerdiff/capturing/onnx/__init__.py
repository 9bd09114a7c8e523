"""Captures an exported decoder from ONNX Runtime, which is imported only when a capture starts. See docs/onnx.md."""

from importlib.util import find_spec
from pathlib import Path

from layerdiff.capturing.options import EngineOptions
from layerdiff.errors import InputError
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.progress import Progress

OPTIONS = {"onnx", "device", "cache", "threads"}


def capture(model: Model, run: Run, output: Path, options: EngineOptions, progress: Progress) -> str:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("This engine needs ONNX and ONNX Runtime. Run: pip install 'layerdiff[onnx]'")
    progress("Loading ONNX Runtime", 0)
    from layerdiff.capturing.onnx.running import record_export

    return record_export(model, run, output, options, progress)
