"""Quantised blocks that are decoded wrongly. Each fault rewrites the bytes, and the right decoder reads the result."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from layerdiff.faults.definition import Site, Variant, fault
from layerdiff.faults.edits import reweigh
from layerdiff.graph.node import Operation
from layerdiff.graph.operations import Embed, Linear
from layerdiff.numerics.formats import Array
from layerdiff.weights.store import Weight
from layerdiff.weights.tensor import StoredTensor

_NEEDS = "the block layout that ggml defines for this type"
_ON = (Linear, Embed)

_FIELDS: dict[str, dict[str, slice]] = {
    "Q4_0": {"scale": slice(0, 2), "nibbles": slice(2, 18)},
    "IQ4_NL": {"scale": slice(0, 2), "nibbles": slice(2, 18)},
    "Q4_1": {"scale": slice(0, 2), "minimum": slice(2, 4), "nibbles": slice(4, 20)},
    "Q5_0": {"scale": slice(0, 2), "high": slice(2, 6), "nibbles": slice(6, 22)},
    "Q5_1": {"scale": slice(0, 2), "minimum": slice(2, 4), "high": slice(4, 8), "nibbles": slice(8, 24)},
    "Q8_0": {"scale": slice(0, 2), "bytes": slice(2, 34)},
    "Q4_K": {"scale": slice(0, 2), "minimum": slice(2, 4), "packed": slice(4, 12), "nibbles": slice(16, 144)},
    "Q5_K": {
        "scale": slice(0, 2),
        "minimum": slice(2, 4),
        "packed": slice(4, 12),
        "high": slice(16, 48),
        "nibbles": slice(48, 176),
    },
    "Q6_K": {"nibbles": slice(0, 128), "high": slice(128, 192), "scale": slice(208, 210)},
}

Decode = Callable[[StoredTensor], Array]


def _rewritten(field: str, rewrite: Callable[[Array], Array | int], tensor: StoredTensor) -> Array:
    """Decode `tensor` with one field `[rows, blocks, bytes]` of its blocks rewritten."""
    raw = tensor.raw()
    blocks, place = raw.reshape(len(raw), tensor.shape[-1] // tensor.block, -1), _FIELDS[tensor.type][field]
    blocks[..., place] = rewrite(blocks[..., place].copy())
    return tensor.decode(raw)


def _decoding(site: Site[Operation], field: str, decode: Decode, form: str, rare: bool = False) -> Iterator[Variant]:
    """Variants for all types that have `field`, and for each alone: kernels are written type by type."""
    tensors = site.store.tensors
    types = sorted({tensor.type for tensor in tensors.values() if field in _FIELDS.get(tensor.type, ())})

    def make(chosen: list[str], weight: Weight) -> Weight | None:
        if tensors[weight.name].type not in chosen:
            return None
        return replace(weight, reader=lambda store: decode(store.tensors[weight.name])[weight.outputs])

    for chosen in [types, *([name] for name in types if len(types) > 1)] if types else ():
        edit = reweigh("table" if isinstance(site.operation, Embed) else "weight", partial(make, chosen))
        yield Variant(edit, f"{form} ({', '.join(chosen)})", {"form": form, "types": tuple(chosen)}, rare)


def _rewriting(
    site: Site[Operation], field: str, rewrite: Callable[[Array], Array | int], form: str, rare: bool = False
) -> Iterator[Variant]:
    return _decoding(site, field, partial(_rewritten, field, rewrite), form, rare)


@fault(
    "dequantization.order",
    _ON,
    does="The values inside a block are decoded in the wrong order",
    needs="the low nibbles of a block's bytes first, then their high nibbles",
    fix="let byte j give values j and j + half the group",
    in_experts=True,
)
def _order(site: Site[Operation]) -> Iterator[Variant]:
    def neighbours(low_first: bool, tensor: StoredTensor) -> Array:
        group = {"Q4_K": 64, "Q5_K": 64, "Q6_K": 128}.get(tensor.type, 32)
        halves = tensor.read().reshape(-1, 2, group // 2)[:, :: 1 if low_first else -1]
        return halves.swapaxes(1, 2).reshape(tensor.shape)

    def neighbouring_nibbles(codes: Array) -> Array:
        values = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], 2, -1)
        packed: Array = values[..., 0, :] | values[..., 1, :] << 4
        return packed

    yield from _decoding(site, "nibbles", partial(neighbours, True), "nibbles as neighbours")
    yield from _decoding(site, "nibbles", partial(neighbours, False), "nibbles as neighbours, high first", True)
    yield from _rewriting(site, "nibbles", neighbouring_nibbles, "nibbles as neighbours, other bits in place", True)
    yield from _rewriting(site, "nibbles", lambda codes: codes << 4 | codes >> 4, "high nibble first")


@fault(
    "dequantization.zero_point",
    _ON,
    does="Quantised codes are decoded with the wrong zero point",
    needs=_NEEDS,
    fix="subtract the type's own offset (8 for Q4_0, 16 for Q5_0), or apply the block's minimum with its sign",
    in_experts=True,
)
def _zero_point(site: Site[Operation]) -> Iterator[Variant]:
    def shifted(field: str, steps: int, tensor: StoredTensor) -> Array:
        step = _rewritten(field, lambda _: 0x11 if field == "nibbles" else 1, tensor) - _rewritten(
            field, lambda _: 0, tensor
        )
        values: Array = tensor.read() + steps * step
        return values

    for field, shifts in {"nibbles": (-1, 1, 8, -8, 16, 32), "bytes": (-1, 1, -128, 128)}.items():
        for steps in shifts:
            yield from _decoding(
                site, field, partial(shifted, field, steps), f"every code {steps:+}", steps not in (-1, 1, 8)
            )
    yield from _rewriting(site, "minimum", lambda _: 0, "minimum ignored")
    yield from _rewriting(
        site, "minimum", lambda bits: bits ^ np.array([0, 0x80], np.uint8), "minimum with the wrong sign"
    )


@fault(
    "dequantization.sign",
    _ON,
    does="Quantised codes are read with the wrong signedness",
    needs=_NEEDS,
    fix="read Q8_0 codes as signed bytes, and nibbles as unsigned",
    in_experts=True,
)
def _sign(site: Site[Operation]) -> Iterator[Variant]:
    def unsigned(tensor: StoredTensor) -> Array:
        values: Array = tensor.read() + 256 * _rewritten("bytes", lambda codes: codes >> 7, tensor)
        return values

    yield from _decoding(site, "bytes", unsigned, "bytes as unsigned")
    yield from _rewriting(site, "bytes", lambda codes: codes ^ 0x80, "bytes as unsigned, less 128", True)
    yield from _rewriting(site, "nibbles", lambda codes: codes ^ 0x88, "nibbles as two's complement")


@fault(
    "dequantization.scale",
    _ON,
    does="Blocks are decoded with the wrong scale",
    needs=_NEEDS,
    fix="read each block's own scale, as a signed float16",
    in_experts=True,
)
def _scale(site: Site[Operation]) -> Iterator[Variant]:
    def as_bfloat16(tensor: StoredTensor) -> Array:
        bits = (
            tensor.raw()
            .reshape(tensor.shape[0], tensor.shape[-1] // tensor.block, -1)[..., _FIELDS[tensor.type]["scale"]]
            .copy()
        )
        factor = (bits.view("<u2").astype(np.uint32) << 16).view(np.float32) / bits.view("<f2")
        values: Array = tensor.read() * np.nan_to_num(factor[..., 0]).repeat(tensor.block, axis=1)
        return values

    yield from _rewriting(site, "scale", lambda bits: bits & np.array([0xFF, 0x7F], np.uint8), "its sign is lost")
    yield from _rewriting(site, "scale", lambda bits: bits[:, :1], "the first block's, for the whole row")
    yield from _rewriting(site, "scale", partial(np.roll, shift=1, axis=1), "the previous block's", True)
    yield from _rewriting(site, "scale", partial(np.roll, shift=-1, axis=1), "the next block's", True)
    yield from _rewriting(site, "packed", lambda bits: bits & 63, "the upper bits of the packed scales are lost")
    yield from _decoding(site, "scale", as_bfloat16, "read as bfloat16", True)


@fault(
    "dequantization.high_bits",
    _ON,
    does="The high bits of quantised codes are read wrongly",
    needs=_NEEDS,
    fix="check which bit of the high-bit field belongs to which value",
    in_experts=True,
)
def _high_bits(site: Site[Operation]) -> Iterator[Variant]:
    yield from _rewriting(site, "high", lambda _: 0, "ignored")
    yield from _rewriting(site, "high", np.invert, "inverted", True)
    yield from _rewriting(
        site, "high", lambda bits: np.packbits(np.unpackbits(bits, axis=-1)[..., ::-1], axis=-1), "in reverse", True
    )
    yield from _rewriting(
        site,
        "high",
        lambda bits: np.packbits(np.unpackbits(bits, axis=-1), axis=-1, bitorder="little"),
        "in reverse within each byte",
        True,
    )
    yield from _rewriting(site, "high", lambda bits: bits[..., ::-1], "with their bytes swapped", True)
