"""Each digest in the data file was computed by the vendor's own function, which its entry names."""

import hashlib
import math
from dataclasses import replace

import numpy as np
import pytest

from moeq.formats.layouts import rocm, transpose
from moeq.formats.layouts.ascend import ascend_scale_bias
from moeq.formats.layouts.registry import LAYOUT_FACTORIES, LAYOUTS
from moeq.formats.layouts.shapes import Pad
from tests.support.layout_catalog import GOLDENS, layout_of

WITHOUT_GOLDEN = {"block_major_k", "doubled", "pad", "repeat_rows", "reshape", "xor"}
"""The layouts that no vendor has a function for. tests/formats/targets/test_bytes.py checks them by formulas."""


def experts_of(entry):
    data = hashlib.shake_128(entry["seed"].encode()).digest(math.prod(entry["in_shape"]) * entry["elem_bytes"])
    experts = np.frombuffer(data, f"<u{entry['elem_bytes']}").reshape(entry["in_shape"])
    if "pad_to" in entry["args"]:
        _, rows, columns = entry["args"]["pad_to"]
        parts = 2 if entry["args"].get("halves") else 1
        experts = np.stack([Pad(rows // parts, columns, 0, parts).apply(expert) for expert in experts])
    if entry["layout"] == "aiter_e8m0":  # the vendor takes all experts as one matrix
        experts = experts.reshape(1, -1, experts.shape[-1])
    return experts


def function_of(entry):
    if entry["layout"] == "ascend_scale_bias":
        return lambda codes: ascend_scale_bias(codes, np.ones((len(codes), 1), np.float32), **entry["args"])
    return layout_of(entry).apply


def check(entry, function):
    data = b"".join(function(expert).tobytes() for expert in experts_of(entry))
    assert len(data) == math.prod(entry["out_shape"]) * entry["out_elem_bytes"]
    assert data[:32].hex() == entry["first32"]
    assert hashlib.sha256(data).hexdigest() == entry["sha256"]


@pytest.fixture(params=[0, math.inf], ids=["compiled", "numpy"])
def either_route(request, monkeypatch):
    monkeypatch.setattr(transpose, "WORTH_COMPILING", request.param)
    transpose._route.cache_clear()
    yield
    transpose._route.cache_clear()


@pytest.mark.parametrize("entry", GOLDENS, ids=lambda entry: entry["seed"])
def test_golden_digest(entry, either_route):
    check(entry, function_of(entry))


def test_every_vendor_layout_has_a_golden():
    registered = {name for name in [*LAYOUTS, *LAYOUT_FACTORIES] if not name.startswith("as_")}
    assert registered - {entry["layout"] for entry in GOLDENS} == WITHOUT_GOLDEN


@pytest.mark.parametrize(
    ("seed", "faulty"),
    [
        ("aiter_tile16/v1/0", replace(rocm.AITER_TILE16, pattern="N n16, B b16 -> B N n16 b16")),
        ("aiter_a16w4_scale/v1/2", replace(rocm.aiter_a16w4_scale(True), fill=0)),
        ("aiter_a16w4_weight/v1/0", rocm.aiter_a16w4_weight(False)),
    ],
)
def test_golden_catches_a_planted_fault(seed, faulty):
    with pytest.raises(AssertionError):
        check(next(entry for entry in GOLDENS if entry["seed"] == seed), faulty.apply)
