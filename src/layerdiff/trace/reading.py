"""Opens a trace with the reader that fits it. See docs/formats.md."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from layerdiff.errors import InputError
from layerdiff.trace.archives import read_mapping, read_npz, read_safetensors_trace
from layerdiff.trace.folder import INDEX, is_trace_folder, read_folder
from layerdiff.trace.foreign import llama_debug, llama_orch
from layerdiff.trace.foreign.logs import read_log
from layerdiff.trace.foreign.polygraphy import read_polygraphy
from layerdiff.trace.foreign.tensor_files import READERS, read_tensor_files
from layerdiff.trace.node_names import natural_key
from layerdiff.trace.ranks import as_one_trace, rank_in, ranks_from_names
from layerdiff.trace.trace import Trace
from layerdiff.trace.validation import validate
from layerdiff.untrusted import parsing, user_path

TraceSource = str | os.PathLike[str] | Mapping[str, Any] | Trace

_STEP = re.compile(r"(?:.{0,99}(?:step|tok|token|pos|position|call|pass)[-_]?)?[0-9]{1,9}(?:\.npz)?", re.IGNORECASE)
_LOG_SUFFIXES = (".txt", ".log", ".jsonl", ".out", ".err")
_WEIGHT_FILES = ("model.safetensors", "model-0")
_FIRST_KEY = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"(lst|polygraphy_class|checkpoints)"')
_DIALECT_MARKS = {
    "llama_orch": re.compile(r"checkpoint_[01][0-9]"),
    "torch_modules": re.compile(r"embed_tokens|lm_head|self_attn|(?:^|\.)(?:model\.layers|h)\.[0-9]|\bwte\b"),
}


def read_trace(source: TraceSource) -> Trace:
    """Open a path, or named arrays. Where the format allows, no values are read yet."""
    if isinstance(source, Trace):
        return source
    with parsing("The mapping of arrays" if isinstance(source, Mapping) else Path(source), "a trace"):
        trace = read_mapping(source) if isinstance(source, Mapping) else _read_path(user_path(source))
        if "engine" not in trace.metadata:
            trace = llama_orch.split_token_suffixes(ranks_from_names(trace))
        validate(trace)
    names = [record.name for record in trace.records if not record.name.startswith("weights.")]
    engines = ["llama_orch"] if any("sizes_in_either_order" in record.attributes for record in trace.records) else []
    engines += [engine for engine, mark in _DIALECT_MARKS.items() if any(map(mark.search, names))]
    return replace(trace, metadata={"engine": engines[0], **trace.metadata}) if engines else trace


def read_ranks(sources: Sequence[TraceSource]) -> Trace:
    """The traces of a tensor-parallel engine's ranks as one. Paths that name their ranks may come in any order."""
    if not sources:
        raise InputError("The list of traces is empty. Give one trace, or one for each rank.")
    traces = [read_trace(source) for source in sources]
    if len(traces) == 1:
        return traces[0]
    if stated := next(
        (each for trace in traces if (each := trace.metadata.get("ranks")) not in (None, len(traces))), 0
    ):
        raise InputError(
            f"There are {len(traces)} traces, but one is of a run on {stated} ranks. "
            "Pass those of all its ranks, and remove any that an earlier run left."
        )
    marks = [rank_in(Path(trace.origin).name) for trace in traces]
    numbers = [mark[0] for mark in marks if mark]
    ranks = numbers if len(set(numbers)) == len(traces) else range(len(traces))
    return as_one_trace(dict(sorted(zip(ranks, traces, strict=True))), f"{traces[0].origin} and the other ranks")


def _read_path(path: Path) -> Trace:
    if path.exists():
        path = path.parent if path.name == INDEX and is_trace_folder(path.parent) else path
        return _read_directory(path) if path.is_dir() else _read_file(path, str(path))
    file, _, run = str(path).rpartition("#")
    if os.path.isfile(file):
        return _read_file(Path(file), str(path), run)
    for suffix in (llama_orch.MANIFEST, llama_debug.TOKENS):  # these tools are given a stem
        if os.path.isfile(f"{path}{suffix}"):
            return _read_path(Path(f"{path}{suffix}"))
    raise InputError(f"The trace {path} does not exist. Check the path.")


