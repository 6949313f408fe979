"""The byte orders of AMD's AITER kernels and of Quark's checkpoints."""

import numpy as np

from moeq.formats.layouts.base import with_arguments
from moeq.formats.layouts.shuffle import BYTE, NIBBLE, Shuffle
from moeq.formats.layouts.values import Recode

E8M0_ONE = 0x7F
FNUZ_NAN = 0x80
"""The byte that is NaN in e4m3fnuz, and negative zero in e4m3fn."""


def _without_negative_zero(codes: np.ndarray) -> np.ndarray:
    if codes.view(np.int8).min() != FNUZ_NAN - 256:  # as int8 it is the lowest byte, which is quick to look for
        return codes
    return codes * (codes != FNUZ_NAN)


FP8_FN_TO_FNUZ = Recode("fp8_fn_to_fnuz", _without_negative_zero, lambda codes: codes, label="U8")
"""The layout that turns e4m3fn codes into e4m3fnuz. Negative zero comes back as zero.

Every byte means half as much in e4m3fnuz, so the scales must double. The codes are labelled U8, because a safetensors
reader that does not know e4m3fnuz refuses the whole file.
"""
FNUZ_SCALE = Recode("doubled", lambda scales: scales * 2, lambda scales: scales / 2)

AITER_TILE16 = Shuffle("aiter_tile16", "N n16, B b16 -> N B n16 b16", BYTE)
AITER_E8M0 = Shuffle("aiter_e8m0", "N m8 h2 n16, C d2 c4 -> N m8 C c4 n16 d2 h2", fill=0)
"""AITER's order of E8M0 scales.

AITER shuffles all experts as one matrix. One at a time gives the same bytes if each has a multiple of 256 rows.
"""
TRITON_CDNA4_SCALE = Shuffle("triton_cdna4_scale", "N h2 n16, C d2 c4 -> N C c4 n16 d2 h2")
"""The order of E8M0 scales that the Triton matmuls of AITER and triton_kernels call CDNA4_SCALE."""

QUARK_INT4_PACK = Shuffle("quark_int4_pack", "N, K a4 b2 -> N K b2 a4", NIBBLE, fill=0)
AITER_INT4_W4A8 = Shuffle("aiter_int4_w4a8", "N n16, K w4 a4 b2 -> N K n16 w4 b2 a4", NIBBLE)
AITER_INT4_W4A16_WEIGHT = Shuffle("aiter_int4_w4a16_weight", "N n16, K w2 a2 b4 -> N K n16 w2 b4 a2", NIBBLE)
AITER_INT4_W4A16_SCALE = Shuffle("aiter_int4_w4a16_scale", "N, C c2 -> C, N c2")


def aiter_a16w4_weight(gate_up: bool) -> Shuffle:
    """Return AITER's order of MX codes. With `gate_up`, 16 rows of gate alternate with 16 of up."""
    pattern = "g2 I n16, B b16 -> I g2 B n16 b16" if gate_up else AITER_TILE16.pattern
    return Shuffle(with_arguments("aiter_a16w4_weight", gate_up=gate_up), pattern, BYTE)


def aiter_a16w4_scale(gate_up: bool) -> Shuffle:
    """Return the order of the scales that go with `aiter_a16w4_weight`."""
    rows = "h2 N n16" if gate_up else "N h2 n16"
    return Shuffle(
        with_arguments("aiter_a16w4_scale", gate_up=gate_up), f"{rows}, C d2 c4 -> N C c4 n16 d2 h2", fill=E8M0_ONE
    )
