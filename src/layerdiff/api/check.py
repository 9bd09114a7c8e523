"""Check what an engine computed against its model."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from layerdiff.analysis.allowing import allow as allow_faults
from layerdiff.analysis.allowing import is_conclusive, read_allowed
from layerdiff.analysis.check import Examination
from layerdiff.analysis.detail import measure_detail
from layerdiff.analysis.dumps import examine_dump, own_run
from layerdiff.analysis.provenance import engine_folder, fingerprint
from layerdiff.analysis.record.baseline import with_baseline
from layerdiff.analysis.repro import check_repro_folder, save_repros
from layerdiff.analysis.workers import check_cluster
from layerdiff.api.uncaptured import check_both_runs
from layerdiff.api.user_faults import load_fault_files
from layerdiff.capturing.command import TRACE, Command, Outcome, run_command, work_folder
from layerdiff.capturing.engines import find_engine, flag_of
from layerdiff.capturing.options import EngineOptions
from layerdiff.card import DEVICES, replay_place
from layerdiff.errors import InputError
from layerdiff.finding import Report
from layerdiff.graph.run import Run
from layerdiff.inputs.comparison import compare_tokens
from layerdiff.inputs.given import GivenInput, Tokens, read_input
from layerdiff.models.architectures import find_architecture
from layerdiff.models.files import open_files
from layerdiff.models.model import Model, ModelSource, load_model
from layerdiff.numerics.formats import format_named
from layerdiff.progress import Progress, silent
from layerdiff.report.files import ReportPaths, check_report_paths, needs_detail, read_report, write_whole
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
    baseline: str | os.PathLike[str] | Report | None = None,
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
    paths = check_report_paths(report)
    names_paths = check_report_paths(save_names, (".toml",))
    allowed = read_allowed(allow)
    earlier = baseline if baseline is None or isinstance(baseline, Report) else read_report(baseline)
    repro_folder = None if repro is None else check_repro_folder(repro)
    runner = None if engine is None else find_engine(engine, for_engine)
    if precision is not None:
        format_named(precision)
    if budget is not None and not budget >= 0:
        raise InputError(f"--budget is {budget}. Give a number of seconds.")
    check_cluster(cluster)
    labels = read_names(names)
    load_fault_files(faults)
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
        result.save(paths)
        return result
    if original is not None:
        open_files(original)
    if cluster and loaded.traced:
        raise InputError(f"transformers is the reference for {loaded.name}, and runs only here. Leave out --cluster.")
    place = replay_place(loaded, options.device, runner, cluster)
    given = read_input(loaded, tokens, prompt, length)
    provenance = stamp(fingerprint(loaded), _engine_commit(engine, command, options), note)

    def judge(recorded: Trace, asked: Run | None, crash: str = "") -> Report:
        with place as placed:
            return judge_against(placed, recorded, asked, crash)

    def judge_against(loaded: Model, recorded: Trace, asked: Run | None, crash: str) -> Report:
        (recorded,) = rename([recorded], labels)
        if asked:
            recorded = replace(recorded, given_calls=asked.as_calls())
        own = own_run(recorded, loaded, asked)
        about_input = _compare_inputs(loaded, own, given, asked)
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
            compared=_compared(recorded, given, own, original is not None),
        )
        # The trace may be gone once this returns.
        if repro_folder:
            progress("Saving the reproductions", 1.0)
            found.notes.insert(0, save_repros(examination, found, repro_folder))
        found = allow_faults(found, allowed, is_conclusive(replayed))
        if needs_detail(paths) or detail is True or (detail == "failing" and found.verdict != "agrees"):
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
            recorded = _what_was_written(outcome)
            found = judge(recorded, asked, outcome.crash) if recorded else _nothing_recorded(loaded, outcome.crash)
        if outcome.crash and outcome.last_lines:
            found.notes.insert(0, _last_words(outcome))
    if earlier is not None:
        found = with_baseline(found, earlier, "the baseline" if baseline is earlier else str(baseline))
    result = Result.of(replace(found, provenance=provenance))
    result.save(paths)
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


def _compared(recorded: Trace, given: GivenInput, own: Run | None, conversion: bool) -> list[str]:
    """What was checked besides the nodes, so that a later run can tell a fixed fault from an unchecked one."""
    stems = {record.name.partition(".")[0] for record in recorded.records}
    checks = {
        "conversion": conversion,
        "tokens": sum(each is not None for each in (own, given.tokens, given.prompt)) > 1,
    }
    checks |= {stem: stem in stems for stem in ("weights", "token_probs", "next_token")}
    return [name for name, done in checks.items() if done]


def _compare_inputs(model: Model, own: Run | None, given: GivenInput, asked: Run | None) -> Report:
    """What there is to say about the ids that ran. `asked` is what the user gave, or else the default input."""
    result = Report("agrees", "")
    if own:
        model.check_input(own)
    ran = own or asked
    if ran is None or asked is None:
        return result
    ids = ran.tokens.tolist()
    if given.run is None:
        if ids[: len(asked)] != asked.tokens.tolist()[: len(ids)]:
            result.notes.append("The engine ran other tokens than LAYERDIFF_TOKENS, so its own were used.")
        return result
    for flag, expected in (("--tokens", given.tokens), ("--prompt", given.prompt)):
        if expected is None or expected is ran:
            continue
        found = compare_tokens(model, ids, expected.tokens.tolist(), ("The trace" if own else "--tokens", flag))
        result.findings += [each for each in found if each not in result.findings]
        if not found and len(ran) < len(expected):
            result.gaps.append(f"The engine ran only the first {len(ran)} of the {len(expected)} tokens of {flag}.")
        elif not found and ran.call_lengths[0] > len(expected):
            result.notes.append(f"The first call holds {ran.call_lengths[0]} tokens, and {flag} only {len(expected)}.")
    return result


def _what_was_written(outcome: Outcome) -> Trace | None:
    """None where the engine crashed before it had written anything that can be read."""
    try:
        recorded = read_trace(outcome.trace) if outcome.trace and Path(outcome.trace).exists() else None
    except InputError:
        if outcome.crash:
            return None
        raise
    if recorded and recorded.records:
        return recorded
    if outcome.crash:
        return None
    raise InputError(
        "The engine ended without error but recorded nothing. Make it write its tensors to the path in "
        f"LAYERDIFF_TRACE, with layerdiff.Recorder(), numpy.savez or the C header. {_last_words(outcome)}".strip()
    )


def _nothing_recorded(model: Model, crash: str) -> Report:
    summary = f"the engine crashed ({crash}) and left nothing readable at LAYERDIFF_TRACE"
    advice = "Everything. layerdiff.Recorder and the C header write each tensor at once, so it survives a crash."
    return Report("inconclusive", summary, gaps=[advice], model=model.name)


def _last_words(outcome: Outcome) -> str:
    return f"The engine's output ended with: {' | '.join(outcome.last_lines)}" if outcome.last_lines else ""
