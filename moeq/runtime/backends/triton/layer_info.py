"""The description of a packed layer on which the kernels are specialised, in plain values that JSON can hold."""

from dataclasses import dataclass
from typing import Any

import torch

from moeq.formats.elements import E2M1, E4M3, INT8
from moeq.formats.moe import Activation
from moeq.formats.schemes import QuantSpec
from moeq.runtime.backends.triton.weight_format import WeightFormat
from moeq.runtime.device_caps import DeviceCaps

OPERAND_FOR = {E4M3: "e4m3", INT8: "int8", E2M1: "bf16"}
"""The operand type for each element type of activations. FP4 values times their scales are exact in bf16."""


def operand_type(activations: QuantSpec | None) -> str:
    """Return the type in which the tensor cores take these activations. The name bf16 covers an fp16 model too."""
    return "bf16" if activations is None else OPERAND_FOR[activations.element]


def operand_dtype(operand: str, caps: DeviceCaps) -> torch.dtype:
    """Return the dtype in which a GPU keeps quantized activations of this operand type."""
    e4m3 = torch.float8_e4m3fnuz if caps.fp8_is_fnuz else torch.float8_e4m3fn
    return {"bf16": torch.bfloat16, "e4m3": e4m3, "int8": torch.int8}[operand]


@dataclass(frozen=True)
class ActivationQuant:
    """The `QuantSpec` of a layer's activations, as the compile-time constants that a kernel needs."""

    element_max: float
    largest_scale: float
    emulated_fp4: bool
    """Whether the values are rounded to FP4 and then stored times their scales, as bf16."""
    scaling: str
    """The source of the scales: static, tensor for one dynamic scale, or the type of each row's or group's own."""
    group_size: int
    """The number of columns that share a scale, or 0 for a whole row."""

    @classmethod
    def from_spec(cls, spec: QuantSpec) -> "ActivationQuant":
        """Return the constants for activations that are quantized to `spec`."""
        assert spec.scale is not None
        scaling = spec.scale.name
        if spec.per_tensor:
            scaling = "static" if spec.static else "tensor"
        return cls(spec.element.max, spec.largest_scale, spec.element == E2M1, scaling, spec.block[1])


@dataclass(frozen=True)
class MatmulInfo:
    """The types and sizes of one of a layer's two matmuls, whose weights are [N, K] after padding."""

    format: WeightFormat
    operand: str
    """The type in which the tensor cores take the input: bf16, e4m3 or int8."""
    x_group_size: int
    """The number of input columns that share a scale in the matmul, or 0 if no scale changes along K."""
    weight_bits: int
    N: int
    K: int

    @property
    def operand_bytes(self) -> int:
        return 2 if self.operand == "bf16" else 1

    @property
    def max_block_k(self) -> int:
        """The most columns that can be summed before a scale must be applied, or 0 for any number."""
        w_group_size = 0 if self.format.folded else self.format.group_size
        return min((size for size in (self.x_group_size, w_group_size) if size), default=0)


@dataclass(frozen=True)
class LayerInfo:
    """Everything that the kernels know of a layer, apart from its tensors."""

    w13: MatmulInfo
    w2: MatmulInfo
    num_experts: int
    activation: Activation
    gated: bool
    quant: ActivationQuant | None
    """How the inputs of both matmuls are quantized, or None if they stay in the model's type."""
    hadamard_size: int
    """The size of the Hadamard rotation of w2's input, or 0 for none."""
    portable: bool = False
    """Whether the layer was asked to take the portable path, even on a GPU that has a faster one."""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "LayerInfo":
        """Rebuild a `LayerInfo` from what `dataclasses.asdict` made of one."""
        nested: dict[str, Any] = {"activation": Activation(**fields["activation"])}
        for name in ("w13", "w2"):
            nested[name] = MatmulInfo(**fields[name] | {"format": WeightFormat(**fields[name]["format"])})
        if fields["quant"] is not None:
            nested["quant"] = ActivationQuant(**fields["quant"])
        return cls(**fields | nested)
