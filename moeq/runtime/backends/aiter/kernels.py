"""The table of AITER's kernels: which one runs each scheme on each chip, and what it computes. It needs no torch.

The rows were read from ROCm/aiter at commit e4048607a5. AITER drops a bias, a clamp or an activation that a kernel
lacks without a word, so a row lists only what all of the kernels behind it compute.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from moeq.formats.elements import E4M3, FP32, ElementType
from moeq.formats.schemes import FP8_PER_ROW, FP8_PER_TENSOR, INT8_PER_TOKEN, MXFP4, MXFP8, SCHEMES, QuantSpec, Scheme

TARGET_OF_ARCH = {"gfx950": "rocm", "gfx942": "rocm-mi300"}
"""The target whose layouts AITER reads on each architecture."""


@dataclass(frozen=True)
class FusedMoeKernel:
    """A call of `aiter.fused_moe.fused_moe`, which runs both matmuls and the activation between them."""

    quant_type: str
    """The name of a member of `aiter.QuantType`."""
    codes: str | None
    """The name in `aiter.dtypes` of the type that the codes are viewed as, or None for the stored type."""
    activations: QuantSpec | None = None
    """How AITER rounds the input of each matmul, whatever the scheme says."""
    takes_static_scales: bool = False
    takes_bias: bool = False
    takes_codes: bool = False
    """Whether the tokens may come already rounded to `activations`, with their scales."""
    takes_smoothing: bool = False
    """Whether `asm_moe` runs the same weights with smoothing scales, which `fused_moe` does not take."""
    functions: tuple[str, ...] = ("silu", "gelu")
    """The activation functions that the kernel has, as `activation_name` in `fused_moe.py` calls them."""
    gate_mode: str = "separated"
    tile: int = 1
    """What both padded sizes must be multiples of, where the target's padding does not see to that."""
    needs_flydsl: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)
    """The variables from which AITER chooses the type of the activations. It reads them at every call."""


@dataclass(frozen=True)
class MoeGemmKernel:
    """Two calls of a Triton matmul in `aiter.ops.triton.moe`. moeq activates between them, so any function will do."""

    activations: QuantSpec | None = None
    """How the input of each matmul is rounded, unless it has a static scale."""
    takes_static_scales: bool = False
    takes_bias: bool = True
    takes_codes: bool = False
    takes_smoothing: bool = False


Kernel = FusedMoeKernel | MoeGemmKernel

FP8_BLOCK = FusedMoeKernel("per_1x128", "fp8", QuantSpec(E4M3, (1, 128), FP32), takes_codes=True)
ON_BOTH_CHIPS = {
    "bf16": FusedMoeKernel("No", None),
    "fp8-tensor": FusedMoeKernel("per_Tensor", "fp8", FP8_PER_TENSOR, takes_static_scales=True),
    "fp8-channel": FusedMoeKernel("per_Token", "fp8", FP8_PER_ROW, takes_codes=True, takes_smoothing=True),
    "fp8-block": FP8_BLOCK,
    "fp8-block-ue8m0": FP8_BLOCK,
    "w8a8": FusedMoeKernel("per_Token", "i8", INT8_PER_TOKEN, takes_codes=True, takes_smoothing=True),
    "w4a8-fp8": FusedMoeKernel("per_Token", "u32", FP8_PER_ROW, takes_codes=True),
}

# Left alone, AITER keeps activations in bf16 under 256 tokens, and for SiLU it then mostly has no kernel.
MXFP4_A8 = FusedMoeKernel(
    "per_1x32",
    "fp4x2",
    MXFP8,
    takes_bias=True,
    functions=("silu", "clamped silu", "swiglu", "situ"),
    gate_mode="interleave",
    needs_flydsl=True,
    environment={"AITER_BF16_FP8_MOE_BOUND": "0", "AITER_SITUV2_A8W4": "1"},
)
# Some small batches keep their activations in bf16 here: with SwiGLU, all under 256 tokens.
MXFP4_A4 = replace(
    MXFP4_A8,
    activations=MXFP4,
    functions=("silu", "swiglu", "situ"),
    gate_mode="separated",
    environment={"AITER_SITUV2_A8W4": "0", "AITER_SITUV2_A4W4": "1"},
)

KERNELS: dict[str, dict[str, Kernel]] = {
    "rocm": {
        **ON_BOTH_CHIPS,
        "mxfp8": replace(MXFP4_A8, codes="fp8", takes_bias=False, functions=("silu", "clamped silu", "swiglu")),
        "mxfp4": MXFP4_A8,
        "mxfp4-a8": MXFP4_A8,
        "mxfp4-a4": MXFP4_A4,
    },
    "rocm-mi300": {
        **ON_BOTH_CHIPS,
        "w4a16": FusedMoeKernel("per_1x32", "i4x2", functions=("silu",), tile=128, needs_flydsl=True),
        "mxfp4": MoeGemmKernel(),
        "mxfp4-a8": MoeGemmKernel(takes_static_scales=True),  # no matmul takes a scale for each token
        "mxfp4-a4": MoeGemmKernel(MXFP4),
    },
}
"""The kernel of each preset, by target. As in a target's table, "bf16" stands for all unquantized experts."""


def kernel_for(target: str, scheme: Scheme) -> Kernel | None:
    """Return the kernel that runs a scheme in a target's layout, or None if AITER has none.

    A variant with another type of activations than its preset's, such as weight-only FP8, has none.
    """
    preset = scheme.preset if scheme.quantized else "bf16"
    if preset is None or _activation_element(scheme) != _activation_element(SCHEMES[preset]):
        return None
    return KERNELS.get(target, {}).get(preset)


def served_scheme(target: str, scheme: Scheme) -> Scheme | None:
    """Return `scheme` with the activations that AITER computes with on a target, or None if it has no kernel for it."""
    kernel = kernel_for(target, scheme)
    if kernel is None:
        return None
    if scheme.static and kernel.takes_static_scales:
        return scheme
    return replace(scheme, activations=kernel.activations)


def _activation_element(scheme: Scheme) -> ElementType | None:
    return None if scheme.activations is None else scheme.activations.element
