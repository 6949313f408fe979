"""The byte orders of CUTLASS, TensorRT-LLM, DeepGEMM and triton_kernels."""

from functools import partial

import numpy as np

from moeq.formats.layouts.steps import BYTE, Recode, Shuffle, call

NV_SCALE_128X4 = Shuffle("nv_scale_128x4", "N m4 n32, C c4 -> N C n32 m4 c4", fill=0)
TRTLLM_BLOCK_MAJOR_K = Shuffle("trtllm_block_major_k", "N a8 b2, B c128 -> B, N b2 a8 c128", BYTE)
BLOCK_MAJOR_K = Shuffle("block_major_k", "N, B c128 -> B, N c128", BYTE)
"""`trtllm_block_major_k` without its row order."""
SCALE_PER_ROW = Recode("repeat_rows(128)", lambda scales: scales.repeat(128, axis=0), lambda scales: scales[::128])
DEEPGEMM_UE8M0 = Shuffle("deepgemm_ue8m0", "N n4, C c4 -> C, N n4 c4", fill=0)
"""Takes an exponent byte for every row. The kernel sees int32 [C / 4, N] transposed."""


def trtllm_rows(tile_m: int, gated: bool) -> Shuffle:
    """Rows in the order of the kernel's epilogue. With `gated`, the two halves are interleaved first."""
    span = f"b{tile_m // 32}"
    pattern = f"N a8 {span}, K -> N {span} a8 K"
    if gated:
        span = f"b{tile_m // 64}"
        pattern = f"g2 N a8 {span}, K -> N {span} g2 a8 K"
    return Shuffle(call("trtllm_rows", tile_m=tile_m, gated=gated), pattern)


def trtllm_scale(gated: bool) -> Shuffle:
    """`trtllm_rows` for tiles of 128, then `nv_scale_128x4`."""
    rows = "g2 N m4 a8 b2" if gated else "N m4 a8 b2 g2"
    return Shuffle(call("trtllm_scale", gated=gated), f"{rows}, C c4 -> N C b2 g2 a8 m4 c4", fill=0)


def hopper_w4a8_scale(factor: int) -> Shuffle:
    return Shuffle(call("hopper_w4a8_scale", factor=factor), f"N, C c{factor} -> C, N c{factor}")


def triton_hopper_scale(num_warps: int, col_align: int) -> Shuffle:
    warps, pairs = f"w{num_warps}", f"p{col_align // 2}"
    pattern = f"N a2 {warps} h2 r8, C {pairs} c2 -> N {warps}, C {pairs} a2 r8 c2 h2"
    return Shuffle(call("triton_hopper_scale", num_warps=num_warps, col_align=col_align), pattern, fill=0)


def _spread(codes: np.ndarray, back: bool = False) -> np.ndarray:
    from moeq.formats.layouts.elements import spread_e2m1

    return spread_e2m1(np.require(codes.ravel().view(np.uint32), requirements="A"), back).view(np.uint8)


_SPREAD = Recode("spread_e2m1", _spread, partial(_spread, back=True))
TRITON_HOPPER_VALUE = Shuffle(
    "triton_hopper_value", "N h2 p4 q2, B w8 r4 -> N p4, B q2 r4 w8 h2", BYTE, fill=0, then=_SPREAD
)
