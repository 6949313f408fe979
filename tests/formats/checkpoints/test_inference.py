"""Where the declaration is stale, missing or of another name, tensors that leave no doubt decide."""

import pytest
import torch

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from tests.support.interop import our_weights, quantization_config
from tests.support.publishers import BLOCK_FP8, fp8_in, kimi, kimi_config, mxfp4, nvfp4, plain, publish

STORES = {
    "fp8-block": fp8_in((128, 128), "weight_scale_inv"),
    "fp8-block (blocks of 64x64)": fp8_in((64, 64), "scale"),
    "fp8-channel": fp8_in((1, None)),
    "fp8-tensor": fp8_in((None, None)),
    "mxfp8": fp8_in((1, 32), "weight_scale_inv", scale_dtype=torch.float8_e8m0fnu),
    "mxfp4": mxfp4,
    "nvfp4-a16": nvfp4,
}
DECLARATIONS = {"none": None, "unknown": {"quant_method": "fbgemm_fp8"}, "stale": kimi_config()}


def assert_read(folder, values):
    torch.testing.assert_close(our_weights(folder), values, rtol=0, atol=0)


@pytest.mark.parametrize("declared", DECLARATIONS)
@pytest.mark.parametrize("scheme", STORES)
def test_float_codes_are_told_by_their_tensors(tmp_path, scheme, declared):
    values = publish(tmp_path / "in", STORES[scheme], STORES[scheme], DECLARATIONS[declared], hidden=320)
    assert list(moeq.inspect(tmp_path / "in")["schemes"]) == [scheme]
    assert_read(tmp_path / "in", values)


def test_experts_in_another_scheme_than_the_declared_attention(tmp_path):
    values = publish(tmp_path / "in", nvfp4, STORES["fp8-block"], BLOCK_FP8)
    moeq.convert(tmp_path / "in", tmp_path / "out", format="compressed-tensors")
    assert_read(tmp_path / "out", values)


def test_an_undeclared_checkpoint_fails_verify_and_is_mended_by_convert(tmp_path, caplog):
    values = publish(tmp_path / "in", STORES["mxfp8"], None, {"quant_method": "mxfp8"})
    assert moeq.inspect(tmp_path / "in")["loads_in"] == []
    assert "no `quant_method` that" in moeq.verify(tmp_path / "in", against=tmp_path / "in", quick=True)["problems"][0]
    moeq.convert(tmp_path / "in", tmp_path / "out")
    assert "no quant_method that moeq knows ('mxfp8')" in caplog.text
    assert_read(tmp_path / "out", values)
    assert moeq.verify(tmp_path / "out", quick=True)["passed"]


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "fp8", "modelopt"])
def test_a_declaration_over_unquantized_weights_is_dropped(tmp_path, method, caplog):
    publish(tmp_path / "in", plain(torch.bfloat16), None, {"quant_method": method, "bits": 4})
    moeq.quantize(tmp_path / "in", tmp_path / "out", scheme="fp8-channel")
    assert f"quant_method {method!r}, but the weights are not quantized" in caplog.text
    assert "bits" not in quantization_config(tmp_path / "out")


@pytest.mark.parametrize(
    "keys",
    [
        {"compression_config": kimi_config()},
        {"quantization_config": kimi_config() | {"quant_method": "COMPRESSED_TENSORS"}},
    ],
)
def test_a_declaration_under_another_name(tmp_path, keys):
    assert_read(tmp_path / "in", publish(tmp_path / "in", kimi, None, None, keys=keys))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2])
def test_other_kinds_of_fp8_are_widened(tmp_path, dtype):
    store = fp8_in((128, 128), "weight_scale_inv", dtype)
    values = publish(tmp_path / "in", store, store, BLOCK_FP8)
    assert_read(tmp_path / "in", values)
    with pytest.raises(MoeqError, match="Use `moeq quantize`, which reads them as float32"):
        moeq.convert(tmp_path / "in", tmp_path / "out", target="rocm")
    moeq.quantize(tmp_path / "in", tmp_path / "out", scheme="fp8-block")
    assert not Checkpoint.open(tmp_path / "out").linears
    assert moeq.verify(tmp_path / "out", quick=True)["passed"]


def smoothed(weight):
    stored, value = STORES["fp8-channel"](weight)
    return stored | {"pre_quant_scale": torch.rand(weight.shape[1])}, value


@pytest.mark.parametrize(
    ("store", "sizes"),
    [(kimi, {}), (smoothed, {}), (fp8_in((96, 96)), {"hidden": 192, "intermediate": 192})],
    ids=["integers", "one more tensor", "blocks of 96 or 128"],
)
def test_tensors_that_leave_a_doubt_are_refused(tmp_path, store, sizes):
    publish(tmp_path / "in", store, None, {"quant_method": "newer"}, **sizes)
    with pytest.raises(MoeqError, match=r"quant_method 'newer'.*do not show their values"):
        Checkpoint.open(tmp_path / "in")
