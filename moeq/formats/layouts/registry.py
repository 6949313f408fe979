"""The layouts of kernel-ready checkpoints, by the names that their configs record.

A released name keeps its meaning for good, and stays here even when no target uses it any more.
"""

import re
from collections.abc import Callable

from moeq.formats.elements import BF16, E4M3, E8M0, FP16, FP32
from moeq.formats.layouts import ascend, nvidia, paddle, rocm
from moeq.formats.layouts.base import Layout
from moeq.formats.layouts.shapes import Pad, RepeatRows, Reshape
from moeq.formats.layouts.values import FlipBits, Narrow

LAYOUTS: dict[str, Layout] = {
    layout.name: layout
    for layout in (
        *map(Narrow, (FP32, BF16, FP16, E4M3, E8M0)),
        ascend.ASCEND_NZ_INT4,
        ascend.ASCEND_NZ_INT8,
        ascend.ASCEND_SCALE_U64,
        nvidia.BLOCK_MAJOR_K,
        nvidia.DEEPGEMM_UE8M0,
        nvidia.NV_SCALE_128X4,
        nvidia.TRITON_HOPPER_VALUE,
        nvidia.TRTLLM_BLOCK_MAJOR_K,
        nvidia.UP_GATE_SWAP,
        paddle.FASTDEPLOY_W4AFP8_WEIGHT,
        paddle.PADDLE_W4A8,
        paddle.PADDLE_WINT4,
        paddle.PADDLE_WINT8,
        rocm.AITER_E8M0,
        rocm.AITER_INT4_W4A8,
        rocm.AITER_INT4_W4A16_SCALE,
        rocm.AITER_INT4_W4A16_WEIGHT,
        rocm.AITER_TILE16,
        rocm.FNUZ_SCALE,
        rocm.FP8_FN_TO_FNUZ,
        rocm.TRITON_CDNA4_SCALE,
    )
}
"""The layouts that take no arguments, by name."""

LAYOUT_FACTORIES: dict[str, Callable[..., Layout]] = {
    "aiter_a16w4_scale": rocm.aiter_a16w4_scale,
    "aiter_a16w4_weight": rocm.aiter_a16w4_weight,
    "fastdeploy_w4afp8_scale": paddle.fastdeploy_w4afp8_scale,
    "hopper_w4a8_scale": nvidia.hopper_w4a8_scale,
    "pad": Pad,
    "repeat_rows": RepeatRows,
    "reshape": lambda *shape: Reshape(shape),
    "triton_hopper_scale": nvidia.triton_hopper_scale,
    "trtllm_rows": nvidia.trtllm_rows,
    "trtllm_scale": nvidia.trtllm_scale,
    "xor": FlipBits,
}
"""The function that builds each layout with arguments. The name lists them, as integers, in the function's order."""

_ARGUMENT = re.compile(r"(?<=[(=,])(?:0x[0-9a-f]{2}|-1|\d{1,6})(?=[,)])")


def layout_named(name: str) -> Layout | None:
    """Return the layout whose recorded name is `name`, such as `trtllm_scale(gated=1)`, or None if there is none."""
    factory = LAYOUT_FACTORIES.get(name.partition("(")[0])
    if factory is None:
        return LAYOUTS.get(name)
    try:
        layout = factory(*(int(argument, 0) for argument in _ARGUMENT.findall(name)))
    except (TypeError, ValueError):  # too few arguments, too many, or one that is no number
        return None
    return layout if layout.name == name else None
