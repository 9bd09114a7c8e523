"""Tensors named after a model's modules, for a graph that was traced from those modules."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from layerdiff.dialects.torch_modules import DUMPER, SIDE
from layerdiff.models.traced import Layout, Place, Traced
from layerdiff.numerics.formats import Array
from layerdiff.trace.trace import Named, Record, Trace

_NAME = re.compile(f"{DUMPER}(?P<path>.*?){SIDE}")


def name_places(trace: Trace, traced: Traced) -> tuple[Named, Trace]:
    """The records that are named after modules, with their nodes, and the trace of all the others."""
    # A dump of the base model alone lacks the first part of each path.
    labels = {label.partition(".")[2]: label for label in traced.places} | {label: label for label in traced.places}
    by_label: dict[tuple[str, int, int | None], list[Record]] = defaultdict(list)
    others = []
    for record in trace.records:
        match = _NAME.fullmatch(record.name)
        options = (record.name, match["path"] + ".input" * bool(match["input"])) if match else ()
        label = next((labels[each] for each in options if each and each in labels), None)
        # `layers.0.attn` is a node's name, and in some models a module's too.
        if label is None or (label != record.name and record.name in traced.graph_for(0)):
            others.append(record)
        else:
            by_label[label, record.sequence, record.call].append(record)

    chosen: dict[tuple[str, int, int | None], list[Record]] = {}
    for (label, sequence, call), records in by_label.items():
        places, entering = traced.places[label], label.endswith(".input")
        for turn, place in enumerate(places):
            if call is None:  # the nth is of call n
                own = records[turn :: len(places)]
            elif len(places) == 1:  # of a module that runs twice, the last result is the one that counts
                own = records[-1:]
            else:
                own = [each for each in records if each.attributes.get("turn", 0) == turn]
            for node, columns in place.parts if place and own else ():
                assert place is not None
                # Of the outputs that hold one node, the outermost is what the model goes on with.
                if (node, sequence, call) not in chosen or not entering:
                    chosen[node, sequence, call] = list(
                        filter(None, (_as_rows(each, place, columns, trace) for each in own))
                    )
    direct = {record.name for record in others}
    named = [(node, each) for (node, _, _), records in chosen.items() if node not in direct for each in records]
    return named, replace(trace, records=others)


def _as_rows(record: Record, place: Place, columns: Array | None, trace: Trace) -> Record | None:
    """`[tokens, width]`. A record in another layout than the reference's is left for the usual rules."""
    layout, width = place.layout, int(np.prod(place.layout.shape))
    count = record.size // width
    if not count or record.size % width:
        return record
    if _squeezed(record.shape) != _squeezed(layout.for_tokens(count)):
        if record.shape[-1] != width:
            return record
        layout = Layout((1, width), 0)
    kept, positions = count, record.positions
    if positions is None and record.call is not None and 0 <= record.call < len(trace.calls):
        stop = sum(map(len, trace.calls[: record.call + 1]))
        # A module may run on the whole cache, or only on the tokens whose logits are wanted.
        kept = min(count, len(trace.calls[record.call]))
        if count > kept and count != stop:  # a cache with spare rows, or with padding
            return None
        positions = tuple(range(stop - kept, stop)) if kept < len(trace.calls[record.call]) else None
    if (layout.for_tokens(count)[-1], kept) == (width, count) and columns is None:
        return replace(record, positions=positions)

    def load() -> Array:
        rows = layout.as_rows(record.load().reshape(layout.for_tokens(count)))[count - kept :]
        return rows if columns is None else rows[:, columns]

    return replace(record, shape=(kept, width if columns is None else len(columns)), load=load, positions=positions)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size > 1]
