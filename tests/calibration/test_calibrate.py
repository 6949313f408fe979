import logging
import math
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import moeq
from moeq.calibration import observers as calibration
from moeq.calibration.observers import calibrate
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import as_tensor
from moeq.errors import MoeqError
from moeq.formats.schemes import SCHEMES
from moeq.formats.tensor import stack
from moeq.modeling import layerwise
from moeq.modeling.layerwise import LayerwiseModel
from moeq.modeling.source_experts import run_source_experts
from moeq.modeling.text.files import CALIBRATION_TEXT
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.modeling.text.windows import token_windows
from moeq.quantizers.rtn import quantize_expert
from tests.support.models import tiny_model
from tests.support.quantizer_samples import DEVICES

TOKENS = 512


class Memory:
    def __init__(self, indexes=range(8)):
        self.indexes, self.experts, self.finished = indexes, {}, []

    def wanted(self, layer):
        return self.indexes

    def write(self, layer, index, expert):
        self.experts[layer.index, index] = expert.map(as_tensor)

    def finish(self, layer):
        self.finished.append(layer.index)


def calibrated(source, scheme, method, store=None, tokens=TOKENS, device="cpu", layers=slice(None)):
    store, schemes = store or Memory(), {layer.name: scheme for layer in source.layers[layers]}
    store.coverage = calibrate(source, schemes, method, CALIBRATION_TEXT, tokens, device, store)
    return store


def manifest(expert):
    return {(name, key): part.tolist() for name, one in expert.projections.items() for key, part in one.parts.items()}


def windows_of(source, tokens=TOKENS):
    return token_windows(CALIBRATION_TEXT, load_tokenizer(source), tokens)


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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [
        ("gpt_oss", SCHEMES["mxfp4"]),  # biases and clamps
        ("llama4_text", SCHEMES["nvfp4-a16"]),  # the router's weight on the input
        ("nemotron_h", SCHEMES["w4a16"]),  # no gate
        ("longcat_flash", replace(SCHEMES["w4a16"], down_rotation=32)),  # experts without weights
    ],
)
@torch.no_grad()
def test_each_method_beats_the_one_before_on_later_text(model_type, scheme, device, tmp_path):
    tiny_model(model_type, tmp_path, experts=4, layers=1, tokenizer=True)
    source = Checkpoint.open(tmp_path)
    model = LayerwiseModel(source)
    with model.start(windows_of(source, 2 * TOKENS)[1:]) as run:
        step = next(iter(run))
    expected, errors = model.packed_experts(step.layer)(step.x, step.topk_ids, step.topk_weights), []
    torch.testing.assert_close(run_source_experts(source, step), expected)
    for method in ("nearest", "search", "gptq"):
        experts = calibrated(source, scheme, method, Memory(range(4)), TOKENS, device).experts
        found = model.packed_experts(step.layer, stack(list(experts.values()), torch.stack), scheme)
        errors.append(float((found(step.x, step.topk_ids, step.topk_weights) - expected).norm() / expected.norm()))
    assert errors[2] < 0.85 * errors[1] < 0.85 * errors[0] < 0.25


@pytest.mark.parametrize("name", ["fp8-tensor", "w8a8", "nvfp4"])
@torch.no_grad()
def test_static_scales_just_cover_what_transformers_own_forward_saw(name, mixtral, routed):
    (model, source), scheme = mixtral, SCHEMES[name].with_static_activations()
    experts = calibrated(source, scheme, "nearest").experts
    for (layer, index), expert in experts.items():
        x, ids, _ = routed[layer]
        gate, up = torch.einsum("th,tkih->tki", x, model.model.layers[layer].mlp.experts.gate_up_proj[ids]).chunk(2, 2)
        amaxes = {"gate": x, "up": x, "down": torch.nn.functional.silu(gate) * up}
        for projection, matrix in expert.projections.items():
            wanted = float(amaxes[projection].abs().max()) / {"fp8-tensor": 448, "w8a8": 127, "nvfp4": 6 * 448}[name]
            wanted = 2.0 ** math.ceil(math.log2(wanted)) if name == "nvfp4" else pytest.approx(wanted, rel=1e-4)
            assert matrix.input_scale.item() == wanted
        plain = manifest(quantize_expert(source.read_expert(source.layer(layer), index).map(as_tensor), scheme))
        assert plain.items() <= manifest(expert).items()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", [1, 3])
