"""Lists the suspects for a region, and the narrower scopes that each could have."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from layerdiff.analysis.causes.suspect import (
    DECODE,
    FIRST_CALL,
    LATER_CALLS,
    LATER_CHUNKS,
    PREFILL,
    Rows,
    Suspect,
    from_position,
)
from layerdiff.faults.catalogue import list_faults
from layerdiff.faults.definition import Family, Fault, Site, Variant
from layerdiff.faults.edits import within_scopes
from layerdiff.graph.node import Graph, Node, Operation
from layerdiff.graph.run import Run

_SHARED_CODE = (
    {"q", "k", "v"},
    {"q", "k"},
    {"k", "v"},
    {"q", "k", "v", "attn_out"},
    {"ffn_gate", "ffn_up"},
    {"ffn_gate", "ffn_up", "ffn_out"},
    {"attn_out", "ffn_out"},
    {"q", "k", "v", "attn_out", "ffn_gate", "ffn_up", "ffn_out"},
    {"q", "k", "v", "attn_out", "ffn_gate", "ffn_up", "ffn_out", "logits"},
    {"attn_norm", "ffn_norm"},
    {"attn_norm", "ffn_norm", "final_norm"},
    {"attn_norm", "ffn_norm", "q_norm", "k_norm"},
    {"q_norm", "k_norm"},
    {"attn_post_norm", "ffn_post_norm"},
    {"attn_norm", "attn_post_norm", "ffn_norm", "ffn_post_norm"},
    {"attn_norm", "attn_post_norm", "ffn_norm", "ffn_post_norm", "final_norm"},
    {"k_cache", "scores"},
    {"v_cache", "attn"},
    {"k_cache", "v_cache"},
)
"""Operations that engines run through the same code, so that they go wrong together."""


def list_suspects(
    template: Site[Operation], nodes: Sequence[Node], current: Graph, only: Sequence[Fault] = ()
) -> list[Suspect]:
    """Every variant of every fault, or of `only` these: at each role, and at the roles that could share it."""
    latest = {node.role: node for node in nodes}
    suspects: list[Suspect] = []
    for fault in only or list_faults():
        by_form: dict[str, dict[str, Variant | Family]] = defaultdict(dict)
        for role, node in latest.items():
            if isinstance(node.operation.core, fault.on):
                site = replace(template, node=node, operation=node.operation.core)
                with np.errstate(all="ignore"):
                    variants = list(fault.variants(site))
                for variant in variants:
                    form = repr(sorted(variant.params.items()))
                    if isinstance(variant, Family):
                        by_form[f"{variant.name} {form}"][role] = variant
                    elif within_scopes(variant.edit, current[node.name]):
                        by_form[form + variant.detail * variant.solved].setdefault(role, variant)
        for variants_by_role in by_form.values():
            suspects += _combinations(fault, variants_by_role)
    widths = {role: node.width for role, node in latest.items()}
    return [replace(suspect, widths=widths) for suspect in suspects]


def _combinations(fault: Fault, by_role: dict[str, Variant | Family]) -> Iterator[Suspect]:
    shared = (frozenset(each & by_role.keys()) for each in _SHARED_CODE if len(each & by_role.keys()) > 1)
    groups: list[Collection[str]] = list(dict.fromkeys([frozenset(by_role), *shared]))
    if fault.id == "scale.constant":  # the one fault that applies everywhere
        groups = [each for each in ({"attn_out", "ffn_out"}, {"attn_norm", "ffn_norm"}) if each <= by_role.keys()]
    groups += [{role} for role in by_role if len(by_role) > 1 or not groups]
    partners = {role: each.partner for role, each in by_role.items() if isinstance(each, Variant)}
    groups = [roles for roles in groups if all(partners.get(role) not in by_role.keys() - roles for role in roles)]
    for index, roles in enumerate(groups):
        chosen = {role: variant for role, variant in by_role.items() if role in roles}
        first = next(iter(chosen.values()))
        # Faults are mostly in shared code, so of many operations that could have one, a single one is less likely.
        rare = all(each.rare for each in chosen.values()) if index == 0 else any(each.rare for each in chosen.values())
        twins = 1 if fault.id == "scale.constant" else len(by_role.keys() - {"embed"})
        if isinstance(first, Family):
            families = {role: each for role, each in chosen.items() if isinstance(each, Family)}
            yield Suspect(fault, {}, first.params, rare=rare, twins=twins, families=families).at(first.grid[0])
        else:
            edits = {role: each.edit for role, each in chosen.items() if isinstance(each, Variant)}
            yield Suspect(fault, edits, first.params, first.detail, rare, first.solved, twins)


def row_scopes(run: Run, onsets: Sequence[int]) -> list[Rows]:
    """The distinct sets of rows in which a fault may hold, the most natural first."""
    scopes, seen = [], {bytes(len(run)), b"\1" * len(run)}
    for rows in (DECODE, PREFILL, LATER_CALLS, FIRST_CALL, LATER_CHUNKS, *map(from_position, onsets)):
        if (pattern := rows.select(run).tobytes()) not in seen:
            seen.add(pattern)
            scopes.append(rows)
    return scopes


def head_scopes(suspect: Suspect, graph: Graph) -> list[Suspect]:
    counts = {graph[graph.by_role[role][0]].heads for role in suspect.edits}
    if len(counts) > 1 or suspect.heads or (count := counts.pop()) < 2:
        return []
    choices: list[tuple[int, ...]] = [(head,) for head in range(count)]
    firsts = {1, count // 2, *(graph[name].heads for name in graph.by_role.get("k", ())[:1])}
    choices += [tuple(range(first, count)) for first in firsts if 0 < first < count - 1]
    return [replace(suspect, heads=heads) for heads in choices]


def layer_scopes(suspect: Suspect, layers: Sequence[int], likely: Sequence[int]) -> list[Suspect]:
    """In one of the `likely` layers, or in a regular part of all the `layers`."""
    if len(layers) < 2:
        return []
    half = len(layers) // 2
    parts = [layers[1:], layers[:-1], layers[::2], layers[1::2], layers[:half], layers[half:]]
    choices = [*([layer] for layer in likely), *parts]
    return [
        replace(suspect, layers=each) for each in dict.fromkeys(frozenset[int | None](choice) for choice in choices)
    ]
