import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moeq.quantizers.smoothing import (
    MAX_SCALE,
    channel_scales_and_order,
    fold_into_norm,
    input_scales_for,
    storable_scales,
)
from tests.support.quantizer_samples import random


@given(
    st.floats(-64, 64, width=16),
    st.floats(1 / MAX_SCALE, MAX_SCALE),
    st.sampled_from([0, 1]),
    st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_a_norm_is_scaled_by_just_the_factor_that_its_readers_are_divided_by(value, wanted, offset, dtype):
    weight = torch.tensor([value], dtype=dtype)
    factor = storable_scales(weight, torch.tensor([wanted]), offset)
    stored = fold_into_norm(weight, factor, offset)
    assert factor > 0 and stored.dtype == dtype
    assert float(stored) + offset == pytest.approx((float(weight) + offset) * float(factor), rel=2**-21, abs=2**-21)


def test_an_outlier_channel_hands_half_of_its_excess_to_the_weights():
    rows = random(4096, 1024)
    rows[:, 0] *= 4
    scales = input_scales_for(rows, torch.ones(1024))
    assert float(scales[0] / scales[1:].median()) == pytest.approx(0.5, rel=0.05)


def test_dead_channels_and_experts_get_finite_scales():
    dead = torch.zeros(8)
    one_live = torch.eye(8)[0]
    for energies, columns in ((dead, dead), (one_live, dead), (dead, one_live), (one_live, one_live)):
        for scales in (input_scales_for(energies[None], columns), channel_scales_and_order(energies, columns, 1.0)[0]):
            assert ((scales >= 1 / MAX_SCALE) & (scales <= MAX_SCALE)).all()


def test_a_channel_that_one_attention_sink_fills_is_scaled_down_by_its_peak():
    rows = random(4096, 1024)
    rows[0, 0] = 1e4
    peaks = torch.nn.functional.normalize(rows, dim=1).abs().amax(0)
    scales = input_scales_for(rows, torch.ones(1024))
    assert float(scales[0]) == pytest.approx(float(peaks.square().mean().sqrt() / peaks[0]) ** 0.5, rel=1e-3)
