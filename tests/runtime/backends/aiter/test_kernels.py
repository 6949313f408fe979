"""The table of AITER's kernels covers the AMD targets, and says what each scheme is served as."""

import subprocess
import sys
from dataclasses import replace

import pytest

from moeq.formats.schemes import FP8_PER_ROW, MXFP4, MXFP8, SCHEMES
from moeq.formats.targets import TARGETS
from moeq.runtime.backends.aiter.kernels import KERNELS, served_scheme


@pytest.mark.parametrize("target", KERNELS)
def test_every_scheme_that_a_target_writes_has_a_kernel(target):
    assert KERNELS[target].keys() == TARGETS[target].kernels.keys()


@pytest.mark.parametrize(
    ("target", "scheme", "activations"),
    [
        ("rocm", SCHEMES["mxfp4"], MXFP8),
        ("rocm", SCHEMES["mxfp4-a8"].with_static_activations(), MXFP8),
        ("rocm", SCHEMES["mxfp4-a4"], MXFP4),
        ("rocm", SCHEMES["fp8-channel"].with_static_activations(), FP8_PER_ROW),
        ("rocm", SCHEMES["fp8-block-ue8m0"], SCHEMES["fp8-block"].activations),
        ("rocm-mi300", SCHEMES["mxfp4"], None),
        ("rocm-mi300", SCHEMES["mxfp4-a8"], None),
    ],
)
def test_served_activations(target, scheme, activations):
    assert served_scheme(target, scheme) == replace(scheme, activations=activations)


def test_static_scales_stay_where_a_kernel_takes_them():
    for target, name in [("rocm", "fp8-tensor"), ("rocm-mi300", "mxfp4-a8")]:
        static = SCHEMES[name].with_static_activations()
        assert served_scheme(target, static) == static


def test_no_kernel():
    assert served_scheme("hopper", SCHEMES["mxfp4"]) is None
    assert served_scheme("rocm", SCHEMES["nvfp4"]) is None
    assert served_scheme("rocm", replace(SCHEMES["fp8-channel"], activations=None)) is None


def test_the_table_needs_no_torch():
    code = "import sys, moeq.runtime.backends.aiter.kernels; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
