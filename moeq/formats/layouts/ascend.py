"""The byte orders of Ascend's grouped matmuls and of msModelSlim's checkpoints."""

import numpy as np

from moeq.formats.layouts.steps import BYTE, NIBBLE, Recode, Shuffle

INT4_OFFSET = 8
"""The W4A8 kernel takes this off the low nibble of each activation, to make it signed."""

# FRACTAL_NZ of the transposed matrix: tiles of 16 inputs by 32 bytes of outputs, down the inputs first.
ASCEND_NZ_INT8 = Shuffle("ascend_nz_int8", "N n32, K k16 -> N, K k16 n32", BYTE, fill=0)
ASCEND_NZ_INT4 = Shuffle("ascend_nz_int4", "N n64, K k16 -> N, K k16 n64", NIBBLE, fill=0)
ASCEND_INT4_PACK = Shuffle("ascend_int4_pack", "N n2, K -> N, K n2", NIBBLE)

ASCEND_SCALE_U64 = Recode(
    "ascend_scale_u64",
    lambda scales: scales.view(np.uint32).astype(np.uint64).reshape(1, -1),
    lambda wide: wide.astype(np.uint32),
)
"""Takes float32 [N, 1]."""


def ascend_scale_bias(codes: np.ndarray, scales: np.ndarray, chunks: int = 1) -> np.ndarray:
    """What `INT4_OFFSET` takes from each output, for each of `chunks` equal runs of the inputs.

    Packed int4 [N, K / 2] and float32 [N, 1] to float32 [N, chunks].
    """
    raised = codes ^ 0x88  # each nibble + 8, which has no sign to extend
    run = 2 * codes.shape[1] // chunks
    terms = np.stack([raised & 15, raised >> 4], axis=-1) if run % 2 else (raised & 15) + (raised >> 4)
    sums = terms.reshape(len(codes), chunks, -1).sum(axis=-1, dtype=np.int32) - 8 * run
    return (INT4_OFFSET * sums).astype(np.float32) * scales
