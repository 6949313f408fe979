"""The byte orders of Ascend's grouped matmuls and of msModelSlim's checkpoints."""

import math
from dataclasses import dataclass

import numpy as np

from moeq.formats.layouts.base import ArrayType, Layout
from moeq.formats.layouts.shuffle import BYTE, NIBBLE, Shuffle

INT4_OFFSET = 8
"""The amount that Ascend's W4A8 kernel takes off the low nibble of each activation, to make it signed."""

# FRACTAL_NZ of the transposed matrix: tiles of 16 inputs by 32 bytes of outputs, down the inputs first.
ASCEND_NZ_INT8 = Shuffle("ascend_nz_int8", "N n32, K k16 -> N, K k16 n32", BYTE, fill=0)
ASCEND_NZ_INT4 = Shuffle("ascend_nz_int4", "N n64, K k16 -> N, K k16 n64", NIBBLE, fill=0)
ASCEND_INT4_PACK = Shuffle("ascend_int4_pack", "N n2, K -> N, K n2", NIBBLE)


@dataclass(frozen=True)
class ScaleU64(Layout):
    """A layout that puts the bits of each float32 scale [N, 1] in the low half of a 64-bit word [1, N]."""

    name = "ascend_scale_u64"
    label = "I64"

    def output_type(self, original: ArrayType) -> ArrayType:
        return ArrayType((1, math.prod(original.shape)), np.dtype(np.uint64))

    def apply(self, array: np.ndarray) -> np.ndarray:
        return array.view(np.uint32).astype(np.uint64).reshape(1, -1)

    def undo(self, array: np.ndarray, original: ArrayType) -> np.ndarray:
        return array.astype(np.uint32).view(original.dtype).reshape(original.shape)


ASCEND_SCALE_U64 = ScaleU64()


def ascend_scale_bias(codes: np.ndarray, scales: np.ndarray, chunks: int = 1) -> np.ndarray:
    """Return what `INT4_OFFSET` takes from each output, for each of `chunks` equal runs of the inputs.

    `codes` is packed int4 [N, K / 2], `scales` is float32 [N, 1], and the result is float32 [N, chunks].
    """
    raised = codes ^ 0x88  # each nibble + 8, which has no sign to extend
    run = 2 * codes.shape[1] // chunks
    low, high = raised & 15, raised >> 4
    # A run of odd length ends inside a byte, so only for even ones can the two nibbles be added first.
    terms = np.stack([low, high], axis=-1) if run % 2 else low + high
    sums = terms.reshape(len(codes), chunks, -1).sum(axis=-1, dtype=np.int32) - 8 * run
    return (INT4_OFFSET * sums).astype(np.float32) * scales