def test_an_experts_bytes_do_not_depend_on_what_else_is_wanted(batch, device, source, monkeypatch):
    monkeypatch.setattr(calibration, "batch_size", lambda *_: batch)
    whole = calibrated(source, SCHEMES["nvfp4"], "gptq", device=device)
    part = calibrated(source, SCHEMES["nvfp4"], "gptq", Memory([2, 7]), device=device, layers=slice(1, 2))
    assert (whole.finished, part.finished, list(part.experts)) == ([0, 1], [1], [(1, 2), (1, 7)])
    assert all(manifest(expert) == manifest(whole.experts[place]) for place, expert in part.experts.items())


def test_coverage_counts_the_routers_choices(source, routed):
    counts = torch.cat([ids.flatten().bincount(minlength=8) for _, ids, _ in routed])
    store = calibrated(source, SCHEMES["mxfp4"], "gptq", Memory([]))
    assert (store.experts, store.finished) == ({}, [0, 1])
    assert store.coverage == {
        "tokens": TOKENS,
        "experts": 16,
        "median_tokens_each": int(counts.median()),
        "fewest_tokens": int(counts.min()),
        "rarely_visited": int(((counts > 0) & (counts < 32)).sum()),
        "never_visited": int((counts == 0).sum()),
    }


def test_experts_that_saw_no_token_get_nearest_rounding_and_a_warning(source, caplog):
    with caplog.at_level(logging.WARNING, "moeq"):
        store = calibrated(source, SCHEMES["nvfp4"], "gptq", tokens=1)
    nearest = calibrated(source, SCHEMES["nvfp4"], "nearest", tokens=1).experts
    assert store.coverage["never_visited"] == 12
    assert sum(manifest(expert) == manifest(nearest[place]) for place, expert in store.experts.items()) >= 12
    assert all(expert.down.input_scale > 0 for expert in store.experts.values())
    assert "16 of 16 experts saw under 32 tokens" in caplog.text


def test_a_source_already_on_the_grid_keeps_its_codes(source, tmp_path):
    moeq.quantize(source.folder, tmp_path / "first", scheme="nvfp4-a16", method="gptq", calibration_tokens=TOKENS)
    first = Checkpoint.open(tmp_path / "first")
    for (layer, index), expert in calibrated(first, SCHEMES["nvfp4"], "gptq").experts.items():
        assert manifest(first.read_expert(first.layer(layer), index).map(as_tensor)).items() < manifest(expert).items()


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
        calibrated(Checkpoint.open(folder), SCHEMES["mxfp4"], "gptq", Memory([0]))


def test_a_layer_that_never_runs_is_an_error_and_not_a_gap(source, monkeypatch):
    start = LayerwiseModel.start
    monkeypatch.setattr(layerwise.LayerwiseModel, "start", lambda model, windows: start(model, windows, until=1))
    with pytest.raises(MoeqError, match=r"never runs model\.layers\.1"):
        calibrated(source, SCHEMES["mxfp4"], "search")


@pytest.mark.parametrize(("length", "tokens", "warned"), [(600, None, True), (600, 512, False), (512, None, False)])
def test_a_cut_that_the_user_did_not_ask_for_is_a_warning(
    source, tmp_path, caplog, monkeypatch, length, tokens, warned
):
    monkeypatch.setattr("moeq.calibration.observers.TOKENS", 512)
    (text := tmp_path / "long.txt").write_text("a" * length)
    moeq.quantize(source.folder, tmp_path / "out", scheme="mxfp4", calibration=text, calibration_tokens=tokens)
    warnings = " ".join(record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert ("first 512 tokens" in warnings and "raise --calibration-tokens" in warnings) == warned
