"""The harmless rounding that an engine may do unseen, and how to imitate it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from layerdiff.analysis.formats_in_use import cache_points, product_points
from layerdiff.faults.definition import Edit
from layerdiff.faults.edits import after, before, chain, change, reweigh, rounded
from layerdiff.faults.varieties import TiledLinear
from layerdiff.graph.attention import Cache
from layerdiff.graph.node import Operation
from layerdiff.graph.operations import Add, Linear
from layerdiff.numerics.formats import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    Q8_0,
    TRUNCATED_TF32,
    BlockFormat,
    Format,
)
from layerdiff.numerics.precision import Point, Precision
from layerdiff.weights.store import Store, Weight

_KERNEL_RESULTS = "attn_norm", "q", "k", "v", "q_rope", "k_rope", "attn", "attn_out", "ffn_norm", "ffn_act", "ffn_out"


@dataclass(frozen=True)
class Allowance:
    note: str
    precision: Precision
    imitations: list[Edit]
    """The ways in which engines do this rounding."""
    in_working_type: bool = False
    """It needs no format that the trace has not shown."""


def _on(kinds: type[Operation], edit: Edit) -> Edit:
    return lambda node: edit(node) if isinstance(node.operation.core, kinds) else None


def _in_roles(edit: Edit, *roles: str) -> Edit:
    return lambda node: edit(node) if node.role in roles else None


def _cast(store: Store, number_format: Format) -> Edit:
    def make(weight: Weight) -> Weight | None:
        narrow = store.tensors[weight.name].type in ("bfloat16", "float16" if number_format.bits > 8 else "")
        return None if narrow else weight.viewed(number_format.round)

    return chain(*(reweigh(name, make) for name in ("weight", "bias", "table", "position_table")))


def _work_in(store: Store, number_format: Format) -> list[Edit]:
    output = rounded({"output": number_format})
    styles: tuple[Edit, ...] = (
        output,
        lambda node: None if isinstance(node.operation.core, Add) else output(node),
        _in_roles(output, *_KERNEL_RESULTS),
        rounded({"output": number_format, "intermediate": number_format}),
    )
    return [chain(_cast(store, number_format), style) for style in styles]


def allowances(precision: Precision, store: Store, declared: bool) -> Iterator[Allowance]:
    """The harmless rounding that `precision` does not allow yet, the finest first."""

    def allowing(note: str, points: dict[Point, Format | BlockFormat], *imitations: Edit) -> Iterator[Allowance]:
        if (looser := precision.allowing(points)) != precision:
            yield Allowance(note, looser, list(imitations))

    for each in (FLOAT16, BFLOAT16):
        stored = _on(Cache, after(each.round))
        imitations: tuple[Edit, ...] = stored, rounded(cache_points(each)), _in_roles(stored, "v_cache")
        yield from allowing(f"The KV cache holds {each.name}", cache_points(each), *imitations)
        if declared:
            continue
        inputs = _on(Linear, rounded({"operand": each}))
        name = "TF32 or float16" if each == FLOAT16 else each.name
        imitations = (
            inputs,
            _cast(store, each),
            chain(inputs, _cast(store, each)),
            chain(_cast(store, each), rounded({"operand": each, **cache_points(each)})),
        )
        yield from allowing(f"Weights or the inputs of products are cast to {name}", product_points(each), *imitations)
        if each == FLOAT16:
            truncating = _on(Linear, chain(before(0, TRUNCATED_TF32.round), _cast(store, TRUNCATED_TF32)))
            yield from allowing("The inputs of products are cut to TF32", product_points(TRUNCATED_TF32), truncating)
        if precision.working.bits > each.bits:
            yield Allowance(f"The engine works in {each.name}", replace(precision, working=each), _work_in(store, each))
    yield from allowing("The KV cache is quantised to 8 bits", {"cache": Q8_0}, _on(Cache, after(Q8_0.round)))
    if not precision.quantised_operands and any(tensor.block > 1 for tensor in store.tensors.values()):
        imitation = _on(Linear, rounded({"operand": Q8_0}))
        yield Allowance("Activations are quantised to 8 bits", replace(precision, quantised_operands=True), [imitation])
    for block in (64, 128, 256) if precision.quantised_operands else ():
        if block > precision.operand_block:
            imitation = _on(Linear, rounded({"operand": replace(Q8_0, block=block)}))
            looser = replace(precision, operand_block=block)
            yield Allowance(f"Activations are quantised in blocks of {block}", looser, [imitation])
    working = precision.working
    for tile in (256, 128, 64, 32, 16, 8) if working != FLOAT32 else ():
        if precision.at("partial_sum") == FLOAT32 or tile < precision.tile:
            looser = replace(precision.allowing({"partial_sum": working}), tile=tile)
            tiled = (change(TiledLinear, tile=tile, sum_format=working, rounds_parts=parts) for parts in (False, True))
            imitated = [
                chain(_on(Linear, chain(_cast(store, working), each)), rounded({"output": working})) for each in tiled
            ]
            yield Allowance(f"Partial sums of products are kept in {working.name}", looser, imitated, tile >= 16)
