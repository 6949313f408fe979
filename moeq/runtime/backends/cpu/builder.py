"""The few LLVM instructions that the kernels are written in, under short names."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from llvmlite import ir

I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
HALF, FLOAT = ir.HalfType(), ir.FloatType()

Index: TypeAlias = ir.Value | int
"""A 64-bit integer, known at run time or already."""


class Builder(ir.IRBuilder):
    """A writer of one function's instructions."""

    def index(self, *terms: Index | tuple[Index, Index]) -> ir.Value:
        """Return the sum of the terms, where a pair stands for a product."""
        total = I64(0)
        for term in terms:
            total = self.add(total, self.mul(*map(_value, term)) if isinstance(term, tuple) else _value(term))
        return total

    def minimum(self, first: ir.Value, second: ir.Value) -> ir.Value:
        return self.select(self.icmp_signed("<", first, second), first, second)

    def load_at(self, array: ir.Value, offset: Index = 0, lanes: int | None = None) -> ir.Value:
        """Return `array[offset]`, or the vector of `lanes` values that starts there, however it is aligned."""
        pointer = self.gep(array, [_value(offset)])
        if lanes is not None:
            pointer = self.bitcast(pointer, ir.VectorType(array.type.pointee, lanes).as_pointer())
        return self.load(pointer, align=1)

    def prefetch(self, array: ir.Value, offset: Index) -> None:
        """Ask for the cache line of `array[offset]`, which need not exist."""
        pointer = self.bitcast(self.gep(array, [_value(offset)]), I16.as_pointer())
        read, keep, data = I32(0), I32(3), I32(1)
        self._intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer, read, keep, data)

    def repeat_lanes(self, vector: ir.Value, times: int) -> ir.Value:
        """Return a vector in which each lane of `vector` stands so many times in a row."""
        sources = [lane for lane in range(vector.type.count) for _ in range(times)]
        return self.shuffle_vector(vector, vector, ir.VectorType(I32, len(sources))(sources))

    def multiply_add(self, first: ir.Value, second: ir.Value, addend: ir.Value) -> ir.Value:
        return self._intrinsic(f"llvm.fma.v{addend.type.count}f32", addend.type, first, second, addend)

    def sum_lanes(self, vector: ir.Value) -> ir.Value:
        name = f"llvm.vector.reduce.fadd.v{vector.type.count}f32"
        return self._intrinsic(name, FLOAT, FLOAT(-0.0), vector, fastmath=("reassoc",))

    def _intrinsic(self, name: str, result: ir.Type, *arguments: ir.Value, fastmath: tuple[str, ...] = ()) -> ir.Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, arguments, fastmath=fastmath)

    def loop(
        self,
        start: Index,
        stop: Index,
        body: Callable[..., Sequence[ir.Value] | None],
        carried: Sequence[ir.Value] = (),
    ) -> list[ir.Value]:
        """Write `for i in range(start, stop): carried = body(i, *carried)`, and return the last `carried`."""
        before = self.block
        head, inside, after = (self.append_basic_block(name) for name in ("head", "body", "after"))
        self.branch(head)
        self.position_at_end(head)
        initial = [_value(start), *carried]
        counter, *state = variables = [self.phi(value.type) for value in initial]
        self.cbranch(self.icmp_signed("<", counter, _value(stop)), inside, after)

        self.position_at_end(inside)
        following = [*(body(counter, *state) or ())]
        for variable, first, later in zip(variables, initial, [self.index(counter, 1), *following], strict=True):
            variable.add_incoming(first, before)
            variable.add_incoming(later, self.block)
        self.branch(head)
        self.position_at_end(after)
        return state


def _value(index: Index) -> ir.Value:
    return I64(index) if isinstance(index, int) else index
