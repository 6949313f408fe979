"""The byte orders of CUTLASS, TensorRT-LLM, DeepGEMM and triton_kernels."""

from functools import partial

import numpy as np

from moeq.formats.layouts.base import with_arguments
from moeq.formats.layouts.shuffle import BYTE, Shuffle
from moeq.formats.layouts.values import Recode

NV_SCALE_128X4 = Shuffle("nv_scale_128x4", "N m4 n32, C c4 -> N C n32 m4 c4", fill=0)
TRTLLM_BLOCK_MAJOR_K = Shuffle("trtllm_block_major_k", "N a8 b2, B c128 -> B, N b2 a8 c128", BYTE)
BLOCK_MAJOR_K = Shuffle("block_major_k", "N, B c128 -> B, N c128", BYTE)
"""The layout `trtllm_block_major_k` without its row order."""
DEEPGEMM_UE8M0 = Shuffle("deepgemm_ue8m0", "N n4, C c4 -> C, N n4 c4", fill=0, label="I32")
"""DeepGEMM's order of scales, given an exponent byte for every row. The kernel sees int32 [C / 4, N] transposed."""


def _swap_halves(array: np.ndarray) -> np.ndarray:
    first, second = np.split(array, 2)
    return np.concatenate([second, first])


UP_GATE_SWAP = Recode("up_gate_swap", _swap_halves, _swap_halves)
"""The layout that puts all of up's rows before gate's."""


def trtllm_rows(tile_m: int, gated: bool) -> Shuffle:
    """Return the row order of TensorRT-LLM's epilogue. With `gated`, the two halves are interleaved first."""
    if gated:
        inner = f"b{tile_m // 64}"
        pattern = f"g2 N a8 {inner}, K -> N {inner} g2 a8 K"
    else:
        inner = f"b{tile_m // 32}"
        pattern = f"N a8 {inner}, K -> N {inner} a8 K"
    return Shuffle(with_arguments("trtllm_rows", tile_m=tile_m, gated=gated), pattern)


def trtllm_scale(gated: bool) -> Shuffle:
    """Return TensorRT-LLM's order of scales: `trtllm_rows` for tiles of 128, then `nv_scale_128x4`."""
    rows = "g2 N m4 a8 b2" if gated else "N m4 a8 b2 g2"
    return Shuffle(with_arguments("trtllm_scale", gated=gated), f"{rows}, C c4 -> N C b2 g2 a8 m4 c4", fill=0)


def hopper_w4a8_scale(factor: int) -> Shuffle:
    """Return the order of CUTLASS's W4A8 scales, in which `factor` groups of a row lie together."""
    return Shuffle(with_arguments("hopper_w4a8_scale", factor=factor), f"N, C c{factor} -> C, N c{factor}")


def triton_hopper_scale(num_warps: int, col_align: int) -> Shuffle:
    """Return the order in which triton_kernels reads MX scales on Hopper."""
    warps, pairs = f"w{num_warps}", f"p{col_align // 2}"
    pattern = f"N a2 {warps} h2 r8, C {pairs} c2 -> N {warps}, C {pairs} a2 r8 c2 h2"
    return Shuffle(with_arguments("triton_hopper_scale", num_warps=num_warps, col_align=col_align), pattern, fill=0)


def _spread(codes: np.ndarray, back: bool = False) -> np.ndarray:
    from moeq.formats.layouts.recode_numba import spread_e2m1

    return spread_e2m1(np.require(codes.ravel().view(np.uint32), requirements="A"), back).view(np.uint8)


_SPREAD = Recode("spread_e2m1", _spread, partial(_spread, back=True))
TRITON_HOPPER_VALUE = Shuffle(
    "triton_hopper_value", "N h2 p4 q2, B w8 r4 -> N p4, B q2 r4 w8 h2", BYTE, fill=0, then=_SPREAD
)
