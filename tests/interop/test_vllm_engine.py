"""Whole vLLM engines generate from FP8 attention, 4-bit experts and an FP8 KV cache. It needs vLLM and a GPU."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.support.exact_models import exact_model
from tests.support.interop import relative_error
from tests.support.tiny import load_all

pytest.importorskip("vllm")
pytestmark = [pytest.mark.gpu, pytest.mark.interop]

MIXTURES = {
    "compressed-tensors": {"scheme": "mxfp4", "dense": "fp8-channel", "format": "compressed-tensors"},
    "modelopt": {"scheme": "nvfp4", "dense": "fp8-tensor", "static_activations": True, "format": "modelopt"},
    "kernel-ready": {"scheme": "mxfp4", "dense": "fp8-channel", "target": "rocm"},
}
PROMPT = list(b"A mixture of experts sends each token to a few of its many small networks, and adds up their results.")
MOST_ERROR_RATIO = 1.5


def generate(folder):
    """The tokens, the logits after each, and the type of the first layer's KV cache."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    from benchmarks.vllm_engine.logits import served_logits

    sizes = {"max_model_len": 256, "max_num_seqs": 2, "kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.02}
    llm = LLM(str(folder), skip_tokenizer_init=True, attention_backend="TRITON_ATTN", enforce_eager=True, **sizes)
    tokens, logits = served_logits(llm, PROMPT, new_tokens=16)
    (cache_dtype,) = llm.apply_model(lambda model: model.model.layers[0].self_attn.attn.kv_cache_dtype)
    return tokens, logits.tolist(), cache_dtype


def error_ratio(tmp_path, mixture, plant=None):
    """The engine's distance from the source, over that of moeq's own arithmetic. No routing can flip: top-k is all."""
    import moeq.hf  # not as the tests are collected, since it changes transformers

    source = exact_model("qwen3_moe", tmp_path / "source", experts=4, top_k=4, head_dim=64, tokenizer=True)
    moeq.quantize(tmp_path / "source", folder := tmp_path / "out", kv_cache="fp8", **MIXTURES[mixture])
    ours = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    if plant:
        tensors = load_all(folder)
        tensors[plant] /= 32
        (folder / "model.safetensors").unlink()  # `ours` may have it mapped
        save_file(tensors, folder / "model.safetensors")
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        tokens, logits, cache_dtype = process.submit(generate, folder).result()
    assert cache_dtype.startswith("fp8")
    wanted, expected = (model(torch.tensor([tokens])).logits[0] for model in (source, ours))
    errors = relative_error(torch.tensor(logits), wanted), relative_error(expected, wanted)
    print(f"{mixture}: vLLM is off by {errors[0]:.4f}, and moeq.hf by {errors[1]:.4f}")
    return errors[0] / errors[1]


@pytest.mark.parametrize("mixture", MIXTURES)
def test_it_loses_no_more_than_moeq_says(tmp_path, mixture):
    assert error_ratio(tmp_path, mixture) < MOST_ERROR_RATIO


def test_a_planted_wrong_cache_scale_is_seen(tmp_path):
    assert error_ratio(tmp_path, "compressed-tensors", "model.layers.0.self_attn.v_scale") > MOST_ERROR_RATIO
