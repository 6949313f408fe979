"""Other writers' spellings are read to the right values, and what would be misread is refused."""

import json

import pytest
import torch

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from tests.support.interop import our_weights, quantization_config
from tests.support.publishers import BLOCK_FP8, blocks, deepseek_v4, int4, kimi, kimi_config, nibbles, publish
from tests.support.tiny import load_all


def assert_read(folder, values, scheme):
    assert Checkpoint.open(folder).layers[0].scheme.name == scheme
    torch.testing.assert_close(our_weights(folder), values, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_deepseek_v3_with_partial_blocks_and_scales_in_other_shards(tmp_path, dtype):
    store = blocks(dtype=dtype)
    assert_read(tmp_path / "in", publish(tmp_path / "in", store, store, BLOCK_FP8, hidden=320), "fp8-block")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu])
def test_power_of_two_scales(tmp_path, dtype):
    store = blocks(dtype=dtype, powers_of_two=True)
    values = publish(tmp_path / "in", store, store, BLOCK_FP8 | {"scale_fmt": "ue8m0"}, intermediate=192)
    assert_read(tmp_path / "in", values, "fp8-block-ue8m0")


def test_transformers_per_tensor_spelling(tmp_path):
    def store(weight):
        codes, scale = (weight * 64).to(torch.float8_e4m3fn), torch.tensor(1 / 64)
        return {"weight": codes, "weight_scale_inv": scale, "activation_scale": scale * 3}, codes.float() / 64

    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    assert_read(tmp_path / "in", publish(tmp_path / "in", store, store, config), "fp8-tensor")
    checkpoint = Checkpoint.open(tmp_path / "in")
    assert checkpoint.read_expert(checkpoint.layers[0], 1).down.input_scale.item() == 3 / 64


def test_deepseek_v4_is_read_and_written_back_as_published(tmp_path):
    folder = tmp_path / "in"
    assert_read(folder, deepseek_v4(folder), "mxfp4-a8")

    moeq.convert(folder, output=tmp_path / "rocm", target="rocm")
    moeq.convert(tmp_path / "rocm", output=tmp_path / "back", engine="vllm")
    published, back = load_all(folder), load_all(tmp_path / "back")
    assert {name: one.dtype for name, one in back.items()} == {name: one.dtype for name, one in published.items()}
    assert all(torch.equal(back[name].view(torch.uint8), one.view(torch.uint8)) for name, one in published.items())
    assert quantization_config(tmp_path / "back").items() >= quantization_config(folder).items()

    moeq.quantize(folder, scheme="fp8-block-ue8m0", output=tmp_path / "fp8")
    assert json.loads((tmp_path / "fp8" / "config.json").read_text())["expert_dtype"] == "fp8"


def test_kimi_int4(tmp_path):
    assert_read(tmp_path / "in", publish(tmp_path / "in", kimi, None, kimi_config()), "w4a16")


def with_transforms(*locations):
    rotation = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": one} for one in locations]}
    return kimi_config() | {"transform_config": {"config_groups": {"R": rotation}}}


def test_rotations_that_are_folded_into_the_weights_leave_an_ordinary_model(tmp_path):
    values = publish(tmp_path / "in", kimi, None, with_transforms("weight_input", "weight_output"))
    assert_read(tmp_path / "in", values, "w4a16")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (kimi_config(symmetric=False), "asymmetric"),
        (kimi_config(actorder="group"), "reordered"),
        (kimi_config(num_bits=3), "neither 4 nor 8"),
        (kimi_config(group_size=64), "weight_scale is BF16"),
        (kimi_config() | {"transform_config": {"config_groups": {"u": {}}}}, "transforms"),
        (with_transforms("weight_input", "input"), "transforms of the activations"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ({"quant_method": "awq"}, "no form that moeq knows for quant_method awq"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, config, cause):
    publish(tmp_path / "in", kimi, None, config)
    with pytest.raises(MoeqError, match=cause):
        Checkpoint.open(tmp_path / "in")


def test_w4afp8_with_deepseek_s_names_for_input_scales(tmp_path):
    def store(weight):
        codes, scales, value = int4(weight, 128)
        inputs = torch.tensor([0.25], dtype=torch.bfloat16)
        return {
            "weight": nibbles(codes[:, ::2], codes[:, 1::2]),
            "weight_scale_inv": scales.float(),
            "IN": inputs,
        }, value

    def rename(name):
        for long, short in {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}.items():
            name = name.replace(f"{long}.IN", f"{short}.input_scale")
        return name

    values = publish(tmp_path / "in", store, blocks(), {"quant_method": "w4afp8"}, rename=rename)
    assert_read(tmp_path / "in", values, "w4a8-fp8")
    moeq.convert(tmp_path / "in", output=tmp_path / "out", format="w4afp8")
    assert load_all(tmp_path / "out")["model.layers.0.mlp.experts.1.up_proj.input_scale"].tolist() == [0.25]


def publish_modelslim(folder, group, offset=0.0):
    def store(weight):
        codes, scales, value = int4(weight, group or weight.shape[1])
        rows, chunks = len(weight), 16 if len(weight) == 256 else 1
        stored = {"weight": nibbles(codes[::2], codes[1::2]), "weight_scale": scales.float()}
        stored |= {
            "weight_offset": torch.full((rows, 1), offset),
            "scale_bias": 8 * value.view(rows, chunks, -1).sum(2),
        }
        if group:
            stored |= {"weight_scale_second": 4 * scales.float(), "weight_scale": torch.full((rows, 1), 0.25)}
            stored["weight_offset_second"] = torch.zeros(scales.shape)
        return stored, value

    values = publish(folder, store, None, None)
    types = {name: "W4A8_DYNAMIC" if ".experts." in name else "FLOAT" for name in [*load_all(folder), "lm_head.weight"]}
    description = {"version": "1.0.0", "model_quant_type": "W4A8_DYNAMIC", "group_size": group} | types
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    return values, description


@pytest.mark.parametrize("group", [0, 64])
def test_modelslim_int4(tmp_path, group):
    assert_read(tmp_path / "in", publish_modelslim(tmp_path / "in", group)[0], "w4a8")


def test_modelslim_is_written_back_with_the_same_tensors_and_description(tmp_path):
    _, description = publish_modelslim(tmp_path / "in", 0)
    moeq.convert(tmp_path / "in", output=tmp_path / "out", engine="vllm-ascend")
    torch.testing.assert_close(load_all(tmp_path / "out"), load_all(tmp_path / "in"), rtol=0, atol=0)
    assert json.loads((tmp_path / "out" / "quant_model_description.json").read_text()) == description
    assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_text())


def test_modelslim_offsets_are_not_dropped(tmp_path):
    publish_modelslim(tmp_path / "in", 0, offset=1.0)
    with pytest.raises(MoeqError, match="asymmetric"):
        our_weights(tmp_path / "in")