def _read_directory(folder: Path) -> Trace:
    if is_trace_folder(folder):
        if any(map(is_trace_folder, folder.glob("rank*"))):
            raise InputError(f"{folder} holds one run's trace, and another's ranks in folders. Remove the older run.")
        return read_folder(folder)
    if dumps := _dumps_of_ranks(folder):
        if any(path.is_dir() and _dumps_of_ranks(path) for path in dumps):  # links could make that tree endless
            raise InputError(f"{folder} holds ranks inside ranks. Pass the folder that holds one dump for each rank.")
        return replace(read_ranks(dumps), origin=str(folder))
    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    leads = [path for path in files if path.name.endswith((llama_orch.MANIFEST, llama_debug.TOKENS))]
    tensors = [path for path in files if path.suffix.lower() in READERS]
    logs = [path for path in files if path.suffix.lower() in _LOG_SUFFIXES]
    streams = [path for path in logs if re.search("std(out|err)", path.name)]
    if (folder / INDEX).exists():
        raise InputError(f"{folder / INDEX} does not begin as a trace's index does. Record the trace again.")
    if (folder / "config.json").is_file() and any(path.name.startswith(_WEIGHT_FILES) for path in tensors):
        raise InputError(f"{folder} is a model, not a trace. Pass it as --model, or to `layerdiff audit`.")
    if tensors and not leads:
        return read_tensor_files(tensors, str(folder))
    if streams and not leads:
        return read_log(streams[::-1], str(folder))
    archives = [path for path in files if path.suffix.lower() == ".npz"]
    if steps := _dumps_of_steps(folder):
        parts = [
            read_npz(path) if path.is_file() else read_tensor_files(_tensor_files(path), str(path)) for path in steps
        ]
        records = [record for part in parts for record in part.records]
        return Trace(str(folder), records, ordered=all(part.ordered for part in parts))
    inner = [path for path in sorted(folder.iterdir()) if path.name == "trace" or is_trace_folder(path)]  # as in --keep
    candidates = leads or archives or inner or logs
    if len(candidates) > 1:
        raise InputError(f"{folder} holds several dumps. Pass one of them, such as {candidates[0]}.")
    if not candidates:
        raise InputError(f"{folder} is not a trace and holds no tensors. Pass a trace folder or a file of tensors.")
    return _read_path(candidates[0])


def _tensor_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.is_file() and path.suffix.lower() in READERS]


def _dumps_of_steps(folder: Path) -> list[Path]:
    """An archive or a folder of tensors for each call or token, in order."""
    named = (path for path in folder.iterdir() if _STEP.fullmatch(path.name))
    dumps = [path for path in named if path.suffix == ".npz" or (path.is_dir() and _tensor_files(path))]
    return sorted(dumps, key=lambda path: natural_key(path.name)) if len(dumps) > 1 else []


def _dumps_of_ranks(folder: Path) -> list[Path]:
    """A dump for each rank, unless the files are single tensors, whose own names then tell the ranks."""
    dumps = [path for path in folder.iterdir() if rank_in(path.name) and (path.is_dir() or path.suffix != ".npy")]
    ranks = {mark[0] for path in dumps if (mark := rank_in(path.name))}
    return dumps if len(ranks) == len(dumps) > 1 else []


def _read_file(path: Path, origin: str, run: str | None = None) -> Trace:
    if not path.is_file():
        raise InputError(f"{path} is not a plain file. Save the log to a file first.")
    with path.open("rb") as file:
        start = file.read(256)
    if start.startswith(b"GGUF"):
        raise InputError(f"{path} is a model, not a trace. Pass it as --model, or to `layerdiff audit`.")
    suffix, key = path.suffix.lower(), _FIRST_KEY.match(start)
    tokens = path if path.name.endswith(llama_debug.TOKENS) else path.with_name(path.stem + llama_debug.TOKENS)
    if suffix in (".bin", ".txt") and tokens.is_file():  # llama-debug saves the logits in both forms
        return llama_debug.read_llama_debug(tokens)
    if suffix == ".safetensors" or start[6:9] == b"\0\0{":
        return read_safetensors_trace(path)
    if suffix == ".npz" or (start.startswith(b"PK\3\4") and suffix not in READERS):
        return read_npz(path)
    if suffix in READERS:
        return read_tensor_files([path], origin)
    if path.name.endswith(llama_orch.MANIFEST) or (key and key[1] == b"checkpoints"):
        return llama_orch.read_manifest(path)
    if key:
        return read_polygraphy(path, origin, run)
    # llama-eval-callback prints the token ids on the other stream.
    errors = path.with_name(path.name.replace("stdout", "stderr"))
    return read_log([errors, path] if errors != path and errors.is_file() else [path], origin, run)
