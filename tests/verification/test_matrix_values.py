import pytest
import torch

from moeq.formats.casts import dequantize
from moeq.formats.schemes import SCHEMES
from moeq.quantizers.rtn import quantize
from moeq.verification.layers import matrix_values as module


@pytest.mark.parametrize("shape", [(256, 384), (130, 160)], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_gives_the_bits_of_dequantize(scheme, shape, monkeypatch):
    monkeypatch.setattr(module, "WORTH_COMPILING", 0)
    matrix = quantize(torch.randn(shape, generator=torch.Generator().manual_seed(0)), SCHEMES[scheme].weights)
    assert torch.equal(module.matrix_values(matrix).view(torch.int32), dequantize(matrix).view(torch.int32))
