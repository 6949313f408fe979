"""The aiter backend over a stand-in for AITER, which refuses a call that breaks AITER's contract."""

import os
from dataclasses import replace

import pytest
import torch

from moeq import FusedMoE, MoeqError
from moeq.formats.moe import Activation
from moeq.formats.schemes import SCHEMES
from moeq.runtime.backends import reference
from moeq.runtime.backends.aiter import backend, fused_moe
from moeq.runtime.backends.aiter.fused_moe import SWIGLU
from moeq.runtime.backends.aiter.kernels import TARGET_OF_ARCH, served_scheme
from moeq.runtime.backends.self_check import Call, self_check
from tests.support.aiter_cases import EVERY_KERNEL, PADDED, assert_computes, error_and_noise, scheme_for
from tests.support.kernel_cases import assert_same_bits, experts_of, inputs_of, smooth_scales_of, weights_of
from tests.support.waits import Waits

BOTH_CALLS = [("gfx950", "mxfp4"), ("gfx942", "mxfp4")]
"""A scheme that goes to `fused_moe`, and one that goes to the Triton matmuls."""
CLAMPED, SITU = Activation("silu", limit=1.5), Activation("situ", alpha=2.0, up_softcap=3.0)


def check(arch, experts, x, topk_ids, topk_weights, **options):
    assert backend.supports(experts) == (True, "")
    out = backend.fused_experts(x, backend.pack(experts), topk_ids, topk_weights, **options)
    assert_computes(out, arch, experts, x, topk_ids, topk_weights, **options)
    return out


@pytest.mark.parametrize(("arch", "name"), EVERY_KERNEL)
def test_every_scheme(aiter_on, arch, name):
    aiter_on(arch)
    experts = experts_of(PADDED, scheme_for(arch, name))
    for inputs in (inputs_of(PADDED, 24), inputs_of(PADDED, 300)):
        error, noise = error_and_noise(check(arch, experts, *inputs), arch, experts, *inputs)
        assert error >= 0.75 * noise, "the table states a coarser rounding than AITER's"
    assert FusedMoE(experts).backend == "aiter"


@pytest.mark.parametrize(("arch", "name"), EVERY_KERNEL)
def test_unpack_undoes_pack(aiter_on, arch, name):
    aiter_on(arch)
    experts = experts_of(PADDED, scheme_for(arch, name), biased="mxfp4" in name)
    packed, expected = backend.pack(experts), experts.tensors
    if arch == "gfx942" and name.startswith("fp8"):  # e4m3fnuz has no negative zero
        expected |= {key: codes * (codes != 0x80) for key, codes in expected.items() if key.endswith("codes")}
    assert_same_bits(backend.unpack(packed).tensors, expected)
    assert not any(tensor.is_floating_point() for tensor in packed.tensors.values())


@pytest.mark.parametrize(
    ("arch", "name", "activation", "biased"),
    [
        *[(arch, name, SWIGLU, True) for arch in TARGET_OF_ARCH for name in ("mxfp4", "mxfp4-a4")],
        *[("gfx950", name, SITU, False) for name in ("mxfp4", "mxfp4-a4")],
        *[("gfx950", name, CLAMPED, False) for name in ("mxfp4", "mxfp8")],
        ("gfx942", "fp8-block", Activation("gelu"), False),
        ("gfx942", "mxfp4", Activation("gelu_tanh"), True),
    ],
)
def test_activations_and_biases(aiter_on, arch, name, activation, biased):
    aiter_on(arch)
    experts = experts_of(PADDED, scheme_for(arch, name), activation, biased)
    x, *topk = inputs_of(PADDED, 40)
    check(arch, experts, 4 * x, *topk)
    assert FusedMoE(experts).backend == "aiter"


def test_experts_without_a_gate_run_on_the_triton_matmuls(aiter_on):
    aiter_on("gfx942")
    check("gfx942", experts_of(PADDED, "mxfp4", Activation("relu2"), gated=False), *inputs_of(PADDED, 24))


