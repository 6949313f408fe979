"""An odd module outside the routed experts is widened or copied, and named."""

import json

import pytest
import torch
from safetensors.torch import save_file

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from tests.support.publishers import BLOCK_FP8, blocks, fp8, publish
from tests.support.tiny import load_all, save_checkpoint, tiny_tensors

TABLE = "model.layers.0.memory.ngram_embedding"
ATTENTION = "model.layers.0.self_attn.q_proj"


def source_with(folder, tensors, dropped=()):
    publish(folder / "whole", blocks(), blocks(), BLOCK_FP8)
    kept = {name: tensor for name, tensor in load_all(folder / "whole").items() if name not in dropped}
    return save_checkpoint(folder / "in", kept | tensors, json.loads((folder / "whole" / "config.json").read_text()))


def quantized(source, **options):
    moeq.quantize(source, out := source.with_name("out"), **{"scheme": "fp8-block"} | options)
    assert moeq.verify(out, quick=True)["problems"] == []
    return load_all(out)


@pytest.mark.parametrize("options", [{}, {"target": "rocm"}, {"scheme": "bf16"}], ids=str)
def test_a_table_with_scales_of_its_own_kind_is_widened(tmp_path, options, caplog):
    codes, scales, value = fp8((70, 64), (1, 32))
    out = quantized(source_with(tmp_path, {f"{TABLE}.weight": codes, f"{TABLE}.scale": scales}), **options)
    assert torch.equal(out[f"{TABLE}.weight"], value.bfloat16()) and f"{TABLE}.scale" not in out
    assert f"Widened, since no format can declare them as they are stored: {TABLE}." in caplog.text


@pytest.mark.parametrize("block", [(1, 32), (128, 128), (300, 160)], ids=str)
def test_a_table_is_widened_and_verified_in_pieces(tmp_path, block, monkeypatch):
    monkeypatch.setattr("moeq.formats.widening.PIECE_VALUES", 100 * 160)
    codes, scales, value = fp8((300, 160), block)
    source = source_with(tmp_path, {f"{TABLE}.weight": codes, f"{TABLE}.scale": scales})
    assert len(Checkpoint.open(source).linears[TABLE].codec.pieces) >= 3
    out = quantized(source)
    assert torch.equal(out[f"{TABLE}.weight"], value.bfloat16())
    out[f"{TABLE}.weight"][299, 7] += 1
    save_file({name: one.clone() for name, one in out.items()}, tmp_path / "out" / "model.safetensors")
    assert any("to 299" in problem for problem in moeq.verify(tmp_path / "out", quick=True)["problems"])


def test_the_parts_of_a_table_share_its_scale(tmp_path):
    parts = {f"{TABLE}.shard_{number}.weight": fp8((70, 64), (1, 32))[0] for number in range(3)}
    out = quantized(source_with(tmp_path, parts | {f"{TABLE}.weight_scale": torch.tensor([0.25])}))
    expected = {name: codes.bfloat16() / 4 for name, codes in parts.items()}
    torch.testing.assert_close({name: out[name] for name in out if TABLE in name}, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "tensors",
    [
        {"visual.merger.weight": torch.ones(8, 8).to(torch.float8_e4m3fn)},
        {"visual.merger.qweight": torch.ones(8, 8).int(), "visual.merger.scales": torch.ones(8)},
        {"visual.conv.weight": torch.ones(2, 2, 8).to(torch.float8_e4m3fn), "visual.conv.weight_scale": torch.ones(2)},
        {"visual.merger.weight": torch.ones(8, 8).to(torch.float8_e4m3fn), "visual.merger.scale": torch.ones(3, 5)},
    ],
    ids=["no scale", "unknown packing", "three axes", "unknown blocks"],
)
def test_codes_that_nothing_explains_are_copied(tmp_path, tensors, caplog):
    out = quantized(source_with(tmp_path, tensors))
    assert all(torch.equal(out[name].view(torch.uint8), one.view(torch.uint8)) for name, one in tensors.items())
    assert f"only the model's own code can read them: {next(iter(tensors))}." in caplog.text


def test_a_module_that_has_lost_its_scale_is_refused(tmp_path):
    with pytest.raises(MoeqError, match=f"{ATTENTION}.weight is quantized .* its scale is missing"):
        moeq.inspect(source_with(tmp_path, {}, [f"{ATTENTION}.weight_scale_inv"]))


def test_projections_that_engines_could_not_load_as_copies_are_refused(tmp_path):
    def bitsandbytes(weight):
        return {"weight": torch.ones(weight.numel() // 2, 1, dtype=torch.uint8), "weight.absmax": torch.ones(9)}, None

    publish(tmp_path / "in", None, bitsandbytes, {"quant_method": "bitsandbytes"})
    with pytest.raises(MoeqError, match=r"_proj\.weight is quantized .* under quant_method 'bitsandbytes'"):
        moeq.inspect(tmp_path / "in")


def static_modelslim(folder, bias=None, keeps_bias=True, scale_as_integers=False):
    """q_proj in static W8A8, whose output is (codes of x @ codes.T + quant_bias) * deq_scale. Returns its weight."""
    tensors, config = tiny_tensors(layers=1, experts=2)
    codes, scales = torch.randint(-127, 128, (128, 256)), 2.0 ** torch.randint(-12, -8, (128,))
    step, offset = torch.tensor([0.125]), torch.tensor([-5.0])
    stored = {"weight": codes.to(torch.int8), "deq_scale": scales * step, "input_scale": step, "input_offset": offset}
    stored["quant_bias"] = ((0 if bias is None else bias) / stored["deq_scale"] - codes.sum(1) * offset).round().int()
    if bias is not None and keeps_bias:
        stored["bias"] = bias
    if scale_as_integers:
        stored["deq_scale"] = stored["deq_scale"].view(torch.int32).long()
    save_checkpoint(folder, tensors | {f"{ATTENTION}.{suffix}": one for suffix, one in stored.items()}, config)
    (folder / "quant_model_description.json").write_text(json.dumps({f"{ATTENTION}.weight": "W8A8"}))
    return codes * scales[:, None]


@pytest.mark.parametrize(
    "traits", [{}, {"bias": torch.ones(128)}, {"scale_as_integers": True}], ids=["usual", "bias", "fp16"]
)
def test_modelslim_s_static_attention_is_widened(tmp_path, traits):
    weight = static_modelslim(tmp_path / "in", **traits)
    out = {name: one for name, one in quantized(tmp_path / "in").items() if ATTENTION in name}
    assert torch.equal(out.pop(f"{ATTENTION}.weight"), weight.bfloat16())
    assert list(out) == ([f"{ATTENTION}.bias"] if "bias" in traits else [])


def test_a_bias_that_only_quant_bias_holds_is_not_dropped(tmp_path):
    static_modelslim(tmp_path / "in", bias=torch.ones(128), keeps_bias=False)
    with pytest.raises(MoeqError, match="a bias folded into it"):
        quantized(tmp_path / "in")
