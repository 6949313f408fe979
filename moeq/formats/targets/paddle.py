"""The target for FastDeploy's `moe_expert_ffn` kernels, on NVIDIA cards."""

from dataclasses import replace

from moeq.formats.elements import INT4_BALANCED
from moeq.formats.layouts import paddle
from moeq.formats.layouts.shapes import FLAT, SCALAR
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import WHOLE, Scheme
from moeq.formats.targets.base import Fields, KernelLayout, MatrixInfo, Target, with_layout
from moeq.formats.targets.derived import with_derived

ROTATION = 128
"""FastDeploy's default `hadamard_block_size`. Its kernel raises a smaller one to this, with no error."""


def _with_activation_scale(fields: Fields, info: MatrixInfo) -> Fields:
    """Return `fields` with the kernel's input scale, if the scheme's is static."""
    if not info.scheme.static:
        return fields
    fields = with_derived("activation_scale")(fields, info)
    return with_layout(activation_scale=SCALAR)(fields, info)


def kernel_variant(scheme: Scheme) -> Scheme:
    """Return the variant of w4a8 or w4a8-fp8 that FastDeploy's kernels take. A rotation that it has already stays.

    Both rotate down, and use each expert's own static scale. W4AFP8 has no code -8, and groups only when dynamic.
    """
    weights = replace(scheme.weights, block=(1, WHOLE))
    if scheme.activations is not None and not scheme.activations.element.is_integer:
        weights = replace(weights, element=INT4_BALANCED, block=(1, WHOLE if scheme.static else 128))
    rotation = scheme.down_rotation or ROTATION
    return replace(scheme, weights=weights, down_rotation=rotation, expert_input_scales=scheme.static)


def rotation_reason(scheme: Scheme, shape: ExpertShape) -> str | None:
    """Return why FastDeploy's kernel would rotate down's input otherwise than the weights are, or None."""
    if scheme.down_rotation < ROTATION:
        return f"FastDeploy has no Hadamard size under {ROTATION}, and down_proj is rotated by {scheme.down_rotation}"
    if shape.intermediate % scheme.down_rotation:
        return (
            f"FastDeploy has no Hadamard size under {ROTATION}, and the experts' {shape.intermediate} channels are no "
            f"multiple of {scheme.down_rotation}"
        )
    return None


ROTATING = KernelLayout(
    multiples=(64, 64), variant=lambda scheme, shape, tp: kernel_variant(scheme), rotates=True, refusal=rotation_reason
)
PER_ROW = KernelLayout(multiples=(64, 64), groups=(WHOLE,))

PADDLE = Target(
    "paddle",
    "A100, H100 (SM80, SM90)",
    {
        "bf16": KernelLayout(),
        "w8a16": replace(PER_ROW, edits=(with_layout(codes=paddle.PADDLE_WINT8),)),
        "w4a16": replace(PER_ROW, edits=(with_layout(codes=paddle.PADDLE_WINT4),)),
        "w4a8": replace(
            ROTATING,
            edits=(
                with_layout(codes=paddle.PADDLE_W4A8),
                with_derived("folded_scale"),
                with_layout(folded_scale=FLAT),
                _with_activation_scale,
            ),
        ),
        "w4a8-fp8": replace(
            ROTATING,
            edits=(
                with_layout(codes=paddle.FASTDEPLOY_W4AFP8_WEIGHT),
                with_derived("folded_scale"),
                with_layout(folded_scale=lambda info: paddle.fastdeploy_w4afp8_scale(grouped=not info.scheme.static)),
                _with_activation_scale,
            ),
        ),
    },
)
