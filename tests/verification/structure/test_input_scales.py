"""Static input scales that do not fit the activations."""

import re
import shutil

import pytest

import moeq
from tests.support.faults import plant
from tests.support.verification import accuracy_of

CALIBRATION = {"calibration": "default", "calibration_tokens": 128, "method": "nearest"}


def scale_inputs(factor, module=""):
    def fault(tensors):
        for name, tensor in tensors.items():
            if module in name and name.endswith("input_scale"):
                tensor.mul_(factor)
            elif module in name and name.endswith("input_global_scale"):  # stored as a reciprocal
                tensor.div_(factor)

    return fault


@pytest.mark.parametrize("scheme", ["fp8-tensor", "nvfp4", "w8a8"])
def test_static_input_scales_that_are_far_too_small_fail_with_no_text(scheme, source, tmp_path):
    moeq.quantize(source, out := tmp_path / "out", scheme=scheme, static_activations=True, **CALIBRATION)
    assert moeq.verify(out, tokens=128)["problems"] == []
    for module in ("", ".w2."):
        plant(damaged := shutil.copytree(out, tmp_path / f"damaged{module}"), scale_inputs(2**-10, module))
        result = moeq.verify(damaged, quick=True)
        assert not result["files_right"] and "static input scale that clips" in result["problems"][0]


@pytest.mark.parametrize(("scheme", "factor"), [("fp8-tensor", 1 / 16), ("w8a8", 1000), ("nvfp4", 2.0**30)])
def test_layers_that_are_far_off_on_real_text_fail(scheme, factor, source, tmp_path):
    moeq.quantize(source, out := tmp_path / "out", scheme=scheme, static_activations=True, **CALIBRATION)
    plant(out, scale_inputs(factor))
    assert re.match(r"Layer 0 .* on the text.* static input scales", moeq.verify(out, tokens=128)["problems"][0])
    assert moeq.verify(out, tokens=128, weights_only=True)["passed"] and accuracy_of(out).failures
