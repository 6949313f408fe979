"""Smoothed checkpoints in vLLM, whose own norms, routers and shared experts must undo the experts' input scales."""

import shutil

import torch
from safetensors.torch import save_file

import moeq
from benchmarks.vllm_engine.logits import served_logits
from tests.support.engine_cases import unloaded_tensors
from tests.support.exact_models import worst_error
from tests.support.fake_quantized import load_source
from tests.support.smoothing import with_outlier_channels
from tests.support.tiny import load_all
from tests.support.vllm_cpu import engine
from tests.support.vllm_unprocessed import load_unprocessed

TEXT = {"calibration": "default", "calibration_tokens": 512}
PROMPT = torch.randint(256, (40,), generator=torch.Generator().manual_seed(0)).tolist()
INT8_STEPS = 6**0.5 * 2.0**-6
"""Half an int8 step is 2^-6 of a deviation under a peak of four. Two layers have six such independent errors."""


def test_a_whole_engine_gives_the_sources_logits_unless_a_reader_missed_its_scales(tmp_path):
    source = with_outlier_channels(tmp_path / "source", hidden=128, intermediate=256, top_k=4)
    moeq.quantize(source, out := tmp_path / "out", scheme="w8a16", smooth=True, engine="vllm", **TEXT)

    def error(folder):
        with engine(folder, dtype="float32", quantization="moeq") as llm:
            tokens, logits = served_logits(llm, PROMPT)
        return worst_error(logits, load_source(source)(torch.tensor([tokens])).logits[0])

    assert error(out) < INT8_STEPS
    shared = "model.layers.0.mlp.shared_expert.up_proj.weight"
    faulty = shutil.copytree(out, tmp_path / "faulty")
    save_file(load_all(out) | {shared: load_all(source)[shared]}, faulty / "model.safetensors", {"format": "pt"})
    assert error(faulty) > INT8_STEPS


def test_its_own_loader_takes_every_tensor_of_smoothed_mxfp4_and_not_the_transforms(tmp_path):
    source = with_outlier_channels(tmp_path / "source", "qwen3_moe", hidden=256, intermediate=256)
    result = moeq.quantize(source, out := tmp_path / "out", scheme="mxfp4-a4", engine="vllm", target="rocm", **TEXT)
    assert result["smoothed_layers"] == 2
    assert unloaded_tensors(load_unprocessed(out), out) == []