@pytest.mark.parametrize("arch", TARGET_OF_ARCH)
@pytest.mark.parametrize("name", ["fp8-tensor", "fp8-channel", "w4a8-fp8", "mxfp4-a8"])
def test_static_scales(aiter_on, arch, name):
    """The scales are small enough to clip, so the result shows whether they were used."""
    chip = aiter_on(arch)
    experts = experts_of(PADDED, scheme_for(arch, name).with_static_activations())
    experts.weights.down.input_scale[1:] /= 8  # the layer runs on the largest
    check(arch, experts, *inputs_of(PADDED, 40))
    given = chip.calls[-1].get("a2_scale", chip.calls[-1].get("x_static_scale"))
    if served_scheme(TARGET_OF_ARCH[arch], experts.scheme).static:
        assert given.item() == pytest.approx(8 / 448 * (2 if arch == "gfx942" else 1))
    else:
        assert given is None
    assert FusedMoE(experts).backend == "aiter"


@pytest.mark.parametrize(("arch", "name"), [*BOTH_CALLS, ("gfx950", "fp8-tensor"), ("gfx950", "bf16")])
@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize("places", [None, [4, 3, 2, 1, 0], [3, -1, 0, -1, 4, 1, -1, 2]])
def test_empty_slots_repeats_and_expert_maps(aiter_on, arch, name, weight_on_input, places):
    chip = aiter_on(arch)
    x, topk_ids, topk_weights = inputs_of(replace(PADDED, experts=len(places or range(5)), top_k=3), 40)
    x[1], topk_ids[1] = torch.nan, -1
    topk_ids[2:6] = torch.tensor([[0, -1, 1], [-1, -1, 0], [2, 2, 0], [4, -1, 4]])
    expert_map = None if places is None else torch.tensor(places, dtype=torch.int32, device=x.device)
    options = {"expert_map": expert_map, "weight_on_input": weight_on_input}
    out = check(arch, experts_of(PADDED, name), x, topk_ids, topk_weights, **options)
    assert not out[1].any()
    if arch == "gfx950":
        assert (chip.calls[-1]["expert_mask"] is not None) == (len(places or ()) > 5)


@pytest.mark.parametrize(("arch", "name"), BOTH_CALLS)
def test_odd_calls(aiter_on, arch, name):
    aiter_on(arch)
    experts, (x, topk_ids, topk_weights) = experts_of(PADDED, name), inputs_of(replace(PADDED, top_k=4), 24)
    packed = backend.pack(experts)
    assert backend.fused_experts(x[:0], packed, topk_ids[:0], topk_weights[:0]).shape == (0, PADDED.hidden)
    assert not backend.fused_experts(x, packed, torch.full_like(topk_ids, 99), topk_weights).any()
    check(arch, experts, x.half().T.contiguous().T, topk_ids.long(), topk_weights.bfloat16())
    check(arch, experts.select([0, 1]), x, topk_ids.clamp(max=2) - 1, topk_weights)  # more slots than experts
    with pytest.raises(MoeqError, match="takes bf16 or fp16"):
        backend.fused_experts(x.float(), packed, topk_ids, topk_weights)


def test_fp16_weights(aiter_on):
    aiter_on("gfx950")
    check("gfx950", experts_of(PADDED, None, dtype=torch.float16), *inputs_of(PADDED, 24, torch.float16))


def test_silu_under_256_tokens_needs_the_variable_which_is_set_for_the_call_alone(aiter_on, monkeypatch):
    aiter_on("gfx950")
    monkeypatch.setenv("AITER_BF16_FP8_MOE_BOUND", "256")
    experts, inputs, before = experts_of(PADDED, "mxfp4"), inputs_of(PADDED, 16), dict(os.environ)
    check("gfx950", experts, *inputs)
    assert os.environ == before

    setting = fused_moe._environment
    monkeypatch.setattr(fused_moe, "_environment", lambda variables: setting({}))
    with pytest.raises(RuntimeError, match="no kernel for bf16 activations"):
        check("gfx950", experts, *inputs)


