"""The stored bytes of a layer, viewed as the types and shapes of AITER's arguments."""

import json
from dataclasses import dataclass

import torch
from torch import Tensor

from moeq.formats.elements import FP16
from moeq.formats.moe import Activation
from moeq.formats.schemes import Scheme
from moeq.runtime.backends.aiter.kernels import Kernel, kernel_for
from moeq.runtime.backends.base import PackedWeights


@dataclass(frozen=True)
class Matmul:
    """The operands of w13 or w2, with N padded outputs."""

    codes: Tensor
    """uint8 [E, N, bytes of a row]."""
    scales: Tensor | None
    """uint8 [E, bytes of an expert's scales]."""
    bias: Tensor | None
    """float32 [E, N]."""
    input_scale: Tensor | None
    """float32 [1]: the largest of the experts' static scales, if the kernel takes one."""
    smooth_scale: Tensor | None
    """float32 [E, 1, padded K]."""

    @classmethod
    def of(cls, packed: PackedWeights, matrix: str, rows: int, kernel: Kernel) -> "Matmul":
        codes, bias = packed.tensors[f"{matrix}_weight"], packed.tensors.get(f"{matrix}_bias")
        input_scales = packed.tensors.get(f"{matrix}_input_scale") if kernel.takes_static_scales else None
        smooth_scale = packed.tensors.get(f"{matrix}_smooth_scale")
        return cls(
            codes.view(len(codes), rows, -1),
            packed.tensors.get(f"{matrix}_weight_scale"),
            None if bias is None else bias.view(torch.float32),
            None if input_scales is None else input_scales.view(torch.float32).amax(0),
            None if smooth_scale is None else smooth_scale.view(torch.float32)[:, None],
        )


@dataclass(frozen=True)
class Operands:
    """A layer's two matmuls, and the kernel that runs them."""

    target: str
    kernel: Kernel
    scheme: Scheme
    activation: Activation
    gated: bool
    w13: Matmul
    w2: Matmul

    @classmethod
    def of(cls, packed: PackedWeights) -> "Operands":
        target, hidden, intermediate = json.loads(packed.metadata)
        template, gated = packed.template, packed.template.weights.gate is not None
        kernel = kernel_for(target, template.scheme)
        assert kernel is not None
        w13 = Matmul.of(packed, "w13", 2 * intermediate if gated else intermediate, kernel)
        w2 = Matmul.of(packed, "w2", hidden, kernel)
        return cls(target, kernel, template.scheme, template.activation, gated, w13, w2)

    @property
    def num_experts(self) -> int:
        return len(self.w2.codes)

    @property
    def padded_hidden(self) -> int:
        return self.w2.codes.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        """The type in which AITER gets the tokens. Its quantized kernels all take bf16, and only some take fp16."""
        return torch.float16 if self.scheme.weights.element == FP16 else torch.bfloat16
