"""`fused_moe` and `asm_moe`. Where AITER would misread an argument or drop it in silence, this raises."""

import os
from enum import Enum

import torch

from tests.support.stand_in_aiter import numerics

ActivationType = Enum("ActivationType", ["Silu", "Gelu", "Swiglu", "Situv2"])
QuantType = Enum("QuantType", ["No", "per_Tensor", "per_Token", "per_1x32", "per_1x128"])
FP4, INT4 = torch.float4_e2m1fn_x2, torch.int4
LEFT_IN_MEMORY = 3e38
"""What stands in the rows of the intermediate buffer that no kernel writes."""


def fused_moe(
    chip,
    hidden_states,
    w1,
    w2,
    topk_weight,
    topk_ids,
    expert_mask=None,
    activation=ActivationType.Silu,
    quant_type=QuantType.No,
    w1_scale=None,
    w2_scale=None,
    a1_scale=None,
    a2_scale=None,
    bias1=None,
    bias2=None,
    swiglu_limit=None,
    beta=None,
    linear_beta=None,
    gate_mode="separated",
    dtype=None,
    smooth_scales=(None, None),
):
    """`smooth_scales` is no keyword of AITER's: it lets `asm_moe` share this arithmetic."""
    dtype, has_codes = dtype or hidden_states.dtype, hidden_states.element_size() == 1
    experts, hidden = w2.shape[:2]
    inner = w2.shape[2] * (hidden // w1.shape[2])  # AITER's way to see how many codes an element holds
    assert w1.shape[:2] == (experts, 2 * inner), "w1 is [E, 2I, H], and w2 [E, H, I]"
    assert w1.dtype == w2.dtype and w1.is_shuffled and w2.is_shuffled
    assert dtype == (w1.dtype if quant_type == QuantType.No else torch.bfloat16)
    assert hidden_states.shape == (len(topk_ids), hidden) and len(topk_ids)
    tensors = [hidden_states, w1, w2, topk_weight, topk_ids, expert_mask, w1_scale, w2_scale, bias1, bias2]
    assert all(tensor.is_contiguous() for tensor in tensors if tensor is not None)
    is_mx = quant_type == QuantType.per_1x32 and w1.dtype != INT4
    assert gate_mode in ("separated", "interleave") and (is_mx or gate_mode == "separated")
    assert quant_type == QuantType.per_Tensor or (a2_scale is None and has_codes == (a1_scale is not None)), (
        "static scales are per tensor"
    )
    for bias, rows in [(bias1, 2 * inner), (bias2, hidden)]:
        assert bias is None or (w1.dtype == FP4 and (bias.dtype, bias.shape) == (torch.float32, (experts, rows)))

    local_ids = sort(topk_ids, topk_weight, expert_mask, experts)
    rounded_to = activation_dtype(chip, w1.dtype, quant_type, activation, gate_mode, len(topk_ids))
    activate = activation_function(activation, is_mx, gate_mode, swiglu_limit, beta, linear_beta)
    used = [expert for expert in local_ids.unique().tolist() if expert >= 0]

    if has_codes:
        groups = {"per_Token": 1, "per_1x128": hidden // 128}[quant_type.name]
        assert hidden_states.dtype == rounded_to and a1_scale.is_contiguous()
        assert (a1_scale.dtype, a1_scale.shape) == (torch.float32, (len(topk_ids), groups))
        x = (hidden_states.float().unflatten(1, (groups, -1)) * a1_scale[..., None]).flatten(1)
    else:
        assert hidden_states.dtype == dtype
        x = round_activations(hidden_states, rounded_to, quant_type, a1_scale)
    intermediate = torch.full((*topk_ids.shape, inner), LEFT_IN_MEMORY, dtype=torch.float32)
    for expert in used:
        tokens, slots = (local_ids == expert).nonzero(as_tuple=True)
        weight = dequantize(chip, w1, w1_scale, expert, quant_type, gate_mode == "interleave")
        rows = x[tokens]
        if smooth_scales[0] is not None:
            rows = round_activations(hidden_states[tokens] * smooth_scales[0][expert], rounded_to, quant_type, None)
        projected = rows @ weight.T + (0 if bias1 is None else bias1[expert])
        activated = activate(*projected.chunk(2, 1)).to(dtype).float()
        intermediate[tokens, slots] = activated if smooth_scales[1] is None else activated * smooth_scales[1][expert]
    intermediate = round_activations(intermediate, rounded_to, quant_type, a2_scale)

    out = torch.zeros_like(hidden_states, dtype=dtype)
    for expert in used:  # each expert's part is added in the output's own type, as by AITER's atomics
        tokens, slots = (local_ids == expert).nonzero(as_tuple=True)
        weight = dequantize(chip, w2, w2_scale, expert, quant_type, False)
        projected = intermediate[tokens, slots] @ weight.T + (0 if bias2 is None else bias2[expert])
        out[tokens] += (projected * topk_weight[tokens, slots, None]).to(out.dtype)
    return out


def asm_moe(chip, fc1_scale, fc2_scale, fc1_smooth_scale, fc2_smooth_scale, **others):
    """As read at commit 003fc63fc6: 8-bit weights with a scale for each row, and activations with one for each slot."""
    assert others.keys() == {"hidden_states", "w1", "w2", "topk_weight", "topk_ids", "expert_mask", "activation"}
    experts, hidden, inner = others["w2"].shape
    assert others["w1"].dtype in (chip.fp8, torch.int8) and others["hidden_states"].dtype == torch.bfloat16
    for scales, width in [(fc1_smooth_scale, hidden), (fc2_smooth_scale, inner)]:
        assert (scales.dtype, scales.shape) == (torch.float32, (experts, 1, width)) and scales.is_contiguous()
    scales = {"w1_scale": fc1_scale, "w2_scale": fc2_scale, "smooth_scales": (fc1_smooth_scale, fc2_smooth_scale)}
    return fused_moe(chip, quant_type=QuantType.per_Token, **scales, **others)


def sort(topk_ids, topk_weight, expert_mask, experts):
    """Each slot's local expert, or -1 where it is masked."""
    assert (topk_ids.dtype, topk_weight.dtype, topk_weight.shape) == (torch.int32, torch.float32, topk_ids.shape)
    if expert_mask is None:
        expert_mask = torch.ones(experts, dtype=torch.int32)
    else:
        assert expert_mask.dtype == torch.int32 and expert_mask.sum() == experts and expert_mask[-1] == 0
    assert 0 <= topk_ids.min() <= topk_ids.max() < len(expert_mask), "an id is used as an address"
    local_ids = (expert_mask.cumsum(0) * expert_mask - 1)[topk_ids]
    ordered = local_ids.sort(1).values
    assert not ((ordered.diff() == 0) & (ordered[:, 1:] >= 0)).any(), "a token has one slot for each expert"
    return local_ids


def activation_dtype(chip, dtype, quant_type, activation, gate_mode, tokens):
    """The type that AITER chooses for the activations, or None for no rounding."""
    if quant_type == QuantType.No or dtype == INT4:
        return None
    if dtype != FP4:
        return chip.fp8 if dtype == torch.uint32 else dtype
    if activation == ActivationType.Situv2:
        chosen = chip.fp8 if os.environ.get("AITER_SITUV2_A8W4") == "1" else None
        chosen = chosen or (FP4 if os.environ.get("AITER_SITUV2_A4W4") == "1" else None)
        assert (chosen == chip.fp8) == (gate_mode == "interleave"), "only the FP8 kernel reads gate and up in turn"
        return chosen
    if gate_mode == "separated":
        return None if activation == ActivationType.Swiglu and tokens < 256 else FP4
    if tokens >= int(os.environ.get("AITER_BF16_FP8_MOE_BOUND", "256")):
        return chip.fp8
    if activation == ActivationType.Silu:
        raise RuntimeError("no kernel for bf16 activations, MXFP4 weights and SiLU")
    return None


def activation_function(activation, is_mx, gate_mode, limit, beta, linear_beta):
    if activation == ActivationType.Gelu:
        assert not is_mx and limit is None, "the MX kernels would compute SiLU"
        return lambda gate, up: torch.nn.functional.gelu(gate) * up
    if activation == ActivationType.Situv2:
        assert is_mx and limit is None
        return lambda gate, up: beta * (gate / beta).tanh() * gate.sigmoid() * linear_beta * (up / linear_beta).tanh()
    if activation == ActivationType.Swiglu:
        assert is_mx and limit in (None, 7), "some kernels have the limit built in"
        return lambda gate, up: gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid() * (up.clamp(-7, 7) + 1)
    assert not limit or gate_mode == "interleave", "the other kernels would not clamp"
    limit = limit or torch.inf
    return lambda gate, up: torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def round_activations(x, dtype, quant_type, static_scale):
    if dtype is None:
        return x.float()
    assert static_scale is None or (static_scale.dtype, static_scale.numel()) == (torch.float32, 1)
    groups = {"per_Tensor": x.numel(), "per_Token": x.shape[-1], "per_1x128": 128, "per_1x32": 32}
    return numerics.fake_quantize(x, dtype, groups[quant_type.name], static_scale, quant_type == QuantType.per_1x32)


def dequantize(chip, weights, scales, expert, quant_type, interleaved):
    """One expert's matrix, float32 [N, K]."""
    dtype, stored = weights.dtype, weights.view(torch.uint8)[expert]
    if dtype == torch.uint32:
        codes = numerics.untile_int4(stored, 32, [0, 2, 4, 6, 1, 3, 5, 7])
    elif dtype == INT4:
        codes = numerics.untile_int4(stored, 16, [0, 4, 1, 5, 2, 6, 3, 7])
    else:
        plain = numerics.untile_bytes(stored, interleaved)
        codes = numerics.fp4_values(plain) if dtype == FP4 else plain.view(dtype).float()
    experts, (rows, columns) = len(weights), codes.shape

    if quant_type == QuantType.No:
        assert dtype in (torch.bfloat16, torch.float16) and scales is None
        return codes
    if quant_type == QuantType.per_1x32 and dtype == INT4:
        assert chip.arch == "gfx942" and rows % 128 == columns % 128 == 0
        assert (scales.dtype, scales.shape) == (torch.bfloat16, (experts * rows * columns // 32,))
        row, group = numerics.coordinates(rows, columns // 32)
        steps = scales.view(experts, -1)[expert][(group // 2 * rows + row) * 2 + group % 2]
    elif quant_type == QuantType.per_1x32:
        assert chip.arch == "gfx950" and dtype in (FP4, chip.fp8) and rows % 256 == columns % 256 == 0
        assert (scales.dtype, scales.shape) == (torch.uint8, (experts * rows, columns // 32))
        steps = numerics.unshuffle_e8m0(scales.view(experts, rows, -1)[expert], interleaved)
    else:
        shapes = {"per_Tensor": (), "per_Token": (rows, 1), "per_1x128": (rows / 128, columns / 128)}
        assert dtype in ((chip.fp8, torch.int8, torch.uint32) if quant_type == QuantType.per_Token else (chip.fp8,))
        assert (scales.dtype, scales.shape) == (torch.float32, (experts, *shapes[quant_type.name]))
        steps = torch.atleast_2d(scales[expert])
    blocks = codes.view(len(steps), -1, steps.shape[1], columns // steps.shape[1])
    return (blocks * steps.float()[:, None, :, None]).view(rows, columns)
