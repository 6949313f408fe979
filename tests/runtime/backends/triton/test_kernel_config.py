"""Every option of a kernel config gives the same layer, and the measured configs are the ones chosen."""

from dataclasses import replace

import pytest
import torch

from moeq.formats.moe import Activation
from moeq.runtime.backends.triton import backend
from moeq.runtime.backends.triton.kernel_config import choose_config, local_share
from moeq.runtime.backends.triton.layer_info import LayerInfo, MatmulInfo
from moeq.runtime.backends.triton.measured_configs import shipped_entries
from moeq.runtime.backends.triton.tiles import KernelConfig, TileConfig, fit_config
from moeq.runtime.backends.triton.weight_format import WeightFormat
from moeq.runtime.device_caps import H100, DeviceCaps
from tests.support.kernel_cases import RAGGED, Twins, experts_of, inputs_of

SMALL = TileConfig(BLOCK_M=16, BLOCK_N=64, BLOCK_K=64)
LARGE = TileConfig(BLOCK_M=64, BLOCK_N=128, BLOCK_K=128, USE_TMA=True, RESCALE_ACC=True)
OPTIONS = {  # the tile of both matmuls, the config's other fields, and the number of tokens
    "split-k": (replace(SMALL, SPLIT_K=2), {"sort": False, "w13_prefetch_mib": 1, "w2_prefetch_mib": 1}, 1),
    "n-tiles": (replace(SMALL, N_TILES_PER_CTA=2, USE_TMA=True), {"use_pdl": False}, 9),
    "tail": (replace(LARGE, TAIL_BLOCK_M=16), {}, 70),
    "no-swap": (replace(LARGE, BLOCK_N=256, SWAP_AB=False), {}, 70),
}


def layer_info(word_layout, weight_bits, scale_type, operand, num_experts, w13_n, w2_n):
    """Return a gated layer, given the keys of a `layer` object in `configs/`."""
    w13 = MatmulInfo(WeightFormat(word_layout, scale_type), operand, 0, weight_bits, N=w13_n, K=w2_n)
    w2 = replace(w13, N=w2_n, K=w13_n // 2)
    return LayerInfo(w13, w2, num_experts, Activation(), gated=True, quant=None, hadamard_size=0)


@pytest.mark.parametrize("scheme", ["bf16", "fp8-block", "w4a8-fp8", "w4a16"])
@pytest.mark.parametrize("option", OPTIONS)
def test_option(option, scheme, monkeypatch):
    tile, others, tokens = OPTIONS[option]
    config, shape = KernelConfig(tile, tile, **others), replace(RAGGED, experts=2, inner=168)
    monkeypatch.setattr(backend, "choose_config", lambda info, num_slots, caps, _: fit_config(config, info, caps))
    Twins(experts_of(shape, scheme, biased=True)).check(*inputs_of(shape, tokens))


def test_each_measured_config_is_chosen_for_its_layer():
    entries = shipped_entries(H100.arch)
    assert entries
    for entry in entries:
        info = layer_info(**entry["layer"])
        measured = KernelConfig.from_dict(entry["config"])
        assert choose_config(info, entry["num_slots"], H100) == fit_config(measured, info, H100), entry


@pytest.mark.parametrize(("capability", "used"), [(80, False), (89, False), (90, True), (100, False)])
def test_only_hopper_gets_tma_and_pdl(capability, used):
    """`test_machine_code.py` asks the compiler whether the tiles fit in shared memory."""
    info = layer_info("plain", 16, "none", "bf16", num_experts=64, w13_n=1024, w2_n=2048)
    config = choose_config(info, 10**5, DeviceCaps.nvidia(capability, 108, 99 << 10))
    assert [config.use_pdl, config.w13.USE_TMA, config.w2.USE_TMA] == [used, used, used]


def test_a_ranks_tiles_are_as_tall_as_its_own_slots_need():
    """256 tokens at top-8 give each of 128 experts 16 rows, whether a GPU holds all of them or 16."""
    whole, rank = (layer_info("plain", 16, "none", "bf16", count, w13_n=1024, w2_n=2048) for count in (128, 16))
    share = local_share(8, 16, 128)
    heights = [choose_config(*call).w13.BLOCK_M for call in [(whole, 2048, H100), (rank, 2048, H100, share)]]
    assert heights == [32, 32] and choose_config(rank, 2048, H100).w13.BLOCK_M == 128
    assert choose_config(rank, 8, H100, share) == choose_config(rank, 8, H100)
    assert (local_share(8, 4, 128), local_share(9, 129, 128)) == (1 / 8, 1)


def test_a_call_with_an_expert_map_is_given_its_share(monkeypatch):
    shares = []
    monkeypatch.setattr(backend, "choose_config", lambda *given: shares.append(given[3]) or choose_config(*given))
    packed, inputs = backend.pack(experts_of(RAGGED)), inputs_of(RAGGED, 1)
    for expert_map in (None, torch.tensor([0, 1, 2, -1], dtype=torch.int32, device=inputs[0].device)):
        backend.fused_experts(inputs[0], packed, *inputs[1:], expert_map=expert_map)
    assert shares == [1, 0.75]
