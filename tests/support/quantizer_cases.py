"""Weights that are hard to round, for every implementation of RTN."""

from dataclasses import replace

import numpy as np
import torch

from moeq.formats.casts import unquantized
from moeq.formats.elements import INT4_BALANCED, minifloat
from moeq.formats.schemes import SCHEMES, WHOLE
from moeq.quantizers import rtn

E2M3 = minifloat("e2m3", exponent_bits=2, mantissa_bits=3, max=7.5)
E3M2 = minifloat("e3m2", exponent_bits=3, mantissa_bits=2, max=28.0)
"""Types that no preset has, whose codes straddle bytes."""

W4 = SCHEMES["w4a8"]
VARIANTS = {
    **{scheme.name: scheme for scheme in {scheme.weights: scheme for scheme in reversed(SCHEMES.values())}.values()},
    "int4-per-row": W4.with_group(WHOLE),
    "int4-rotated": replace(W4, weights=replace(W4.weights, element=INT4_BALANCED), down_rotation=32),
}
"""One scheme for each way of rounding weights."""


def hard_matrix(rows, columns, dtype, seed=0, huge=True):
    """Rows of every magnitude that `dtype` has, with zeros, denormals, ties, spikes and one-sided rows among them."""
    generator, info = torch.Generator().manual_seed(seed), torch.finfo(dtype)
    x = torch.randn(rows, columns, generator=generator)
    x[7::16] *= 2.0 ** torch.randint(-14, 10, (len(x[7::16]), 1), generator=generator)
    x[0::16], x[1::16], x[2::16] = 0, -0.0, x[2::16] * info.tiny / 8
    x[3::16] = torch.randint(-24, 25, x[3::16].shape, generator=generator) / 4
    x[4::16], x[5::16] = x[4::16].abs(), -x[5::16].abs()
    x[6::16, ::37] *= 1000
    if huge:
        x[8::16] = x[8::16].clamp(-1, 1) * info.max
    return x.to(dtype)


def hard_expert(hidden, intermediate, dtype, seed=0, huge=True):
    shapes = {"gate": (intermediate, hidden), "up": (intermediate, hidden), "down": (hidden, intermediate)}
    weights = {name: hard_matrix(*shape, dtype, seed + n, huge) for n, (name, shape) in enumerate(shapes.items())}
    return {name: unquantized(weight) for name, weight in (weights | {"up": weights["up"] / 8}).items()}


def assert_twin(quantize_mlp, matrices, scheme):
    """`quantize_mlp` takes and gives numpy arrays."""
    found = quantize_mlp({name: matrix.map(torch.Tensor.numpy) for name, matrix in matrices.items()}, scheme)
    for name, expected in rtn.quantize_mlp(matrices, scheme).items():
        assert found[name].parts.keys() == expected.parts.keys()
        for part, wanted in expected.parts.items():
            bits = f"u{wanted.element_size()}"
            np.testing.assert_array_equal(
                found[name].parts[part].view(bits), wanted.numpy().view(bits), f"{name} {part}"
            )
