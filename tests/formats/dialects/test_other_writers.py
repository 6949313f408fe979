"""Checkpoints as their publishers store them, built here from the formats' definitions and not by moeq's codecs."""

import json

import pytest
import torch

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from tests.engines.helpers import block_fp8, our_weights, quantization_config, spread
from tests.tiny import load_all, save_checkpoint, tiny_tensors

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def publish(folder, expert, other, quantization, shards=3, rename=lambda name: name, **sizes):
    """`expert` and `other` take a weight, and give its tensors by suffix and their value. Returns all the values."""
    torch.manual_seed(0)
    tensors, config = tiny_tensors(**{"layers": 1, "experts": 2} | sizes)
    values = {}
    for module in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        if store := expert if ".experts." in module else other:
            stored, values[rename(module)] = store(tensors.pop(f"{module}.weight"))
            tensors |= {f"{module}.{suffix}": tensor.contiguous() for suffix, tensor in stored.items()}
    config |= {"quantization_config": quantization} if quantization else {}
    save_checkpoint(folder, {rename(name): tensor for name, tensor in tensors.items()}, config, shards)
    return values


def assert_read(folder, values, scheme):
    assert Checkpoint.open(folder).layers[0].codec.scheme.name == scheme
    torch.testing.assert_close(our_weights(folder), values, rtol=0, atol=0)


def blocks(suffix="weight_scale_inv", dtype=torch.float32, powers_of_two=False):
    def store(weight):
        codes, scales = block_fp8(weight, powers_of_two)
        return {"weight": codes, suffix: scales.to(dtype)}, codes.float() * spread(scales.to(dtype), weight.shape)

    return store


def int4(weight, group):
    """Random codes and their scales, and the value of both."""
    codes, scales = torch.randint(-8, 8, weight.shape), torch.rand(len(weight), weight.shape[1] // group).bfloat16()
    return codes, scales, codes * spread(scales, weight.shape, (1, group))


def nibbles(low, high):
    return (low & 15 | (high & 15) << 4).to(torch.uint8).view(torch.int8)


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
    def fp4(weight):
        codes = torch.randint(0, 16, weight.shape)
        scales = 2.0 ** torch.randint(-9, -4, (len(weight), weight.shape[1] // 32))
        stored = {"weight": nibbles(codes[:, ::2], codes[:, 1::2]), "scale": scales.to(torch.float8_e8m0fnu)}
        return stored, FP4[codes] * spread(scales, weight.shape, (1, 32))

    def rename(name):
        short = name.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2")
        return short.removeprefix("model.").replace(".mlp.", ".ffn.")

    folder, attention = tmp_path / "in", blocks("scale", torch.float8_e8m0fnu, True)
    values = publish(folder, fp4, attention, BLOCK_FP8 | {"scale_fmt": "ue8m0"}, rename=rename)
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "deepseek_v4"}
    (folder / "config.json").write_text(json.dumps(config))
    assert_read(folder, values, "mxfp4-a8")

    moeq.convert(folder, output=tmp_path / "rocm", target="rocm")
    moeq.convert(tmp_path / "rocm", output=tmp_path / "back", engine="vllm")
    published, back = load_all(folder), load_all(tmp_path / "back")
    assert {name: one.dtype for name, one in back.items()} == {name: one.dtype for name, one in published.items()}
    assert all(torch.equal(back[name].view(torch.uint8), one.view(torch.uint8)) for name, one in published.items())
    assert quantization_config(tmp_path / "back").items() >= config["quantization_config"].items()

    moeq.quantize(folder, scheme="fp8-block-ue8m0", output=tmp_path / "fp8")
    assert json.loads((tmp_path / "fp8" / "config.json").read_text())["expert_dtype"] == "fp8"


def kimi_config(**changes):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True} | changes
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


def kimi(weight):
    codes, scales, value = int4(weight, 32)
    words = ((codes + 8).reshape(len(codes), -1, 8) << 4 * torch.arange(8)).sum(-1).to(torch.int32)
    shape = torch.tensor(weight.shape, dtype=torch.int32)
    return {"weight_packed": words, "weight_scale": scales, "weight_shape": shape}, value


def test_kimi_int4(tmp_path):
    assert_read(tmp_path / "in", publish(tmp_path / "in", kimi, None, kimi_config()), "w4a16")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (kimi_config(symmetric=False), "asymmetric"),
        (kimi_config(actorder="group"), "reordered"),
        (kimi_config(num_bits=3), "neither 4 nor 8"),
        (kimi_config(group_size=64), "weight_scale is BF16"),
        (kimi_config() | {"transform_config": {"config_groups": {"u": {}}}}, "transforms"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "awq"}, "quant_method 'awq'"),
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
