"""Node names as far as they can be told with no model, so that traces of different engines can be paired."""

from collections.abc import Callable
from itertools import groupby

from layerdiff.dialects import eval_callback, llama_orch, printed, torch_modules
from layerdiff.dialects.llama_cpp import placed
from layerdiff.dialects.llama_cpp.nodes import CallReader
from layerdiff.graph.node import Graph
from layerdiff.numerics.formats import FLOAT16, FLOAT32, Format
from layerdiff.trace.node_names import execution_key
from layerdiff.trace.trace import Named, Trace


class _AnyGraph(Graph):
    def __contains__(self, name: str) -> bool:
        # It takes the model to undo the scale of scores and the layout of the cache.
        return execution_key(name) is not None and not name.endswith(("scores", "_cache"))


def _name_llama_cpp(trace: Trace) -> Named:
    named: Named = []
    for _, records in groupby(trace.records, lambda record: record.call):
        reader = CallReader(_AnyGraph(()))
        for record in records:
            reader.read(record)
        for name, record in reader.nodes.items():
            if not name.endswith("probs"):
                named.append((name, placed(record, trace) if len(record.shape) == 2 else record))
            elif not record.step:
                named.append((name, record))
    return named


_NAMERS: dict[str, Callable[[Trace], Named]] = {
    "eval_callback": lambda trace: _name_llama_cpp(eval_callback.starts_of_rows(trace)),
    "llama.cpp": _name_llama_cpp,
    "llama_orch": llama_orch.name_records,
    "printed": printed.name_records,
    "torch_modules": torch_modules.name_records,
}
_WITH_HALF_CACHE = ("eval_callback", "llama.cpp", "llama_debug")


def name_records(trace: Trace) -> Named:
    """Each record under its node's name, or else its own."""
    namer = _NAMERS.get(str(trace.metadata.get("engine")))
    return namer(trace) if namer else [(record.name, record) for record in trace.records]


def hidden_format(trace: Trace) -> Format:
    """What the engine rounds to by default, though its tensors are float32."""
    return FLOAT16 if trace.metadata.get("engine") in _WITH_HALF_CACHE else FLOAT32
