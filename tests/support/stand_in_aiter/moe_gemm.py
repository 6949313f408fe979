"""The Triton matmuls of `aiter.ops.triton.moe`. Like them, these go tile by tile, as the routing data says."""

from dataclasses import dataclass

import torch

from tests.support.stand_in_aiter import numerics


@dataclass
class ExptData:
    hist: torch.Tensor
    token_offs_raw: torch.Tensor
    token_offs_pad: torch.Tensor
    block_pid_map: torch.Tensor

    def __post_init__(self):
        assert all(tensor.dtype == torch.int32 and tensor.is_contiguous() for tensor in vars(self).values())


@dataclass
class RoutingData:
    block_m: int
    gate_scal: torch.Tensor
    expt_hist: torch.Tensor
    n_expts_tot: int
    n_expts_act: int
    expt_data: ExptData = None

    def n_blocks(self, n_rows, block_m):
        """The most tiles that there can be: all experts but one have a single row."""
        singles = min(n_rows, self.n_expts_tot - 1)
        return singles - (singles - n_rows) // block_m


def downcast_to_static_fp8(chip, x, scale):
    return numerics.round_to(x.float() / scale, chip.fp8).to(chip.fp8)


def mxfp4_quant(x):
    groups = x.float().unflatten(1, (-1, 32))
    exponents = ((groups.abs().amax(-1) / 7).log2().floor() + 1).clamp(min=-127)
    codes = numerics.fp4_codes(groups / exponents.exp2()[..., None]).flatten(1)
    return codes[:, ::2] | codes[:, 1::2] << 4, (exponents + 127).to(torch.uint8)


def mxfp4_values(codes, scales):
    assert codes.dtype == scales.dtype == torch.uint8
    return numerics.fp4_values(codes) * numerics.e8m0_values(scales).repeat_interleave(32, -1)


def moe_gemm_a16w4(chip, x, x_scales, backend=None, **others):
    assert x.dtype == torch.bfloat16 and x_scales is None and backend == "triton"
    return grouped_matmul(x.float(), **others)


def moe_gemm_a8w4(chip, x, x_scales, x_static_scale, **others):
    assert x.dtype == chip.fp8 and x_scales is None and x_static_scale.numel() == 1
    return grouped_matmul(x.float() * x_static_scale, **others)


def moe_gemm_a4w4(chip, x, x_scales, **others):
    assert x.stride(-1) == 1
    return grouped_matmul(mxfp4_values(x, x_scales), **others)


def grouped_matmul(x, w, w_scales, bias, routing_data, gather_indx):
    """Rows that no tile writes come back as NaN."""
    experts, _, outputs = w.shape
    assert w.stride(-2) == 1, "w is [E, K / 2, N], column-major"
    assert bias is None or (bias.dtype, bias.shape) == (torch.float32, (experts, outputs))
    data, block_m = routing_data.expt_data, routing_data.block_m
    assert routing_data.n_expts_tot == experts and block_m in (16, 32, 64, 128)
    if gather_indx is not None:
        assert gather_indx.dtype == torch.int32
        x = x[gather_indx // routing_data.n_expts_act]
    assert data.token_offs_pad[-1] <= routing_data.n_blocks(len(x), block_m) <= len(data.block_pid_map)

    out, weights = torch.full((len(x), outputs), torch.nan, dtype=torch.bfloat16), {}
    for entry in data.block_pid_map[: data.token_offs_pad[-1]].tolist():
        expert, block = entry & 0xFFFF, entry >> 16
        if expert not in weights:
            weights[expert] = mxfp4_values(w[expert].T, w_scales[expert].T)
        rows = data.token_offs_raw[expert] + torch.arange(data.hist[expert])[block * block_m :][:block_m]
        out[rows] = (x[rows] @ weights[expert].T + (0 if bias is None else bias[expert])).bfloat16()
    return out
