"""Specs and schemes are checked when built, and a name from a config opens no table that it should not."""

import json
from dataclasses import replace

import pytest

import moeq
from moeq.errors import MoeqError
from moeq.formats.elements import BF16, E2M1, E4M3, E8M0, FP32, INT4, INT8
from moeq.formats.schemes import FP8_PER_ROW, MXFP4, SCHEMES, WHOLE, QuantSpec, Scheme, identify, rotation_between
from moeq.formats.targets import TARGETS

CONTRADICTIONS = {
    "A block is two sizes": lambda: QuantSpec(INT4, (1, -32), BF16),
    "need a scale": lambda: QuantSpec(E4M3),
    "has no blocks": lambda: QuantSpec(BF16, (1, 32)),
    "no global or static scale": lambda: QuantSpec(BF16, has_global_scale=True),
    "at most 8 bits": lambda: QuantSpec(BF16, scale=FP32),
    "are signed": lambda: QuantSpec(E8M0, scale=FP32),
    "Scales are floats": lambda: QuantSpec(INT4, scale=INT8),
    "without a global scale": lambda: QuantSpec(E2M1, (1, 16), E4M3),
    "only activations": lambda: Scheme("x", replace(MXFP4, static=True)),
    "its weights need scales": lambda: Scheme("x", QuantSpec(BF16), FP8_PER_ROW),
    "power of two": lambda: Scheme("x", MXFP4, down_rotation=48),
}


@pytest.mark.parametrize("message", CONTRADICTIONS)
def test_a_contradiction_is_refused_when_built(message):
    with pytest.raises(MoeqError, match=message):
        CONTRADICTIONS[message]()


def test_a_contradiction_in_a_config_is_reported_under_the_files_name(tiny, tmp_path):
    moeq.quantize(tiny, tmp_path / "out", scheme="mxfp4", target="rocm")
    path = tmp_path / "out" / "config.json"
    config = json.loads(path.read_text())
    config["quantization_config"]["experts"][0]["scheme"]["weights"]["scale"] = None
    path.write_text(json.dumps(config))
    with pytest.raises(MoeqError, match=r"config\.json.*e2m1 codes need a scale"):
        moeq.inspect(tmp_path / "out")


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_a_preset_is_found_again_from_its_specs_and_from_its_json(scheme):
    assert identify(scheme.weights, scheme.activations) == scheme == Scheme.from_json(scheme.to_json())
    assert scheme.preset == scheme.name


def test_no_target_lays_out_weights_that_only_resemble_a_preset():
    scheme = identify(QuantSpec(E4M3, (1, 32), FP32), QuantSpec(E4M3, (1, 32), FP32))
    assert scheme == SCHEMES["fp8-channel"].with_group(32) and scheme.preset is None
    for target in TARGETS.values():
        assert "no kernel for fp8-channel (groups of 32)" in target.unsupported_reason(scheme)


def test_a_group_size_is_even_or_the_whole_row_and_only_for_integers_and_fp8_by_row():
    assert [size for size in (-2, WHOLE, 3, 6, 128) if SCHEMES["w8a8"].takes_group_size(size)] == [WHOLE, 6, 128]
    assert [name for name in SCHEMES if "fp" in name[:4] and SCHEMES[name].takes_group_size(32)] == ["fp8-channel"]


def test_bits_per_weight_count_block_scales_but_not_a_rows():
    bits = [SCHEMES[name].weights.bits_per_weight for name in ("bf16", "fp8-channel", "mxfp4", "nvfp4", "w4a16")]
    assert bits == [16, 8, 4.25, 4.5, 4.125]
    assert SCHEMES["w4a16"].weights.stored_bits(2, 130) == 2 * (130 * 4 + 2 * 16)


def test_down_is_rotated_when_exactly_one_side_has_the_rotation():
    plain, small, large = (replace(SCHEMES["w4a8"], down_rotation=size) for size in (0, 32, 64))
    assert rotation_between(plain, small) == rotation_between(small, plain) == 32
    assert rotation_between(plain, plain) == rotation_between(small, small) == 0
    with pytest.raises(MoeqError, match="another Hadamard size"):
        rotation_between(small, large)
