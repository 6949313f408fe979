import pytest
import torch

from moeq.modeling.onednn import BOTH_LIBRARIES, OneDnnLinear, linear
from tests.support.quantizer_samples import random


@pytest.mark.parametrize("bias", [None, random(37, seed=2)])
@pytest.mark.parametrize("x", [random(3, 130), random(2, 300, 130), random(130, 600).T, random(600, 260)[:, ::2]])
def test_it_equals_torchs_to_within_float32s_rounding(x, bias):
    weight = random(130, 37, seed=1).T
    exact = x.double() @ weight.double().T + (0 if bias is None else bias)
    assert ((linear(x, weight, bias) - exact).abs() <= 131 * 2**-24 * (x.abs() @ weight.abs().T + 4)).all()


@pytest.mark.skipif(not BOTH_LIBRARIES, reason="torch has no oneDNN beside MKL")
def test_modules_go_through_onednn_unless_gradients_are_wanted():
    module, x = torch.nn.Linear(128, 8), random(512, 128)
    for gradients in (False, True):
        with torch.profiler.profile() as profile, torch.set_grad_enabled(gradients), OneDnnLinear():
            assert module(x).requires_grad == gradients
        assert any("mkldnn" in event.name for event in profile.events()) != gradients
