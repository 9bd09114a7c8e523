"""Heads that read, or end up in, the wrong place."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from layerdiff.faults.definition import Evidence, Site, Variant, fault
from layerdiff.faults.edits import after, change
from layerdiff.faults.solvers import match_columns
from layerdiff.graph.attention import Attending, Mix, Scores
from layerdiff.numerics.formats import Array

_NEEDS = "query head h reads KV head h // (heads / KV heads)"
_FIX = "repeat each KV head in place (repeat_interleave), and check the divisor"


def _kv_heads(site: Site[Attending]) -> int:
    return site.graph[site.node.inputs[1]].heads


@fault(
    "head_mapping.tiled",
    (Scores, Mix),
    does="Query head h reads KV head h mod the number of KV heads",
    needs=_NEEDS,
    fix=_FIX,
)
def _tiled(site: Site[Attending]) -> Iterator[Variant]:
    tiled = tuple(head % _kv_heads(site) for head in range(site.node.heads))
    if tiled != site.operation.head_map:
        yield Variant(change(head_map=tiled))


@fault("head_mapping.other", (Scores, Mix), does="Query heads read the wrong KV heads", needs=_NEEDS, fix=_FIX)
def _other(site: Site[Attending]) -> Iterator[Variant]:
    count, right, heads = _kv_heads(site), np.array(site.operation.head_map), np.arange(site.node.heads)
    common = [0 * heads, (right + 1) % count]
    rare = [
        heads.clip(max=count - 1),
        (heads // count).clip(max=count - 1),
        (right - 1) % count,
        count - 1 - right,
        np.roll(right, 1),
        np.roll(right, -1),
        np.append(right[1:], right[-1]),
        0 * heads + count - 1,
    ]
    evidence = site.evidence
    if (
        evidence
        and isinstance(evidence.node.operation.core, Attending)
        and evidence.observed.shape[1] >= evidence.node.width
    ):
        common += _best_maps(site, evidence, count)
    for index, head_map in enumerate(tuple(each.tolist()) for each in common + rare):
        if head_map not in (tuple(right), tuple(heads % count)):
            yield Variant(
                change(head_map=head_map), f"they read {list(head_map)}", {"map": head_map}, index >= len(common)
            )


def _best_maps(site: Site[Attending], evidence: Evidence, count: int) -> list[Array]:
    """The KV head that fits each query head best: for this node alone, and for keys and values together."""
    maps = []
    for nodes in ([site.node], [site.graph.sibling(site.node, role) for role in ("scores", "attn")]):
        edits = [change(head_map=(head,) * site.node.heads) for head in range(count)]
        outputs = evidence.outputs([{node.name: edit(node) or node for node in nodes if node} for edit in edits])
        errors = np.nan_to_num(np.abs(outputs - evidence.observed), posinf=0)[:, evidence.wrong]
        maps.append(errors.reshape(count, errors.shape[1], site.node.heads, -1).sum(axis=(1, 3)).argmin(axis=0))
    return maps


@fault(
    "head_mapping.order",
    Mix,
    does="The heads' outputs are joined in the wrong order",
    needs="head h fills columns h × size to (h + 1) × size",
    fix="check the reshape that merges groups and heads",
)
def _order(site: Site[Mix]) -> Iterator[Variant]:
    heads, size = np.arange(site.node.heads), site.operation.head_size
    orders = [heads.reshape(_kv_heads(site), -1).T.ravel(), heads.reshape(-1, _kv_heads(site)).T.ravel(), heads[::-1]]
    if site.own and (columns := match_columns(site.own, site.own.expected)) is not None:
        orders.insert(0, np.median(columns.reshape(-1, size), axis=1).astype(int) // size)
    for index, order in enumerate(orders):
        if (order != heads).any():
            picked = (order[:, None] * size + np.arange(size)).ravel()
            edit = after(partial(np.take, indices=picked, axis=-1))
            yield Variant(edit, f"the order is {order.tolist()}", {"order": tuple(order.tolist())}, rare=index > 0)
