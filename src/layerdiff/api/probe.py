"""Check a running server through its HTTP API."""

import os
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer

from layerdiff.analysis.allowing import allow as allow_faults
from layerdiff.analysis.detail import measure_detail
from layerdiff.analysis.probe.reference import usual_precision
from layerdiff.analysis.probe.stages import probe_server
from layerdiff.analysis.probe.subject import Subject
from layerdiff.analysis.provenance import fingerprint
from layerdiff.api.judging import Baseline, Judging
from layerdiff.errors import InputError
from layerdiff.inputs.default import DEFAULT_LENGTH, default_run
from layerdiff.models.files import open_files
from layerdiff.models.model import Model, ModelSource, load_model
from layerdiff.models.tokenizer import find_tokenizer
from layerdiff.progress import Progress, silent
from layerdiff.report.files import ReportPaths, needs_detail
from layerdiff.report.provenance import stamp
from layerdiff.report.result import Result
from layerdiff.servers.discovery import connect

_LONGEST = 8192
_LONGEST_WAIT = 86_400  # seconds
_OTHER_TOKENS = 192  # enough for any reply, and for the haiku with its prompt


def probe(
    url: str,
    model: ModelSource,
    *,
    served_model: str | None = None,
    length: int | None = None,
    precision: str | None = None,
    budget: float | None = None,
    timeout: float = 120.0,
    seed: int | None = None,
    original: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    faults: Iterable[str | os.PathLike[str]] = (),
    allow: str | Iterable[str] = (),
    baseline: Baseline = None,
    note: str | None = None,
    report: ReportPaths = None,
    detail: bool = False,
    progress: Progress = silent,
) -> Result:
    """Check the tokens, numbers, state and sampler of the server at `url`, which has loaded `model`.

    The arguments are the options of `layerdiff probe`. An API key is read from LAYERDIFF_API_KEY.
    Raises InputError on bad input, and where the server cannot be reached or understood.
    """
    judging = Judging(report, allow, baseline, faults, precision, budget)
    _check_numbers(length, timeout, seed)
    progress("Opening the model", 0)
    loaded = load_model(model, original=original, trust_remote_code=trust_remote_code)
    tokenizer, tokenizer_source = _tokenizer_of(loaded, original)
    provenance = stamp(fingerprint(loaded), note=note)
    progress("Finding the server's API", 0)
    with connect(url, timeout, served_model) as server:
        provenance.command = server.connection.masked(provenance.command)  # a script may take the key as an argument
        rounding = usual_precision(server, loaded, precision)
        subject = Subject(
            server,
            loaded.for_length(max(length or 0, DEFAULT_LENGTH) + _OTHER_TOKENS),
            tokenizer,
            tokenizer_source,
            rounding,
            np.random.default_rng(seed),
        )
        probed = probe_server(subject, length, budget, progress)
    found = probed.report
    if original is not None:
        from layerdiff.api.audit import with_conversion

        found = with_conversion(found, loaded, os.fspath(original), default_run(loaded), None, progress)
        found.compared = ["conversion", *found.compared]
    found = allow_faults(found, judging.allowed, probed.conclusive)
    if probed.examination and (detail or needs_detail(judging.paths)):
        found.detail = measure_detail(probed.examination, loaded, progress)
    return judging.deliver(found, provenance)


def _tokenizer_of(model: Model, original: str | os.PathLike[str] | None) -> tuple[Tokenizer, Model]:
    """A GGUF file only names its way to split text, and the name may be new."""
    for source in (model,) if original is None else (model, replace(model, files=open_files(original))):
        if tokenizer := find_tokenizer(source.files):
            return tokenizer, source
    raise InputError(
        f"A probe needs the model's tokenizer, and {model.name} has none that layerdiff can run. "
        "Pass as --original the model that it was made from, with its tokenizer.json."
    )


def _check_numbers(length: int | None, timeout: float, seed: int | None) -> None:
    if length is not None and not 0 < length <= _LONGEST:
        raise InputError(f"--length is {length}. Ask for 1 to {_LONGEST} tokens.")
    if not 0 < timeout <= _LONGEST_WAIT:
        raise InputError(f"--timeout is {timeout:g}. Give a number of seconds above 0, up to {_LONGEST_WAIT:,}.")
    if seed is not None and seed < 0:
        raise InputError(f"--seed is {seed}. Give 0 or more.")
