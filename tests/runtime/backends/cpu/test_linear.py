import copy

import pytest
import torch
from torch import nn

from moeq.runtime.backends.cpu import linear
from moeq.runtime.backends.cpu.linear import DecodeLinear, speed_up_linears


def pair(dtype=torch.bfloat16, columns=96, bias=True):
    torch.manual_seed(0)
    plain = nn.Linear(columns, 35, bias, dtype=dtype)
    quick = copy.deepcopy(plain)
    speed_up_linears(quick)
    return quick, plain


@pytest.mark.parametrize("shape", [(96,), (1, 1, 96)], ids=str)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_one_token_is_within_one_rounding_of_float64(dtype, bias, shape, monkeypatch):
    quick, plain = pair(dtype, bias=bias)
    x = torch.randn(*shape, 2).to(dtype)[..., 0]
    expected = plain.double()(x.double())
    monkeypatch.setattr(nn.functional, "linear", None)
    with torch.inference_mode():
        found = quick(x)
    assert found.dtype == dtype
    torch.testing.assert_close(found.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "shape"), [(torch.bfloat16, (2, 96)), (torch.bfloat16, (1, 35)), (torch.float32, (1, 96))], ids=str
)
@torch.no_grad()
def test_other_calls_are_torchs(dtype, shape, monkeypatch):
    quick, plain = pair(dtype, shape[-1])
    x = torch.randn(shape).to(dtype)
    monkeypatch.setattr(linear.Kernel, "__call__", None)
    assert torch.equal(quick(x), plain(x))


def test_autograd_autocast_strides_and_errors_are_torchs():
    quick, plain = pair()
    x = torch.randn(1, 96).bfloat16()
    assert quick(x).requires_grad
    with torch.no_grad():
        with torch.autocast("cpu", torch.float16):
            assert quick(x).dtype == torch.float16
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            quick(x[:, :32])
        quick.weight = plain.weight = nn.Parameter(plain.weight.T.contiguous().T)
        assert torch.equal(quick(x), plain(x))


def test_a_subclass_keeps_its_own_forward():
    model = nn.Sequential(nn.Linear(8, 8), nn.LazyLinear(8))
    speed_up_linears(model)
    assert list(map(type, model)) == [DecodeLinear, nn.LazyLinear]
