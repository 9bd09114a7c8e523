"""Joins the records of all ranks into those of whole nodes."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

from layerdiff.analysis.binding import Binding, bind, read_run
from layerdiff.analysis.ranks.partial_sums import Summing, find_summing
from layerdiff.analysis.ranks.shards import Key, Shards, by_tokens, fit_shards, same_values, split_fused
from layerdiff.analysis.ranks.unnamed import name_groups
from layerdiff.dialects import translate
from layerdiff.dialects.torch_modules import node_of
from layerdiff.errors import InputError
from layerdiff.faults.wording import counted
from layerdiff.graph.node import Graph
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.trace.node_names import INPUT_NAMES
from layerdiff.trace.ranks import by_rank
from layerdiff.trace.renaming import FUSED
from layerdiff.trace.trace import Named, Record, Trace

_DIVIDED = ("q", "q_rope", "attn", "ffn_gate", "ffn_up", "ffn_act")


class Ranks:
    def __init__(self, trace: Trace, model: Model, fallback: Run | None) -> None:
        traces = by_rank(trace)
        self.numbers, self.model, self._trace = list(traces), model, trace
        self.run = _common_run(traces, model, fallback)
        self.shards: dict[Key, Shards] = {}
        self.left_out: list[str] = []
        """The names of the tensors that differ between ranks and could not be joined."""
        self._plain: dict[Key, Record] = {}
        self._summing: dict[str, Summing] = {}
        groups = _grouped(traces, model)
        self._places = {key: place for place, key in enumerate(groups)}
        self._labels: dict[Key, str] = {}
        """The engine's names for the tensors that were told by value."""
        repeats = Counter(name for name, _, _ in groups)
        tokens = {key: self._tokens(key[2] if key[1] is None and repeats[key[0]] > 1 else key[1]) for key in groups}
        unnamed = {key: each for key, each in groups.items() if self._is_unnamed(key[0], each)}
        for key in (key for key in groups if key not in unnamed):
            self._add(key, groups[key], tokens[key])
        if unnamed:
            self._add_by_value(unnamed, tokens)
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

    def view(self, index: int = 0, without: Collection[str] = (), by_node: bool = False) -> Trace:
        """Whole nodes, with the copies of the rank at `index`.

        Unless `by_node`, those that were told by value keep their labels, so that a check weighs the pairing too.
        """
        records = []
        for key in sorted(self.shards.keys() | self._plain.keys(), key=self._places.__getitem__):
            if key[0] in without or (by_node and self._is_unnamed(key[0], [self._plain.get(key)])):
                continue
            shards = self.shards.get(key)
            if shards and (summing := self._sums(key, shards)):
                record = summing.total(shards.records, self.model.graph[key[0]], self.model)
            else:
                record = shards.joined(index) if shards else self._plain[key]
            records.append(replace(record, name=key[0] if by_node else self._labels.get(key, key[0])))
        metadata = {key: value for key, value in self._trace.metadata.items() if key != "engine"}
        return replace(self._trace, records=records, metadata=metadata)

    def bindings(self) -> list[Binding]:
        """What each rank holds."""
        return [bind(self.view(index, by_node=True), self.model, self.run) for index in range(len(self.numbers))]

    def _tokens(self, call: int | None) -> int:
        lengths = self.run.call_lengths
        return int(lengths[call]) if call is not None and 0 <= call < len(lengths) else len(self.run)

    def _is_unnamed(self, name: str, records: Sequence[Record | None]) -> bool:
        if name in self.model.graph or name.startswith("weights.") or name in ("token_probs", *INPUT_NAMES):
            return False
        return all(each and "float" in each.type and "statistics" not in each.attributes for each in records)

    def _add_by_value(self, groups: dict[Key, list[Record]], tokens: dict[Key, int]) -> None:
        whole = {key: records for key, records in groups.items() if len(records) == len(self.numbers)}
        found, offered = name_groups(whole, tokens, self.view(), self.model, self.run)
        used = Counter(offer for offers in found.values() for offer in offers)
        for name, offers in found.items():
            for turn, offer in enumerate(offers):
                if used[offer] > 1:  # copies of a fused tensor, which the check will take apart itself
                    continue
                key = name, offer.key[1], turn
                self._places[key] = self._places[offer.key]
                self._labels[key] = offer.label
                self._add(key, list(offer.parts), tokens[offer.key])
        placed = {offer.key for offer, count in used.items() if count == 1}
        # The check says what it makes of the rest, and whether that could hide a fault.
        likeliest = {offer.key: offer.joined for offer in reversed(offered)}
        for key in (key for key in groups if key not in placed):
            self._add(key, [likeliest[key]] if key in likeliest else groups[key], tokens[key])

    def _names(self, keys: list[Key]) -> list[str]:
        return sorted({name for name, _, _ in keys}, key=self.model.graph.order.__getitem__)

    def _sums(self, key: Key, shards: Shards) -> Summing | None:
        summing = self._summing.get(self.model.graph[key[0]].role)
        return summing if summing and not shards.divided and not shards.identical else None

    def _add(self, key: Key, records: list[Record], tokens: int) -> None:
        graph, first = self.model.graph, records[0]
        node = graph[key[0]] if key[0] in graph and "statistics" not in first.attributes else None
        if node and len(records) == len(self.numbers):
            if shards := by_tokens(node, records, tokens) or fit_shards(node, records, tokens):
                self.shards[key] = shards
                return
            enough = list(accumulate(record.size for record in records[:-1]))
            if node.role in _DIVIDED and tokens * node.width in enough and records[0].size != records[-1].size:
                raise InputError(
                    f"{self._trace.origin} holds {len(records)} ranks, but {enough.index(tokens * node.width) + 1} of "
                    f"them hold all of {node.name}. Remove the ranks that an earlier, larger run left."
                )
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


def refuse_lone_rank(trace: Trace, model: Model) -> None:
    """Cut rows have one length. Rows that are the same share of different widths are those of one rank."""
    widths: dict[int, set[int]] = {}
    for record in trace.records:
        name = record.name if record.name in model.graph else node_of(record.name) or ""
        width, own = model.graph[name].width if name in model.graph else 0, record.shape[-1] if record.shape else 0
        by_head = own and width // own in record.shape[:-1]
        if 0 < own < width and width % own == 0 and not by_head and "statistics" not in record.attributes:
            widths.setdefault(width // own, set()).add(width)
    if ranks := next((share for share, each in widths.items() if len(each) > 1), None):
        raise InputError(
            f"The projections in {trace.origin} have 1/{ranks} of their columns, as in one of {ranks} tensor-parallel "
            "ranks. Pass the dumps of all ranks."
        )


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
    joined = node_of(name) or ""
    prefix, _, roles = joined.rpartition(".")
    names = (
        [f"{prefix}.{role}" for role in roles.split("+")] if joined else [each.strip() for each in name.split(FUSED)]
    )
    if name in graph or len(names) < 2 or not all(each in graph for each in names):
        return [(name, record)]
    parts = split_fused(record, [graph[each] for each in names], ranks)
    return list(zip(names, parts, strict=True)) if parts else [(name, record)]


def _grouped(traces: dict[int, Trace], model: Model) -> dict[Key, list[Record]]:
    groups: dict[Key, list[Record]] = {}
    for trace in traces.values():
        turns = Counter[tuple[str, int | None]]()
        named = translate(trace, model).records
        for name, record in (part for each in named for part in _unfused(*each, model.graph, len(traces))):
            groups.setdefault((name, record.call, turns[name, record.call]), []).append(record)
            turns[name, record.call] += 1
    return groups
