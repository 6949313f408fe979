"""The grouped matmul, written in LLVM's instructions. It is the same for every type of weight but for `decode`.

A vector's lanes run along K, as the stored codes do, so weights need no repacking. One step along a row reads a vector
of 16-bit words, and takes the first code of each word, then the second, and so on. The caller puts x in that order.
"""

import ctypes
import math
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from types import SimpleNamespace
from typing import NamedTuple

from llvmlite import ir

from moeq.formats.schemes import QuantSpec
from moeq.runtime.backends.cpu.builder import FLOAT, I16, I64, Builder
from moeq.runtime.backends.cpu.decode_weights import WORD_BITS, decode, gain
from moeq.runtime.backends.cpu.processor import Processor

NAME = "grouped_matmul"
CHANNELS_PER_TASK = 4
"""The number of output channels in the unit of work that threads share out. So no two threads write one value."""
PREFETCHED_ROWS = 8
"""How many rows ahead weights are asked for. A processor's own prefetcher cannot follow several short rows at once."""
ARRAYS = {
    "x": FLOAT,  # [any, K]
    "x_rows": I64,  # [R]
    "codes": I16,  # this and the next three are the parts of a stacked QuantizedTensor
    "scales": FLOAT,
    "global_scale": FLOAT,
    "bias": FLOAT,
    "row_weights": FLOAT,  # [R]
    "out": FLOAT,  # [any, N]
    "out_rows": I64,  # [R]
    "tiles": I64,  # [num_tiles, 3]: an expert, and the first and the last of some rows that go to it
}


class Arguments(ctypes.Structure):
    """The kernel's arguments: the address of each of `ARRAYS`, and the number of tiles."""

    _fields_ = [(name, ctypes.c_int64) for name in (*ARRAYS, "num_tiles")]


@dataclass(frozen=True)
class Matmul:
    """All that a kernel is compiled for."""

    spec: QuantSpec
    N: int
    K: int
    has_bias: bool
    processor: Processor

    @property
    def codes_per_word(self) -> int:
        return WORD_BITS // self.spec.element.bits

    @property
    def group_size(self) -> int:
        return self.spec.block_shape(self.N, self.K)[1]

    @cached_property
    def step(self) -> int:
        """The number of columns in a step: the most that fill a row, and that hold whole groups or lie in one."""
        step = math.gcd(self.K, self.processor.lanes * self.codes_per_word)
        return math.gcd(step, self.group_size) if step % self.group_size else step

    @property
    def lanes(self) -> int:
        return self.step // self.codes_per_word


def build_kernel(matmul: Matmul) -> ir.Module:
    """Return the module of `void grouped_matmul(int64 first_task, int64 stop_task, Arguments*)`.

    For each row r of each tile, it does `out[out_rows[r]] += row_weights[r] * (W[expert] @ x[x_rows[r]] + bias)`.
    """
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64, I64, I64.as_pointer()]), NAME)
    _KernelWriter(function, matmul).all_tiles()
    return module


class _Tile(NamedTuple):
    expert: ir.Value
    first_row: ir.Value
    last_row: ir.Value


class _WeightRow(NamedTuple):
    """Pointers to the weights of one output channel."""

    words: ir.Value
    scales: ir.Value


