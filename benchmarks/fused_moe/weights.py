"""Layers of random codes and scales, drawn on the device. No two experts are alike."""

from dataclasses import replace

import torch

from moeq.formats.casts import encode, round_to
from moeq.formats.tensor import Expert, QuantizedTensor
from moeq.loading.from_floats import chosen_scheme, with_input_scales
from moeq.runtime.backends.triton.backend import pack, read_packed
from moeq.runtime.backends.triton.weight_format import padded
from moeq.runtime.expert_stack import ExpertStack

STATIC_SCALE = 16 / 448
"""The static scale of both matmuls' inputs under fp8-tensor."""
DEVIATIONS = 2.7
"""The largest code in standard deviations, which is about the absmax of a group of Gaussian weights.

int4 then uses -8, as real checkpoints do. Without it, Humming converts the weights to another type and is slower.
"""
VALUES_AT_ONCE = 2**26


def random_experts(shape, scheme_name, device="cuda"):
    """Return a stack of Gaussian experts, whose weights keep activations near unit size."""
    scheme = chosen_scheme(scheme_name, None, (1.0, 1.0) if scheme_name == "fp8-tensor" else None)
    generator = torch.Generator(device).manual_seed(0)
    hidden, inner = shape.hidden_size, shape.intermediate_size
    w13 = _random_matrices(scheme.weights, shape.num_experts, 2 * inner, hidden, generator)
    down = _random_matrices(scheme.weights, shape.num_experts, hidden, inner, generator)
    # Gate and up are cut from one matrix, since the peers take one scale for both where a scale covers all rows.
    weights = Expert(w13.rows(0, inner), w13.rows(inner, 2 * inner), down).map(torch.Tensor.contiguous)
    if scheme.static:
        weights = with_input_scales(weights, (STATIC_SCALE, STATIC_SCALE))
    return ExpertStack(weights, scheme, shape.activation)


def copies_of_one_expert(shape, scheme_name):
    """Return a stack that is quicker to make, for a run whose only purpose is to compile."""
    return random_experts(replace(shape, num_experts=1), scheme_name).select([0] * shape.num_experts)


def layer_info(shape, scheme_name):
    """Return a layer's `LayerInfo`, with no GPU and without making the layer."""
    small = replace(shape, num_experts=1, hidden_size=256, intermediate_size=256)
    info, _ = read_packed(pack(random_experts(small, scheme_name, "cpu")))
    hidden, inner = padded(shape.hidden_size), padded(shape.intermediate_size)
    w13, w2 = replace(info.w13, N=2 * inner, K=hidden), replace(info.w2, N=hidden, K=inner)
    return replace(info, w13=w13, w2=w2, num_experts=shape.num_experts)


def _random_matrices(spec, count, rows, columns, generator):
    """Return `count` matrices of Gaussian codes. Their scales vary, so that one read from the wrong place shows."""
    drawing = {"generator": generator, "device": generator.device}

    def near_one(*size):
        return (torch.rand(count, *size, **drawing) - 0.5).exp2()

    weight_deviation = columns**-0.5
    code_deviation = weight_deviation if spec.scale is None else spec.element.max / DEVIATIONS
    codes = torch.empty(count, rows, spec.element.packed_bytes(columns), dtype=torch.uint8, device=generator.device)
    for some in codes.split(max(VALUES_AT_ONCE // (rows * columns), 1)):
        some.copy_(encode(torch.randn(len(some), rows, columns, **drawing) * code_deviation, spec.element))
    if spec.scale is None:
        return QuantizedTensor(spec, codes)

    step, scales = weight_deviation / code_deviation, near_one(*spec.scales_shape(rows, columns))
    if spec.has_global_scale:
        middle = spec.scale.max / 2
        return QuantizedTensor(spec, codes, round_to(scales * middle, spec.scale), near_one(1, 1) * step / middle)
    return QuantizedTensor(spec, codes, round_to(scales * step, spec.scale))
