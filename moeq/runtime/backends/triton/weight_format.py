"""The order in which the kernels read weights and scales, which `pack_weights.py` makes at load.

Rows come in slabs of 16. Gate and up share each slab, eight rows each, which puts a channel's two sums in one thread.
Both axes are padded with zeros to a multiple of 64. Four-bit codes are stored as the tensor cores want them in
registers, so that they go from shared memory to the multiplier with a few bit operations and no shuffle.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from moeq.formats.elements import BF16, E2M1, E4M3, FP16, INT4, INT4_BALANCED, INT8

PAD_MULTIPLE = 64
SLAB_ROWS = 16
HALF_SLAB = SLAB_ROWS // 2
CODES_PER_WORD = 8
THREADS_PER_ROW = 4
"""The threads that share a row of a tensor core's operand."""
RUN_COLUMNS = THREADS_PER_ROW * CODES_PER_WORD
"""The columns of a run, in which each thread has one int32 word of 4-bit codes for each of its rows."""
WORDS_PER_COLUMN = SLAB_ROWS // CODES_PER_WORD
"""The int32 words of 4-bit codes that a slab takes for each of its columns."""

SCALE_RANGE = 2.0**24
"""The largest ratio between two unfolded scales of one row, so that sums kept in a scale's units cannot overflow."""
E5M2_BINADES = 26
"""The number of binades below the largest scale in which every scaled E2M1 value is still a normal E5M2 number."""
E5M2_MIDDLE_BINADE = E5M2_BINADES // 2
"""The binade, counted from the lowest, in which an E2M1 code decodes to its own value in E5M2."""
E5M3_OFFSET = 224 << 3
"""The amount by which an e5m3 scale byte falls short of a float32's exponent and first three mantissa bits."""
E2M1_AS_BF16_SCALE = 2.0**127
"""The factor in scales that fold into E2M1 as bf16, which makes up for the codes' reading 2^-126 times their values."""


@dataclass(frozen=True)
class WeightFormat:
    """How one matmul's codes and group scales are stored. The kernel is specialised on it."""

    word_layout: str = "plain"
    """A key of `WORD_LAYOUTS` for 4-bit codes, or plain for codes that the tensor cores read as they are."""
    scale_type: str = "none"
    """The type of the group scales: none, e8m0, e5m3, bf16, fp32, or block for fp32 scales that many rows share."""
    group_size: int = 0
    """The number of columns that share a stored scale, or 0 if there are no group scales."""
    folded: bool = False
    """Whether the scales multiply the weights as these are decoded, and not each group's sums."""
    block_rows: int = 0
    """The number of packed rows that share a block scale, or 0 for the other scale types."""


class MatmulWeights(NamedTuple):
    """The packed weights of all experts for one matmul, w13 or w2."""

    codes: Tensor
    """The codes: [E * N, K] if they are plain, and otherwise int32 [slabs, 2 K]."""
    scales: Tensor | None
    """The group scales, as int32 [slabs or blocks, words]."""
    channel_scales: Tensor | None
    """The factors of each channel's whole sum: float32 [E, N], or [E, 16] if they repeat in every slab."""
    bias: Tensor | None
    """The bias, float32 [E, N]."""


class WordLayout(NamedTuple):
    """How eight 4-bit codes share an int32 word. `kernels/decode_weights.py` has a decoder for each layout."""

    lanes: int
    """The number of neighbouring columns that are decoded into one register."""
    bit_positions: Sequence[Sequence[int]]
    """The places in the word of each code's four bits, lowest bit first."""
    unit: float = 1.0
    """The factor that turns a decoded number into the code's true value."""
    recode: Sequence[int] = range(16)
    """The four bits that are stored for each code."""


def _in_lanes(lanes: int, first_lanes: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return all eight codes' bit positions, from those of each register's first. Lanes are 32 / `lanes` bits apart."""
    positions = []
    for bits in first_lanes:
        for offset in range(0, 32, 32 // lanes):
            positions.append([bit + offset for bit in bits])
    return positions


_NIBBLES = [range(0, 4), range(4, 8), range(8, 12), range(12, 16)]
_E2M1_AS_BF16 = [(6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14)]
"""The bits of four codes, arranged so that few shifts move each into a bf16's mantissa, exponent and sign."""
_E2M1_AS_SELECTORS = [
    (0, 1, 2, 7),
    (4, 5, 6, 15),
    (8, 9, 10, 23),
    (12, 13, 14, 31),
    (16, 17, 18, 3),
    (20, 21, 22, 11),
    (24, 25, 26, 19),
    (28, 29, 30, 27),
]
"""The bits of eight codes: each magnitude in a nibble of its own, each sign at or four bits under a byte's top."""
_EXCESS_8 = [code ^ 8 for code in range(16)]
_SIGN_AND_MAGNITUDE_LESS_ONE = [*range(8), *range(15, 7, -1)]

WORD_LAYOUTS = {
    "int4-bf16": WordLayout(2, _in_lanes(2, _NIBBLES), recode=_EXCESS_8),
    "e2m1-bf16": WordLayout(2, _in_lanes(2, _E2M1_AS_BF16)),
    "int4-int8": WordLayout(4, _in_lanes(4, _NIBBLES[:2]), unit=2.0**-4),
    "int4-e4m3": WordLayout(
        4, _in_lanes(4, [(1, 2, 3, 0), (5, 6, 7, 4)]), unit=2.0**9, recode=_SIGN_AND_MAGNITUDE_LESS_ONE
    ),
    "e2m1-e5m2": WordLayout(4, _E2M1_AS_SELECTORS),
}
"""The layouts of 4-bit codes, each named for the type that is stored and the type that it is decoded to."""

_INT4_LAYOUTS = {"bf16": "int4-bf16", "e4m3": "int4-e4m3", "int8": "int4-int8"}
WORD_LAYOUT_FOR = {
    BF16: {"bf16": "plain"},
    FP16: {"bf16": "plain"},
    E4M3: {"bf16": "plain", "e4m3": "plain"},
    INT8: {"bf16": "plain", "int8": "plain"},
    INT4: _INT4_LAYOUTS,
    INT4_BALANCED: _INT4_LAYOUTS,
    E2M1: {"bf16": "e2m1-bf16", "e4m3": "e2m1-e5m2"},
}
"""The layout of each element type of weights, by the operand type of the input. The kernels run no other pair."""


def padded(size: int) -> int:
    """Return the size of an axis of a matrix after packing."""
    return size + -size % PAD_MULTIPLE
