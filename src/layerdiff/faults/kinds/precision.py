"""Overflow, and rounding that does harm."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from layerdiff.faults.definition import Site, Variant, fault
from layerdiff.faults.edits import after, chain, change, rebuild, rounded, view_gain
from layerdiff.faults.varieties import OddNorm, OddSoftmax, TiledLinear
from layerdiff.graph.attention import Attending, Cache, Mix, Scores, Softmax
from layerdiff.graph.node import Operation
from layerdiff.graph.operations import Activation, Add, Embed, Linear, Norm
from layerdiff.graph.rope import Rope
from layerdiff.numerics.formats import (
    BFLOAT16,
    FLOAT8_E4M3,
    FLOAT8_E5M2,
    FLOAT16,
    Array,
    BlockFormat,
    Format,
    Truncated,
)
from layerdiff.numerics.precision import Point

_TRUNCATION_ERROR = 0.1
_SMALL_ERROR = 0.3  # rounding alone makes no larger error than this in one operation


@fault(
    "precision.overflow",
    (Linear, Scores, Add, Norm, Activation),
    does="A value overflows float16",
    needs="room for values beyond 65,504 at this point",
    fix="keep this value in float32 or bfloat16, or scale it down first",
    in_experts=True,
)
def _overflow(site: Site[Operation]) -> Iterator[Variant]:
    operation = site.operation
    if isinstance(operation, Norm):
        yield Variant(rounded({"square": FLOAT16}), "the squares in the norm", {"in": "squares"})
        yield Variant(change(OddNorm, largest_sum=FLOAT16.largest), "the norm's sum of squares", {"in": "sum"})
    if not np.isfinite(site.error):
        yield Variant(rounded({"output": FLOAT16}), "the result", {"in": "result"})
        if isinstance(operation, Scores):
            yield Variant(rounded({"intermediate": FLOAT16}), "the product, before it is scaled", {"in": "product"})


@fault(
    "precision.softmax_overflow",
    Softmax,
    does="The softmax does not subtract the largest score, and its exponentials overflow",
    needs="exp(score − largest score)",
    fix="subtract each row's maximum first",
)
def _softmax_overflow(site: Site[Softmax]) -> Iterator[Variant]:
    def unshifted(narrow: bool, scores: Array) -> Array:
        weights = FLOAT16.round(np.exp(scores)) if narrow else np.exp(scores)
        result: Array = weights / weights.sum(axis=-1, keepdims=True)
        return result

    for narrow, name in enumerate(("float32", "float16")) if not np.isfinite(site.error) else ():
        yield Variant(change(OddSoftmax, form=partial(unshifted, bool(narrow))), f"in {name}", {"format": name})


@fault(
    "precision.rope_angles",
    Rope,
    does="RoPE's angles are computed in 16 bits",
    needs="positions, frequencies and their product in float32",
    fix="compute the angles in float32; do not cast the frequency buffer with the model",
)
def _rope_angles(site: Site[Rope]) -> Iterator[Variant]:
    def narrow_positions(number_format: Format, rope: Rope) -> Rope:
        return replace(rope, positions=lambda run: number_format.round(rope.positions(run)))

    for each in (BFLOAT16, FLOAT16):
        positions = rebuild(partial(narrow_positions, each))
        forms = {
            "frequencies and angles": chain(positions, rounded({"frequency": each, "angle": each})),
            "frequencies": rounded({"frequency": each}),
            "angles": rounded({"angle": each}),
            "positions": positions,
        }
        for form, edit in forms.items():
            yield Variant(
                edit, f"{form} in {each.name}", {"format": each.name, "rounded": form}, rare=form == "positions"
            )


@fault(
    "precision.running_sum",
    Linear,
    does="The product's running sum is kept in 16 bits",
    needs="a float32 accumulator",
    fix="accumulate in float32",
)
def _running_sum(site: Site[Linear]) -> Iterator[Variant]:
    # Its errors look like no other fault's, and it takes a step for each term of the product.
    if site.own and site.node.role != "logits":
        for each in (each for each in (FLOAT16, BFLOAT16) if each.spread < site.error < 100 * each.spread):
            for tile, parts in product((1, 8, 16, 32, 64), (False, True)):
                edit = change(TiledLinear, tile=tile, sum_format=each, rounds_parts=parts)
                detail = (
                    f"in {each.name}, after every {tile} terms" if tile > 1 else f"in {each.name}, after every term"
                )
                yield Variant(edit, detail, {"format": each.name, "tile": tile, "parts": parts}, rare=True)


@fault(
    "precision.truncated",
    (Embed, Linear, Norm, Rope, Mix, Activation, Add),
    does="Values are cut to bfloat16 and not rounded, so each comes out a little too small",
    needs="rounding to the nearest value",
    fix="add 0x7FFF and the lowest kept bit before shifting, or use the library's conversion",
)
def _truncated(site: Site[Operation]) -> Iterator[Variant]:
    # Where an engine cuts is not known, so only the mean loss is imitated. The rest is as large as rounding's noise.
    kept = 1 - Truncated(BFLOAT16.name, BFLOAT16.bits).shrink
    for cuts in (1, 2, 3) if site.working == BFLOAT16 and site.error < _TRUNCATION_ERROR else ():
        edit = after(partial(np.multiply, np.float32(kept if isinstance(site.operation, Add) else kept**cuts)))
        yield Variant(edit, f"by about {1 - kept**cuts:.1%} in each operation", {"cuts": cuts}, rare=cuts > 2)


@fault(
    "precision.embedding_scale",
    Embed,
    does="The embedding's scale is rounded to 16 bits in an engine that works in more",
    needs="the scale in the working type",
    fix="compute the scale in the type of the activations",
)
def _embedding_scale(site: Site[Embed]) -> Iterator[Variant]:
    right = site.operation.scale
    for each in (BFLOAT16, FLOAT16):
        if (scale := float(each.round(np.full(1, right, np.float32))[0])) != right:
            yield Variant(change(scale=scale), f"{scale:g} in {each.name}, not {right:g}", {"format": each.name})


@fault(
    "precision.narrow",
    Operation,
    does="A value is rounded to a much narrower format than the rest of the engine uses",
    needs="at least the working type",
    fix="find the cast, and remove it or widen it",
)
def _narrow(site: Site[Operation]) -> Iterator[Variant]:
    formats: list[Format | BlockFormat] = [FLOAT8_E4M3, FLOAT8_E5M2, BlockFormat("int8 for each row", 1 << 30, 127)]
    points: list[Point] = ["output"] if site.own or isinstance(site.operation, Cache | Softmax) else []
    if isinstance(site.operation, Rope):
        formats, points = [BFLOAT16, FLOAT16], ["table"]
    elif site.own and isinstance(site.operation, Linear | Mix):
        points.append("operand" if isinstance(site.operation, Linear) else "probability")
    if site.own and not isinstance(site.operation, Linear | Attending | Cache | Rope):
        formats += [BFLOAT16, FLOAT16]
        for each in (BFLOAT16, FLOAT16) if isinstance(site.operation, Norm) else ():
            edit = chain(change(OddNorm, normal_format=each), view_gain(each.round))
            yield Variant(
                edit, f"the norm's weight is applied in {each.name}", {"at": "weight", "format": each.name}, True
            )
    for point in points if site.error < _SMALL_ERROR else ():
        for narrow in formats:
            yield Variant(
                rounded({point: narrow}), f"the {point} in {narrow.name}", {"at": point, "format": narrow.name}, True
            )
