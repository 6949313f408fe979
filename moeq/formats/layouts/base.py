"""What a layout is, and how layouts chain."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np


class Like(NamedTuple):
    """The shape and type of an array, without its data."""

    shape: tuple[int, ...]
    dtype: np.dtype


class Layout(Protocol):
    """An invertible step on one array of one expert. Instances are hashable, and never write to their input."""

    @property
    def name(self) -> str:
        """As the native format records it, arguments included."""

    def apply(self, array: np.ndarray) -> np.ndarray: ...

    def undo(self, array: np.ndarray, like: Like) -> np.ndarray:
        """`like` describes what `apply` was given."""


def apply_chain(chain: Sequence[Layout], array: np.ndarray) -> np.ndarray:
    for layout in chain:
        array = layout.apply(array)
    return array


def trace_chain(chain: Sequence[Layout], array: np.ndarray) -> list[Like]:
    """What goes into each step, and last what comes out."""
    trace = [Like(array.shape, array.dtype)]
    for layout in chain:
        array = layout.apply(array)
        trace.append(Like(array.shape, array.dtype))
    return trace


def undo_chain(chain: Sequence[Layout], array: np.ndarray, trace: Sequence[Like]) -> np.ndarray:
    for layout, like in zip(reversed(chain), reversed(trace[:-1]), strict=True):
        array = layout.undo(array, like)
    return array
