"""The byte orders of Paddle's weight-only kernels and of FastDeploy's W4AFP8 kernel."""

from functools import partial

import numpy as np

from moeq.formats.layouts.steps import BYTE, NIBBLE, Recode, Shuffle, call


def _unsigned(sign_bits: int) -> Recode:
    """Two's complement to the code plus half its range."""
    return Recode("unsigned", lambda own: np.bitwise_xor(own, sign_bits, out=own), lambda codes: codes ^ sign_bits)


def _sign_and_magnitude(codes: np.ndarray, back: bool = False) -> np.ndarray:
    from moeq.formats.layouts.elements import sign_and_magnitude

    return sign_and_magnitude(codes.ravel(), back)


_SIGN_AND_MAGNITUDE = Recode("sign_and_magnitude", _sign_and_magnitude, partial(_sign_and_magnitude, back=True))
"""-8 has no code in this form: it becomes zero."""

PADDLE_WINT8 = Shuffle("paddle_wint8", "N n2, K a4 b2 c8 -> N K n2 a4 c8 b2", BYTE, then=_unsigned(0x80))
PADDLE_WINT4 = Shuffle("paddle_wint4", "N n4, K a2 b4 c4 d2 -> N K n4 a2 c4 d2 b4", NIBBLE, then=_unsigned(0x88))
PADDLE_W4A8 = Shuffle("paddle_w4a8", "N n4, K a2 b2 c16 -> N K n4 a2 c16 b2", NIBBLE)
FASTDEPLOY_W4AFP8_WEIGHT = Shuffle(
    "fastdeploy_w4afp8_weight", "N, K a2 b32 -> N K b32 a2", NIBBLE, then=_SIGN_AND_MAGNITUDE
)


def fastdeploy_w4afp8_scale(grouped: bool) -> Shuffle:
    """Scales per group come in tiles of 128 rows, and scales per row in tiles of 16."""
    tile = "t8" if grouped else "t1"
    return Shuffle(call("fastdeploy_w4afp8_scale", grouped=grouped), f"N {tile} h2 r8, C -> N C {tile} r8 h2")
