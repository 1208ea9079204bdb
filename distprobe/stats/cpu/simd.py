"""Explicit vector loops for Numba, written as Python that emits LLVM's generic vector code.

Whether Numba's own loops vectorise depends on its version. These always do, at whatever
width the CPU has, and need no type inference, so they compile quickly.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()


Builder = ir.IRBuilder
# One of the builder's methods, such as `Builder.add`.
Instruction = Callable[..., ir.Value]


def _arithmetic(
    on_ints: Instruction, on_floats: Instruction | None = None
) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        builder, left, right = self.code.builder, self.raw, self.like(other).raw
        if isinstance(self.element, ir.IntType):
            return self.code.wrap(on_ints(builder, left, right))
        assert on_floats is not None
        return self.code.wrap(on_floats(builder, left, right, flags=["contract"]))

    return apply


def _comparison(operator: str, compare: Instruction) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        return self.code.wrap(compare(self.code.builder, operator, self.raw, self.like(other).raw))

    return apply


def _conversion(convert: Instruction) -> Callable[["Value", ir.Type], "Value"]:
    def apply(self: "Value", element: ir.Type) -> "Value":
        target = ir.VectorType(element, self.lanes) if self.lanes else element
        return self.code.wrap(convert(self.code.builder, self.raw, target))

    return apply


class Value:
    """A scalar, vector or pointer. Scalars broadcast, `>>` is logical, comparisons are signed."""

    def __init__(self, code: "Code", raw: ir.Value, pointee: ir.Type = None) -> None:
        self.code, self.raw, self.pointee = code, raw, pointee
        vector = isinstance(raw.type, ir.VectorType)
        self.lanes = raw.type.count if vector else 0
        self.element = raw.type.element if vector else raw.type

    __add__ = _arithmetic(Builder.add, Builder.fadd)
    __sub__ = _arithmetic(Builder.sub, Builder.fsub)
    __mul__ = _arithmetic(Builder.mul, Builder.fmul)
    __and__ = _arithmetic(Builder.and_)
    __or__ = _arithmetic(Builder.or_)
    __xor__ = _arithmetic(Builder.xor)
    __lshift__ = _arithmetic(Builder.shl)
    __rshift__ = _arithmetic(Builder.lshr)
    __lt__ = _comparison("<", Builder.icmp_signed)
    __gt__ = _comparison(">", Builder.icmp_signed)
    __le__ = _comparison("<=", Builder.icmp_signed)
    __ge__ = _comparison(">=", Builder.icmp_signed)
    equals = _comparison("==", Builder.icmp_signed)
    above = _comparison(">", Builder.icmp_unsigned)
    # Conversions of each lane to another type, by LLVM's names. `view` keeps the bits.
    zext, trunc = _conversion(Builder.zext), _conversion(Builder.trunc)
    sitofp, uitofp = _conversion(Builder.sitofp), _conversion(Builder.uitofp)
    fpext, fptrunc = _conversion(Builder.fpext), _conversion(Builder.fptrunc)
    view, ptrtoint = _conversion(Builder.bitcast), _conversion(Builder.ptrtoint)

    def like(self, other: Any) -> "Value":
        if not isinstance(other, Value):
            return self.code.constant(self.element, other, self.lanes)
        return other.spread(self.lanes) if self.lanes and not other.lanes else other

    def spread(self, lanes: int) -> "Value":
        empty = ir.Constant(ir.VectorType(self.element, 1), None)
        single = self.code.builder.insert_element(empty, self.raw, I32(0))
        return self.code.wrap(single).pick([0] * lanes)

    def pick(self, lanes: Sequence[int], more: "Value | None" = None) -> "Value":
        """Some of its lanes. Those of `more` are numbered after its own."""
        order = self.code.constant(I32, list(lanes), len(lanes)).raw
        return self.code.wrap(self.code.builder.shuffle_vector(self.raw, (more or self).raw, order))

    def halves(self) -> tuple["Value", "Value"]:
        return self.pick(range(self.lanes // 2)), self.pick(range(self.lanes // 2, self.lanes))

    def fold(self, join: Callable[["Value", "Value"], "Value"] = __add__) -> "Value":
        """All lanes as one scalar."""
        if self.lanes > 1:
            return join(*self.halves()).fold(join)
        return self.code.wrap(self.code.builder.extract_element(self.raw, I32(0)))

    def paired(self) -> "Value":
        """32-bit lanes as half as many 64-bit ones. The even lanes are the low halves."""
        return self.code.wrap(
            self.code.builder.bitcast(self.raw, ir.VectorType(I64, self.lanes // 2))
        )

    def choose(self, yes: "Value", no: Any) -> "Value":
        return self.code.wrap(self.code.builder.select(self.raw, yes.raw, yes.like(no).raw))

    def max(self, other: "Value") -> "Value":
        return (self > other).choose(self, other)

    def min(self, other: "Value") -> "Value":
        return (self < other).choose(self, other)

    def unsigned_max(self, other: "Value") -> "Value":
        return self.above(other).choose(self, other)

    def unsigned_min(self, other: "Value") -> "Value":
        return self.above(other).choose(other, self)

    def _at(self, index: Any, lanes: int) -> tuple[ir.Value, ir.Type]:
        builder = self.code.builder
        place = builder.gep(self.raw, [index.raw if isinstance(index, Value) else I64(index)])
        kind = ir.VectorType(self.pointee, lanes) if lanes else self.pointee
        return builder.bitcast(place, kind.as_pointer()), kind

    def load(self, index: Any, lanes: int = 0) -> "Value":
        return self.code.wrap(self.code.builder.load(self._at(index, lanes)[0], align=1))

    def store(self, index: Any, value: "Value") -> None:
        self.code.builder.store(value.raw, self._at(index, value.lanes)[0], align=1)

    def address(self) -> "Value":
        """This pointer, as an address."""
        return self.ptrtoint(I64)

    def pointer(self, pointee: ir.Type) -> "Value":
        """This address, as a pointer."""
        return Value(self.code, self.code.builder.inttoptr(self.raw, pointee.as_pointer()), pointee)

    def prefetch(self) -> None:
        """Start to fetch this address into the cache. It need not be valid."""
        arguments = self.pointer(I8).raw, I32(0), I32(2), I32(1)
        self.code.call("llvm.prefetch.p0i8", ir.VoidType(), *arguments)

    def _is_native(self) -> bool:
        return self.raw.type == ir.VectorType(I32, 16) and self.code.has("avx512f")

    def bit(self) -> "Value":
        """`1 << self`, or 0 where that is too far."""
        one = self.like(1)
        if self._is_native():
            return self.code.call("llvm.x86.avx512.psllv.d.512", self.raw.type, one.raw, self.raw)
        return self.like(self.element.width).above(self).choose(one << self, 0)

    def add_bits(self, b: "Value", c: "Value") -> tuple["Value", "Value"]:
        """The sum and the carry of three bits, at each bit position."""
        if self._is_native():
            # Each is one instruction, by its truth table. LLVM by itself finds four or five.
            call = partial(self.code.call, "llvm.x86.avx512.pternlog.d.512", self.raw.type)
            total, carry = (call(self.raw, b.raw, c.raw, I32(table)) for table in (0x96, 0xE8))
            return total, carry
        return self ^ b ^ c, self & b | (self ^ b) & c


class Variable:
    """A value that changes from one turn of a loop to the next."""

    def __init__(self, first: Value) -> None:
        self._code = first.code
        self._slot = cgutils.alloca_once_value(first.code.builder, first.raw)

    @property
    def value(self) -> Value:
        return self._code.wrap(self._code.builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._code.builder.store(new.raw, self._slot)


class Counter(Variable):
    """Counts, in each lane, the turns in which a condition holds."""

    def __init__(self, zeros: Value) -> None:
        super().__init__(zeros)
        # With a constant 1, LLVM turns the condition into a vector and subtracts that: a step more.
        self._one = zeros.like(zeros.code.opaque(zeros.code.constant(zeros.element, 1)))

    def count(self, condition: Value) -> None:
        self.value = condition.choose(self.value + self._one, self.value)

    def total(self) -> Value:
        return self.value.fold().zext(I64)


class Code:
    """The function being emitted."""

    def __init__(self, builder: ir.IRBuilder, features: str) -> None:
        self.builder = builder
        self._features = features.split(",")

    def has(self, feature: str) -> bool:
        """Whether the CPU that this is compiled for has a feature, by LLVM's name for it."""
        return f"+{feature}" in self._features

    def call(self, name: str, returns: ir.Type, *arguments: ir.Value) -> Value:
        """One of LLVM's intrinsics."""
        kind = ir.FunctionType(returns, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.wrap(self.builder.call(function, arguments))

    def wrap(self, raw: ir.Value) -> Value:
        return Value(self, raw)

    def constant(self, element: ir.Type, number: Any, lanes: int = 0) -> Value:
        if not lanes:
            return self.wrap(element(number))
        numbers = number if isinstance(number, list) else [number] * lanes
        return self.wrap(ir.Constant(ir.VectorType(element, lanes), [element(n) for n in numbers]))

    def opaque(self, integer: Value) -> Value:
        """The same integer, which the optimiser can no longer see through."""
        same = ir.FunctionType(integer.element, [integer.element])
        return self.wrap(self.builder.asm(same, "", "=r,0", [integer.raw], False))

    def table(self, name: str, element: ir.Type, numbers: Sequence[Any]) -> Value:
        """A pointer to constants, which all the loops that give this name share."""
        if (data := self.builder.module.globals.get(name)) is None:
            array = ir.Constant(ir.ArrayType(element, len(numbers)), list(map(element, numbers)))
            data = cgutils.global_constant(self.builder, name, array)
            data.align = 64
        return Value(self, self.builder.bitcast(data, element.as_pointer()), element)

    def variable(self, element: ir.Type, number: Any, lanes: int = 0) -> Variable:
        return Variable(self.constant(element, number, lanes))

    def counter(self, element: ir.Type, lanes: int) -> Counter:
        return Counter(self.constant(element, 0, lanes))

    @contextmanager
    def loop(self, stop: Value, step: int = 1) -> Iterator[Value]:
        with cgutils.for_range_slice(self.builder, I64(0), stop.raw, I64(step)) as (index, _):
            yield self.wrap(index)

    def when(self, condition: Value) -> Any:
        return self.builder.if_then(condition.raw)

    def either(self, condition: Value) -> Any:
        """`with code.either(c) as (yes, no):`, and then `with yes:` and `with no:`."""
        return self.builder.if_else(condition.raw)


class Format(NamedTuple):
    """The float whose bits a word holds."""

    word: ir.IntType
    real: ir.Type
    fraction: int
    infinity: int
    magnitude: int
    sign: int


def float_format(block: Value) -> Format:
    if block.pointee == I32:
        return Format(I32, F32, 23, 0xFF << 23, 2**31 - 1, -(2**31))
    return Format(I64, F64, 52, 0x7FF << 52, 2**63 - 1, -(2**63))


def emitted(*results: types.Type, inline: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Make `function(code, *values)` callable from Numba, returning a tuple of `results`."""

    def decorate(function: Callable[..., Any]) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, packed: Any) -> ir.Value:
            raws = cgutils.unpack_tuple(builder, packed[0])
            returns = context.get_value_type(signature.return_type)
            # A function of its own gives each loop all the registers. Unrolling would gain
            # nothing and slow the compile, and `optsize` prevents it.
            kind = ir.FunctionType(returns, [raw.type for raw in raws])
            own = ir.Function(
                builder.module, kind, builder.module.get_unique_name(function.__name__)
            )
            own.linkage = "internal"
            own.attributes.add("alwaysinline" if inline else "noinline")
            own.attributes.add("optsize")
            code = Code(ir.IRBuilder(own.append_basic_block()), context.codegen().magic_tuple()[2])
            values = [
                Value(code, raw, context.get_data_type(given.dtype))
                if isinstance(given, types.CPointer)
                else code.wrap(raw)
                for raw, given in zip(own.args, signature.args[0], strict=True)
            ]
            returned = [value.raw for value in function(code, *values) or ()]
            code.builder.ret(context.make_tuple(code.builder, signature.return_type, returned))
            return builder.call(own, raws)

        def typed(typing_context, *arguments):  # type: ignore[no-untyped-def]
            return types.Tuple(results)(types.StarArgTuple.from_types(arguments)), emit

        typed.__name__ = function.__name__
        return intrinsic(typed)

    return decorate


@intrinsic(prefer_literal=True)
def on_stack(typing_context: Any, dtype: Any, count: Any) -> Any:
    """A pointer to a constant number of elements that last until the function returns."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        element = context.get_data_type(dtype.instance_type)
        memory = cgutils.alloca_once(builder, element, size=count.literal_value)
        memory.align = 64
        return memory

    return types.CPointer(dtype.instance_type)(dtype, count), emit


@intrinsic
def pointer_to(typing_context: Any, dtype: Any, address: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.inttoptr(arguments[1], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.instance_type)(dtype, types.int64), emit
