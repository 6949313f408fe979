"""Every scheme, and its variants, in the Triton backend against the torch one."""

from dataclasses import replace

import pytest
import torch

import moeq
from moeq import FusedMoE
from moeq.errors import MoeqError
from moeq.formats.moe import Activation
from moeq.formats.schemes import SCHEMES
from moeq.formats.tensor import Expert
from tests.support.kernel_cases import (
    DEVICE,
    INTERPRETED,
    ON_A_GPU,
    RAGGED,
    VARIANTS,
    Shape,
    Twins,
    assert_agree,
    assert_checkpoint_runs,
    assert_close,
    every_shape,
    experts_of,
    inputs_of,
    weights_of,
    without_rounding,
)
from tests.support.tiny import tiny_checkpoint


@every_shape
@pytest.mark.parametrize("scheme", SCHEMES)
def test_scheme(scheme, shape):
    twins = Twins(experts_of(shape, scheme))
    for count in shape.tokens:
        twins.check(*inputs_of(shape, count))


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_with_biases(variant):
    Twins(experts_of(RAGGED, VARIANTS[variant], biased=True)).check(*inputs_of(RAGGED, 9))


@pytest.mark.parametrize("scheme", [None, "fp8-block", "mxfp4", "w4a16", "nvfp4"])
def test_fp16_model(scheme):
    Twins(experts_of(RAGGED, scheme, dtype=torch.float16)).check(*inputs_of(RAGGED, 9, torch.float16))


def test_rotated_down():
    shape = replace(RAGGED, inner=192)
    Twins(experts_of(shape, replace(SCHEMES["w4a8"], down_rotation=64))).check(*inputs_of(shape, 9))


@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp4-a8", "nvfp4-a16", "w4a8-fp8", "fp8-block"])
def test_weights_far_from_unit_size(scheme):
    """The kernels fold scales into few bits, relative to a matrix's largest."""
    gate, up, down = weights_of(RAGGED)
    up[:, :8], up[:, 8:16, :128], down[:, :, 32:64] = 0, up[:, 8:16, :128] * 2.0**-40, 0
    fast, twin, other = [
        FusedMoE.from_tensors(gate, up * 2.0**-30, down * 2.0**40, scheme=scheme, backend=backend)
        for backend in ("triton", "torch", "torch")
    ]
    assert_agree(fast.run_experts, twin.run_experts, without_rounding(other).run_experts, *inputs_of(RAGGED, 9))


@pytest.mark.parametrize("scheme", ["bf16", "fp8-channel", "w8a8", "mxfp4-a4"])
def test_nan_stays_in_its_token(scheme):
    x, ids, weights = inputs_of(RAGGED, 4)
    moe = FusedMoE(experts_of(RAGGED, scheme), backend="triton")
    clean = moe.run_experts(x, ids, weights)
    x[2, 5] = torch.nan
    result = moe.run_experts(x, ids, weights)
    assert result[2].isnan().all()
    assert torch.equal(result[[0, 1, 3]], clean[[0, 1, 3]])


@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp4", "w8a8"])
def test_weights_stay_packed(scheme):
    experts = experts_of(Shape("even", 2, 1, 256, 128), scheme)
    held = sum(buffer.nbytes for buffer in FusedMoE(experts, backend="triton").buffers())
    assert held < 1.1 * 2 * 3 * 256 * 128 * experts.scheme.weights.element.bits / 8


@pytest.mark.parametrize(
    ("target", "scheme"),
    [
        ("rocm", "mxfp4-a8"),
        ("rocm-mi300", "fp8-channel"),
        ("hopper", "w4a8-fp8"),
        ("blackwell", "mxfp8"),
        ("blackwell-trtllm", "mxfp4"),
        ("ascend", "w4a8"),
        ("paddle", "w4a8-fp8"),
    ],
)
def test_checkpoint_in_a_targets_layout(target, scheme, tmp_path):
    tiny_checkpoint(tmp_path / "source", layers=1)
    moeq.quantize(tmp_path / "source", tmp_path / "out", scheme=scheme, target=target, device="cpu")
    moe = FusedMoE.from_checkpoint(tmp_path / "out", 0, DEVICE, "triton")
    assert moe.backend == "triton"
    assert_checkpoint_runs(moe, tmp_path / "out", 1)


def test_the_comparison_sees_planted_faults():
    experts, inputs = experts_of(RAGGED, "fp8-channel"), inputs_of(RAGGED, 200)
    twins = Twins(experts)
    expected, unrounded = twins.torch.run_experts(*inputs), twins.unrounded.run_experts(*inputs)
    one_slot_lost = inputs[1].clone()
    one_slot_lost[77, 1] = -1
    scales = experts.weights.down.scales.clone()
    scales[1, 5] *= 2
    one_scale_doubled = Expert(experts.weights.gate, experts.weights.up, replace(experts.weights.down, scales=scales))
    one_nan = expected.clone()
    one_nan[3, 3] = torch.nan
    for faulty in (
        unrounded,
        twins.torch.run_experts(inputs[0], one_slot_lost, inputs[2]),
        FusedMoE(replace(experts, weights=one_scale_doubled), backend="torch").run_experts(*inputs),
        one_nan,
    ):
        with pytest.raises(AssertionError):
            assert_close(faulty, expected, unrounded)


@pytest.mark.parametrize("bound", [ON_A_GPU, INTERPRETED], ids=["gpu", "interpreted"])
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("scheme", [name for name, scheme in SCHEMES.items() if scheme.activations])
def test_the_comparison_sees_unquantized_activations_in_decode(scheme, tokens, bound):
    twins = Twins(experts_of(RAGGED, scheme))
    reference, unrounded = twins.torch.run_experts, twins.unrounded.run_experts
    with pytest.raises(AssertionError, match="on average"):
        assert_agree(unrounded, reference, unrounded, *inputs_of(RAGGED, tokens), bound=bound)


def test_what_the_kernels_lack_is_refused_or_left_to_torch():
    experts = experts_of(RAGGED, None, Activation(), dtype=torch.float32)
    with pytest.raises(MoeqError, match=r"no float32 weights.*backend='torch'"):
        FusedMoE(experts, backend="triton")
    assert FusedMoE(experts).backend == "torch"
    with pytest.raises(MoeqError, match="bf16 or fp16 x"):
        FusedMoE(experts_of(RAGGED), backend="triton").run_experts(*inputs_of(RAGGED, 1, torch.float32))


def test_auto_is_triton_on_a_gpu_and_verify_says_so(tmp_path):
    tiny_checkpoint(tmp_path / "source", layers=1)
    moeq.quantize(tmp_path / "source", tmp_path / "out", scheme="mxfp4", device="cpu")
    result = moeq.verify(tmp_path / "out", quick=True)
    assert result["passed"]
    assert result["backend"] == ("triton" if DEVICE == "cuda" else "torch")