@pytest.mark.parametrize(("arch", "name"), [*BOTH_CALLS, ("gfx942", "fp8-tensor")])
@pytest.mark.parametrize("mapped", [False, True])
def test_a_call_never_waits_for_the_device(aiter_on, arch, name, mapped):
    aiter_on(arch)
    scheme = SCHEMES[name].with_static_activations() if name == "fp8-tensor" else name
    packed, (x, *topk) = backend.pack(experts_of(PADDED, scheme)), inputs_of(PADDED, 8)
    expert_map = torch.arange(-1, 5, device=x.device) if mapped else None
    with Waits() as waits:
        backend.fused_experts(x, packed, *topk, expert_map=expert_map)
    assert waits.found == []
    with Waits() as waits:
        reference.fused_experts(x, reference.pack(experts_of(PADDED)), *topk)
    assert waits.found


@pytest.mark.parametrize(
    ("arch", "scheme", "options", "reason"),
    [
        ("gfx90a", "bf16", {}, "needs an AMD GPU of gfx950 or gfx942"),
        ("gfx950", "nvfp4-a16", {}, "no kernel for nvfp4-a16"),
        ("gfx942", "mxfp8", {}, "no kernel for mxfp8"),
        ("gfx942", "w4a16", {}, "no kernel for w4a16 on"),
        ("gfx950", None, {"dtype": torch.float32}, "no kernel for fp32"),
        ("gfx950", replace(SCHEMES["fp8-block"], activations=None), {}, "no kernel"),
        ("gfx950", replace(SCHEMES["w8a8"], down_rotation=32), {}, "no kernel"),
        ("gfx950", "fp8-block", {"biased": True}, "takes no biases"),
        ("gfx950", "mxfp4", {"gated": False}, "needs a gate"),
        ("gfx950", "mxfp4", {"activation": Activation("gelu")}, "lacks Activation"),
        ("gfx950", "mxfp4", {"activation": replace(SWIGLU, limit=6.0)}, "lacks Activation"),
        ("gfx950", "mxfp4", {"activation": replace(CLAMPED, limit_after=True)}, "lacks Activation"),
        ("gfx950", "fp8-block", {"activation": CLAMPED}, "lacks Activation"),
        ("gfx950", "bf16", {"activation": Activation("gelu_tanh")}, "lacks Activation"),
    ],
)
def test_supports_says_what_aiter_cannot_do(aiter_on, arch, scheme, options, reason):
    chip = aiter_on(arch)
    experts = experts_of(PADDED, scheme, **options)
    with pytest.raises(MoeqError, match=reason):
        FusedMoE(experts, backend="aiter")
    assert FusedMoE(experts).backend != "aiter" and not chip.calls


def test_supports_looks_at_sizes_scales_and_flydsl(aiter_on, monkeypatch):
    aiter_on("gfx942")
    narrow = experts_of(replace(PADDED, inner=64), scheme_for("gfx942", "w4a16"))
    assert "multiples of 128" in backend.supports(narrow)[1]
    experts = experts_of(PADDED, "fp8-tensor")
    experts.weights.gate.scales[0] *= 2
    assert "gate and up differ in their scales" in backend.supports(experts)[1]
    monkeypatch.setattr(backend, "find_spec", lambda name: None)
    assert "needs the flydsl package" in backend.supports(experts_of(PADDED, scheme_for("gfx942", "w4a16")))[1]


def test_a_state_is_the_torch_backends_and_loads_in_place(aiter_on):
    aiter_on("gfx950")
    experts = experts_of(PADDED, "mxfp4", SWIGLU, biased=True)
    built, state = FusedMoE(experts, backend="aiter"), FusedMoE(experts, backend="torch").state_dict()
    assert_same_bits(built.state_dict(), state)
    loaded = FusedMoE(experts.select([4, 3, 2, 1, 0]), backend="aiter")
    addresses = [buffer.data_ptr() for buffer in loaded.buffers()]
    loaded.load_state_dict(state)
    assert_same_bits(dict(loaded.half().named_buffers()), dict(built.named_buffers()))
    assert addresses == [buffer.data_ptr() for buffer in loaded.buffers()]


def test_a_layer_refuses_another_chip(aiter_on):
    aiter_on("gfx950")
    moe = FusedMoE.from_tensors(*weights_of(PADDED), scheme="fp8-block")
    aiter_on("gfx942")
    with pytest.raises(MoeqError, match="was packed for MI350"):
        moe.run_experts(*inputs_of(PADDED, 2))


