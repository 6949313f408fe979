"""The portable path's numbers, fnuz included, and its self-check. On a GPU, every scheme takes that path."""

import logging
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

import moeq
from moeq import FusedMoE
from moeq.errors import MoeqError
from moeq.formats.moe import Activation, ExpertShape, Routing
from moeq.formats.schemes import SCHEMES
from moeq.runtime import device_caps
from moeq.runtime.backends import choice, registry, route_check
from moeq.runtime.backends.triton import backend, support
from moeq.runtime.backends.triton.arch.numerics import as_fnuz, from_float32, to_float32
from moeq.runtime.backends.triton.kernels import mainloop
from moeq.runtime.backends.triton.kernels.topk_routing import route_in_triton
from moeq.runtime.device_caps import H100, DeviceCaps
from moeq.runtime.router import Router, route_in_torch
from moeq.verification import selftest
from tests.support.kernel_cases import (
    DEVICE,
    GPU,
    RAGGED,
    VARIANTS,
    Shape,
    Twins,
    assert_close,
    assert_same_bits,
    experts_of,
    inputs_of,
    on_a_gpu_but,
    randn,
)
from tests.support.portable_code import CHIPS
from tests.support.skips import INTERPRETER_ONLY

TINY = Shape("tiny", 2, 1, 128, 64)
DEEP = Shape("deep", 8, 2, 1024, 512, (1, 21, 600))
"""Enough steps along K to fill a pipeline, and tokens for both tiles."""

in_the_interpreter = pytest.mark.skipif(GPU, reason=INTERPRETER_ONLY)


@pytest.fixture(autouse=True)
def _forget_self_checks():
    choice.OUTCOMES.clear()
    choice.say_once.cache_clear()


@pytest.fixture
def portable(monkeypatch):
    """Ask for the portable path. A GPU keeps the whole self-check, which the interpreter has no time for."""
    monkeypatch.setenv(support.PORTABLE_VARIABLE, "1")
    if not GPU:
        monkeypatch.setattr(support, "SELF_CHECK_TOKENS", ())


@pytest.fixture
def interpret_as(monkeypatch):
    """A function that makes the interpreter take a chip's paths, and `auto` try it, with a self-check at `tokens`."""

    def choose(chip, tokens=()):
        monkeypatch.setattr(support, "INTERPRETED_CAPS", CHIPS[chip])
        monkeypatch.setattr(support, "SELF_CHECK_TOKENS", tokens)
        monkeypatch.setitem(registry.BACKENDS, "triton", registry.BACKENDS["triton"]._replace(auto_devices=None))

    return choose


@pytest.mark.parametrize("scheme", on_a_gpu_but("w4a16", SCHEMES))
def test_scheme(scheme, portable):
    shape = DEEP if GPU else replace(RAGGED, experts=2, tokens=(1, 16))
    twins = Twins(experts_of(shape, scheme))
    for count in shape.tokens:
        twins.check(*inputs_of(shape, count))


@pytest.mark.parametrize("variant", on_a_gpu_but("fp8-static", VARIANTS))
def test_ragged_variant_with_biases(variant, portable):
    twins = Twins(experts_of(RAGGED, VARIANTS[variant], biased=True))
    for count in (9, 150) if GPU else (9,):
        twins.check(*inputs_of(RAGGED, count))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w4a16", "mxfp4"])
def test_fp16_model(scheme, portable):
    Twins(experts_of(RAGGED, scheme, dtype=torch.float16)).check(*inputs_of(RAGGED, 9, torch.float16))


def test_a_layer_keeps_the_path_that_it_was_built_for(portable, monkeypatch):
    moe, seen = FusedMoE(experts_of(TINY), backend="triton"), []
    monkeypatch.delenv(support.PORTABLE_VARIABLE)
    choose_config = backend.choose_config
    monkeypatch.setattr(backend, "choose_config", lambda *given: seen.append(given[2]) or choose_config(*given))
    moe.run_experts(*inputs_of(TINY, 3))
    assert [(caps.has_ptx, caps.has_tma, caps.has_pdl) for caps in seen] == [(False, False, False)]


@triton.jit
def _read_as_fnuz(codes, values):
    tl.store(values + tl.arange(0, 256), to_float32(as_fnuz(tl.load(codes + tl.arange(0, 256)))))


@triton.jit
def _round_to(values, codes, COUNT: tl.constexpr):
    tl.store(codes + tl.arange(0, COUNT), from_float32(tl.load(values + tl.arange(0, COUNT)), codes.dtype.element_ty))


@in_the_interpreter
@pytest.mark.parametrize(
    ("usual", "fnuz"), [(torch.float8_e4m3fn, torch.float8_e4m3fnuz), (torch.float8_e5m2, torch.float8_e5m2fnuz)]
)
def test_each_finite_byte_reads_as_torch_reads_it_in_fnuz(usual, fnuz):
    codes, values = torch.arange(256, dtype=torch.uint8), torch.empty(256)
    finite = codes.view(usual).float().isfinite()
    _read_as_fnuz[(1,)]((codes * finite).view(usual), values)
    assert torch.equal(values[finite], codes.view(fnuz).float().nan_to_num(0)[finite])
    assert torch.equal(2 * values[finite], codes.view(usual).float()[finite])


@in_the_interpreter
def test_the_interpreter_rounds_to_fnuz_as_torch_does():
    values = (randn(1024, dtype=torch.float32) * randn(1024, seed=1, deviation=6).exp2()).clamp(-224, 224)
    values[:2] = torch.tensor([-0.0, torch.nan])
    codes = torch.empty(1024, dtype=torch.float8_e4m3fnuz)
    _round_to[(1,)](values, codes, 1024)
    assert_same_bits({"codes": codes}, {"codes": values.to(codes.dtype)})


