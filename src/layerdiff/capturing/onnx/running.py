"""Runs an export twice in ONNX Runtime: with its values exposed, and as it is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from layerdiff.capturing.onnx.export import Part, check_source, find_file, open_parts, working_type
from layerdiff.capturing.onnx.feeding import Signature
from layerdiff.capturing.onnx.taps import expose_values
from layerdiff.capturing.options import EngineOptions
from layerdiff.dialects.uncaptured import UNCAPTURED_LOGITS
from layerdiff.errors import InputError
from layerdiff.graph.attention import Cache
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.numerics.formats import Array
from layerdiff.progress import Progress
from layerdiff.trace.recorder import Recorder
from layerdiff.untrusted import parsing

_ONLY_FATAL = 4  # what it logs below that level, it also raises


class _Crash(Exception):
    """ONNX Runtime failed in a forward call."""


@dataclass(frozen=True)
class _Call:
    ids: list[int]
    part: Part
    signature: Signature


def record_export(model: Model, run: Run, output: Path, options: EngineOptions, progress: Progress) -> str:
    """Returns how the engine crashed, if it did."""
    path, provider = find_file(options.onnx, model), _provider(options.device)
    first, later = open_parts(path)
    keys = next((node for node in model.graph if isinstance(node.operation, Cache) and node.heads), None)
    with parsing(path, "an exported decoder", "Export it again."):
        calls = _plan(run, first, later, options.cache)
        signatures = {call.part: call.signature for call in calls}
        exposed = {part: expose_values(part.model.graph, signature.tokens) for part, signature in signatures.items()}
        empty = calls[0].signature.empty_pasts(*((keys.heads, keys.width // keys.heads) if keys else (1, 1)))
    check_source(first, model)

    # Calls come to a part in one run, and each session holds the weights.
    @lru_cache(maxsize=1)
    def session(source: Part | Path) -> Any:
        return _open_session(source, provider, options.threads)

    versions = {"onnxruntime": onnxruntime.__version__}
    with Recorder(
        output, engine="onnx", precision=working_type(first), provider=provider, versions=versions
    ) as recorder:
        try:
            for index, (call, values) in enumerate(_forward(calls, empty, session)):
                progress("Running ONNX Runtime", index / len(calls) / 2)
                recorder.begin_call(call.ids)
                # The same name may be another value in the other graph.
                suffix = "" if call.part is first else " (with past)"
                for name in exposed[call.part]:
                    if values[name].dtype.kind == "f":
                        recorder.record(name + suffix, _without_padding(values[name], call))
                for name in call.signature.presents:
                    recorder.record(name, _new_rows(values[name], call))
                recorder.record("logits", _without_padding(values[call.signature.logits], call))
            for index, (call, values) in enumerate(_forward(calls, empty, lambda part: session(part.path))):
                progress("Running ONNX Runtime without capture", (1 + index / len(calls)) / 2)
                recorder.record(UNCAPTURED_LOGITS, _without_padding(values[call.signature.logits], call), call=index)
        except _Crash as crash:
            return str(crash)
    return ""


def _plan(run: Run, first: Part, later: Part, use_cache: bool) -> list[_Call]:
    """The input in the calls that the export can take."""
    signature = cache(Signature)
    opening, next_ones = signature(first), signature(later)
    if not (use_cache and next_ones.pasts and opening.presents):
        if len(run) > (opening.length or len(run)):
            raise InputError(
                f"{first.path} takes exactly {opening.length} tokens, and the input has {len(run)}. "
                f"Pass --length {opening.length}, or export it with that axis dynamic."
            )
        return [_Call(run.tokens.tolist(), first, opening)]
    calls: list[_Call] = []
    for ids in run.as_calls():
        while ids:
            part = later if calls else first
            if (length := signature(part).length or len(ids)) != len(ids) and length != 1:
                raise InputError(f"{part.path} takes exactly {length} tokens. Give calls of that length with --tokens.")
            calls.append(_Call(ids[:length], part, signature(part)))
            ids = ids[length:]
    return calls


def _forward(
    calls: list[_Call], empty: dict[str, Array], session_of: Callable[[Part], Any]
) -> Iterator[tuple[_Call, dict[str, Array]]]:
    """Each call with its outputs."""
    start, presents = 0, dict[str, Array]()
    for index, call in enumerate(calls):
        signature, session = call.signature, session_of(call.part)
        feed = signature.feed(call.ids, start, signature.pasts_from(presents) if index else empty)
        try:
            values = dict(zip((each.name for each in session.get_outputs()), session.run(None, feed), strict=True))
        except Exception as error:  # its errors share no base class
            raise _Crash(f"ONNX Runtime failed in forward call {index}: {error!s:.400}") from error
        start, presents = start + len(call.ids), {name: values[name] for name in signature.presents}
        yield call, values


def _new_rows(present: Array, call: _Call) -> Array:
    """`[..., heads, cached tokens, size]` as `[the call's tokens, heads, size]`."""
    if present.ndim < 4:
        return _without_padding(present, call)
    count = call.signature.length or len(call.ids)
    rows = np.moveaxis(present[..., -count:, :][..., : len(call.ids), :], -2, 0)
    return rows.reshape(len(rows), -1, rows.shape[-1])


def _without_padding(values: Array, call: _Call) -> Array:
    length = call.signature.length or 0
    if length <= len(call.ids) or length not in values.shape[:-1]:
        return values
    axis = values.ndim - 2 - values.shape[-2::-1].index(length)
    return values.take(range(len(call.ids)), axis)


def _provider(device: str | None) -> str:
    available = {name.removesuffix("ExecutionProvider").lower(): name for name in onnxruntime.get_available_providers()}
    wanted = (device or "cpu").lower().removesuffix("executionprovider")
    if wanted not in available:
        raise InputError(f"This ONNX Runtime has no provider {device!r}. Give --device one of: {', '.join(available)}.")
    return str(available[wanted])


def _open_session(source: Part | Path, provider: str, threads: int | None) -> Any:
    path = source if isinstance(source, Path) else source.path
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = _ONLY_FATAL, threads or 0
    # Waiting threads would spin while the trace is written.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if isinstance(source, Part):
        settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(source.weights))
    content = source.model.SerializeToString() if isinstance(source, Part) else str(path)
    try:
        session = onnxruntime.InferenceSession(content, settings, providers=[provider], enable_fallback=False)
    except Exception as error:
        raise InputError(
            f"ONNX Runtime could not load {path} ({error!s:.400}). Check that any file of its weights lies beside it."
        ) from error
    if provider not in session.get_providers():  # it only warns, and the CPU would be checked in the device's name
        raise InputError(f"ONNX Runtime could not start its {provider}. Install its libraries, or leave out --device.")
    return session
