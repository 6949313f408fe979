"""A checkpoint taken through every format and target that holds its scheme comes back byte for byte."""

import pytest
import torch

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.engines import ENGINES, FormatRequest, choose_format
from moeq.errors import MoeqError
from moeq.formats.checkpoints.registry import FORMATS
from moeq.formats.schemes import SCHEMES
from moeq.formats.targets import TARGETS
from tests.support.interop import with_fp8_attention, write
from tests.support.models import tiny_model
from tests.support.publishers import BLOCK_FP8, blocks, publish
from tests.support.tiny import file_bytes, load_all, tiny_checkpoint

VARIANTS = [(name, False, None) for name, scheme in SCHEMES.items() if scheme.quantized]
VARIANTS += [(name, True, None) for name in ("fp8-tensor", "fp8-channel", "mxfp4-a8", "w8a8", "w4a8-fp8")]
VARIANTS += [("w4a16", False, 32), ("w4a8", False, 0), ("w4a8-fp8", False, 0), ("w4a8-fp8", True, 0)]
VARIANTS += [("w4a8", True, 0)]
OUTPUTS = [{"format": name} for name, format in FORMATS.items() if not format.kernel_ready]
OUTPUTS += [{"target": name, **ranks} for name in TARGETS for ranks in ({}, {"tp": 2})]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_checkpoint(
        tmp_path_factory.mktemp("source") / "model", layers=1, experts=2, hidden=128, intermediate=256
    )


def holders(folder):
    """The flags of every output that takes these experts as they are."""
    checkpoint = Checkpoint.open(folder)
    layers = [(layer.scheme, layer.shape) for layer in checkpoint.layers]
    for flags in OUTPUTS:
        try:
            schemes = choose_format(FormatRequest(checkpoint.model_type, layers, **flags)).schemes
        except MoeqError:
            continue
        if [(one.weights, one.down_rotation) for one in schemes] == [(one.weights, 0) for one, _ in layers]:
            yield flags


def tour(start, outputs, verify_against=None):
    """Each kernel-ready step is verified; test_support.py verifies the formats."""
    current = start
    for step, flags in enumerate([*outputs, {"format": Checkpoint.open(start).format.name}]):
        moeq.convert(current, output=(current := start.with_name(f"step-{step}")), **flags)
        assert Checkpoint.open(current).format.name == flags.get("format", "moeq")
        if verify_against and flags.keys() == {"target"}:
            assert moeq.verify(current, against=verify_against, quick=True)["passed"], flags
    assert file_bytes(current) == file_bytes(start)


@pytest.mark.parametrize(("scheme", "static", "group"), VARIANTS)
def test_every_scheme(source, tmp_path, scheme, static, group):
    start = write(source, tmp_path / "start", scheme, static, group, format="compressed-tensors")
    outputs = list(holders(start))
    assert len(outputs) > 1 or (scheme, group) == ("w4a8", None)
    tour(start, outputs, source)


def test_the_schemes_above_reach_every_cell_of_the_support_table():
    variants = {(scheme, static) for scheme, static, _ in VARIANTS} | {("bf16", False)}
    rows = [row for engine in ENGINES.values() for row in engine.rows if row.format != "moeq"]
    assert {(row.scheme, static) for row in rows for static in row.static} <= variants


@pytest.mark.parametrize(
    ("layers", "formats"),
    [
        ("{0: mxfp4, 1: bf16, 2: fp8-block-ue8m0}", {"modelopt", "quark"}),
        ("{0: w8a8, 1: {scheme: w4a8, group_size: 0}, 2: bf16}", {"modelslim"}),
        ("{0: bf16, 1: fp8-block, 2: fp8-block}", {"fp8", "modelopt", "quark"}),
    ],
)
def test_layers_that_differ(tmp_path, layers, formats):
    (tmp_path / "recipe.yaml").write_text(f"scheme: mxfp4\nformat: compressed-tensors\nlayers: {layers}")
    source = tiny_checkpoint(tmp_path / "model", layers=3, experts=2, hidden=128)
    moeq.quantize(source, recipe=tmp_path / "recipe.yaml", output=tmp_path / "start")
    outputs = list(holders(tmp_path / "start"))
    assert {flags.get("format") for flags in outputs} == formats | {"compressed-tensors", None}
    tour(tmp_path / "start", outputs)