def with_negative_zeros(experts):
    """Return experts in which some of the bytes of up's codes stand for -0, as those of a pruned model do."""
    up = experts.weights.up
    codes = up.codes.clone()
    codes[..., ::5] = 0x88 if up.spec.element.bits == 4 else 0x80
    return replace(experts, weights=replace(experts.weights, up=replace(up, codes=codes)))


@in_the_interpreter
@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-static", "mxfp4-a8", "w4a8-fp8"])
def test_fnuz_gives_the_bits_of_the_usual_fp8(scheme, interpret_as):
    shape = replace(RAGGED, experts=1, top_k=1, inner=40)  # narrower than a group of 128
    experts = with_negative_zeros(experts_of(shape, VARIANTS.get(scheme, scheme), biased=True))
    inputs, results = inputs_of(shape, 3), []
    for chip in ("gfx950", "gfx942"):
        interpret_as(chip)
        twins = Twins(experts)
        results.append(twins.triton.run_experts(*inputs))
    assert torch.equal(*results)
    assert_close(results[1], twins.torch.run_experts(*inputs), twins.unrounded.run_experts(*inputs))
    assert_same_bits(twins.triton.state_dict(), twins.torch.state_dict())


@in_the_interpreter
def test_nan_stays_in_its_token_in_fnuz_under_a_static_scale(interpret_as):
    interpret_as("gfx942")
    x, ids, weights = inputs_of(TINY, 3)
    x[1, 5] = torch.nan
    result = FusedMoE(experts_of(TINY, VARIANTS["fp8-static"]), backend="triton").run_experts(x, ids, weights)
    assert result.isnan().all(1).tolist() == result.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("caps", [*CHIPS.values(), H100.portable(), DeviceCaps.nvidia(80, 108, 163 << 10), H100])
def test_every_chip_but_hopper_checks_itself(caps, monkeypatch):
    monkeypatch.setattr(support, "kernel_caps", lambda device, portable: caps)
    assert bool(backend.BACKEND.self_check_tokens(torch.device(DEVICE))) == (caps.arch != "sm_90")


@in_the_interpreter
def test_auto_on_amd_tries_aiter_then_triton_then_torch(aiter_on, interpret_as, monkeypatch, caplog):
    """AITER has no ReLU. The planted fault leaves -0 in the weights, which is NaN on this chip."""
    aiter_on("gfx942")
    interpret_as("gfx942", tokens=(32,))
    assert FusedMoE(experts_of(TINY, "fp8-channel")).backend == "aiter"
    experts = with_negative_zeros(experts_of(TINY, "fp8-channel", Activation("relu")))
    assert FusedMoE(experts).backend == "triton"

    choice.OUTCOMES.clear()
    monkeypatch.setattr(mainloop, "as_fnuz", lambda tile: tile.to(tl.float8e4b8, bitcast=True))
    with caplog.at_level(logging.WARNING, "moeq"):
        assert FusedMoE(experts).backend == "cpu"
    assert "The triton backend is not used" in caplog.text
    with pytest.raises(MoeqError, match="failed its self-check: at 32 tokens its error is inf"):
        FusedMoE(experts, backend="triton")


def with_other_ids(*arguments):
    ids, weights = route_in_torch(*arguments)
    return ids ^ 1, weights


def with_other_weights(*arguments):
    ids, weights = route_in_torch(*arguments)
    return ids, weights * 1.02


def raising(*arguments):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize("route", [route_in_triton, with_other_ids, with_other_weights, raising])
def test_an_untried_router_is_used_only_if_it_agrees_with_torch(route, caplog):
    untried = replace(backend.BACKEND, route=route, self_check_tokens=lambda device: (1,))
    router = Router(Routing(2), randn(6, 40, deviation=0.2), randn(6, seed=3))
    with caplog.at_level(logging.WARNING, "moeq"):
        chosen = route_check.checked_route(untried, router, 6, torch.device(DEVICE))
    assert chosen is (route if route is route_in_triton else route_in_torch)
    assert ("router failed its self-check" in caplog.text) == (route is not route_in_triton)


def test_selftest_checks_the_triton_backend(portable, monkeypatch):
    monkeypatch.setattr(selftest, "SHAPE", ExpertShape(2, 128, 64))
    monkeypatch.setattr(selftest, "TOP_K", 1)
    monkeypatch.setattr(selftest, "_triton_kinds", lambda: [selftest.Kind(SCHEMES["nvfp4"])])
    monkeypatch.setattr(support, "SELF_CHECK_TOKENS", (32,))
    monkeypatch.setattr(device_caps, "device_caps", lambda device: CHIPS["sm_120"])
    result = moeq.selftest()
    assert result["passed"] and "sm_120" in result["chip"]
    assert [(check["backend"], check["expert_parallel"]) for check in result["checks"]] == [
        ("triton", False),
        ("triton", True),
    ]
    assert all(0 < check["error"] <= check["bound"] for check in result["checks"])


@in_the_interpreter
def test_codes_with_negative_zeros_on_a_chip_whose_fp8_has_none(interpret_as):
    interpret_as("gfx942")
    moe, (x, *topk) = FusedMoE(experts_of(TINY, "fp8-block"), backend="triton"), inputs_of(TINY, 2)
    x[:, 3] = 0
    codes, x_scale = moe.quantize_input(x)
    codes.view(torch.uint8)[:, 3] = 0x80
    assert torch.equal(moe.run_experts(codes, *topk, x_scale=x_scale), moe.run_experts(x, *topk))
