"""The tiles of the portable path. They were chosen to compile and fit on every chip, and were timed on none."""

from typing import Any

from moeq.runtime.backends.triton.layer_info import LayerInfo

SHORT_ROWS, TALL_ROWS = 16, 64
"""The two heights of a tile. Calls take the tall one once the experts' mean rows fill the short one."""


def cautious_config(info: LayerInfo, num_slots: int) -> dict[str, Any]:
    """Return the fields of a `KernelConfig`. A layer has only two, so that its self-check can run them both."""
    is_short = num_slots < SHORT_ROWS * info.num_experts
    tile = {
        "BLOCK_M": SHORT_ROWS if is_short else TALL_ROWS,
        "BLOCK_N": 64 if is_short else 128,
        "BLOCK_K": 64 if info.w13.operand == "bf16" else 128,
        "num_warps": 4,
        "num_stages": 2,
    }
    return {"w13": tile, "w2": tile}
