"""A plan's bytes per GPU, against the parameters and the cache of one of two ranks of vLLM."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

import moeq
from tests.support.engine_cases import NEEDS
from tests.support.models import tiny_model

TOKENS = 512
SIZES = {"hidden": 512, "intermediate": 512, "experts": 4, "layers": 1, "vocab_size": 1024}


def held_by_rank(folder, rank, store):
    """The bytes of the rank's parameters, and of its cache for one request of `TOKENS`."""
    from tests.support.vllm_cpu import engine_config
    from tests.support.vllm_unprocessed import load_unprocessed

    model = load_unprocessed(folder, rank=rank, store=store, tensor_parallel_size=2)
    config = engine_config(folder, tensor_parallel_size=2, max_model_len=TOKENS)
    caches = [one.get_kv_cache_config(config) for one in model.modules() if hasattr(one, "get_kv_cache_config")]
    return sum(one.nbytes for one in model.parameters()), sum(one.max_memory_usage_bytes(config) for one in caches)


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    store, context = tmp_path_factory.mktemp("ranks") / "store", get_context("spawn")
    with ProcessPoolExecutor(1, context) as first, ProcessPoolExecutor(1, context) as second:

        def run(folder):
            jobs = [pool.submit(held_by_rank, folder, rank, store) for rank, pool in enumerate((first, second))]
            return max(job.result(timeout=300) for job in jobs)

        yield run


@pytest.mark.parametrize(
    ("model_type", "changes", "scheme"),
    [
        ("qwen3_moe", {"num_attention_heads": 4, "num_key_value_heads": 1}, "fp8-channel"),
        ("qwen2_moe", {"num_attention_heads": 4, "num_key_value_heads": 4}, "nvfp4-a16"),
        ("deepseek_v3", NEEDS["deepseek_v3"], "fp8-block"),
    ],
)
def test_a_rank_holds_what_the_plan_says(tmp_path, on_two_ranks, model_type, changes, scheme):
    tiny_model(model_type, source := tmp_path / "source", **SIZES | changes)
    result = moeq.plan(source, gpu="h100", gpus=2, context=TOKENS)
    moeq.quantize(source, tmp_path / "out", scheme=scheme, engine="vllm", target="h100", tp=2)
    quantized = next(choice for choice in result["choices"] if choice["scheme"] == scheme)
    for folder, choice in ((source, result["unquantized"]), (tmp_path / "out", quantized)):
        weights, cache = on_two_ranks(folder)
        assert choice["weight_bytes"] == pytest.approx(weights, rel=0.01)
        assert choice["kv_cache_bytes"] == cache
