"""Gigabytes a second through each layout and back, on one core, beside a plain copy.

python benchmarks/layouts.py
"""

import time
from functools import partial

import numpy as np

from moeq.formats.layouts import ascend, nvidia, paddle, rocm
from moeq.formats.layouts.base import ArrayType
from moeq.formats.layouts.shapes import Transposed
from moeq.formats.layouts.values import Recode

CODES = [
    Recode("copy", np.copy, np.copy),
    Transposed(2),
    rocm.AITER_TILE16,
    rocm.aiter_a16w4_weight(gate_up=True),
    rocm.FP8_FN_TO_FNUZ,
    rocm.QUARK_INT4_PACK,
    rocm.AITER_INT4_W4A8,
    rocm.AITER_INT4_W4A16_WEIGHT,
    nvidia.trtllm_rows(128, gated=True),
    nvidia.TRTLLM_BLOCK_MAJOR_K,
    nvidia.TRITON_HOPPER_VALUE,
    ascend.ASCEND_NZ_INT8,
    ascend.ASCEND_NZ_INT4,
    ascend.ASCEND_INT4_PACK,
    paddle.PADDLE_WINT8,
    paddle.PADDLE_WINT4,
    paddle.PADDLE_W4A8,
    paddle.FASTDEPLOY_W4AFP8_WEIGHT,
]
SCALES = [
    rocm.AITER_E8M0,
    rocm.aiter_a16w4_scale(gate_up=True),
    nvidia.NV_SCALE_128X4,
    nvidia.trtllm_scale(gated=True),
    nvidia.triton_hopper_scale(8, 4),
]
SHAPES = [(1024, 256), (1536, 1024), (4096, 3584)]
"""Of 4-bit codes, in bytes: granite's down, Qwen3-30B-A3B's gate and up, DeepSeek-V3's gate and up."""
CODES_PER_SCALE = 16


def rate(function, size):
    """The best of several runs in this thread's own CPU time, so that other load on the machine matters little."""
    best = float("inf")
    for _ in range(25):
        start = time.thread_time()
        function()
        best = min(best, time.thread_time() - start)
    return size / best / 1e9


def main():
    random = np.random.default_rng(0)
    print(f"| Layout, GB/s there / back | {' | '.join(f'{n * b / 1e6:.2g} MB' for n, b in SHAPES)} |")
    print("|---" * (len(SHAPES) + 1) + "|")
    for layouts, shrink in ((CODES, 1), (SCALES, CODES_PER_SCALE)):
        arrays = [random.integers(256, size=(rows, width // shrink), dtype=np.uint8) for rows, width in SHAPES]
        for layout in layouts:
            cells = []
            for array in arrays:
                back = partial(layout.undo, layout.apply(array), ArrayType.of(array))
                cells.append(f"{rate(partial(layout.apply, array), array.size):.1f} / {rate(back, array.size):.1f}")
            print(f"| `{layout.name}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
