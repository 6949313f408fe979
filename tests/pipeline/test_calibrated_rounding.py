import logging
from dataclasses import replace

import pytest
import torch

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import as_tensor
from moeq.formats.schemes import SCHEMES
from moeq.formats.tensor import stack
from moeq.modeling.layerwise import LayerwiseModel
from moeq.modeling.source_experts import run_source_experts
from tests.support.calibration import TOKENS, calibrated_experts, parts_of, windows_of
from tests.support.models import tiny_model
from tests.support.quantizer_samples import DEVICES


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tiny_model("mixtral", folder := tmp_path_factory.mktemp("mixtral"), tokenizer=True)
    return Checkpoint.open(folder)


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
        activations = next(iter(run))
    inputs = activations.x, activations.topk_ids, activations.topk_weights
    expected, errors = model.packed_experts(activations.layer)(*inputs), []
    torch.testing.assert_close(run_source_experts(source, activations), expected)
    for method in ("nearest", "search", "gptq"):
        experts, _ = calibrated_experts(source, scheme, method, device=device)
        found = model.packed_experts(activations.layer, stack(list(experts.values()), torch.stack), scheme)
        errors.append(float((found(*inputs) - expected).norm() / expected.norm()))
    assert errors[2] < 0.85 * errors[1] < 0.85 * errors[0] < 0.25


def test_experts_that_saw_no_token_get_nearest_rounding_and_a_warning(source, caplog):
    with caplog.at_level(logging.WARNING, "moeq"):
        experts, coverage = calibrated_experts(source, SCHEMES["nvfp4"], "gptq", tokens=1)
    nearest, _ = calibrated_experts(source, SCHEMES["nvfp4"], "nearest", tokens=1)
    assert coverage["never_visited"] == 12
    assert sum(parts_of(expert) == parts_of(nearest[place]) for place, expert in experts.items()) >= 12
    assert all(expert.down.input_scale > 0 for expert in experts.values())
    assert "16 of 16 experts saw under 32 tokens" in caplog.text


def test_a_source_already_in_the_scheme_keeps_its_codes(source, tmp_path):
    moeq.quantize(source.folder, tmp_path / "first", scheme="nvfp4-a16", method="gptq", calibration_tokens=TOKENS)
    first = Checkpoint.open(tmp_path / "first")
    experts, _ = calibrated_experts(first, SCHEMES["nvfp4"], "gptq")
    for (layer, index), expert in experts.items():
        assert parts_of(first.read_expert(first.layer(layer), index).map(as_tensor)).items() < parts_of(expert).items()
