"""Compare a converted model with its source."""

import os
from dataclasses import replace

from layerdiff.analysis.audit.conversion import audit_conversion
from layerdiff.analysis.audit.loading import load_converted
from layerdiff.analysis.audit.traced_conversion import audit_copies
from layerdiff.analysis.provenance import fingerprint
from layerdiff.analysis.workers import check_cluster
from layerdiff.finding import Report
from layerdiff.graph.run import Run
from layerdiff.inputs.given import Tokens, read_input
from layerdiff.models.model import Model, load_model
from layerdiff.progress import Progress, silent
from layerdiff.report.files import ReportPaths, check_report_paths
from layerdiff.report.provenance import stamp
from layerdiff.report.result import Result


def audit(
    converted: str | os.PathLike[str],
    original: str | os.PathLike[str],
    *,
    tokens: Tokens = None,
    prompt: str | None = None,
    cluster: str | None = None,
    trust_remote_code: bool = False,
    report: ReportPaths = None,
    progress: Progress = silent,
) -> Result:
    """Compare the config, weights and tokenizer of two models, each a Hugging Face id, a folder or a GGUF file.

    `tokens` or `prompt` is the input on which the cost of the conversion is measured. Raises InputError on bad input.
    """
    paths = check_report_paths(report)
    check_cluster(cluster)
    progress("Opening the models", 0)
    model, runnable = load_converted(converted, original, trust_remote_code)
    if model.traced and model.files.is_gguf:
        found = audit_copies(model)
    else:
        source = load_model(original, trust_remote_code=trust_remote_code)
        run = read_input(source, tokens, prompt, None).run_or_default(source)
        found = audit_conversion(model, source, run, runnable, cluster, progress)
    result = Result.of(replace(found, compared=["conversion"], provenance=stamp(fingerprint(model))))
    result.save(paths)
    return result


def with_conversion(
    report: Report, model: Model, original: str | None, run: Run, cluster: str | None, progress: Progress
) -> Report:
    """The report of a check, which holds the engine to its file, with the file held to its `original`."""
    if original is None:
        gap = "The conversion: the engine was compared with its own file. Pass --original to compare that file too."
        return replace(report, gaps=[gap, *report.gaps])
    if model.traced and model.files.is_gguf:
        found = audit_copies(model)
    else:
        source = load_model(
            original, trust_remote_code=bool(model.traced and model.traced.checkpoint.trust_remote_code)
        )
        found = audit_conversion(model, source, run, True, cluster, progress)
    return replace(
        report,
        verdict=max(report.verdict, found.verdict, key=("agrees", "inconclusive", "diverges").index),
        summary=f"{report.summary} · {found.summary}",
        findings=found.findings + report.findings,
        notes=found.notes + report.notes,
        gaps=found.gaps + report.gaps,
    )