def test_auto_passes_over_scales_that_the_layout_cannot_hold(aiter_on):
    """Other writers keep int4's scales in fp16, and AITER reads bf16."""
    aiter_on("gfx942")
    experts = experts_of(PADDED, scheme_for("gfx942", "w4a16"))
    experts.weights.down.scales.mul_(1 + 2**-10)
    assert FusedMoE(experts).backend != "aiter"
    with pytest.raises(MoeqError, match=r"cannot run this layer: .*do not fit bf16"):
        FusedMoE(experts, backend="aiter")


@pytest.mark.parametrize("arch", TARGET_OF_ARCH)
@pytest.mark.parametrize("name", ["fp8-channel", "fp8-block", "fp8-block-ue8m0", "w8a8", "w4a8-fp8"])
def test_codes_reach_aiter_as_they_are(aiter_on, arch, name):
    chip = aiter_on(arch)
    experts, (x, topk_ids, topk_weights) = experts_of(PADDED, scheme_for(arch, name)), inputs_of(PADDED, 24)
    x[2, 0], topk_ids[1] = 0, -1
    moe = FusedMoE(experts, backend="aiter")
    codes, x_scale = moe.quantize_input(x)
    if name != "w8a8":
        codes.view(torch.uint8)[2, 0] = 0x80  # negative zero, which would be NaN on gfx942
    with Waits() as waits:
        out = moe.run_experts(codes, topk_ids, topk_weights, x_scale=x_scale)
    assert_computes(out, arch, experts, x, topk_ids, topk_weights)
    given = chip.calls[-1]["hidden_states"][2:, : PADDED.hidden].float()
    assert not waits.found and torch.equal(given * (2 if arch == "gfx942" and name != "w8a8" else 1), codes[2:].float())


def test_codes_that_aiter_does_not_take_are_refused(aiter_on):
    aiter_on("gfx950")
    x, *topk = inputs_of(PADDED, 2)
    with pytest.raises(MoeqError, match="the aiter backend takes no codes for fp8-tensor"):
        FusedMoE(experts_of(PADDED, "fp8-tensor")).run_experts(x.to(torch.float8_e4m3fn), *topk, x_scale=torch.ones(()))


def test_the_self_check_of_an_all_to_all_finds_an_aiter_that_misreads_the_scales_of_codes(aiter_on):
    chip = aiter_on("gfx950")
    experts, call = experts_of(PADDED, "fp8-block"), Call(2, sends_codes=True)
    assert self_check(backend.BACKEND, experts, backend.pack(experts), call).failure is None
    chip.fault = lambda arguments: arguments["a1_scale"].copy_(arguments["a1_scale"].roll(1, 0))
    assert "its error is" in self_check(backend.BACKEND, experts, backend.pack(experts), call).failure


@pytest.mark.parametrize("arch", TARGET_OF_ARCH)
@pytest.mark.parametrize(("name", "smoothed"), [("w8a8", ["up", "down"]), ("fp8-channel", ["down"])])
def test_smoothing_scales_go_to_asm_moe(aiter_on, arch, name, smoothed):
    chip, scales = aiter_on(arch), dict(zip(["up", "down"], smooth_scales_of(PADDED), strict=True))
    experts = replace(experts_of(PADDED, name), smooth_scales={key: scales[key] for key in smoothed})
    check(arch, experts, *inputs_of(PADDED, 24))
    assert "fc1_smooth_scale" in chip.calls[-1] and FusedMoE(experts).backend == "aiter"
    assert_same_bits(backend.unpack(backend.pack(experts)).smooth_scales, experts.smooth_scales)


def test_supports_refuses_the_scales_by_expert_that_aiter_lacks(aiter_on):
    aiter_on("gfx950")
    smoothed = replace(experts_of(PADDED, "fp8-block"), smooth_scales={"up": smooth_scales_of(PADDED)[0]})
    assert "takes no smoothing scales" in backend.supports(smoothed)[1]
    own = experts_of(PADDED, replace(SCHEMES["fp8-tensor"].with_static_activations(), expert_input_scales=True))
    assert "each has its own" in backend.supports(own)[1]
