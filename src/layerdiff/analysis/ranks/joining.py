"""Joins the records of all ranks into those of whole nodes."""

from collections import Counter
from dataclasses import replace
from functools import cached_property

from layerdiff.analysis.binding import Binding, bind, read_run
from layerdiff.analysis.ranks.partial_sums import Summing, find_summing
from layerdiff.analysis.ranks.shards import Shards, by_tokens, fit_shards, same_values
from layerdiff.dialects import translate
from layerdiff.dialects.torch_modules import node_of
from layerdiff.dialects.translation import split_columns
from layerdiff.errors import InputError
from layerdiff.faults.wording import counted
from layerdiff.graph.node import Graph
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.trace.ranks import by_rank
from layerdiff.trace.trace import Named, Record, Trace

_Key = tuple[str, int | None, int]
"""A name, a call, and which of those with both it is."""


class Ranks:
    def __init__(self, trace: Trace, model: Model, fallback: Run | None) -> None:
        traces = by_rank(trace)
        self.numbers, self.model, self._trace = list(traces), model, trace
        self.run = _common_run(traces, model, fallback)
        self.shards: dict[_Key, Shards] = {}
        self.left_out: list[str] = []
        """The names of the tensors that differ between ranks and could not be joined."""
        self._plain: dict[_Key, Record] = {}
        groups = _grouped(traces, model)
        self._order = list(groups)
        repeats = Counter(name for name, _, _ in groups)
        for key, records in groups.items():
            name, call, turn = key
            call = turn if call is None and repeats[name] > 1 else call
            known = call is not None and 0 <= call < len(self.run.call_lengths)
            self._add(key, records, int(self.run.call_lengths[call]) if known else len(self.run))
        self._summing: dict[str, Summing] = {}
        self._find_sums()

    @property
    def summed(self) -> list[str]:
        """The nodes that were captured before their all-reduce."""
        return self._names([key for key, each in self.shards.items() if self._sums(key, each)])

    @property
    def differing(self) -> list[str]:
        """The nodes of which the ranks hold copies that are not identical."""
        return self._names([key for key, each in self.shards.items() if not (each.identical or self._sums(key, each))])

    @cached_property
    def divided(self) -> list[str]:
        return self._names([key for key, each in self.shards.items() if each.divided])

    def view(self, index: int = 0) -> Trace:
        """Whole nodes under their own names, with the copies of the rank at `index`."""
        records = []
        for key in self._order:
            if (shards := self.shards.get(key)) and (summing := self._sums(key, shards)):
                total = summing.total(shards.records, self.model.graph[key[0]], self.model)
                records.append(replace(total, name=key[0]))
            elif record := shards.joined(index) if shards else self._plain.get(key):
                records.append(replace(record, name=key[0]))
        metadata = {key: value for key, value in self._trace.metadata.items() if key != "engine"}
        return replace(self._trace, records=records, metadata=metadata)

    def bindings(self) -> list[Binding]:
        """What each rank holds."""
        return [bind(self.view(index), self.model, self.run) for index in range(len(self.numbers))]

    def _names(self, keys: list[_Key]) -> list[str]:
        return sorted({name for name, _, _ in keys}, key=self.model.graph.order.__getitem__)

    def _sums(self, key: _Key, shards: Shards) -> Summing | None:
        summing = self._summing.get(self.model.graph[key[0]].role)
        return summing if summing and not shards.divided and not shards.identical else None

    def _add(self, key: _Key, records: list[Record], tokens: int) -> None:
        graph, first = self.model.graph, records[0]
        node = graph[key[0]] if key[0] in graph and "statistics" not in first.attributes else None
        if node and len(records) == len(self.numbers):
            if shards := by_tokens(node, records, tokens) or fit_shards(node, records, tokens):
                self.shards[key] = shards
                return
            share = node.width / max(first.shape[-1], 1) if first.shape and first.size else 0
            if share % len(records) == 0 < share and not first.attributes.get("cut") and node.role == "q":
                raise InputError(
                    f"{self._trace.origin} holds {len(records)} ranks, but each has 1/{share:g} of {node.name}. "
                    "Pass the dumps of all ranks, with whole rows."
                )
        if len(records) == 1:  # another stage of a pipeline, or gathered on one rank
            usable = not node or ((shards := fit_shards(node, records, tokens)) and not shards.divided)
        else:
            usable = all(same_values(first, each) for each in records[1:])
        if usable:
            self._plain[key] = first
        elif first.name not in self.left_out:
            self.left_out.append(first.name)

    def _find_sums(self) -> None:
        """One look for each role: the layers share their code."""
        if not (differing := self.differing):
            return
        views, graph = self.bindings(), self.model.graph
        firsts = {graph[name].role: name for name in reversed(differing) if name not in self.divided}
        for role, name in firsts.items():
            if name in views[0].observed and (summing := find_summing(name, views, differing, self.model)):
                self._summing[role] = summing


def bind_joined(trace: Trace, model: Model, run: Run) -> Binding:
    """Bind a trace that may hold several ranks."""
    return bind(Ranks(trace, model, run).view() if len(by_rank(trace)) > 1 else trace, model, run)


def _common_run(traces: dict[int, Trace], model: Model, fallback: Run | None) -> Run:
    runs = {rank: run for rank, trace in traces.items() if (run := read_run(trace, model))}
    origin = next(iter(traces.values())).origin
    if max(traces) - min(traces) >= len(traces):
        raise InputError(f"{origin} holds {counted('rank', traces)}, with a gap. Pass the dumps of all ranks.")
    run = max(runs.values(), key=len, default=fallback)
    if run is None:
        raise InputError(f"{origin} does not say which tokens the engine ran. Store `tokens`, or pass --tokens.")
    for rank, each in runs.items():
        if each.tokens.tolist() != run.tokens[: len(each)].tolist():
            raise InputError(
                f"{origin}: rank {rank} ran other tokens than the rest. Several traces are taken as the ranks of one "
                "tensor-parallel run; check separate runs one at a time."
            )
    # The user's input may know the calls where the dumps do not.
    same = fallback is not None and fallback.tokens.tolist() == run.tokens.tolist()
    return fallback if fallback is not None and same and not run.calls.any() else run


def _unfused(name: str, record: Record, graph: Graph, ranks: int) -> Named:
    """A rank's share of a fused projection holds its share of each part, and at least a head of it."""
    prefix, _, roles = (node_of(name) or "").rpartition(".")
    names = [f"{prefix}.{role}" for role in roles.split("+")]
    if name in graph or len(names) < 2 or not all(each in graph for each in names):
        return [(name, record)]
    parts = split_columns(record, [graph[each].width // min(graph[each].heads or ranks, ranks) for each in names])
    return list(zip(names, parts, strict=True)) if parts else [(name, record)]


def _grouped(traces: dict[int, Trace], model: Model) -> dict[_Key, list[Record]]:
    groups: dict[_Key, list[Record]] = {}
    for trace in traces.values():
        turns = Counter[tuple[str, int | None]]()
        named = translate(trace, model).records
        for name, record in (part for each in named for part in _unfused(*each, model.graph, len(traces))):
            groups.setdefault((name, record.call, turns[name, record.call]), []).append(record)
            turns[name, record.call] += 1
    return groups
