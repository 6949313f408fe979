"""The bytes on each GPU: the KV cache against transformers' own, and both parts against the releases' known sizes."""

import pytest
import torch

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.planning.heads import tp_sizes
from moeq.planning.kv_cache import PREFILL_TOKENS, ModelCache
from tests.support.models import tiny_model

TOKENS = 7
ONE_OF_EACH_KIND = ["mixtral", "qwen3_next", "gpt_oss", "granitemoehybrid", "jamba", "dbrx", "gemma4", "mimo_v2_flash"]


def unquantized(folder, **flags):
    return moeq.plan(folder, **{"gpu": "h200"} | flags)["unquantized"]


def by_scheme(folder, **flags):
    return {choice["scheme"]: choice for choice in moeq.plan(folder, **flags)["choices"]}


@pytest.mark.parametrize("model_type", [*ONE_OF_EACH_KIND, "kimi_linear", "lfm2_moe", "llama4_text"])
def test_the_cache_is_as_large_as_transformers_makes_it(tmp_path, model_type):
    model = tiny_model(model_type, tmp_path)
    with torch.no_grad():
        layers = model(input_ids=torch.arange(TOKENS)[None], use_cache=True).past_key_values.layers
    cached = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
    states = [state for layer in layers for state in getattr(layer, "recurrent_states", {}).values()]

    cache = ModelCache.of(Checkpoint.open(tmp_path))
    assert cache.state_values == sum(state.numel() for state in states if state is not None)
    expected = sum(tensor.nbytes for tensor in cached if tensor is not None) + 4 * cache.state_values
    assert cache.nbytes(TOKENS, tp=1, value_bytes=2, frees_windows=True) == expected > 0


@pytest.mark.parametrize(("gpus", "heads"), [(1, 4), (2, 2), (4, 1), (8, 1)])
def test_ranks_share_out_kv_heads_until_each_has_one(headers_of, gpus, heads):
    choice = unquantized(headers_of("qwen3", layers=2, experts=8), gpus=gpus, context=1000)
    assert choice["kv_cache_bytes"] == 1000 * 2 * (2 * heads * 128) * 2


def test_every_rank_holds_all_of_a_latent_cache_and_no_prediction_layer(headers_of):
    source = headers_of("deepseek", experts=8)
    choice = unquantized(source, gpus=8, context=1000)
    assert choice["kv_cache_bytes"] == 1000 * 61 * (512 + 64) * 2

    copied = 61 * 7168 * (1536 + 576) + 58 * 8 * 7168
    attention = 24576 * 1536 + 32768 * 512 + 7168 * 16384
    divided = 61 * attention + 3 * 7168 * (3 * 18432 + 58 * 9 * 2048) + 2 * 129280 * 7168
    assert choice["weight_bytes"] == pytest.approx(2 * (copied + divided / 8), rel=1e-3)


def test_a_sliding_layer_keeps_its_window_where_the_engine_is_known_to(headers_of):
    source, per_token = headers_of("gpt-oss", layers=2, experts=4), 2 * 8 * 64 * 2
    assert unquantized(source, context=10**5)["kv_cache_bytes"] == per_token * (10**5 + 128 + PREFILL_TOKENS)
    assert unquantized(source, context=10**5, engine="trtllm")["kv_cache_bytes"] == per_token * 2 * 10**5


def test_compressed_and_indexed_layers(tmp_path):
    tiny_model("deepseek_v32", tmp_path / "v32")
    tiny_model("deepseek_v4", tmp_path / "v4")
    sizes = [ModelCache.of(Checkpoint.open(tmp_path / name)).nbytes(12800, 2, 1, True) for name in ("v32", "v4")]
    assert sizes == [2 * 12800 * (32 + 16 + 32), 2 * (128 + PREFILL_TOKENS + 12800 // 128) * 32]


def test_a_token_reads_the_active_parameters_but_for_the_embedding(headers_of):
    """Mixtral 8x7B has 46.7 billion parameters, of which 12.9 are active."""
    choice = unquantized(headers_of("mixtral"))
    assert choice["weight_bytes"] == pytest.approx(2 * 46.7e9, rel=0.005)
    assert choice["bytes_per_token"] == pytest.approx(2 * (12.9e9 - 32000 * 4096), rel=0.005)


@pytest.mark.parametrize(
    ("gpu", "gpus", "padded"), [("h100", 1, (2880, 2880)), ("a100", 1, (3072, 2944)), ("mi355x", 8, (3072, 512))]
)
def test_experts_are_counted_as_the_engine_pads_them(headers_of, gpu, gpus, padded):
    few, many = (
        by_scheme(headers_of("gpt-oss", layers=2, experts=count), gpu=gpu, gpus=gpus)["mxfp4"] for count in (4, 8)
    )
    each = (many["weight_bytes"] - few["weight_bytes"]) / (2 * 4)
    assert each == pytest.approx(3 * padded[0] * padded[1] * 4.25 / 8, rel=0.01)


def test_memory_is_not_the_disk_where_an_engine_widens(headers_of):
    source = headers_of("qwen3", layers=2, experts=8)
    choice = by_scheme(source, gpu="h100", engine="transformers")["w4a16"]
    assert choice["weight_bytes"] == unquantized(source)["weight_bytes"] > choice["checkpoint_bytes"]


def test_codes_that_are_stored_in_bytes_count_as_packed(tiny, tmp_path):
    summary = moeq.quantize(tiny, tmp_path / "out", scheme="w4a8", group_size=0, format="compressed-tensors")
    choice = by_scheme(tmp_path / "out", gpu="910b")["w4a8"]
    assert choice["command"] is None
    assert choice["checkpoint_bytes"] - choice["weight_bytes"] == pytest.approx(summary["expert_weights"] / 2, 0.03)


def test_the_longest_context_fits_and_one_more_token_does_not(headers_of):
    source = headers_of("qwen3", layers=2, experts=8)
    most = unquantized(source, gpu="l4")["max_context"]
    assert [unquantized(source, gpu="l4", context=tokens)["fits"] for tokens in (most, most + 1)] == [True, False]


@pytest.mark.parametrize(("heads", "sizes"), [(32, [1, 2, 4, 8, 16, 32]), (20, [1, 2, 4]), (12, [1, 2, 4])])
def test_the_sizes_that_heads_allow(headers_of, heads, sizes):
    assert tp_sizes(Checkpoint.open(headers_of("qwen3", layers=1, experts=8, heads=heads))) == sizes
