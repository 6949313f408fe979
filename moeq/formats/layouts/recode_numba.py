"""Compiled kernels that change codes where they stand. Importing this module imports numba.

Each is a loop of shifts and masks with constant operands, which the compiler turns into vector code.
"""

from collections import defaultdict

import numba
import numpy as np

from moeq.jit import cpu_kernel

_BYTES = numba.types.Array(numba.uint8, 1, "C", readonly=True)
_WORDS = numba.types.Array(numba.uint32, 1, "C", readonly=True)

# Where the bits of four E2M1 codes go in 16, lowest bit first, so that a shift and a mask make each a bf16.
_BF16_PLACES = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14))
_PLACES = [half + place for code in _BF16_PLACES for half in (0, 16) for place in code]


def _rotations() -> np.ndarray:
    """Return the moves that take each bit of a word to its place: rows of a left rotation and the bits that take it."""
    masks: dict[int, int] = defaultdict(int)
    for bit, place in enumerate(_PLACES):
        masks[(place - bit) % 32] |= 1 << bit
    return np.array(sorted(masks.items()), np.uint32)


_MOVES = _rotations()


@cpu_kernel(numba.uint32[::1](_WORDS, numba.boolean))
def spread_e2m1(words: np.ndarray, back: bool) -> np.ndarray:
    """Put the eight E2M1 codes of each word in the bit order of triton_kernels on Hopper, or take them `back`."""
    out = np.empty(len(words), np.uint32)
    for i in range(len(words)):
        word, moved = words[i], np.uint32(0)
        for move in range(len(_MOVES)):
            turn, mask = _MOVES[move, 0], _MOVES[move, 1]
            if back:
                moved = np.uint32(moved | (word >> turn | word << 32 - turn) & mask)
            else:
                moved = np.uint32(moved | (word & mask) << turn | (word & mask) >> 32 - turn)
        out[i] = moved
    return out


@cpu_kernel(numba.uint8[::1](_BYTES, numba.boolean))
def sign_and_magnitude(codes: np.ndarray, back: bool) -> np.ndarray:
    """Recode pairs of int4 as FastDeploy's signs and magnitudes, or `back`.

    There the first of a pair is the high nibble, and zero counts as negative.
    """
    out = np.empty(len(codes), np.uint8)
    for i in range(len(codes)):
        signs = codes[i] & 0x88
        ones = signs >> 3
        sizes = ((codes[i] & 0x77 ^ signs - ones) + ones) & 0x77
        nonzero = (sizes + 0x77) & 0x88
        pair = sizes | (signs & nonzero if back else signs | nonzero ^ 0x88)
        out[i] = pair << 4 | pair >> 4
    return out
