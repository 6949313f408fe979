import pytest
import torch

from moeq.formats.schemes import SCHEMES
from moeq.verification.layers import block_sums as module
from moeq.verification.layers.block_sums import block_sums, plain_block_sums
from moeq.verification.layers.weight_deviation import weight_deviation

SPECS = {name: SCHEMES[name].weights for name in ("mxfp4", "nvfp4", "fp8-block", "fp8-channel", "fp8-tensor", "bf16")}


@pytest.fixture(autouse=True)
def compiled_at_any_size(monkeypatch):
    monkeypatch.setattr(module, "WORTH_COMPILING", 0)


def pair(rows, columns):
    generator = torch.Generator().manual_seed(0)
    source = torch.randn(rows, columns, generator=generator)
    return source + torch.randn(rows, columns, generator=generator) * 2.0**-12, source


@pytest.mark.parametrize("shape", [(256, 384), (130, 160), (3, 40)], ids=str)
@pytest.mark.parametrize("scheme", SPECS)
def test_the_kernel_gives_the_sums_of_float64(scheme, shape):
    found, source = pair(*shape)
    expected = plain_block_sums(found.double(), source.double(), SPECS[scheme])
    for ours, theirs in zip(block_sums(found, source, SPECS[scheme]), expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=2.0**-16, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_a_value_that_is_not_finite_shows_as_in_torch(side, value):
    matrices = pair(8, 256)
    matrices[side][5, 77] = value
    found, expected = (function(*matrices, SPECS["mxfp4"]) for function in (block_sums, plain_block_sums))
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert weight_deviation(*matrices, SPECS["mxfp4"], is_rtn=True).problem


@pytest.mark.parametrize("size", [2.0**-80, 1, 2.0**80])
def test_one_wrong_weight_is_found_in_its_block(size):
    found, source = pair(256, 384)
    assert weight_deviation(found * size, source * size, SPECS["mxfp4"], is_rtn=True).problem is None
    found[200, 300] += 8
    assert weight_deviation(found * size, source * size, SPECS["mxfp4"], is_rtn=True).bad_block == (200, 288)
