"""A replayed call gives the bits of the same call launched by Triton itself, and a warm-up misses no kernel."""

import ctypes
import json
import os
import subprocess
import sys
from dataclasses import replace
from itertools import starmap
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from moeq import FusedMoE
from moeq.errors import MoeqError
from moeq.runtime.backends.triton import backend, replay
from moeq.runtime.backends.triton.tiles import KernelConfig, TileConfig, fit_config
from tests.support.kernel_cases import (
    DEVICE,
    GPU,
    RAGGED,
    experts_of,
    inputs_of,
    own_input_scales_of,
    poison_free_memory,
    smooth_scales_of,
    weights_of,
)


def at_address(recorded, given):
    """Turn what a compiled kernel is given, with addresses for tensors, into what the interpreter takes."""
    if isinstance(recorded, torch.Tensor):
        assert given % replay.POINTER_ALIGNMENT == 0
        memory = (ctypes.c_char * recorded.nbytes).from_address(given)
        return torch.frombuffer(memory, dtype=recorded.dtype).view(recorded.shape)
    if isinstance(recorded, TensorDescriptor):
        return replace(given, base=at_address(recorded.base, given.base.data_ptr()))
    if isinstance(recorded, tuple):
        return recorded._make(map(at_address, recorded, given))
    return given


class InterpretedKernel:
    """A stand-in for a compiled kernel, which runs in the interpreter on the memory at the addresses that it gets."""

    def __init__(self, launch):
        self.kernel, self.recorded = launch.kernel, [launch.arguments[name] for name in launch.kernel.arg_names]

    function = packed_metadata = None

    def run(self, x, y, z, stream, function, packed_metadata, launch_metadata, enter_hook, exit_hook, *given):
        self.kernel[x, y, z](*starmap(at_address, zip(self.recorded, given, strict=True)))


@pytest.fixture
def check(monkeypatch):
    """A function that runs a layer by a replay, and compares that with launching each kernel through Triton."""
    if not GPU:
        monkeypatch.setattr(replay.Launch, "compile", lambda launch: InterpretedKernel(launch))
        driver = SimpleNamespace(active=SimpleNamespace(get_current_stream=lambda device: 0))
        monkeypatch.setattr(triton.runtime, "driver", driver)

    def compare(moe, *inputs, **options):
        monkeypatch.setattr(backend, "INTERPRETED", True)
        expected = moe.run_experts(*(tensor.clone() for tensor in inputs), **options)
        monkeypatch.setattr(backend, "INTERPRETED", False)
        poison_free_memory()
        assert torch.equal(moe.run_experts(*inputs, **options), expected)
        return expected

    backend._replay_for.cache_clear()
    yield compare
    backend._replay_for.cache_clear()


@pytest.mark.parametrize(
    ("scheme", "tile", "sort"),
    [
        ("mxfp4", TileConfig(16, 64, 64, SPLIT_K=2), False),
        ("fp8-block", TileConfig(64, 64, 128, USE_TMA=True), True),
        ("fp8-tensor", TileConfig(16, 64, 128), True),
    ],
    ids=["split-k", "tma", "zeroed-buffers"],
)
def test_a_replay_gives_the_same_bits(check, scheme, tile, sort, monkeypatch):
    config = KernelConfig(tile, tile, sort=sort)
    monkeypatch.setattr(backend, "choose_config", lambda info, num_slots, caps, _: fit_config(config, info, caps))
    expert_map = torch.tensor([1, -1, 0], device=DEVICE)
    moe = FusedMoE(experts_of(replace(RAGGED, experts=2), scheme, biased=True), backend="triton", expert_map=expert_map)
    assert check(moe, *inputs_of(RAGGED, 2)).any()


def test_one_replay_serves_other_weights_and_unaligned_or_strided_inputs(check):
    experts, (x, topk_ids, topk_weights) = experts_of(RAGGED), inputs_of(RAGGED, 1)
    first = check(FusedMoE(experts, backend="triton"), x, topk_ids, topk_weights)

    other = FusedMoE(replace(experts, weights=experts.weights.map(lambda part: part.roll(1, 0))), backend="triton")
    unaligned = [torch.cat([tensor[:, :1], tensor], 1)[:, 1:] for tensor in (x, topk_ids)]
    strided = topk_weights.repeat_interleave(2, 1)[:, ::2]
    assert not torch.equal(check(other, *unaligned, strided), first)
    assert backend._replay_for.cache_info().misses == 1


def test_replays_tell_codes_and_their_output_types_from_floats(check):
    moe, (x, *topk) = FusedMoE(experts_of(RAGGED, "fp8-block"), backend="triton"), inputs_of(RAGGED, 1)
    codes, x_scale = moe.quantize_input(x)
    assert torch.equal(check(moe, codes, *topk, x_scale=x_scale), check(moe, x, *topk))
    assert check(moe, codes, *topk, x_scale=x_scale, out_dtype=torch.float16).dtype == torch.float16


def test_a_replay_reads_each_experts_scales(check):
    scales = {"input_scales": own_input_scales_of(RAGGED, "w8a8"), "smooth_scales": smooth_scales_of(RAGGED)}
    moe = FusedMoE.from_tensors(*weights_of(RAGGED), scheme="w8a8", backend="triton", **scales)
    assert check(moe, *inputs_of(RAGGED, 2)).any()


def test_ids_on_another_device_are_refused(monkeypatch):
    monkeypatch.setattr(backend, "INTERPRETED", False)
    x, topk_ids, topk_weights = inputs_of(RAGGED, 1)
    with pytest.raises(MoeqError, match="and meta"):
        backend.fused_experts(x, backend.pack(experts_of(RAGGED)), topk_ids.to("meta"), topk_weights)


def test_launches_share_a_specialization_exactly_when_triton_gives_them_one_kernel():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    printed = subprocess.check_output([sys.executable, "-m", "tests.support.specializations"], env=environment)
    counts = json.loads(printed)
    assert counts["ours"] == counts["tritons"] == counts["pairs"] > 5


@pytest.mark.gpu
def test_nothing_is_compiled_after_a_warm_up(monkeypatch):
    shape = replace(RAGGED, experts=16, hidden=320)
    moe, compiled = FusedMoE(experts_of(shape, "w4a16"), backend="triton"), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details))
    moe.warm_up(200, shape.top_k)
    assert compiled
    compiled.clear()
    inputs = inputs_of(shape, 201)
    for count in range(1, 201):
        moe.run_experts(*(tensor[1 : count + 1] for tensor in inputs))
    assert not compiled


@pytest.mark.gpu
def test_a_replay_runs_on_the_current_stream():
    moe, (x, *choice) = FusedMoE(experts_of(RAGGED), backend="triton"), inputs_of(RAGGED, 1)
    expected, late = moe.run_experts(x, *choice), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert torch.equal(moe.run_experts(late.copy_(x), *choice), expected)
