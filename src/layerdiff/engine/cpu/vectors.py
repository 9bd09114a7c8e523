"""Writes LLVM's vector code with Python's operators, since Numba alone will not keep a tile in registers.

A function under `emitted` runs once, when its caller is compiled. Its own loops and branches are unrolled then, and
only `Code.loop` and `Code.when` are left for run time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
_VOID = ir.VoidType()

Operand: TypeAlias = "Value | float"


def _shaped(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


def _operator(integers: str, floats: str = "") -> Callable[["Value", Operand], "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        emit = getattr(left.builder, floats if left.is_float else integers)
        return left.new(emit(left.raw, left.like(right).raw))

    return apply


class Value:
    """A number or a vector of the compiled code. The right side of an operator is spread over the left one's lanes."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw
        self.lanes: int = getattr(raw.type, "count", 0)
        self.element = raw.type.element if self.lanes else raw.type
        self.is_float = self.element in (F16, F32)

    __add__, __sub__ = _operator("add", "fadd"), _operator("sub", "fsub")
    __mul__, __truediv__ = _operator("mul", "fmul"), _operator("sdiv", "fdiv")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")

    def __lt__(self, other: Operand) -> "Value":
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self.new(compare("<", self.raw, self.like(other).raw))

    def __gt__(self, other: Operand) -> "Value":
        return self.like(other) < self

    def new(self, raw: Any) -> "Value":
        return Value(self.builder, raw)

    def like(self, other: Operand) -> "Value":
        """`other`, with this value's lanes."""
        if not isinstance(other, Value):
            other = self.new(ir.Constant(self.element, other))
        return other.spread(self.lanes) if self.lanes and not other.lanes else other

    def spread(self, lanes: int) -> "Value":
        single = self.builder.insert_element(ir.Constant(_shaped(self.element, 1), None), self.raw, I32(0))
        return self.new(single).pick([0] * lanes)

    def pick(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The given lanes of this vector, with those of `other` counted after its own."""
        mask = ir.Constant(_shaped(I32, len(lanes)), list(lanes))
        return self.new(self.builder.shuffle_vector(self.raw, (other or self).raw, mask))

    def choose(self, yes: "Value", no: Operand) -> "Value":
        return self.new(self.builder.select(self.raw, yes.raw, yes.like(no).raw))

    def at_least(self, bound: Operand) -> "Value":
        """NaN stays NaN, here and in `at_most`."""
        return (self < bound).choose(self.like(bound), self)

    def at_most(self, bound: Operand) -> "Value":
        return (self > bound).choose(self.like(bound), self)

    def convert(self, instruction: str, element: Any) -> "Value":
        """Each lane through one of LLVM's casts, such as `sext` or `bitcast`."""
        return self.new(getattr(self.builder, instruction)(self.raw, _shaped(element, self.lanes)))

    def view(self, element: Any) -> "Value":
        """The same bits as a vector of integers of another width."""
        lanes = max(self.lanes, 1) * self.element.width // element.width
        return self.new(self.builder.bitcast(self.raw, _shaped(element, lanes)))

    def times_plus(self, factor: Operand, term: Operand) -> "Value":
        name = f"llvm.fmuladd.{f'v{self.lanes}' * bool(self.lanes)}f32"
        return self.call(name, self.raw.type, self.like(factor), self.like(term))

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """All the lanes combined into one number."""
        if self.lanes == 1:
            return self.new(self.builder.extract_element(self.raw, I32(0)))
        half = self.lanes // 2
        return combine(self.pick(range(half)), self.pick(range(half, self.lanes))).fold(combine)

    def call(self, name: str, result: Any, *others: "Value") -> "Value":
        """One of LLVM's own functions, on this value and the others."""
        return Code(self.builder).call(name, self, *others, result=result)

    def pointer(self) -> "Pointer":
        return Pointer(self.builder, self.builder.inttoptr(self.raw, I8.as_pointer()))


class Pointer:
    """An address. Offsets are in bytes."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw

    def __add__(self, offset: Value | int) -> "Pointer":
        return Pointer(self.builder, self.builder.gep(self.raw, [getattr(offset, "raw", None) or I64(offset)]))

    def to(self, kind: Any) -> Any:
        return self.builder.bitcast(self.raw, kind.as_pointer())

    def load(self, element: Any, lanes: int = 0) -> Value:
        return Value(self.builder, self.builder.load(self.to(_shaped(element, lanes)), align=1))

    def store(self, value: Value) -> None:
        self.builder.store(value.raw, self.to(value.raw.type), align=1)

    def prefetch(self) -> None:
        for_reading, into_second_level, of_data = (Value(self.builder, I32(flag)) for flag in (0, 2, 1))
        Value(self.builder, self.raw).call("llvm.prefetch.p0", _VOID, for_reading, into_second_level, of_data)


class Variable:
    """A value that a loop changes."""

    def __init__(self, first: Value) -> None:
        self._builder, self._slot = first.builder, cgutils.alloca_once(first.builder, first.raw.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.raw, self._slot)


class Code:
    """The function being written."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def constant(self, element: Any, value: float | list[int], lanes: int = 0) -> Value:
        return Value(self.builder, ir.Constant(_shaped(element, lanes), value))

    def call(self, name: str, *values: Value, result: Any = _VOID) -> Value:
        """One of LLVM's own functions."""
        kind = ir.FunctionType(result, [each.raw.type for each in values])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return Value(self.builder, self.builder.call(function, [each.raw for each in values]))

    @contextmanager
    def loop(self, count: Value | int) -> Iterator[Value]:
        with cgutils.for_range(self.builder, count.raw if isinstance(count, Value) else I64(count)) as loop:
            yield Value(self.builder, loop.index)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield


def emitted(write: Callable[..., Value | None], result: Any = types.none) -> Any:
    """Make `write(code, *values)` callable from Numba.

    It gets integers as 64 bits, floats as 32, and a constant string as itself.
    """

    def resolve(typing_context: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            def unpack(raw: Any, kind: Any) -> Value | str:
                if isinstance(kind, types.StringLiteral):
                    return str(kind.literal_value)
                wanted = types.float32 if isinstance(kind, types.Float) else types.int64
                return Value(builder, context.cast(builder, raw, kind, wanted))

            value = write(Code(builder), *map(unpack, cgutils.unpack_tuple(builder, packed[0]), arguments))
            return context.get_dummy_value() if value is None else value.raw

        return result(types.StarArgTuple.from_types(arguments)), generate

    return intrinsic(prefer_literal=True)(resolve)


def emitted_with(result: Any) -> Callable[[Callable[..., Value]], Any]:
    """`emitted`, for a function that returns the Numba type `result`."""
    return lambda write: emitted(write, result)