class _KernelWriter(Builder):
    """The loops of the kernel, from the outermost in: tiles of rows, tiles of channels, and steps along K."""

    def __init__(self, function: ir.Function, matmul: Matmul) -> None:
        super().__init__(function.append_basic_block())
        self.matmul = matmul
        self.first_task, self.stop_task, arguments = function.args
        *addresses, self.num_tiles = (self.load_at(arguments, field) for field in range(len(ARRAYS) + 1))
        pointers = map(self.inttoptr, addresses, (kind.as_pointer() for kind in ARRAYS.values()))
        self.arrays = SimpleNamespace(**dict(zip(ARRAYS, pointers, strict=True)))

    def all_tiles(self) -> None:
        def one_tile(number: ir.Value) -> None:
            tile = _Tile(*(self.load_at(self.arrays.tiles, self.index((number, 3), field)) for field in range(3)))
            with self.if_else(self.icmp_signed("==", tile.first_row, tile.last_row)) as (one_row, several_rows):
                with one_row:
                    self._all_channels(tile, 1, CHANNELS_PER_TASK)
                with several_rows:
                    self._all_channels(tile, *self.matmul.processor.tile)

        self.loop(0, self.num_tiles, one_tile)
        self.ret_void()

    def _all_channels(self, tile: _Tile, height: int, width: int) -> None:
        """Multiply a tile's rows by this thread's channels. Past an edge, the last row or channel is read again."""
        matmul, last_channel = self.matmul, I64(self.matmul.N - 1)
        rows = [self.index(tile.first_row, row) for row in range(height)]
        x_rows = [self._x_row(self.minimum(row, tile.last_row)) for row in rows]

        def some_channels(number: ir.Value) -> None:
            channels = [self.index((number, width), channel) for channel in range(width)]
            weight_rows = [self._weight_row(tile.expert, self.minimum(channel, last_channel)) for channel in channels]
            zeros = [ir.VectorType(FLOAT, matmul.lanes)(0.0)] * (height * width)
            sums = self.loop(0, matmul.K // matmul.step, partial(self._one_step, x_rows, weight_rows), zeros)
            for (channel, row), total in zip(product(channels, rows), sums, strict=True):
                is_inside = self.icmp_signed("<=", row, tile.last_row), self.icmp_signed("<=", channel, last_channel)
                with self.if_then(self.and_(*is_inside)):
                    self._add_to_output(self.sum_lanes(total), tile.expert, row, channel)

        per_task = CHANNELS_PER_TASK // width
        self.loop(self.index((self.first_task, per_task)), self.index((self.stop_task, per_task)), some_channels)

    def _x_row(self, row: ir.Value) -> ir.Value:
        return self.gep(self.arrays.x, [self.index((self.load_at(self.arrays.x_rows, row), self.matmul.K))])

    def _weight_row(self, expert: ir.Value, channel: ir.Value) -> _WeightRow:
        spec, N, K = self.matmul.spec, self.matmul.N, self.matmul.K
        (block_rows, _), (scale_rows, scale_columns) = spec.block_shape(N, K), spec.scales_shape(N, K)
        first_word = self.index((self.index((expert, N), channel), K // self.matmul.codes_per_word))
        first_scale = self.index((self.index((expert, scale_rows), self.udiv(channel, I64(block_rows))), scale_columns))
        return _WeightRow(self.gep(self.arrays.codes, [first_word]), self.gep(self.arrays.scales, [first_scale]))

    def _one_step(
        self, x_rows: list[ir.Value], weight_rows: list[_WeightRow], step: ir.Value, *sums: ir.Value
    ) -> list[ir.Value]:
        """Return the sums, by channel and then by row, with one step's products added."""
        matmul, lanes, totals = self.matmul, self.matmul.lanes, list(sums)
        words = [self._words(row, step) for row in weight_rows]
        scales = [self._scales(row, step) for row in weight_rows] if matmul.spec.scale else None
        for position in range(matmul.codes_per_word):
            xs = [self.load_at(row, self.index((step, matmul.step), position * lanes), lanes) for row in x_rows]
            for channel in range(len(weight_rows)):
                weights = decode(self, words[channel], matmul.spec.element, position)
                if scales:
                    weights = self.fmul(weights, scales[channel])
                for place, x in enumerate(xs, start=channel * len(xs)):
                    totals[place] = self.multiply_add(weights, x, totals[place])
        return totals

    def _words(self, row: _WeightRow, step: ir.Value) -> ir.Value:
        matmul = self.matmul
        first = self.index((step, matmul.lanes))
        self.prefetch(row.words, self.index(first, PREFETCHED_ROWS * matmul.K // matmul.codes_per_word))
        return self.load_at(row.words, first, matmul.lanes)

    def _scales(self, row: _WeightRow, step: ir.Value) -> ir.Value:
        """Return the scale of each word of a step."""
        matmul = self.matmul
        count = max(matmul.step // matmul.group_size, 1)
        first = self.udiv(self.index((step, matmul.step)), I64(matmul.group_size))
        self.prefetch(row.scales, self.index(first, PREFETCHED_ROWS * matmul.K // matmul.group_size))
        return self.repeat_lanes(self.load_at(row.scales, first, count), matmul.lanes // count)

    def _add_to_output(self, total: ir.Value, expert: ir.Value, row: ir.Value, channel: ir.Value) -> None:
        matmul, arrays = self.matmul, self.arrays
        total = self.fmul(total, FLOAT(gain(matmul.spec.element)))
        if matmul.spec.has_global_scale:
            total = self.fmul(total, self.load_at(arrays.global_scale, expert))
        if matmul.has_bias:
            total = self.fadd(total, self.load_at(arrays.bias, self.index((expert, matmul.N), channel)))
        total = self.fmul(total, self.load_at(arrays.row_weights, row))
        place = self.gep(arrays.out, [self.index((self.load_at(arrays.out_rows, row), matmul.N), channel)])
        self.store(self.fadd(self.load(place), total), place)
