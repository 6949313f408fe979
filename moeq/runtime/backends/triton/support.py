"""Which experts the Triton kernels can run, and on which devices."""

import os

import torch

from moeq.formats.elements import E2M1, E4M3, E8M0, FP32
from moeq.formats.schemes import WHOLE, QuantSpec
from moeq.runtime.backends.triton.arch.interpreter import INTERPRETED
from moeq.runtime.backends.triton.kernels.activation import SUPPORTED_ACTIVATIONS
from moeq.runtime.backends.triton.layer_info import OPERAND_FOR, operand_type
from moeq.runtime.backends.triton.pack_weights import packed_group_size
from moeq.runtime.backends.triton.weight_format import WORD_LAYOUT_FOR
from moeq.runtime.device_caps import AMD_SHARED_BYTES, H100, DeviceCaps, device_caps
from moeq.runtime.expert_stack import ExpertStack

PORTABLE_VARIABLE = "MOEQ_PORTABLE_KERNELS"
"""The environment variable that, set to 1, gives every GPU the portable path."""
INTERPRETED_CAPS = H100
"""The GPU whose paths Triton's interpreter takes."""
SELF_CHECK_TOKENS = (1, 16, 128, 2048)
"""Calls from decode to prefill, which reach both of the cautious tiles. Each can cost seconds of compiling."""


def supports(experts: ExpertStack) -> tuple[bool, str]:
    """Return whether the kernels can run these experts on their device, and if not, why."""
    weights, activations = experts.weights.up.spec, experts.scheme.activations
    caps = kernel_caps(experts.device)
    if caps is None:
        return False, f"it needs the weights on an NVIDIA GPU, or on AMD's {' or '.join(AMD_SHARED_BYTES)}"
    if weights.element == FP32 or len({matrix.spec for matrix in experts.weights.projections.values()}) > 1:
        return False, "it takes no float32 weights, and no mix of types"
    if weights.element not in WORD_LAYOUT_FOR:
        return False, f"it has no kernel for {weights.element.name} weights"
    if activations is not None and activations.element not in OPERAND_FOR:
        return False, f"it has no kernel for {activations.element.name} activations"
    operand = operand_type(activations)
    if not caps.has_bf16 or (E4M3.name in (operand, weights.element.name) and not caps.has_fp8):
        return False, "it needs compute capability 8.0, or 8.9 for FP8"
    if experts.activation.function not in SUPPORTED_ACTIVATIONS:
        return False, f"it has no {experts.activation.function} activation"
    if operand not in WORD_LAYOUT_FOR[weights.element] or (activations is not None and not _can_quantize(activations)):
        return False, f"it has no arithmetic for this variant of {experts.scheme.name}"
    smallest = _smallest_group_size(weights, operand)
    if 0 < packed_group_size(weights, max(experts.hidden_size, experts.intermediate_size)) < smallest:
        return False, f"it needs groups of a multiple of {smallest} weights"
    return True, ""


def kernel_caps(device: torch.device, portable: bool = False) -> DeviceCaps | None:
    """Return the caps under which a layer runs on a device, given its `LayerInfo.portable`."""
    caps = INTERPRETED_CAPS if INTERPRETED else device_caps(device)
    return caps.portable() if caps and portable else caps


def portable_is_asked_for() -> bool:
    """Return whether the layers that are built now are to take the portable path on any GPU."""
    return os.environ.get(PORTABLE_VARIABLE) == "1"


def self_check_tokens(device: torch.device) -> tuple[int, ...]:
    """Return the numbers of tokens at which a layer is checked as it is built: none on a GPU that the tests ran on."""
    caps = kernel_caps(device, portable_is_asked_for())
    return () if caps is None or caps.is_tested else SELF_CHECK_TOKENS


def _can_quantize(activations: QuantSpec) -> bool:
    """Return whether the kernels have this granularity and scale type for activations of its element type."""
    rows, group_size = activations.block
    if activations.element == E2M1:
        is_nvfp4 = activations.scale == E4M3 and activations.has_global_scale and activations.static
        is_mxfp4 = activations.scale == E8M0 and not activations.has_global_scale and not activations.static
        return rows == 1 and group_size in (16, 32) and (is_nvfp4 or is_mxfp4)
    per_token = rows == 1 and group_size == WHOLE
    per_group = rows == 1 and group_size >= 32 and group_size.bit_count() == 1
    known_scale = activations.scale == FP32 or (activations.scale == E8M0 and activations.element == E4M3)
    return (activations.per_tensor or per_token or per_group) and known_scale and not activations.has_global_scale


def _smallest_group_size(weights: QuantSpec, operand: str) -> int:
    """Return the fewest weights that may share a scale.

    The tensor cores take 16 columns of 16 bits, or 32 of 8 bits, at once. A word of 4-bit codes spans 32 columns, which
    can have two scales only if these are narrow enough to fold into the weights.
    """
    is_plain = WORD_LAYOUT_FOR[weights.element][operand] == "plain"
    return 16 if operand == "bf16" and (is_plain or weights.scale != FP32) else 32
