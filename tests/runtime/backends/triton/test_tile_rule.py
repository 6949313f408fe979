"""The rule for layers that nobody tuned agrees with what was measured, and compiles few kernels."""

from dataclasses import replace

import pytest
import torch

from benchmarks.fused_moe import cells
from benchmarks.fused_moe.weights import layer_info
from moeq.runtime.backends.triton import tile_cost
from moeq.runtime.backends.triton.measured_configs import shipped_configs
from moeq.runtime.backends.triton.tile_rule import rule_config
from moeq.runtime.device_caps import H100

FITTING = {str(layer): layer for layer in cells.FITTING}


def chosen(name, tokens, caps=H100):
    layer = FITTING[name]
    return rule_config(layer_info(layer.shape, layer.scheme), tokens * layer.shape.top_k, caps)


def test_it_mostly_takes_the_sizes_that_the_search_found():
    agrees = []
    for layer in cells.TUNED:
        if layer.scheme == "fp8-tensor":  # which takes fp8-channel's configs
            continue
        info = layer_info(layer.shape, layer.scheme)
        for measured in shipped_configs(info, H100):
            config = rule_config(info, measured.num_slots, H100)
            assert config.sort == measured.config.sort
            for ours, best in ((config.w13, measured.config.w13), (config.w2, measured.config.w2)):
                agrees.append((ours.BLOCK_M, ours.BLOCK_N) == (best.BLOCK_M, best.BLOCK_N))
    assert sum(agrees) > 0.7 * len(agrees)


@pytest.mark.parametrize(
    ("name", "tokens", "faster"),
    [
        ("granite/fp8-block", 1024, {"N_TILES_PER_CTA": 1}),
        ("Qwen3-Next/w4a16", 1024, {"BLOCK_M": 32, "BLOCK_N": 256, "BLOCK_K": 64}),
        ("DeepSeek-V3-EP8/w4a16", 1024, {"BLOCK_M": 64, "BLOCK_N": 256, "num_stages": 4}),
        ("Qwen3-Next/mxfp4", 512, {"BLOCK_M": 16}),
        ("Qwen3-235B-TP4/mxfp4", 2880, {"BLOCK_M": 128, "TAIL_BLOCK_M": 64, "N_TILES_PER_CTA": 1}),
        ("Qwen3-235B-TP4/w4a16", 64, {"BLOCK_N": 128}),
    ],
)
def test_it_takes_what_was_measured_to_be_faster(name, tokens, faster):
    config = chosen(name, tokens)
    assert [replace(tile, **faster) for tile in (config.w13, config.w2)] == [config.w13, config.w2]


def test_it_counts_the_programs_that_the_gpu_needs():
    small_gpu = replace(H100, num_sms=8)
    assert [chosen("Qwen3-235B-TP4/w4a16", 1, caps).w13.SPLIT_K > 1 for caps in (H100, small_gpu)] == [True, False]
    assert [chosen("granite/bf16", tokens).w2.N_TILES_PER_CTA > 1 for tokens in (1024, 16384)] == [False, True]


@pytest.mark.parametrize(("rows", "block_m", "tail_block_m"), [(0.5, 16, 0), (60, 64, 16), (300, 128, 32)])
def test_the_expected_tiles_are_those_of_random_routing(rows, block_m, tail_block_m):
    num_experts = 2000
    num_slots = int(rows * num_experts)
    counts = torch.randint(num_experts, (num_slots,), generator=torch.Generator().manual_seed(0)).bincount()
    tiles = [len(tile) for count in counts.tolist() if count for tile in torch.empty(count).split(block_m)]
    heights = [tail_block_m if tile <= tail_block_m else block_m for tile in tiles]
    expected = tile_cost.expected_m_tiles(tile_cost.Batch(num_slots, num_experts, sort=True), block_m, tail_block_m)
    assert expected == pytest.approx((len(tiles), sum(heights) / len(tiles)), rel=0.03)


def test_a_server_compiles_few_matmuls():
    for layer in cells.FITTING:
        info, kernels = layer_info(layer.shape, layer.scheme), set()
        for tokens in range(1, 513):
            config = rule_config(info, tokens * layer.shape.top_k, H100)
            for name, tile in (("w13", config.w13), ("w2", config.w2)):
                kernels.add((name, config.sort, replace(tile, SPLIT_K=min(tile.SPLIT_K, 2))))
        assert len(kernels) <= 12, layer
