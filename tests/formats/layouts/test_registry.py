import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moeq.formats.layouts import nvidia
from moeq.formats.layouts.registry import LAYOUT_FACTORIES, LAYOUTS, layout_named
from moeq.formats.layouts.shapes import FLAT, SCALAR, Pad, RepeatRows
from moeq.formats.layouts.values import FlipBits

WITH_ARGUMENTS = [FLAT, SCALAR, Pad(columns=8), RepeatRows(128), FlipBits(0x88), nvidia.triton_hopper_scale(4, 2)]


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), *WITH_ARGUMENTS], ids=lambda layout: layout.name)
def test_a_name_gives_its_layout_back(layout):
    assert layout_named(layout.name) == layout


@pytest.mark.parametrize(
    "name",
    [
        "",
        "pad",
        "aiter_tile16()",
        "xor(136)",
        "trtllm_scale(gated=no)",
        "triton_hopper_scale(col_align=4, num_warps=8)",
    ],
)
def test_a_name_that_moeq_would_not_write_gives_none(name):
    assert layout_named(name) is None


@settings(deadline=None, derandomize=True)
@given(st.sampled_from(sorted(LAYOUT_FACTORIES)), st.text("0189x-=, ()gated", max_size=12))
def test_any_arguments_give_that_very_layout_or_none(factory, arguments):
    name = f"{factory}({arguments})"
    layout = layout_named(name)
    assert layout is None or layout.name == name
