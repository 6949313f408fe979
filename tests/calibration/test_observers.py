import logging
import math
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import moeq
from moeq.calibration.calibration_pass import CalibrationPass
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import as_tensor
from moeq.errors import MoeqError
from moeq.formats.schemes import SCHEMES
from moeq.modeling import layerwise
from moeq.modeling.layerwise import LayerwiseModel
from moeq.modeling.text.calibration_set import CalibrationSet
from moeq.quantizers.rtn import quantize_expert
from tests.support.calibration import TOKENS, calibrated_experts, parts_of, windows_of
from tests.support.models import tiny_model


def observed(source):
    """Return a calibration pass that has been through both layers."""
    calibration = CalibrationPass(source, CalibrationSet(tokens=TOKENS), "cpu")
    with calibration.observe({layer.name: SCHEMES["mxfp4"] for layer in source.layers}, hessians=True) as observers:
        assert [observer.layer.index for observer in observers] == [0, 1]
    return calibration


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    return tiny_model("mixtral", folder, tokenizer=True).float(), Checkpoint.open(folder)


@pytest.fixture
def source(mixtral):
    return mixtral[1]


@pytest.fixture(scope="module")
def routed(mixtral):
    """What transformers' own forward gives each layer's experts."""
    (model, source), seen = mixtral, []
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    with torch.no_grad():
        model(windows_of(source))
    return seen


@pytest.mark.parametrize("name", ["fp8-tensor", "w8a8", "nvfp4"])
@torch.no_grad()
def test_static_scales_just_cover_what_transformers_own_forward_saw(name, mixtral, routed):
    (model, source), scheme = mixtral, SCHEMES[name].with_static_activations()
    experts, _ = calibrated_experts(source, scheme, "nearest")
    for (layer, index), expert in experts.items():
        x, ids, _ = routed[layer]
        gate, up = torch.einsum("th,tkih->tki", x, model.model.layers[layer].mlp.experts.gate_up_proj[ids]).chunk(2, 2)
        absmaxes = {"gate": x, "up": x, "down": torch.nn.functional.silu(gate) * up}
        for projection, matrix in expert.projections.items():
            wanted = float(absmaxes[projection].abs().max()) / {"fp8-tensor": 448, "w8a8": 127, "nvfp4": 6 * 448}[name]
            wanted = 2.0 ** math.ceil(math.log2(wanted)) if name == "nvfp4" else pytest.approx(wanted, rel=1e-4)
            assert matrix.input_scale.item() == wanted
        plain = parts_of(quantize_expert(source.read_expert(source.layer(layer), index).map(as_tensor), scheme))
        assert plain.items() <= parts_of(expert).items()


@torch.no_grad()
def test_an_expert_s_own_scales_cover_its_own_tokens_unless_they_are_few(mixtral, routed, monkeypatch):
    (model, source), counts = mixtral, torch.cat([ids.flatten().bincount(minlength=8) for _, ids, _ in routed])
    monkeypatch.setattr("moeq.calibration.observers.FEW_TOKENS", few := int(counts.median()))
    monkeypatch.setattr("moeq.calibration.calibration_pass.TOKENS_PER_FIRST_TOKEN", 2 * TOKENS)  # the text's alone
    scheme = replace(SCHEMES["w8a8"].with_static_activations(), expert_input_scales=True)
    experts, _ = calibrated_experts(source, scheme, "nearest")
    for (layer, index), expert in experts.items():
        x, ids, _ = routed[layer]
        gate, up = torch.einsum("th,tkih->tki", x, model.model.layers[layer].mlp.experts.gate_up_proj[ids]).chunk(2, 2)
        slots = ids == index if (ids == index).sum() >= few else torch.ones_like(ids, dtype=torch.bool)
        x, down = x[slots.any(1)], (torch.nn.functional.silu(gate) * up)[slots]
        for matrix, inputs in zip(expert.projections.values(), (x, x, down), strict=True):
            assert matrix.input_scale.item() == pytest.approx(float(inputs.abs().max()) / 127, rel=2**-8)
    assert len({expert.down.input_scale.item() for expert in experts.values()}) > 4


def test_coverage_counts_the_routers_choices(source, routed):
    counts = torch.cat([ids.flatten().bincount(minlength=8) for _, ids, _ in routed])
    assert observed(source).coverage() == {
        "tokens": TOKENS,
        "experts": 16,
        "median_tokens_each": int(counts.median()),
        "fewest_tokens": int(counts.min()),
        "rarely_visited": int(((counts > 0) & (counts < 32)).sum()),
        "never_visited": int((counts == 0).sum()),
    }


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ("model.layers.1.block_sparse_moe.experts.5.w2.weight", "Tensor {} holds NaN"),
        ("model.layers.1.self_attn.o_proj.weight", "activations at model.layers.1.block_sparse_moe are NaN"),
    ],
)
def test_a_weight_that_is_not_finite_is_named(tensor, message, source, tmp_path):
    folder = shutil.copytree(source.folder, tmp_path / "damaged")
    tensors = load_file(folder / "model.safetensors")
    tensors[tensor][3, 3] = math.inf
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(MoeqError, match=message.format(tensor)):
        observed(Checkpoint.open(folder))


def test_a_layer_that_never_runs_is_an_error_and_not_a_gap(source, monkeypatch):
    start = LayerwiseModel.start
    monkeypatch.setattr(layerwise.LayerwiseModel, "start", lambda model, windows: start(model, windows, until=1))
    with pytest.raises(MoeqError, match=r"never runs model\.layers\.1"):
        observed(source)


@pytest.mark.parametrize(("length", "tokens", "warned"), [(600, None, True), (600, 512, False), (512, None, False)])
def test_a_cut_that_the_user_did_not_ask_for_is_a_warning(
    source, tmp_path, caplog, monkeypatch, length, tokens, warned
):
    monkeypatch.setattr("moeq.modeling.text.calibration_set.CALIBRATION_TOKENS", 512)
    (text := tmp_path / "long.txt").write_text("a" * length)
    moeq.quantize(source.folder, tmp_path / "out", scheme="mxfp4", calibration=text, calibration_tokens=tokens)
    warnings = " ".join(record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert ("first 512 tokens" in warnings and "raise --calibration-tokens" in warnings) == warned


@pytest.mark.parametrize("flags", [{"scheme": "mxfp4"}, {"bits": 6}])
def test_a_special_token_that_the_model_has_no_embedding_for_is_not_tried_as_a_first_token(flags, source, tmp_path):
    folder = shutil.copytree(source.folder, tmp_path / "padded")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(folder)
    assert tokenizer.pad_token_id == source.config["vocab_size"]
    result = moeq.quantize(folder, tmp_path / "out", calibration="default", calibration_tokens=TOKENS, **flags)
    assert result["coverage"]["tokens"] == TOKENS
