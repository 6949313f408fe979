from dataclasses import replace

import pytest

from moeq.errors import MoeqError
from moeq.formats.checkpoints.native import Native
from moeq.formats.elements import BF16, FP16, FP32, INT4_BALANCED
from moeq.formats.moe import ExpertShape
from moeq.formats.naming import NAMINGS
from moeq.formats.schemes import MXFP8, PLAIN, SCHEMES, WHOLE
from moeq.formats.targets import TARGETS
from tests.support.random_experts import PAIRS, manifest, read, write

SHAPE = ExpertShape(2, 2048, 1024)
# No tile divides these sizes, and at four ranks the last share is short.
AWKWARD = [
    (ExpertShape(2, 72, 424, bias=BF16), 1),
    (ExpertShape(2, 136, 424, gated=False, bias=FP32), 2),
    (ExpertShape(1, 72, 424, bias=BF16), 4),
]


def assert_round_trip(target, scheme, shape, tp):
    experts, stored, data = write(target, scheme, shape, tp)
    for index, expert in enumerate(experts):
        assert manifest(read(stored, data, index)) == manifest(expert)


@pytest.mark.parametrize(("target", "name"), PAIRS)
def test_awkward_experts_come_back_byte_for_byte(target, name):
    scheme = SCHEMES[name]
    for shape, tp in AWKWARD:
        assert_round_trip(target, scheme, shape, tp)
    if scheme.activations:
        assert_round_trip(target, scheme.with_static_activations(), *AWKWARD[2])


@pytest.mark.parametrize("target", TARGETS)
def test_unquantized_layers_keep_their_type(target):
    for element in (FP16, FP32):
        assert_round_trip(target, PLAIN[element], *AWKWARD[0])


@pytest.mark.parametrize(("target", "name"), PAIRS)
def test_adapting_twice_changes_nothing_and_layers_share_one_codec(target, name):
    format = Native(TARGETS[target], 4)
    scheme = format.adapt(SCHEMES[name], SHAPE)
    assert format.adapt(scheme, SHAPE) == scheme
    assert len({format.codec(scheme, SHAPE, NAMINGS["fused"]) for _ in range(2)}) == 1


@pytest.mark.parametrize(
    ("target", "name", "asked", "group"),
    [
        ("ascend", "w4a8", 128, WHOLE),
        ("rocm", "w4a8-fp8", 128, WHOLE),
        ("rocm-mi300", "w4a16", 128, 32),
        ("paddle", "w4a16", 128, WHOLE),
        ("paddle", "w4a8-fp8", WHOLE, 128),
        ("hopper", "w4a8-fp8", 32, 128),
        ("hopper", "w4a16", 32, 32),
    ],
)
def test_a_target_picks_a_group_that_its_kernel_takes(target, name, asked, group):
    assert TARGETS[target].adapt(SCHEMES[name].with_group(asked), SHAPE, 1).weights.block == (1, group)


def test_other_variants():
    assert TARGETS["blackwell"].adapt(SCHEMES["fp8-block"], SHAPE, 1) == SCHEMES["fp8-block-ue8m0"]
    assert TARGETS["rocm"].adapt(SCHEMES["mxfp4-a8"], SHAPE, 1).activations == MXFP8
    static = TARGETS["paddle"].adapt(SCHEMES["w4a8-fp8"].with_static_activations(), SHAPE, 1)
    assert (static.weights.element, static.weights.block) == (INT4_BALANCED, (1, WHOLE))


@pytest.mark.parametrize(
    ("intermediate", "tp", "refusal"),
    [(768, 1, None), (768, 4, None), (768, 8, "leave a rank empty"), (704, 1, "no Hadamard size under 128")],
)
def test_the_rotation_is_never_under_128(intermediate, tp, refusal):
    format, shape = Native(TARGETS["paddle"], tp), replace(SHAPE, intermediate=intermediate)
    scheme = format.adapt(SCHEMES["w4a8"], shape)
    if refusal:
        assert refusal in format.unsupported_reason(scheme, shape)
    else:
        channels = format.codec(scheme, shape, NAMINGS["fused"]).channels
        assert format.unsupported_reason(scheme, shape) is None and scheme.down_rotation == 128
        assert all(len(share) % 128 == 0 for share in channels)


@pytest.mark.parametrize("target", TARGETS)
def test_only_fastdeploy_s_kernels_use_each_expert_s_own_input_scale(target):
    for name in TARGETS[target].kernels:
        if SCHEMES[name].activations:
            asked = replace(SCHEMES[name].with_static_activations(), expert_input_scales=target != "paddle")
            assert TARGETS[target].adapt(asked, SHAPE, 1).expert_input_scales == (target == "paddle")


@pytest.mark.parametrize(("tp", "padded"), [(1, 768), (2, 384), (4, 192), (8, 128)])
def test_aiter_pads_16_bit_experts_to_its_tile(tp, padded):
    codec = Native(TARGETS["rocm"], tp).codec(SCHEMES["bf16"], replace(SHAPE, intermediate=704), NAMINGS["fused"])
    assert codec.padded == (2048, padded)


def test_a_scheme_without_a_kernel_is_refused_with_those_that_have_one():
    assert (
        TARGETS["ascend"].unsupported_reason(SCHEMES["nvfp4"]).endswith("no kernel for nvfp4; it has w8a8, w4a8, bf16")
    )


@pytest.mark.parametrize(
    ("target", "scheme"),
    [
        ("paddle", SCHEMES["w4a8-fp8"]),
        ("ascend", SCHEMES["w4a8"]),
        ("ascend", replace(SCHEMES["w4a8"].with_group(WHOLE), down_rotation=128)),
    ],
)
def test_weights_of_another_variant_are_never_laid_out(target, scheme):
    with pytest.raises(MoeqError, match="another variant"):
        Native(TARGETS[target]).codec(scheme, SHAPE, NAMINGS["fused"])


def test_a_target_without_a_16_bit_kernel_refuses_unquantized_layers():
    target = replace(TARGETS["ascend"], kernels={"w8a8": TARGETS["ascend"].kernels["w8a8"]})
    assert target.unsupported_reason(SCHEMES["bf16"]).endswith("no kernel for bf16; it has w8a8")
