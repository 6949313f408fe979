"""What must hold for every format and target, whichever element types exist."""

from dataclasses import replace

import pytest

from moeq.formats.checkpoints.native import Native
from moeq.formats.checkpoints.registry import FORMATS
from moeq.formats.elements import E8M0, ElementType
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import MXFP4, SCHEMES, QuantSpec, Scheme
from moeq.formats.targets import TARGETS
from moeq.formats.targets.base import KernelLayout
from tests.support.random_experts import manifest, read, write

SIX_BITS = QuantSpec(ElementType("six-bit", 6, -7.5, 7.5, mantissa_bits=3), (1, 32), E8M0)
WEIGHTS_ONLY = Scheme("w6", SIX_BITS)
WRITERS = {**FORMATS, **{f"target {name}": Native(target) for name, target in TARGETS.items()}}


@pytest.mark.parametrize("format", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("scheme", [WEIGHTS_ONLY, Scheme("w4a6", MXFP4, SIX_BITS)], ids=["weights", "activations"])
def test_an_element_type_that_a_format_has_no_name_for_is_refused(format, scheme, monkeypatch):
    monkeypatch.setitem(SCHEMES, scheme.name, scheme)
    shape = ExpertShape(2, 256, 256)
    assert format.unsupported_reason(format.adapt(scheme, shape), shape)


@pytest.mark.parametrize("tp", [1, 2])
def test_a_row_is_enough_for_a_target_to_hold_six_bit_codes(tp, monkeypatch):
    monkeypatch.setitem(SCHEMES, "w6", WEIGHTS_ONLY)
    monkeypatch.setattr("moeq.formats.schemes.ELEMENT_TYPES", {"six-bit": SIX_BITS.element, "e8m0": E8M0})
    monkeypatch.setitem(TARGETS, "rocm", replace(TARGETS["rocm"], kernels={"w6": KernelLayout(multiples=(64, 64))}))
    experts, stored, data = write("rocm", WEIGHTS_ONLY, ExpertShape(2, 72, 136), tp)
    assert manifest(read(stored, data, 1)) == manifest(experts[1])
