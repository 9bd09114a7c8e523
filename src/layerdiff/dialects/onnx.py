"""A capture from ONNX Runtime. Exporters agree only on the names of the outputs; the rest is matched by value."""

import re

from layerdiff.dialects.translation import Translation
from layerdiff.dialects.uncaptured import UNCAPTURED_LOGITS, is_uncaptured, notes_on_uncaptured
from layerdiff.models.model import Model
from layerdiff.trace.trace import Trace

_CACHE = re.compile(r"present\w*?[._](?:([0-9]{1,9})[._](?:decoder\.)?(key|value)|(key|value)[._]([0-9]{1,9}))")


def translate(trace: Trace, model: Model) -> Translation:
    if is_uncaptured(trace):
        return Translation([("logits", record) for record in trace.records if record.name == UNCAPTURED_LOGITS])
    named = [(_node_of(record.name), record) for record in trace.records if record.name != UNCAPTURED_LOGITS]
    return Translation(named, notes=notes_on_uncaptured(trace))


def _node_of(name: str) -> str:
    cache = _CACHE.fullmatch(name)
    return f"layers.{int(cache[1] or cache[4])}.{(cache[2] or cache[3])[0]}_cache" if cache else name
