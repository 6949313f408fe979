"""The base class of layouts, and the functions that run a chain of them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]


class ArrayType(NamedTuple):
    """The shape and dtype of a numpy array, without its data."""

    shape: Shape
    dtype: np.dtype

    @classmethod
    def of(cls, array: np.ndarray) -> "ArrayType":
        return cls(array.shape, array.dtype)


class Layout(ABC):
    """An invertible change to one array of one expert. Instances are hashable, and never write to their input."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The name that kernel-ready checkpoints record, with any arguments."""

    @property
    def label(self) -> str | None:
        """The safetensors dtype that a tensor is given once this layout is applied, or None if it keeps its own."""
        return None

    @abstractmethod
    def apply(self, array: np.ndarray) -> np.ndarray:
        """Return `array` in this layout."""

    @abstractmethod
    def undo(self, array: np.ndarray, original: ArrayType) -> np.ndarray:
        """Return the array, of type `original`, that `apply` turned into `array`."""

    def output_type(self, original: ArrayType) -> ArrayType:
        """Return the shape and dtype that `apply` gives for an array of type `original`."""
        return original

    def input_shape(self, rows: int, row_bytes: int) -> tuple[int, int]:
        """Return the rows and bytes per row of the codes that `apply` turns into this many, padding included.

        Only the codes of formats that do not record their sizes are measured in this way.
        """
        return rows, row_bytes


def with_arguments(name: str, **arguments: int) -> str:
    """Return the recorded name of a layout that takes arguments, such as `trtllm_scale(gated=1)`."""
    listed = ", ".join(f"{key}={int(value)}" for key, value in arguments.items())
    return f"{name}({listed})"


def apply_chain(chain: Sequence[Layout], array: np.ndarray) -> np.ndarray:
    """Apply each layout of `chain` in turn."""
    for layout in chain:
        array = layout.apply(array)
    return array


def chain_types(chain: Sequence[Layout], original: ArrayType) -> list[ArrayType]:
    """Return the type of the array that goes into each layout of `chain`, and last the type of the result."""
    types = [original]
    for layout in chain:
        types.append(layout.output_type(types[-1]))
    return types


def undo_chain(chain: Sequence[Layout], array: np.ndarray, types: Sequence[ArrayType]) -> np.ndarray:
    """Undo each layout of `chain`, the last one first. `types` is what `chain_types` returned for it."""
    for layout, original in zip(reversed(chain), reversed(types[:-1]), strict=True):
        array = layout.undo(array, original)
    return array
