"""Orders of the gate and up rows. The plain one is all of gate, then all of up."""

import numpy as np

from moeq.formats.layouts.steps import Recode, Shuffle


def _swap_halves(array: np.ndarray) -> np.ndarray:
    return np.concatenate(np.split(array, 2)[::-1])


GATE_UP_INTERLEAVE = Shuffle("gate_up_interleave", "g2 I, K -> I g2 K")
GATE_UP_DEINTERLEAVE = Shuffle("gate_up_deinterleave", "I g2, K -> g2 I K")
UP_GATE_SWAP = Recode("up_gate_swap", _swap_halves, _swap_halves)
