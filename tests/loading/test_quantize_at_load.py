"""`from_checkpoint(scheme=...)` against the checkpoint that `moeq quantize` writes."""

import json

import pytest
import torch

import moeq
from moeq import FusedMoE, MoeqError
from tests.support.kernel_cases import assert_same_bits
from tests.support.models import tiny_model
from tests.support.tiny import load_all, save_checkpoint


@pytest.fixture(scope="module", params=["qwen2_moe", "gpt_oss"])
def source(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "model"
    tiny_model(request.param, folder, layers=1, hidden=128, intermediate=256)
    return folder


@pytest.mark.parametrize(
    ("scheme", "group_size"),
    [("mxfp4", None), ("fp8-block", None), ("fp8-tensor", None), ("nvfp4-a16", None), ("w8a8", None), ("w4a16", 32)],
)
@pytest.mark.parametrize("share", [{}, {"tp": 2, "ep": 2, "rank": 3, "reduce_results": False}], ids=["whole", "rank"])
def test_gives_the_layer_that_quantize_writes(source, tmp_path, scheme, group_size, share):
    options = {"scheme": scheme, "group_size": group_size}
    moeq.quantize(source, tmp_path / "out", method="rtn", device="cpu", **options)
    written = FusedMoE.from_checkpoint(tmp_path / "out", 0, "cpu", **share)
    assert_same_bits(FusedMoE.from_checkpoint(source, 0, "cpu", **options, **share).state_dict(), written.state_dict())


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["mxfp4", "fp8-block", "nvfp4"])
def test_a_gpu_gives_the_same_codes(source, scheme):
    options = {"scheme": scheme, "input_scales": (0.01, 0.02) if scheme == "nvfp4" else None}
    on_gpu, on_cpu = (FusedMoE.from_checkpoint(source, 0, device, **options) for device in ("cuda", "cpu"))
    assert_same_bits({name: tensor.cpu() for name, tensor in on_gpu.state_dict().items()}, on_cpu.state_dict())


def test_what_cannot_be_quantized_is_refused(tiny, tmp_path):
    moeq.quantize(tiny, tmp_path / "fp8", scheme="fp8-block", device="cpu")
    tensors = load_all(tiny)
    name = next(name for name in tensors if "layers.0" in name and ".experts.2." in name)
    tensors[name][0, 0] = torch.nan
    save_checkpoint(tmp_path / "nan", tensors, json.loads((tiny / "config.json").read_text()))
    for folder, options, message in [
        (tmp_path / "fp8", {"scheme": "mxfp4"}, "would round it twice"),
        (tmp_path / "nan", {"scheme": "mxfp4"}, f"{name} holds NaN"),
        (tiny, {"scheme": "nvfp4"}, "Give input_scales"),
        (tiny, {"group_size": 32}, "needs an integer scheme"),
        (tiny, {"scheme": "mxfp5"}, "Did you mean"),
    ]:
        with pytest.raises(MoeqError, match=message):
            FusedMoE.from_checkpoint(folder, 0, "cpu", **options)
