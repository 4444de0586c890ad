"""Writes a function in LLVM's language, with vectors as values.

Python runs only while the function is written. So a `for` over a list is unrolled, and a `for` over
`Code.loop` writes its body once, inside a loop of the compiled code.
"""

from __future__ import annotations

from typing import Any, Iterator, Sequence, Union

from llvmlite import ir

FLOAT, INTEGER, POINTER = ir.FloatType(), ir.IntType(64), ir.PointerType()
KERNEL = ir.FunctionType(ir.VoidType(), [POINTER])
"""A kernel takes the address of its arguments, which have 64 bits each."""
_INT32 = ir.IntType(32)

Index = Union["Value", int]


def _lanes(indices: Sequence[int]) -> ir.Constant:
    return ir.Constant(ir.VectorType(_INT32, len(indices)), list(indices))


class Value:
    """An integer that is not negative where it is divided, a vector, or a pointer to floats.

    A vector holds floats, unless it comes from `lane_numbers`.
    """

    def __init__(self, builder: ir.IRBuilder, raw: Any) -> None:
        self._builder, self.raw = builder, raw

    def _new(self, raw: Any) -> Value:
        return Value(self._builder, raw)

    @property
    def width(self) -> int:
        return int(self.raw.type.count)

    @property
    def _is_vector(self) -> bool:
        return isinstance(self.raw.type, ir.VectorType)

    @property
    def _has_floats(self) -> bool:
        return self._is_vector and self.raw.type.element == FLOAT

    def _like(self, other: Value | float) -> Any:
        if isinstance(other, Value):
            return other.raw
        if self._is_vector:
            number = float(other) if self._has_floats else other
            return ir.Constant(self.raw.type, [number] * self.width)
        return ir.Constant(INTEGER, other)

    def _arithmetic(self, name: str, other: Value | float) -> Value:
        operation = getattr(self._builder, f"f{name}" if self._has_floats else name)
        return self._new(operation(self.raw, self._like(other)))

    def __add__(self, other: Value | float) -> Value:
        if self.raw.type == POINTER:
            return self._new(self._builder.gep(self.raw, [self._like(other)], source_etype=FLOAT))
        return self._arithmetic("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Value | float) -> Value:
        return self._arithmetic("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Value | float) -> Value:
        return self._arithmetic("div", other)

    def __floordiv__(self, other: Index) -> Value:
        return self._arithmetic("udiv", other)

    def __mod__(self, other: Index) -> Value:
        return self._arithmetic("urem", other)

    def __and__(self, other: Value) -> Value:
        return self._new(self._builder.and_(self.raw, other.raw))

    def __or__(self, other: Value) -> Value:
        return self._new(self._builder.or_(self.raw, other.raw))

    def __xor__(self, other: Value) -> Value:
        return self._new(self._builder.xor(self.raw, other.raw))

    def __rshift__(self, bits: int) -> Value:
        return self._new(self._builder.lshr(self.raw, self._like(bits)))

    def __gt__(self, other: Value | float) -> Value:
        compare = self._builder.fcmp_ordered if self._is_vector else self._builder.icmp_signed
        return self._new(compare(">", self.raw, self._like(other)))

    def __invert__(self) -> Value:
        return self._new(self._builder.not_(self.raw))

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs")

    def equals(self, other: Index) -> Value:
        return self._new(self._builder.icmp_signed("==", self.raw, self._like(other)))

    def is_nan(self) -> Value:
        return self._new(self._builder.fcmp_unordered("uno", self.raw, self.raw))

    def is_index_in(self, size: Index) -> Value:
        return self._new(self._builder.icmp_unsigned("<", self.raw, self._like(size)))

    def where(self, condition: Value, otherwise: Value | float) -> Value:
        return self._new(self._builder.select(condition.raw, self.raw, self._like(otherwise)))

    def at_most(self, limit: Index) -> Value:
        return self.where(~(self > limit), limit)

    def rectified(self) -> Value:
        """As PyTorch's ReLU, it keeps a NaN, so that a participant's divergence shows."""
        is_negative = self._builder.fcmp_ordered("<", self.raw, self._like(0))
        return self._new(self._builder.select(is_negative, self._like(0), self.raw))

    def _call(self, intrinsic: str, result: ir.Type, arguments: Sequence[Any]) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self._builder.module.declare_intrinsic(f"llvm.{intrinsic}", (), kind)
        return self._new(self._builder.call(function, arguments))

    def _intrinsic(self, name: str, *others: Value | float) -> Value:
        arguments = [self.raw, *map(self._like, others)]
        return self._call(f"{name}.v{self.width}f32", self.raw.type, arguments)

    def times_plus(self, factor: Value | float, term: Value | float) -> Value:
        return self._intrinsic("fmuladd", factor, term)

    def sqrt(self) -> Value:
        return self._intrinsic("sqrt")

    def exp(self) -> Value:
        return self._intrinsic("exp")

    def log(self) -> Value:
        return self._intrinsic("log")

    def in_first_lane(self) -> Value:
        return self._new(self._builder.extract_element(self.raw, _INT32(0)))

    def as_integer(self) -> Value:
        """The whole number in a vector's first lane."""
        return self._new(self._builder.fptosi(self.in_first_lane().raw, INTEGER))

    def as_floats(self) -> Value:
        """A vector of integers, converted."""
        return self._new(self._builder.sitofp(self.raw, ir.VectorType(FLOAT, self.width)))

    def lane_numbers(self, width: int, step: int = 1) -> Value:
        """A vector of 32-bit integers that counts up from this one."""
        empty = ir.Constant(ir.VectorType(_INT32, 1), None)
        first = self._builder.insert_element(
            empty, self._builder.trunc(self.raw, _INT32), _INT32(0)
        )
        counting = self._new(_lanes([lane * step for lane in range(width)]))
        return self._new(first).spread(width) + counting

    def shuffled(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """The lanes of `other` are numbered after this vector's."""
        second = self if other is None else other
        return self._new(self._builder.shuffle_vector(self.raw, second.raw, _lanes(lanes)))

    def repeated(self, width: int) -> Value:
        """Its lanes over and over, until there are `width` of them."""
        return self.shuffled([lane % self.width for lane in range(width)])

    def spread(self, width: int) -> Value:
        """A number, or a vector's first lane, in each of `width` lanes."""
        if self._is_vector:
            return self.shuffled([0] * width)
        number = self.raw if self.raw.type == FLOAT else self._converted()
        empty = ir.Constant(ir.VectorType(FLOAT, 1), None)
        return self._new(self._builder.insert_element(empty, number, _INT32(0))).spread(width)

    def _converted(self) -> Any:
        # Converting a signed number is one instruction, but a true condition would be -1.
        convert = self._builder.sitofp if self.raw.type == INTEGER else self._builder.uitofp
        return convert(self.raw, FLOAT)

    def load(self, width: int) -> Value:
        return self._new(self._builder.load(self.raw, align=4, typ=ir.VectorType(FLOAT, width)))

    def load_integer(self) -> Value:
        """The 64 bits here, which take the room of two floats."""
        return self._new(self._builder.load(self.raw, align=4, typ=INTEGER))

    def call(self, arguments: Value) -> None:
        """Call the kernel whose address is stored here."""
        kernel = self._builder.load(self.raw, align=4, typ=KERNEL.as_pointer())
        self._builder.call(kernel, [arguments.raw])

    def store(self, vector: Value) -> None:
        self._builder.store(vector.raw, self.raw, align=4)

    def increase(self, vector: Value) -> None:
        self.store(self.load(vector.width) + vector)

    def clear(self, count: Value) -> None:
        arguments = [self.raw, ir.IntType(8)(0), (count * 4).raw, ir.IntType(1)(0)]
        self._call("memset.p0.i64", ir.VoidType(), arguments)

    def prefetch(self) -> None:
        """Ask for this address in the second-level cache. It need not be a valid one."""
        self._call("prefetch.p0", ir.VoidType(), [self.raw, _INT32(0), _INT32(2), _INT32(1)])


class Variable:
    """A value that a loop carries from one turn to the next."""

    def __init__(self, builder: ir.IRBuilder, first: Value) -> None:
        self._builder, self._type = builder, first.raw.type
        with builder.goto_entry_block():
            self._place = builder.alloca(self._type)
        self.set(first)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._place, typ=self._type))

    def set(self, value: Value) -> None:
        self._builder.store(value.raw, self._place)


class Code:
    """The body of one function."""

    def __init__(self, function: ir.Function, types: Sequence[ir.Type]) -> None:
        entry, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(body)
        self._builder = ir.IRBuilder(body)
        self.arguments = []
        for number, kind in enumerate(types):
            place = self._builder.gep(function.args[0], [INTEGER(number)], source_etype=INTEGER)
            self.arguments.append(
                Value(self._builder, self._builder.load(place, align=4, typ=kind))
            )

    def end(self) -> None:
        self._builder.ret_void()

    def integer(self, number: Index) -> Value:
        return number if isinstance(number, Value) else Value(self._builder, INTEGER(number))

    def vector(self, number: float, width: int) -> Value:
        return Value(self._builder, ir.VectorType(FLOAT, width)([float(number)] * width))

    def variable(self, first: Value) -> Variable:
        return Variable(self._builder, first)

    def when(self, condition: Value) -> Any:
        return self._builder.if_then(condition.raw)

    def loop(self, stop: Index, step: int = 1) -> Iterator[Value]:
        """As `range(0, stop, step)`, but the body runs at least once."""
        index = self.variable(self.integer(0))
        body = self._builder.append_basic_block()
        self._builder.branch(body)
        self._builder.position_at_end(body)
        yield index.get()
        index.set(index.get() + step)
        after = self._builder.append_basic_block()
        self._builder.cbranch((self.integer(stop) > index.get()).raw, body, after)
        self._builder.position_at_end(after)

    def spans(self, total: int, size: int) -> Iterator[tuple[Value, int]]:
        """The start and length of each piece: a loop over the whole ones, then any rest."""
        rest = total % size
        if total >= size:
            for start in self.loop(total - rest, size):
                yield start, size
        if rest:
            yield self.integer(total - rest), rest
