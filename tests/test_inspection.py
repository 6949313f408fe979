"""The sizes that `inspect` gives, judged by the files that `quantize` writes."""

import pytest
from safetensors.torch import load_file

import moeq
from moeq.formats.schemes import SCHEMES
from tests.support.models import tiny_model


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The FP8 source's attention is carried over or widened, by the scheme. 96 channels fit no group of 128."""
    root = tmp_path_factory.mktemp("sizes")
    for name, intermediate in (("bf16", 256), ("odd", 96)):
        tiny_model("qwen3_moe", root / name, hidden=128, intermediate=intermediate, experts=2, tokenizer=True)
    moeq.quantize(root / "bf16", root / "fp8", scheme="fp8-channel", dense="fp8-channel")
    return {folder.name: (folder, moeq.inspect(folder)["estimated_bytes"]) for folder in root.iterdir()}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("source", ["bf16", "fp8", "odd"])
def test_a_schemes_size_is_that_of_the_written_tensors(sources, source, scheme, tmp_path):
    folder, sizes = sources[source]
    if source == "odd" and scheme not in sizes:
        with pytest.raises(moeq.MoeqError):
            moeq.quantize(folder, tmp_path, scheme=scheme, dry_run=True)
        return
    summary = moeq.quantize(folder, tmp_path, scheme=scheme, calibration_tokens=64)
    written = sum(tensor.nbytes for tensor in load_file(tmp_path / "model.safetensors").values())
    assert sizes[scheme] == summary["output_tensor_bytes"] == written
