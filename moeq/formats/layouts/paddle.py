"""The byte orders of Paddle's weight-only kernels and of FastDeploy's W4AFP8 kernel."""

from functools import partial

import numpy as np

from moeq.formats.layouts.base import with_arguments
from moeq.formats.layouts.shuffle import BYTE, NIBBLE, Shuffle
from moeq.formats.layouts.values import Recode


def _unsigned(sign_bits: int) -> Recode:
    """Return the recoding from two's complement to the code plus half its range."""
    return Recode("unsigned", lambda own: np.bitwise_xor(own, sign_bits, out=own), lambda codes: codes ^ sign_bits)


def _sign_and_magnitude(codes: np.ndarray, back: bool = False) -> np.ndarray:
    from moeq.formats.layouts.recode_numba import sign_and_magnitude

    return sign_and_magnitude(codes.ravel(), back)


_SIGN_AND_MAGNITUDE = Recode("sign_and_magnitude", _sign_and_magnitude, partial(_sign_and_magnitude, back=True))
"""The recoding of int4 to a sign and a magnitude. -8 has no such code, and becomes zero."""

PADDLE_WINT8 = Shuffle("paddle_wint8", "N n2, K a4 b2 c8 -> N K n2 a4 c8 b2", BYTE, then=_unsigned(0x80))
PADDLE_WINT4 = Shuffle("paddle_wint4", "N n4, K a2 b4 c4 d2 -> N K n4 a2 c4 d2 b4", NIBBLE, then=_unsigned(0x88))
PADDLE_W4A8 = Shuffle("paddle_w4a8", "N n4, K a2 b2 c16 -> N K n4 a2 c16 b2", NIBBLE)
FASTDEPLOY_W4AFP8_WEIGHT = Shuffle(
    "fastdeploy_w4afp8_weight", "N, K a2 b32 -> N K b32 a2", NIBBLE, then=_SIGN_AND_MAGNITUDE
)


def fastdeploy_w4afp8_scale(grouped: bool) -> Shuffle:
    """Return the order of FastDeploy's W4AFP8 scales: in tiles of 128 rows if `grouped`, and otherwise of 16."""
    tile = "t8" if grouped else "t1"
    return Shuffle(with_arguments("fastdeploy_w4afp8_scale", grouped=grouped), f"N {tile} h2 r8, C -> N C {tile} r8 h2")
