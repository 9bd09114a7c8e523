"""Finds the nodes of tensors whose names say nothing, by offering the matcher each way to join their ranks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from layerdiff.analysis.binding import bind
from layerdiff.analysis.matching.layouts import siblings
from layerdiff.analysis.ranks.shards import Key, by_tokens, fit_shards, same_values, split_fused, summed
from layerdiff.graph.node import Node
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.trace.trace import Record, Trace


@dataclass(frozen=True, eq=False)
class Offer:
    key: Key
    label: str
    parts: Sequence[Record]
    """What each rank has of it: its whole record, or a part of a fused one."""
    joined: Record


def name_groups(
    groups: Mapping[Key, Sequence[Record]], tokens: Mapping[Key, int], known: Trace, model: Model, run: Run
) -> tuple[dict[str, list[Offer]], list[Offer]]:
    """For each node, the offers that hold it, in order of calls; and all offers. `known` has the named tensors."""
    forms = list({(node.width, node.heads, node.role == "logits"): node for node in model.graph}.values())
    fusions = list({tuple(node.width for node in group): group for group in siblings(model.graph)}.values())
    offers = {
        id(offer.joined.load): offer
        for key, records in groups.items()
        for offer in _offers(key, records, forms, fusions, tokens[key])
    }
    binding = bind(replace(known, records=[*known.records, *(offer.joined for offer in offers.values())]), model, run)
    by_node = {
        name: found
        for name, source in binding.sources.items()
        if (found := [offers[mark] for stray in source.strays if (mark := id(stray.record.load)) in offers])
    }
    return by_node, list(offers.values())


def _offers(
    key: Key, records: Sequence[Record], forms: Sequence[Node], fusions: Sequence[Sequence[Node]], tokens: int
) -> Iterator[Offer]:
    def offer(parts: Sequence[Record], joined: Record, part: str = "", way: str = "") -> Offer:
        # The name keeps the ways apart where the matcher gathers a name's calls.
        return Offer(key, key[0] + part, parts, replace(joined, name=key[0] + part + way, load=lambda: joined.load()))

    if all(same_values(records[0], each) for each in records[1:]):
        yield offer(records, records[0])
        return
    wholes = [("", records)]
    for nodes in fusions:
        pieces = zip(*(split_fused(record, nodes, len(records)) for record in records), strict=False)
        wholes += [(f" {node.role}", parts) for node, parts in zip(nodes, pieces, strict=False)]
    for part, parts in wholes:
        fitting = (by_tokens(node, parts, tokens) or fit_shards(node, parts, tokens) for node in forms)
        for shards in {(each.axis if each.divided else 0, each.copies): each for each in fitting if each}.values():
            if shards.divided and shards.identical:
                yield offer(
                    parts,
                    shards.joined(0),
                    part,
                    f" (joined{' by head' * (shards.axis != -1)}{' once' * (shards.copies > 1)})",
                )
            elif not shards.divided and parts[0].shape[-1] == forms[0].width and not part:
                yield offer(parts, summed(parts), way=" (summed)")
                yield offer(parts, parts[0])
