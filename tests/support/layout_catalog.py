"""Every vendor's layout, by the name that checkpoints record."""

from moeq.formats.layouts import ascend, nvidia, paddle, rocm

BOTH = (False, True)

_ALL = [
    nvidia.UP_GATE_SWAP,
    rocm.FP8_FN_TO_FNUZ,
    rocm.AITER_TILE16,
    rocm.AITER_E8M0,
    rocm.QUARK_INT4_PACK,
    rocm.AITER_INT4_W4A8,
    rocm.AITER_INT4_W4A16_WEIGHT,
    rocm.AITER_INT4_W4A16_SCALE,
    *map(rocm.aiter_a16w4_weight, BOTH),
    *map(rocm.aiter_a16w4_scale, BOTH),
    nvidia.NV_SCALE_128X4,
    nvidia.DEEPGEMM_UE8M0,
    nvidia.TRTLLM_BLOCK_MAJOR_K,
    nvidia.TRITON_HOPPER_VALUE,
    *(nvidia.trtllm_rows(tile_m, gated) for tile_m in (64, 128) for gated in BOTH),
    *map(nvidia.trtllm_scale, BOTH),
    *map(nvidia.hopper_w4a8_scale, (1, 4)),
    *(nvidia.triton_hopper_scale(num_warps, col_align) for num_warps in (4, 8) for col_align in (2, 4)),
    ascend.ASCEND_NZ_INT8,
    ascend.ASCEND_NZ_INT4,
    ascend.ASCEND_INT4_PACK,
    ascend.ASCEND_SCALE_U64,
    paddle.PADDLE_WINT8,
    paddle.PADDLE_WINT4,
    paddle.PADDLE_W4A8,
    paddle.FASTDEPLOY_W4AFP8_WEIGHT,
    *map(paddle.fastdeploy_w4afp8_scale, BOTH),
]
LAYOUTS = {layout.name: layout for layout in _ALL}
