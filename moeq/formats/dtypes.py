"""The dtypes of safetensors files. numpy lacks most of them, so their bits travel as unsigned integers."""

import math
from dataclasses import dataclass

from moeq.formats.elements import BF16, E4M3, E8M0, FP16, FP32

BITS = {
    **dict.fromkeys(["U64", "I64", "F64", "C64"], 64),
    **dict.fromkeys(["U32", "I32", "F32"], 32),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 16),
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0"], 8),
    **dict.fromkeys(["F6_E2M3", "F6_E3M2"], 6),
    "F4": 4,
}
"""The width in bits of each safetensors dtype."""
WEIGHT_ELEMENTS = {"F32": FP32, "BF16": BF16, "F16": FP16}
"""The element type of each safetensors dtype that unquantized weights can have."""

DTYPE_OF = {FP32: "F32", BF16: "BF16", FP16: "F16", E4M3: "F8_E4M3", E8M0: "U8"}
"""The safetensors dtype in which each float type is written.

E8M0 is written as U8, because a reader that does not know one dtype refuses the whole file.
"""
ELEMENT_OF = {dtype: element for element, dtype in DTYPE_OF.items()} | {"F8_E8M0": E8M0}
"""The element type of a stored scale or bias, by its safetensors dtype."""


@dataclass(frozen=True, slots=True)
class TensorType:
    """The safetensors dtype and the shape of a stored tensor."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * BITS[self.dtype] // 8

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"
