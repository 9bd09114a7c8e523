"""Plants a fault, checks the trace, and grades the report. Shared by the tests and the benchmarks."""

import functools
import tempfile
from pathlib import Path

import layerdiff
from engines import gguf_files
from engines.plain_engine import HEALTHY, Engine, thin, varied_calls

_SCRATCH = tempfile.TemporaryDirectory()


@functools.cache
def quantised(folder, type_name):
    return gguf_files.convert(folder, Path(tempfile.mkdtemp(dir=_SCRATCH.name)) / "model.gguf", type_name)


def model_file(fault, folder, rounding="float32"):
    """The folder, or a GGUF file of it, in which the fault exists; None if there is none."""
    if fault.kind != "dequantization":
        return folder if fault.applies(folder, HEALTHY[rounding]) else None
    files = (quantised(folder, name) for name in ("Q4_0", "Q8_0", "Q4_1", "Q5_0"))
    return next((file for file in files if fault.applies(folder, HEALTHY[rounding], gguf=file)), None)


def run_engine(folder, *faults, rounding="float32", model=None, calls=None, seed=0, **options):
    engine = Engine(
        folder, HEALTHY[rounding], faults=faults, gguf=None if model in (None, folder) else model, **options
    )
    return engine.run(calls or varied_calls(engine.model.vocabulary, seed=seed))


def check(dump, model, density="full", **options):
    return layerdiff.check(thin(dump, density), model, **options)


def reproduced(report):
    return [cause for finding in report.findings for cause in finding.causes if cause.status == "reproduced"]


def blamed(report):
    return {name for finding in report.findings for name in finding.nodes}


def kinds_of(fault):
    return {fault.kind, *fault.also, *(["bias"] * ("bias_zeroed" in fault.name))}


def grade(report, kinds):
    """`wrong`, `named`, `detected` or `missed`. A cause of another kind is right only if it is the same maths."""
    if report.verdict != "diverges":
        return "missed"
    causes = reproduced(report)
    if any(kinds.isdisjoint(each.partition(".")[0] for each in (cause.id, *cause.same_maths)) for cause in causes):
        return "wrong"
    return "named" if causes else "detected"
