"""Dot products of bytes, four to a lane, with the best instruction that the CPU has."""

from collections.abc import Callable

from layerdiff.engine.cpu.target import ARM, FEATURES, WIDE
from layerdiff.engine.cpu.vectors import I8, I16, I32, Value

_BITS = 512 if WIDE else 256 if "avx2" in FEATURES else 128
_HAS_VNNI = "avx512vnni" in FEATURES if WIDE else "avxvnni" in FEATURES
_HAS_SDOT = ARM and "dotprod" in FEATURES

SIGNED_CODES = _HAS_SDOT
"""Whether `add_dots` reads codes as signed, which matters only to those of 8 bits."""


def add_dots(sums: Value, codes: Value, inputs: Value, bits: int) -> Value:
    """`sums` plus, in each lane, the products of its four codes of `bits` bits with the four signed bytes `inputs`.

    All three hold 32 bits in a lane.
    """
    inputs = codes.like(inputs)
    if _HAS_VNNI:
        return _by_register(_vnni, sums, codes, inputs)
    if _HAS_SDOT:
        return _by_register(_sdot, sums, codes, inputs)
    if "avx2" not in FEATURES:
        return _by_register(_portable, sums, codes, inputs)
    if bits == 8:  # the sum of two such products would saturate 16 bits
        low = codes & 0x7F7F7F7F
        sums, codes = _by_register(_pairs, sums, low, inputs), codes ^ low
    return _by_register(_pairs, sums, codes, inputs)


def _by_register(instruction: Callable[[Value, Value, Value], Value], *operands: Value) -> Value:
    lanes = operands[0].lanes
    if lanes * 32 == _BITS:
        return instruction(operands[0], operands[1].view(I8), operands[2].view(I8))
    halves = range(lanes // 2), range(lanes // 2, lanes)
    low, high = (_by_register(instruction, *(each.pick(half) for each in operands)) for half in halves)
    return low.pick(range(lanes), high)


def _vnni(sums: Value, codes: Value, inputs: Value) -> Value:
    return sums.call(f"llvm.x86.avx512.vpdpbusd.{_BITS}", sums.raw.type, codes, inputs)


def _sdot(sums: Value, codes: Value, inputs: Value) -> Value:
    return sums.call("llvm.aarch64.neon.sdot.v4i32.v16i8", sums.raw.type, codes, inputs)


def _pairs(sums: Value, codes: Value, inputs: Value) -> Value:
    names = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512") if WIDE else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    pairs = codes.call(f"llvm.x86.{names[0]}", sums.view(I16).raw.type, inputs)
    return sums + pairs.call(f"llvm.x86.{names[1]}", sums.raw.type, pairs.like(1))


def _portable(sums: Value, codes: Value, inputs: Value) -> Value:
    products = (codes.convert("zext", I16) * inputs.convert("sext", I16)).convert("sext", I32)
    pairs = products.pick(range(0, products.lanes, 2)) + products.pick(range(1, products.lanes, 2))
    return sums + pairs.pick(range(0, pairs.lanes, 2)) + pairs.pick(range(1, pairs.lanes, 2))
