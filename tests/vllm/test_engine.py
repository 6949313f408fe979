"""Whole vLLM engines on the CPU, with plain torch for their attention, against transformers' logits."""

import pytest
import torch

import moeq
from benchmarks.vllm_engine.logits import served_logits
from tests.support.exact_models import exact_model, worst_error
from tests.support.vllm_cpu import engine

FLOAT32 = 1e-4
"""The same products, summed in another order, through two layers."""
PROMPT = torch.randint(256, (40,), generator=torch.Generator().manual_seed(0)).tolist()


def logit_error(tmp_path, model_type, **arguments):
    model = exact_model(model_type, tmp_path / "source")
    moeq.quantize(tmp_path / "source", tmp_path / "out", scheme="mxfp4", target="rocm")
    with engine(tmp_path / "out", dtype="float32", **arguments) as llm:
        tokens, logits = served_logits(llm, PROMPT, new_tokens=4)
    return worst_error(logits, model(torch.tensor([tokens])).logits[0])


@pytest.mark.parametrize("model_type", ["gpt_oss", "granitemoeshared", "qwen2_moe", "olmoe"])
def test_prefill_and_decode(tmp_path, model_type):
    """vLLM runs the last two by its transformers backend."""
    assert logit_error(tmp_path, model_type) < FLOAT32


def test_under_torch_compile(tmp_path):
    assert logit_error(tmp_path, "qwen3_moe", enforce_eager=False, kernel_config={"enable_jit_warmup": False}) < FLOAT32