def test_fp8_attention_travels_with_the_experts(source, tmp_path):
    published = with_fp8_attention(write(source, tmp_path / "published", "fp8-block"))
    start = write(published, tmp_path / "start", "w4a8-fp8", format="w4afp8")
    tour(start, [{"format": "compressed-tensors"}, {"target": "hopper"}])
    assert len(Checkpoint.open(start).linears) == 4


@pytest.mark.parametrize(("model_type", "format"), [("gpt_oss", "mxfp4"), ("granitemoe", "compressed-tensors")])
def test_stacked_families(tmp_path, model_type, format):
    tiny_model(model_type, tmp_path / "model", experts=3, layers=1)
    start = write(tmp_path / "model", tmp_path / "start", "mxfp4")
    assert Checkpoint.open(start).format.name == format
    tour(start, list(holders(start)), tmp_path / "model")


@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe", "gpt_oss"])
def test_unquantized_experts_come_back_in_their_own_form(tmp_path, model_type):
    tiny_model(model_type, tmp_path / "model", experts=3, layers=1)
    start = write(tmp_path / "model", tmp_path / "start", "bf16")
    tour(start, [{"target": name} for name in TARGETS])
    torch.testing.assert_close(load_all(start), load_all(tmp_path / "model"), rtol=0, atol=0)


@pytest.mark.parametrize("scheme", ["w4a8", "w4a8-fp8"])
def test_rotated_experts_go_to_other_ranks_and_back(source, tmp_path, scheme):
    start = write(source, tmp_path / "start", scheme, target="paddle")
    moeq.convert(start, tmp_path / "two", target="paddle", tp=2)
    moeq.convert(tmp_path / "two", tmp_path / "back", target="paddle")
    assert file_bytes(tmp_path / "back") == file_bytes(start) != file_bytes(tmp_path / "two")


def assert_refused(checkpoint, cause, **flags):
    with pytest.raises(MoeqError, match=cause) as refusal:
        moeq.convert(checkpoint, checkpoint.with_name("out"), **flags)
    assert "moeq quantize" in str(refusal.value) and refusal.value.exit_code == 2
    assert [path.name for path in checkpoint.parent.iterdir()] == [checkpoint.name]


@pytest.mark.parametrize(
    ("written", "flags", "cause"),
    [
        ({"scheme": "w4a16"}, {"target": "mi300"}, "groups of 32"),
        ({"scheme": "w4a8"}, {"engine": "vllm-ascend"}, "per row"),
        ({"scheme": "w4a8-fp8"}, {"format": "quark"}, "per row"),
        ({"scheme": "fp8-block"}, {"target": "blackwell"}, "fp8-block-ue8m0"),
        ({"scheme": "w4a8", "group_size": 0}, {"target": "paddle"}, "rotated"),
        ({"scheme": "w4a8", "target": "paddle"}, {"target": "ascend"}, "rotated"),
        ({"scheme": "w4a8", "target": "paddle"}, {}, "rotation"),
        ({"scheme": "fp8-tensor"}, {"engine": "trtllm"}, "--static-activations"),
        ({"scheme": "nvfp4-a16"}, {"target": "rocm"}, "no kernel for nvfp4-a16"),
        ({"scheme": "mxfp4"}, {"format": "plain"}, "only unquantized"),
    ],
)
def test_it_refuses_to_round_again(source, tmp_path, written, flags, cause):
    assert_refused(write(source, tmp_path / "in", **written), cause, **flags)


def test_it_refuses_to_join_gate_and_up_that_have_a_scale_each(tmp_path):
    def store(weight):
        scale = weight.float().abs().max() / 448
        return {"weight": (weight.float() / scale).to(torch.float8_e4m3fn), "weight_scale": scale}, None

    publish(tmp_path / "in", store, None, {"quant_method": "fp8", "activation_scheme": "dynamic"})
    assert_refused(tmp_path / "in", "gate and up differ", target="rocm")


def test_it_refuses_to_widen_attention_that_bf16_cannot_hold(tmp_path):
    publish(tmp_path / "in", blocks(), blocks(), BLOCK_FP8)
    assert_refused(tmp_path / "in", "self_attn", format="modelopt")
