"""One of the traces under comparison."""

from collections import Counter
from functools import cached_property

import numpy as np

from layerdiff.analysis.side_checks.lone_trace import LoneTrace
from layerdiff.dialects import hidden_format, name_records
from layerdiff.graph.run import Run
from layerdiff.numerics.distance import distance
from layerdiff.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Format, format_named, narrowest_format
from layerdiff.trace.node_names import layers_among, node_role, one_layer_earlier
from layerdiff.trace.trace import Trace

_DECLARED = {"float16": FLOAT16, "bfloat16": BFLOAT16}
_FEWEST_FRACTIONS = 6


class Side(LoneTrace):
    def __init__(self, letter: str, trace: Trace, from_one: bool = False) -> None:
        named = name_records(trace)
        super().__init__([(one_layer_earlier(name), record) for name, record in named] if from_one else named)
        self.letter = letter
        self.trace = trace

    def counts_from_one(self, other: "Side") -> bool:
        """Whether its layers are numbered from 1 where the other's are from 0, as their values bear out."""
        layers = layers_among(other.records)
        if layers.start or layers_among(self.records) != range(1, layers.stop + 1):
            return False
        gains = [
            distance(head, other.heads[name]) - distance(head, other.heads[earlier])
            for name, head in self.heads.items()
            if (earlier := one_layer_earlier(name)) != name and {name, earlier} <= other.heads.keys()
        ]
        return bool(gains) and gains[0] > 0

    @cached_property
    def run(self) -> Run | None:
        if any(self.trace.calls):
            return Run.from_calls(self.trace.calls)
        parts = [record.load() for record in self.records.get("tokens", ())]
        if not parts or not all(part.size and part.size == max(part.shape, default=1) for part in parts):
            return None
        run = Run.from_calls([np.nan_to_num(part).reshape(-1).astype(int).tolist() for part in parts])
        steps = self.flat("steps") if "steps" in self.records else run.calls
        fits = len(steps) == len(run) and (np.diff(steps) >= 0).all()
        return Run(run.tokens, np.unique(steps, return_inverse=True)[1]) if fits else run

    @cached_property
    def identical_groups(self) -> list[list[str]]:
        return self.identical()

    @cached_property
    def format(self) -> Format:
        """The narrowest format that the trace declares, or that its cache or a fair share of its tensors show."""
        found: dict[str, Format] = {}
        for name, head in self.heads.items():
            record, finite = self.records[name][0], head[np.isfinite(head)]
            # Whole numbers and constants fit any format, and so do rows of a 16-bit table in any engine.
            telling = not record.step and len(set(finite[finite % 0.25 != 0].tolist())) >= _FEWEST_FRACTIONS
            if name == "embed" or name.startswith("weights."):
                telling = False
            if telling or record.type in _DECLARED:
                # Each role counts once, by its widest tensor: a fault can make one look narrow.
                role, shown = node_role(name) or name, _DECLARED.get(record.type) or narrowest_format(finite)
                found[role] = max(shown, found.get(role, shown), key=lambda each: each.bits)
        formats = [each for each, count in Counter(found.values()).items() if 4 * count >= len(found)]
        formats += [each for role, each in found.items() if role.endswith("_cache")]
        declared = self.trace.metadata.get("precision")
        formats += [format_named(str(declared)) if declared else FLOAT32, hidden_format(self.trace)]
        return min(formats, key=lambda each: each.bits)
