"""Slices and shapes of a quantized matrix's parts, which follow from their declared axes."""

from dataclasses import replace

import pytest
import torch

from moeq.formats.casts import dequantize
from moeq.formats.elements import E8M0
from moeq.formats.schemes import QuantSpec
from moeq.formats.tensor import part_shape
from moeq.quantizers.rtn import quantize
from tests.support.quantizer_cases import E2M3
from tests.support.quantizer_samples import SPECS, random

each_spec = pytest.mark.parametrize("spec", [*SPECS.values(), QuantSpec(E2M3, (1, 32), E8M0)], ids=[*SPECS, "six-bits"])


def stacked_matrix(spec):
    """Two experts, with partial blocks at the end of both axes."""
    return replace(quantize(random(2, 200, 328), spec), bias=random(2, 200, 1), input_scale=random(2, 1, 1))


@each_spec
def test_each_part_has_its_declared_shape(spec):
    for name, part in stacked_matrix(spec).parts.items():
        assert part.shape == (2, *part_shape(spec, name, 200, 328))


@each_spec
def test_a_slice_has_the_values_of_those_rows_or_columns(spec):
    matrix = stacked_matrix(spec)
    rows, columns, values = matrix.rows(128, 200), matrix.columns(128, 328), dequantize(matrix)
    assert torch.equal(dequantize(rows), values[:, 128:])
    assert torch.equal(dequantize(columns), values[:, :, 128:])
    assert torch.equal(rows.bias, matrix.bias[:, 128:])
    assert torch.equal(columns.bias, matrix.bias)
    assert torch.equal(rows.input_scale, matrix.input_scale)
