"""`llama-eval-callback`'s text, through llama.cpp's dialect: three values each of the first and last three tokens."""

from dataclasses import replace

from layerdiff import limits
from layerdiff.dialects import llama_cpp
from layerdiff.dialects.translation import Translation, require_width
from layerdiff.models.model import Model
from layerdiff.trace.foreign.eval_callback import EDGE
from layerdiff.trace.trace import Named, Record, Trace
from layerdiff.untrusted import parsing


def _starts_of_rows(trace: Trace) -> Trace:
    """Each record as `[tokens, 3]`. The values at the end of a row are of no use to a node's cut rows."""
    if not trace.records:
        return trace
    with parsing(trace.origin, "the output of llama-eval-callback"):
        tokens = trace.records[0].attributes["full_shape"][-2]
        limits.TOKENS.check(tokens, trace.origin)
        # A second forward call starts as the first did. Only the first has ids.
        again = (index for index, each in enumerate(trace.records) if index and each.name == trace.records[0].name)
        stop = next((index for index in again if trace.records[index].attributes["op"] == "GET_ROWS"), None)
        return replace(trace, records=[_row_starts(record, tokens) for record in trace.records[:stop]])


def name_records(trace: Trace) -> Named:
    return llama_cpp.name_records(_starts_of_rows(trace))


def translate(trace: Trace, model: Model) -> Translation:
    translation = llama_cpp.translate(_starts_of_rows(trace), model)
    # Cache tensors print their unused slots too, and scores cannot be cut.
    named: Named = [
        (name, record) for name, record in translation.records if not name.endswith("_cache") and name in model.graph
    ]
    if embed := dict(named).get("embed"):
        require_width(model, "embed", embed.attributes["full_shape"][-1])
    return replace(translation, records=named, notes=["llama-eval-callback prints only three values of each row."])


def _row_starts(record: Record, tokens: int) -> Record:
    full = list(record.attributes["full_shape"])
    # Tokens are the second axis from the end, or the third where there are heads.
    by_head = len(full) > 2 and full[-3] == tokens and (tokens > 1 or full[-2] > 1)
    values = record.load()
    values = values.reshape(-1, *values.shape[-2:])
    values = (values[:, 0] if by_head else values[0])[:, : EDGE if full[-1] > 2 * EDGE else None]
    count = min(full[-3 if by_head else -2], tokens)
    rows = range(tokens - count, tokens)
    kept = sorted({*rows[:EDGE], *rows[-EDGE:]})
    values, attributes = values[: len(kept)], {**record.attributes, "cut": True}
    return Record.holding(
        record.name, values, type=record.type, call=0, positions=tuple(kept), step=record.step, attributes=attributes
    )
