"""Faults that are planted in AITER, or in the bytes that it gets, never reach a caller."""

import logging
from dataclasses import replace

import pytest
import torch

import moeq
from moeq import FusedMoE, MoeqError
from moeq.formats.moe import Activation
from moeq.runtime.backends import choice, reference
from moeq.runtime.backends.aiter.backend import SELF_CHECK_TOKENS
from moeq.runtime.backends.aiter.fused_moe import SWIGLU
from moeq.runtime.backends.self_check import Call, self_check
from tests.support.aiter_cases import EVERY_KERNEL, PADDED, scheme_for
from tests.support.kernel_cases import experts_of
from tests.support.stand_in_aiter.fused_moe import ActivationType


def edit_bytes(name, edit):
    """A fault that gives a kernel other bytes for its argument `name`, or for `w` where it has no such argument."""

    def fault(call):
        key = name if name in call else "w"
        call[key] = edit(call[key].view(torch.uint8)).view(call[key].dtype)
        call[key].is_shuffled = True

    return fault


def change(**functions):
    return lambda call: call.update({name: function(call[name]) for name, function in functions.items()})


def with_last_expert_zeroed(codes):
    return torch.cat([codes[:-1], torch.zeros_like(codes[-1:])])


def only_at(count, fault):
    return lambda call: fault(call) if len(call["topk_ids"]) == count else None


def crash(call):
    raise RuntimeError("no such kernel")


def assert_caught(chip, fault, experts, message="its error is", **options):
    assert FusedMoE(experts, backend="aiter", **options).backend == "aiter"
    choice.OUTCOMES.clear()
    chip.fault = fault
    with pytest.raises(MoeqError, match=f"failed its self-check: .*{message}"):
        FusedMoE(experts, backend="aiter", **options)


@pytest.mark.parametrize(("arch", "name"), EVERY_KERNEL)
def test_rows_in_another_order_are_caught_in_every_scheme(aiter_on, arch, name):
    fault = edit_bytes("w2", lambda codes: codes.roll(16, 1))
    if arch == "gfx942" and "mxfp4" in name:
        fault = edit_bytes("w", lambda codes: codes.mT.roll(16, 1).mT)
    assert_caught(aiter_on(arch), fault, experts_of(PADDED, scheme_for(arch, name)))


FAULTS = {
    "gate order": ("mxfp4", {}, change(gate_mode=lambda _: "separated")),
    "gate order in FP4": ("mxfp4-a4", {"activation": SWIGLU}, change(gate_mode=lambda _: "interleave")),
    "gate and up swapped": ("bf16", {}, edit_bytes("w1", lambda codes: codes.roll(codes.shape[1] // 2, 1))),
    "nibbles swapped": ("mxfp4", {}, edit_bytes("w2", lambda codes: codes << 4 | codes >> 4)),
    "scales halved": ("mxfp4-a4", {}, edit_bytes("w2_scale", lambda scales: scales.clamp(min=1) - 1)),
    "scales a tenth off": ("fp8-block", {}, change(w2_scale=lambda scales: scales * 1.1)),
    "scales misplaced": ("mxfp8", {}, edit_bytes("w1_scale", lambda scales: scales.roll(1, 1))),
    "last expert lost": ("mxfp4-a4", {}, edit_bytes("w2", with_last_expert_zeroed)),
    "weights of other slots": ("w8a8", {}, change(topk_weight=lambda weights: weights.flip(1))),
    "first bias dropped": ("mxfp4", {"activation": SWIGLU, "biased": True}, change(bias1=lambda _: None)),
    "second bias dropped": ("mxfp4", {"activation": SWIGLU, "biased": True}, change(bias2=lambda _: None)),
    "clamp dropped": ("mxfp4", {"activation": Activation(limit=7.0)}, change(swiglu_limit=lambda _: None)),
    "SiLU for GELU": ("bf16", {"activation": Activation("gelu")}, change(activation=lambda _: ActivationType.Silu)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(aiter_on, fault):
    scheme, options, plant = FAULTS[fault]
    assert_caught(aiter_on("gfx950"), plant, experts_of(PADDED, scheme, **options))


def test_a_static_scale_that_clips_is_caught(aiter_on):
    experts = experts_of(PADDED, scheme_for("gfx942", "fp8-tensor").with_static_activations())
    assert_caught(aiter_on("gfx942"), change(a1_scale=lambda scale: scale / 4), experts)


def test_a_fault_of_expert_parallelism_is_caught(aiter_on):
    fault, expert_map = change(expert_mask=lambda mask: None), torch.arange(-1, PADDED.experts)
    assert_caught(aiter_on("gfx950"), fault, experts_of(PADDED, "mxfp4"), "raised", expert_map=expert_map)


@pytest.mark.parametrize("count", [1, 32, 2048])
def test_a_fault_at_one_number_of_tokens_is_caught(aiter_on, count):
    chip = aiter_on("gfx950", SELF_CHECK_TOKENS)
    chip.fault = only_at(count, change(topk_weight=lambda weights: weights * 1.1))
    with pytest.raises(MoeqError, match=f"at {count} tokens? its error"):
        FusedMoE(experts_of(replace(PADDED, hidden=64, inner=64)), backend="aiter")


@pytest.mark.parametrize("fault", [crash, change(topk_weight=lambda weights: weights * torch.nan)])
def test_auto_says_so_once_and_falls_back(aiter_on, tiny, tmp_path, caplog, fault):
    moeq.quantize(tiny, tmp_path / "out", scheme="mxfp4", target="rocm", device="cpu")
    chip = aiter_on("gfx950")
    chip.fault = fault
    with caplog.at_level(logging.WARNING, "moeq"):
        layers = [FusedMoE.from_checkpoint(tmp_path / "out", layer, "cpu") for layer in (0, 1)]
    assert [moe.backend for moe in layers] == ["cpu", "cpu"]
    assert caplog.text.count("failed its self-check: at 16 tokens") == 1
    x = torch.randn(4, 256, generator=torch.Generator().manual_seed(0))
    assert torch.equal(layers[1](x), FusedMoE.from_checkpoint(tmp_path / "out", 1, "cpu", "cpu")(x))


def test_running_out_of_memory_is_no_verdict(aiter_on):
    def exhaust(call):
        raise torch.OutOfMemoryError("HIP out of memory")

    aiter_on("gfx950").fault = exhaust
    with pytest.raises(torch.OutOfMemoryError):
        FusedMoE(experts_of(PADDED))
    assert not choice.OUTCOMES


@pytest.mark.parametrize("scheme", ["bf16", "nvfp4", "w4a8"])
@pytest.mark.parametrize("call", [Call(1, weight_on_input=True), Call(8, has_absent_experts=True)])
def test_it_checks_any_backend_on_a_few_of_256_experts(scheme, call):
    used = set()

    def recorded(x, packed, topk_ids, topk_weights, **options):
        used.update(topk_ids.flatten().tolist())
        return reference.fused_experts(x, packed, topk_ids, topk_weights, **options)

    experts = experts_of(replace(PADDED, experts=256, hidden=64, inner=32), scheme)
    backend = replace(reference.BACKEND, fused_experts=recorded, self_check_tokens=lambda device: (8, 64))
    assert self_check(backend, experts, backend.pack(experts), call).failure is None
    assert len(used) <= 11
    assert self_check(backend, experts, backend.pack(experts.select(range(255, -1, -1))), call).failure
