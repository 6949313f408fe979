"""What an engine computes with is data, and `quantize`, `convert` and `inspect` say where it is not the scheme."""

from dataclasses import replace

import pytest

import moeq
from moeq.display.checkpoint import summary_text
from moeq.engines import CheckpointTraits, as_served
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import MXFP4, MXFP8, SCHEMES

CT = "compressed-tensors"
SHAPE = ExpertShape(8, 1024, 512)
MXFP4_WITH_MXFP8 = replace(SCHEMES["mxfp4-a8"], activations=MXFP8)


def traits(format, *schemes, model_type="qwen3_moe"):
    return CheckpointTraits(model_type, format, [(SCHEMES[name], SHAPE) for name in schemes])


@pytest.mark.parametrize(
    ("scheme", "format", "engine", "target", "served", "words"),
    [
        ("mxfp4", "quark", "vllm", "rocm", MXFP4_WITH_MXFP8, "vllm on MI355 computes mxfp4 with MXFP8 activations."),
        ("mxfp4", "moeq", "vllm", "mi355", MXFP4_WITH_MXFP8, "MXFP8 activations"),
        ("mxfp4", "quark", "atom", None, SCHEMES["mxfp4-a4"], "MXFP4 activations"),
        ("mxfp4", CT, "vllm", "blackwell", SCHEMES["mxfp4-a4"], "MXFP4 activations"),
        ("mxfp4-a4", CT, "vllm", None, SCHEMES["mxfp4"], "on Hopper computes mxfp4-a4 with 16-bit activations"),
        ("nvfp4", "modelopt", "TensorRT-LLM", "h100", SCHEMES["nvfp4-a16"], "16-bit activations"),
        ("fp8-channel", CT, "vllm", "ampere", replace(SCHEMES["fp8-channel"], activations=None), "16-bit"),
        ("fp8-block", "fp8", "sglang", "blackwell", SCHEMES["fp8-block-ue8m0"], "rounded again for E8M0 scales"),
    ],
)
def test_arithmetic_that_is_not_the_scheme_s(scheme, format, engine, target, served, words):
    found = as_served(traits(format, scheme), engine, target)
    assert found.schemes == {SCHEMES[scheme]: served} and words in found.sentence


@pytest.mark.parametrize(
    ("scheme", "format", "target"), [("mxfp4", CT, "hopper"), ("nvfp4", CT, "blackwell"), ("nvfp4", "moeq", "hopper")]
)
def test_arithmetic_that_is_the_scheme_s_needs_no_sentence(scheme, format, target):
    found = as_served(traits(format, scheme), "vllm", target)
    assert (found.schemes, found.sentence) == ({SCHEMES[scheme]: SCHEMES[scheme]}, None)


def test_each_layer_has_its_own_arithmetic():
    found = as_served(traits("quark", "mxfp4", "fp8-channel", "bf16"), "atom", "rocm")
    assert [scheme.name for scheme in found.schemes.values()] == ["mxfp4-a4", "fp8-channel", "bf16"]


def test_gpt_oss_on_aiter_is_served_as_its_large_batches_are():
    found = as_served(traits("mxfp4", "mxfp4", model_type="gpt_oss"), "atom", "rocm")
    assert found.schemes[SCHEMES["mxfp4"]].activations == MXFP4 and "from 256 tokens" in found.sentence


@pytest.mark.parametrize(("format", "engine", "target"), [("moeq", "vllm", "ascend"), ("moeq", "sglang", None)])
def test_nothing_is_claimed_of_an_engine_that_does_not_load_it(format, engine, target):
    with pytest.raises(moeq.MoeqError, match="not known to load"):
        as_served(traits(format, "w8a8"), engine, target)


def test_quantize_convert_and_inspect_say_it(tiny, tmp_path):
    written = moeq.quantize(tiny, tmp_path / "out", scheme="mxfp4", target="rocm")
    converted = moeq.convert(tmp_path / "out", tmp_path / "atom", engine="atom", target="rocm")
    for summary, served in ((written, "mxfp4-a8"), (converted, "mxfp4-a4")):
        assert summary["served"]["schemes"] == {"mxfp4": served}
        assert summary["served"] == moeq.inspect(summary["output"])["served"]
        assert summary["served"]["note"].rpartition(" with ")[2].rstrip(".") in summary_text(summary)
    assert moeq.quantize(tiny, tmp_path / "any", scheme="mxfp4", dry_run=True)["served"] is None
