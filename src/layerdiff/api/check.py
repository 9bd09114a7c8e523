"""Check what an engine computed against its model."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from layerdiff.analysis.allowing import allow as allow_faults
from layerdiff.analysis.allowing import is_conclusive
from layerdiff.analysis.binding import NoTokens
from layerdiff.analysis.check import Examination
from layerdiff.analysis.detail import measure_detail
from layerdiff.analysis.dumps import examine_dump, own_run
from layerdiff.analysis.provenance import engine_folder, fingerprint
from layerdiff.analysis.repro import check_repro_folder, save_repros
from layerdiff.analysis.workers import check_cluster
from layerdiff.api.check_input import also_compared, compare_inputs
from layerdiff.api.check_outcome import faults_of_capture, last_words, nothing_recorded, what_was_written
from layerdiff.api.judging import Baseline, Judging
from layerdiff.api.uncaptured import check_both_runs
from layerdiff.capturing.command import TRACE, Command, Outcome, run_command, work_folder
from layerdiff.capturing.engines import find_engine, flag_of
from layerdiff.capturing.options import EngineOptions
from layerdiff.card import DEVICES, replay_place
from layerdiff.errors import InputError
from layerdiff.finding import Report
from layerdiff.graph.run import Run
from layerdiff.inputs.given import Tokens, read_input
from layerdiff.models.architectures import find_architecture
from layerdiff.models.files import open_files
from layerdiff.models.model import Model, ModelSource, load_model
from layerdiff.progress import Progress, silent
from layerdiff.report.files import ReportPaths, check_report_paths, needs_detail, write_whole
from layerdiff.report.names_file import to_toml
from layerdiff.report.provenance import git_commit, stamp
from layerdiff.report.result import Result
from layerdiff.trace.reading import TraceSource, read_ranks, read_trace
from layerdiff.trace.renaming import Names, read_names, rename
from layerdiff.trace.trace import Trace


def check(
    trace: TraceSource | list[TraceSource] | None = None,
    model: ModelSource | None = None,
    *,
    engine: str | None = None,
    command: Command | None = None,
    tokens: Tokens = None,
    prompt: str | None = None,
    length: int | None = None,
    names: Names = None,
    save_names: str | os.PathLike[str] | None = None,
    precision: str | None = None,
    budget: float | None = None,
    cluster: str | None = None,
    original: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    faults: Iterable[str | os.PathLike[str]] = (),
    keep: str | os.PathLike[str] | None = None,
    allow: str | Iterable[str] = (),
    baseline: Baseline = None,
    note: str | None = None,
    repro: str | os.PathLike[str] | None = None,
    report: ReportPaths = None,
    detail: bool | Literal["failing"] = False,
    progress: Progress = silent,
    **engine_options: Any,
) -> Result:
    """Check one of: a `trace` (a path or named arrays), a capture from `engine`, or what `command` writes.

    A list of traces is the ranks of one tensor-parallel run.

    The arguments are the options of `layerdiff check`; `engine_options` are the fields of `EngineOptions`.
    `detail` measures what an HTML page shows of each node, for a page that is saved later.
    Raises InputError on bad input.
    """
    options = EngineOptions.from_keywords(engine_options)
    # --device also says where to replay, so it goes with any source.
    for_engine = replace(options, device=None) if options.device in DEVICES else options
    _check_usage(trace, engine, command, for_engine, {"--length": length, "--keep": keep})
    if model is None:
        raise InputError("No model was given. Pass --model with a Hugging Face id, a model folder or a GGUF file.")
    # Whatever can be refused is refused before the engine runs.
    judging = Judging(report, allow, baseline, faults, precision, budget)
    check_report_paths(report, inputs=trace if isinstance(trace, list) else [trace])
    names_paths = check_report_paths(save_names, (".toml",))
    repro_folder = None if repro is None else check_repro_folder(repro)
    runner = None if engine is None else find_engine(engine, for_engine)
    check_cluster(cluster)
    labels = read_names(names)
    progress("Opening the model", 0)
    try:
        loaded = load_model(model, original=original, trust_remote_code=trust_remote_code)
    except InputError:
        if original is None or isinstance(model, Model) or not find_architecture(open_files(model)):
            raise
        from layerdiff.api.audit import audit

        # A missing or misshapen weight is a fault of the file, and the audit can name it.
        result = audit(model, original, cluster=cluster, progress=progress)
        result.gaps.insert(0, "The engine: the weights of its file do not fit the file's config.")
        assert result.provenance
        return judging.deliver(result, replace(result.provenance, note=note))
    if original is not None:
        open_files(original)
    if cluster and loaded.traced:
        raise InputError(f"transformers is the reference for {loaded.name}, and runs only here. Leave out --cluster.")
    place = replay_place(loaded, options.device, runner, cluster)
    given = read_input(loaded, tokens, prompt, length)
    provenance = stamp(fingerprint(loaded), _engine_commit(engine, command, options), note)

    def judge(recorded: Trace, asked: Run | None, crash: str = "") -> Report:
        (recorded,) = rename([recorded], labels)
        try:
            with place as placed:
                return judge_against(placed, recorded, asked, crash)
        except NoTokens as refusal:
            return faults_of_capture(recorded, loaded, refusal)

    def judge_against(loaded: Model, recorded: Trace, asked: Run | None, crash: str) -> Report:
        if asked:
            recorded = replace(recorded, given_calls=asked.as_calls())
        own = own_run(recorded, loaded, asked)
        about_input = compare_inputs(loaded, own, given, asked)
        fitted = loaded.for_length(len(own or asked or ()))
        examinations: list[Examination] = []

        def replay(each: Trace) -> Report:
            examinations.append(
                examine_dump(
                    each,
                    fitted,
                    run=asked,
                    precision=precision,
                    budget=budget,
                    crash=crash,
                    cluster=cluster,
                    progress=progress,
                )
            )
            return examinations[-1].report

        found = replayed = check_both_runs(recorded, replay)
        examination, run = examinations[0], own or asked
        if run and (original is not None or loaded.files.is_gguf):
            from layerdiff.api.audit import with_conversion

            found = with_conversion(
                found, loaded, None if original is None else os.fspath(original), run, cluster, progress
            )
        found = replace(
            found,
            verdict="diverges" if about_input.findings else found.verdict,
            findings=about_input.findings + found.findings,
            notes=about_input.notes + (loaded.traced.notes if loaded.traced else []) + found.notes,
            gaps=about_input.gaps + recorded.gaps + found.gaps + (loaded.traced.gaps if loaded.traced else []),
            compared=also_compared(recorded, given, own, original is not None),
        )
        # The trace may be gone once this returns.
        if repro_folder:
            progress("Saving the reproductions", 1.0)
            found.notes.insert(0, save_repros(examination, found, repro_folder))
        found = allow_faults(found, judging.allowed, is_conclusive(replayed))
        if needs_detail(judging.paths) or detail is True or (detail == "failing" and found.verdict != "agrees"):
            found.detail = measure_detail(examination, fitted, progress)
        if commit := recorded.metadata.get("commit"):
            provenance.engine_commit = str(commit)
        return found

    if trace is not None:
        found = judge(read_ranks(trace) if isinstance(trace, list) else read_trace(trace), given.run)
    else:
        asked = given.run_or_default(loaded)
        with work_folder(keep) as folder:
            if runner:
                outcome = Outcome(folder / TRACE, runner.capture(loaded, asked, folder / TRACE, options, progress), [])
            else:
                outcome = run_command(command or (), asked, folder, progress)
            recorded = what_was_written(outcome)
            found = judge(recorded, asked, outcome.crash) if recorded else nothing_recorded(loaded, outcome.crash)
        if outcome.crash and outcome.last_lines:
            found.notes.insert(0, last_words(outcome))
    result = judging.deliver(found, provenance)
    for path in names_paths:
        write_whole(path, to_toml(result))
    return result


def _check_usage(
    trace: object, engine: object, command: object, options: EngineOptions, for_running: dict[str, object]
) -> None:
    sources = sum(each is not None for each in (trace, engine, command))
    if sources != 1:
        problem = "Nothing to check" if sources == 0 else "Too much to check"
        raise InputError(f"{problem}. Give exactly one of: a trace, --engine NAME, or a command after --.")
    if engine is None and options.given():
        raise InputError(f"{flag_of(options.given()[0])} is a setting for --engine. Leave it out.")
    for flag, value in for_running.items():
        if trace is not None and value is not None:
            raise InputError(f"{flag} is for running an engine, and this trace is already written. Leave it out.")


def _engine_commit(engine: str | None, command: Command | None, options: EngineOptions) -> str | None:
    if engine is None:
        return git_commit(engine_folder(command or ()))
    return git_commit(Path(options.llama_cpp).expanduser()) if options.llama_cpp else None
