"""Every option of a kernel config gives the same layer, and the measured configs are the ones chosen."""

from dataclasses import replace

import pytest

from moeq.formats.moe import Activation
from moeq.runtime.backends.triton import backend
from moeq.runtime.backends.triton.kernel_config import choose_config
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


@pytest.mark.parametrize("scheme", ["bf16", "fp8-block", "w4a8-fp8"])
@pytest.mark.parametrize("option", OPTIONS)
def test_option(option, scheme, monkeypatch):
    tile, others, tokens = OPTIONS[option]
    config, shape = KernelConfig(tile, tile, **others), replace(RAGGED, experts=2, inner=168)
    monkeypatch.setattr(backend, "choose_config", lambda info, num_slots, caps: fit_config(config, info, caps))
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
