"""Kernels that miss a part of their work, or put it in the wrong place."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from layerdiff.faults.definition import Edit, Site, Variant, fault
from layerdiff.faults.edits import after, around, before, by_call, change, moving_rows, with_extra
from layerdiff.faults.places import earlier_values, place_text, relative
from layerdiff.faults.solvers import match_columns, match_rows, term_factors
from layerdiff.faults.varieties import OddNorm, OddRope
from layerdiff.faults.wording import counted, moves, ranges
from layerdiff.graph.attention import Attending, Cache, Mix, Scores
from layerdiff.graph.node import Context, Node, Operation
from layerdiff.graph.operations import Activation, Add, Embed, Linear, Norm, Positions
from layerdiff.graph.rope import Rope
from layerdiff.numerics.formats import Array

_TILES = (8, 16, 32, 64, 128, 256, 512)
_SUM = "every term of the sum, once"
_BOUNDS = "check the loop bounds, the last partial tile, and the reduction across threads or ranks"


def _keeping(count: Callable[[int], int], values: Array) -> Array:
    kept: Array = values * (np.arange(values.shape[-1]) < count(values.shape[-1]))
    return kept


def _tails(size: int, width: int) -> dict[str, Callable[[int], int]]:
    """Ways to stop early in a loop over `size` things, as functions of the size."""
    forms: dict[str, Callable[[int], int]] = {
        "the last one": lambda size: size - 1,
        "the second half": lambda size: size // 2,
    }
    for tile in _TILES:
        if size > tile:
            if size % tile:
                forms[f"those after the last whole tile of {tile}"] = partial(
                    lambda tile, size: size // tile * tile, tile
                )
            elif tile <= 64:
                forms[f"the last {tile}"] = partial(lambda tile, size: size - tile, tile)
    for limit in {width, 1024}:
        if size > limit:
            forms[f"those from {limit} on"] = partial(min, limit)
    return forms


@fault(
    "kernel.missing_terms",
    (Linear, Norm, Scores, Mix),
    does="Terms are missing from a sum",
    needs=_SUM,
    fix=_BOUNDS,
    in_experts=True,
)
def _missing_terms(site: Site[Operation]) -> Iterator[Variant]:
    operation, heads = site.operation, site.node.heads

    def by_head(count: Callable[[int], int], values: Array) -> Array:
        return _keeping(count, values.reshape(*values.shape[:2], heads, -1)).reshape(values.shape)

    if isinstance(operation, Linear):
        for form, count in _tails(operation.weight.shape[1], site.graph["embed"].width).items():
            rare = site.node.role not in ("ffn_out", "attn_out") and form != "the last one"
            yield Variant(before(0, partial(_keeping, count)), form, {"terms": form}, rare)
    elif isinstance(operation, Norm):
        size = operation.weight.shape[0]
        counts = {count(size) for count in _tails(size, size).values()} | {tile for tile in _TILES if tile < size}
        for first in sorted(counts):
            yield Variant(
                change(OddNorm, summed=slice(first)), f"only the first {first} squares", {"first": first}, True
            )
    elif isinstance(operation, Scores):
        for form, count in _tails(operation.head_size, 32).items():
            yield Variant(before(0, partial(by_head, count)), f"of each head's values, {form}", {"terms": form}, True)
    for onset in site.onsets if isinstance(operation, Attending) else ():
        if onset % 8 and site.run.call_start[onset] == onset:  # no kernel has such a bound: it is the call that differs
            continue
        cut = partial(by_head, partial(min, onset))
        edit = after(cut) if isinstance(operation, Scores) else before(0, cut)
        yield Variant(edit, f"keys from {onset} on count as zero", {"keys": onset})


@fault("kernel.terms", Linear, does="Terms of the product are missing or counted twice", needs=_SUM, fix=_BOUNDS)
def _terms(site: Site[Linear]) -> Iterator[Variant]:
    if (evidence := site.own) and site.node.role != "logits":
        inputs = evidence.value(site.node.inputs[0])[evidence.rows]
        factors = term_factors(evidence, inputs, site.operation.weight.read(site.store))
        if (factors == 1).any() and (factors != 1).any():
            factors = factors.clip(0, 2)
            parts = [
                f"{counted('term', np.flatnonzero(factors == value))} {verb}"
                for value, verb in ((0, "missing"), (2, "doubled"))
                if value in factors
            ]
            edit = before(0, partial(np.multiply, factors))
            yield Variant(
                lambda node: edit(node) if site.graph[node.inputs[0]].width == len(factors) else None,
                "; ".join(parts),
                solved=True,
            )


@fault(
    "kernel.unwritten",
    Operation,
    does="A part of the output is never written",
    needs="every row and column of the output",
    fix="check the launch size and the bounds of the last tile",
)
def _unwritten(site: Site[Operation]) -> Iterator[Variant]:
    def zeroing(rows: Array, columns: Array) -> Edit:
        def compute(inner: Operation, context: Context, *inputs: Array) -> Array:
            values = inner.apply(context, *inputs)
            return np.where(np.isin(context.rows, rows)[:, None] & np.resize(columns, values.shape[-1]), 0, values)

        return around(compute)

    def without_tail_rows(tile: int, inner: Operation, context: Context, *inputs: Array) -> Array:
        run = context.run
        tail = (run.positions - run.call_start >= (run.call_stop - run.call_start) // tile * tile) & ~run.decoding
        return np.where(tail[context.rows, None], 0, inner.apply(context, *inputs))

    node = site.node
    if isinstance(site.operation, Cache) or not node.width:
        return
    lacks_rows = bool(site.onsets or site.run.decoding.any())
    if evidence := site.own:
        empty = evidence.observed == 0
        columns, rows = empty[evidence.wrong].all(axis=0), empty.all(axis=1)
        if columns.any() and not columns.all():
            edit = after(lambda values: values * np.resize(~columns, values.shape[-1]))
            yield Variant(
                edit, counted("column", np.flatnonzero(columns)), {"columns": ranges(np.flatnonzero(columns))}
            )
        if lacks_rows := bool(rows.any() and not rows.all()):
            yield Variant(
                zeroing(evidence.rows[rows], np.ones(1, bool)),
                f"the rows at {counted('position', evidence.rows[rows])}",
                solved=True,
            )
    elif isinstance(site.operation, Linear | Mix | Activation):
        forms = _tails(node.width, node.width)
        if node.heads:
            forms["the last head"] = lambda width: width - width // node.heads
        for form, count in forms.items():
            yield Variant(after(partial(_keeping, count)), f"of the columns, {form}", {"columns": form}, rare=True)
    for tile in (4, 8, 16, 32) if lacks_rows and isinstance(site.operation, Linear | Mix | Activation) else ():
        edit = around(partial(without_tail_rows, tile))
        yield Variant(edit, f"the rows of a prefill call after its last whole tile of {tile}", {"rows": tile}, True)


@fault(
    "kernel.stale_output",
    (Linear, Norm, Activation, Mix, Rope),
    does="The output buffer keeps, or is added to, what it held before",
    needs="an output that depends on the inputs alone",
    fix="overwrite the whole buffer (beta = 0), or clear it first",
)
def _stale_output(site: Site[Operation]) -> Iterator[Variant]:
    def keeping_old(columns: Array, new: Array, old: Array) -> Array:
        return np.where(columns, old, new)

    graph, node, evidence = site.graph, site.node, site.own
    for role, step in (
        earlier_values(graph, node, node.width) if evidence or node.role in ("attn_out", "ffn_out") else ()
    ):
        find, name = relative(graph, role, step), place_text(role, step)
        if site.evidence or role == node.role or not step:
            yield Variant(with_extra(find, np.add), f"it is added to {name}", {"added": name}, rare=True)
        if evidence and (source := find(node)):
            same = (evidence.value(source.name)[evidence.rows] == evidence.observed)[evidence.wrong].all(axis=0)
            if same.any() and not same.all() and evidence.observed[:, same].any():
                edit = with_extra(find, partial(keeping_old, same))
                yield Variant(
                    edit, f"{counted('column', np.flatnonzero(same))} hold {name}", {"kept": name}, solved=True
                )


@fault(
    "kernel.wrong_row",
    (Embed, Linear, Norm, Activation, Mix),
    does="Tokens get the result of another token",
    needs="one row for each token, in order",
    fix="check the row stride and the offset of the token in the batch",
)
def _wrong_row(site: Site[Operation]) -> Iterator[Variant]:
    forms: dict[str, Positions] = {
        "the previous one": lambda run: (run.positions - 1).clip(0),
        "the next one": lambda run: np.minimum(run.positions + 1, run.call_stop - 1),
        "the first of the call": lambda run: run.call_start,
        "the last of the call": lambda run: run.call_stop - 1,
    }
    for form, source in forms.items() if site.own or site.node.role in ("embed", "final_norm") else ():
        yield Variant(moving_rows(source), form, {"row": form}, rare=True)
    if site.own and (found := match_rows(site.own)) is not None:
        yield Variant(moving_rows(lambda run: found), f"token {moves(found.tolist())}", solved=True)


@fault(
    "kernel.head_stride",
    (Linear, Mix),
    does="Heads are split or merged by a reshape that lacks its transpose",
    needs="[tokens, heads, size] and [heads, tokens, size] are different orders in memory",
    fix="transpose, or make the tensor contiguous, before the reshape",
)
def _head_stride(site: Site[Operation]) -> Iterator[Variant]:
    def edit(node: Node) -> Node | None:
        if isinstance(node.operation.core, Mix):
            return by_call(lambda values: values.reshape(*values.shape[:2], node.heads, -1).swapaxes(1, 2))(node)
        return by_call(lambda values: values.reshape(len(values), node.heads, values.shape[1], -1).swapaxes(1, 2))(node)

    if site.node.heads:
        yield Variant(edit, rare=isinstance(site.operation, Linear))


@fault(
    "kernel.output_order",
    (Norm, Activation, Mix, Rope, Add),
    does="The output's columns are in the wrong order",
    needs="each value in its own column",
    fix="check the index arithmetic of the kernel's stores",
)
def _output_order(site: Site[Operation]) -> Iterator[Variant]:
    if site.own and (order := match_columns(site.own, site.own.expected)) is not None:
        edit = after(partial(np.take, indices=order, axis=-1))
        yield Variant(
            lambda node: edit(node) if node.width == len(order) else None,
            f"{counted('column', np.flatnonzero(order != np.arange(len(order))))} moved",
            solved=True,
        )


@fault(
    "kernel.in_place",
    Rope,
    does="RoPE overwrites the first value of a pair before the second has read it",
    needs="both values of a pair computed from the old ones",
    fix="load both values before storing either",
)
def _in_place(site: Site[Rope]) -> Iterator[Variant]:
    yield Variant(change(OddRope, in_place=True))
