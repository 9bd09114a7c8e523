"""The harmless rounding that an engine may do unseen, and how to imitate it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial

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
    Array,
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
    @lru_cache(maxsize=2)  # the imitations that share this edit read a weight and its bias one after the other
    def read(weight: Weight, source: Store) -> Array:
        return number_format.round(weight.read(source))

    def make(weight: Weight) -> Weight | None:
        narrow = store.tensors[weight.name].type in ("bfloat16", "float16" if number_format.bits > 8 else "")
        return None if narrow else replace(weight, reader=partial(read, weight), order=None)

    return chain(*(reweigh(name, make) for name in ("weight", "bias", "table", "position_table")))


def _work_in(number_format: Format, cast: Edit) -> list[Edit]:
    output = rounded({"output": number_format})
    styles: tuple[Edit, ...] = (
        output,
        lambda node: None if isinstance(node.operation.core, Add) else output(node),
        _in_roles(output, *_KERNEL_RESULTS),
        rounded({"output": number_format, "intermediate": number_format}),
    )
    return [chain(cast, style) for style in styles]


def allowances(precision: Precision, store: Store, declared: bool) -> Iterator[Allowance]:
    """The harmless rounding that `precision` does not allow yet, the finest first."""

    def allowing(note: str, points: dict[Point, Format | BlockFormat], *imitations: Edit) -> Iterator[Allowance]:
        if (looser := precision.allowing(points)) != precision:
            yield Allowance(note, looser, list(imitations))

    for each in (FLOAT16, BFLOAT16):
        stored, points = _on(Cache, after(each.round)), cache_points(each)
        online = rounded({"cache": each, "query": each})  # it rounds other probabilities than the final ones
        imitations: tuple[Edit, ...] = stored, rounded(points), online, _in_roles(stored, "v_cache")
        yield from allowing(f"The KV cache holds {each.name}", points, *imitations)
        if declared:
            continue
        inputs, cast = _on(Linear, rounded({"operand": each})), _cast(store, each)
        name = "TF32 or float16" if each == FLOAT16 else each.name
        imitations = inputs, cast, chain(inputs, cast), chain(cast, rounded({"operand": each, **points}))
        yield from allowing(f"Weights or the inputs of products are cast to {name}", product_points(each), *imitations)
        if each == FLOAT16:
            truncating = _on(Linear, chain(before(0, TRUNCATED_TF32.round), _cast(store, TRUNCATED_TF32)))
            yield from allowing("The inputs of products are cut to TF32", product_points(TRUNCATED_TF32), truncating)
        if precision.working.bits > each.bits:
            yield Allowance(f"The engine works in {each.name}", replace(precision, working=each), _work_in(each, cast))
    yield from allowing("The KV cache is quantised to 8 bits", {"cache": Q8_0}, _on(Cache, after(Q8_0.round)))
    if any(tensor.block > 1 for tensor in store.tensors.values()):
        yield from _quantised_activations(precision)
    if precision.working != FLOAT32:
        yield from _partial_sums(precision, _cast(store, precision.working))


def _quantised_activations(precision: Precision) -> Iterator[Allowance]:
    larger = [block for block in (64, 128, 256) if block > precision.operand_block]
    for block in larger if precision.quantised_operands else [Q8_0.block]:
        looser = replace(precision, quantised_operands=True, operand_block=block)
        imitation = _on(Linear, rounded({"operand": replace(Q8_0, block=block)}))
        yield Allowance(f"Activations are quantised to 8 bits, in blocks of {block}", looser, [imitation])


def _partial_sums(precision: Precision, cast: Edit) -> Iterator[Allowance]:
    working = precision.working
    for tile in (256, 128, 64, 32, 16, 8):
        if precision.at("partial_sum") == FLOAT32 or tile < precision.tile:
            looser = replace(precision.allowing({"partial_sum": working}), tile=tile)
            tiled = (change(TiledLinear, tile=tile, sum_format=working, rounds_parts=parts) for parts in (False, True))
            imitated = [chain(_on(Linear, chain(cast, each)), rounded({"output": working})) for each in tiled]
            yield Allowance(f"Partial sums of products are kept in {working.name}", looser, imitated, tile >= 16)
