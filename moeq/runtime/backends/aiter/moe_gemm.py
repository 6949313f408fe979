"""MXFP4 on gfx942, which `fused_moe` does not take: one of AITER's Triton matmuls for each projection.

They read weights in plain order. Their own activation wants gate's and up's rows in turn, so moeq's runs between them.
"""

from typing import Any

import torch
from torch import Tensor

from moeq.runtime.activations import activate
from moeq.runtime.backends.aiter.operands import Matmul, Operands

SMALLEST_BLOCK_M, LARGEST_BLOCK_M = 16, 128
"""The range of the rows in a tile, which AITER fits to the mean number of slots that an expert has."""
EXPERT_BITS = 16
"""The low bits of an entry of `block_pid_map`, which hold a tile's expert. The others hold its place in that expert."""


def run_moe_gemms(x: Tensor, operands: Operands, local_ids: Tensor, weights: Tensor) -> Tensor:
    """Return the experts' weighted sum [T, Hp], for padded tokens. A slot whose id is E adds nothing."""
    order = local_ids.flatten().argsort(stable=True)
    routing = _routing_data(local_ids, weights.flatten()[order], operands.num_experts)
    projected = _matmul(x, operands.w13, operands, routing, gather_indx=order.int()).float()
    gate, up = projected.chunk(2, dim=1) if operands.gated else (None, projected)
    results = _matmul(activate(gate, up, operands.activation).to(x.dtype), operands.w2, operands, routing)

    # The empty slots come last, and no tile writes their rows. AITER's own scatter would add those up too.
    by_slot = results[order.argsort()].view(*local_ids.shape, -1) * weights[..., None]
    return by_slot.masked_fill((local_ids == operands.num_experts)[..., None], 0).sum(1)


def _routing_data(local_ids: Tensor, sorted_weights: Tensor, num_experts: int) -> Any:
    """Return AITER's description of the slots, sorted by expert, and of the tiles that they make."""
    from aiter.ops.triton.moe.moe_routing.routing import ExptData, RoutingData

    ids = local_ids.flatten()
    slots_each = max(len(ids) // num_experts, 1)
    block_m = min(max(1 << (slots_each - 1).bit_length(), SMALLEST_BLOCK_M), LARGEST_BLOCK_M)
    counts = ids.new_zeros(num_experts + 1).index_add_(0, ids, torch.ones_like(ids))[:num_experts]
    first_slots, first_tiles = _offsets(counts), _offsets((counts + block_m - 1) // block_m)

    routing = RoutingData(block_m, sorted_weights, counts, num_experts, local_ids.shape[1])
    tiles = torch.arange(routing.n_blocks(len(ids), block_m), dtype=torch.int32, device=ids.device)
    experts = torch.searchsorted(first_tiles[1:], tiles, right=True, out_int32=True)
    tile_map = ((tiles - first_tiles[experts]) << EXPERT_BITS | experts).masked_fill(experts == num_experts, -1)
    routing.expt_data = ExptData(counts, first_slots, first_tiles, tile_map)
    return routing


def _offsets(counts: Tensor) -> Tensor:
    """Return where each run of `counts` [E] starts, and where the last one ends, as int32 [E + 1]."""
    return torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))


def _matmul(x: Tensor, matmul: Matmul, operands: Operands, routing: Any, gather_indx: Tensor | None = None) -> Tensor:
    """Return each sorted slot's product, bf16 [T x k, N]. x holds the tokens with `gather_indx`, and else the slots."""
    assert matmul.scales is not None
    codes, scales = matmul.codes.mT, matmul.scales.view(*matmul.codes.shape[:2], -1).mT
    common = {"bias": matmul.bias, "routing_data": routing, "gather_indx": gather_indx}
    if matmul.input_scale is not None:
        from aiter.ops.triton.moe.moe_op_gemm_a8w4 import moe_gemm_a8w4
        from aiter.ops.triton.moe.quant_moe import downcast_to_static_fp8

        x_codes = downcast_to_static_fp8(x, matmul.input_scale)
        return moe_gemm_a8w4(x_codes, codes, None, scales, x_static_scale=matmul.input_scale, **common)
    if operands.kernel.activations is not None:
        from aiter.ops.triton.moe.moe_op_gemm_a4w4 import moe_gemm_a4w4, mxfp4_quant

        x_codes, x_scales = mxfp4_quant(x)
        return moe_gemm_a4w4(x_codes, codes, x_scales, scales, **common)
    from aiter.ops.triton.moe.moe_op_gemm_a16w4 import moe_gemm_a16w4

    return moe_gemm_a16w4(x, codes, None, scales, backend="triton", **common)
