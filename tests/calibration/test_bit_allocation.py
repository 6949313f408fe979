import itertools

import pytest
import torch

import moeq
from moeq.calibration.bit_allocation import allocate_bits, spend
from moeq.calibration.sensitivity import sensitivities
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.formats.casts import dequantize
from moeq.formats.schemes import SCHEMES
from moeq.modeling.layerwise import LayerwiseModel
from moeq.modeling.text.files import CALIBRATION_TEXT
from moeq.quantizers.rtn import quantize
from tests.support.models import tiny_model
from tests.support.quantizer_samples import DEVICES

CANDIDATES = [SCHEMES[name] for name in ("mxfp4", "w8a16", "bf16")]
WINDOWS = torch.randint(250, (2048, 1), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    """Of three layers, the experts of the middle one say by far the most."""
    folder = tmp_path_factory.mktemp("lopsided")
    model = tiny_model("qwen3_moe", folder, layers=3, experts=4, tokenizer=True)
    for index in (0, 2):
        model.model.layers[index].mlp.experts.down_proj.data /= 4
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_estimates_equal_the_kl_of_rounding_one_layer_in_transformers(device, tmp_path):
    # The estimate leaves out changed routing and the terms between tokens, so here there are none.
    settings = {"experts": 4, "top_k": 4, "layers": 4, "mlp_only_layers": [2], "dtype": torch.float32}
    model, scheme = tiny_model("qwen3_moe", tmp_path, **settings), SCHEMES["w8a16"]
    estimates = dict(sensitivities(LayerwiseModel(Checkpoint.open(tmp_path), device), WINDOWS, [scheme]))
    assert list(estimates) == [3, 1, 0]
    source = model(WINDOWS).logits.double().log_softmax(2)
    for index, (estimate,) in estimates.items():
        experts = model.model.layers[index].mlp.experts.named_parameters(f"model.layers.{index}.mlp.experts")
        changed = {name: dequantize(quantize(weight, scheme.weights)) for name, weight in experts}
        found = torch.func.functional_call(model, changed, WINDOWS).logits.double().log_softmax(2)
        # The mean of 8,192 heavy-tailed squares has a standard error of about 4%.
        assert estimate == pytest.approx(float((source.exp() * (source - found)).sum(2).mean()), rel=0.15)


@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4_text", "deepseek_v4", "qwen3_next", "longcat_flash"])
def test_gradients_reach_every_layer_of_unusual_families(model_type, tmp_path):
    tiny_model(model_type, tmp_path, experts=4)
    estimates = dict(sensitivities(LayerwiseModel(Checkpoint.open(tmp_path)), WINDOWS[:32].view(2, 16), CANDIDATES[:2]))
    assert len(estimates) == 2
    assert all(0 < 20 * wide < narrow < 1 for narrow, wide in estimates.values())


def test_the_best_choice_that_fits_is_found_at_every_budget():
    sizes = {layer: [4, 8, 16] for layer in range(4)}
    costs = {layer: [cost, cost / 200, 0] for layer, cost in enumerate([3.0, 1.0, 9.0, 2.0])}

    def total(table, choices):
        return sum(table[layer][choice] for layer, choice in enumerate(choices))

    for budget in range(16, 66):
        fitting = [choices for choices in itertools.product(range(3), repeat=4) if total(sizes, choices) <= budget]
        assert tuple(spend(budget, sizes, costs).values()) == min(fitting, key=lambda choices: total(costs, choices))


def test_the_bits_go_to_the_sensitive_layer_and_into_the_recipe(lopsided, tmp_path):
    result = moeq.quantize(lopsided, tmp_path / "out", bits=6, calibration_tokens=256)
    written = [layer.scheme.name for layer in Checkpoint.open(tmp_path / "out").layers]
    assert written == ["mxfp4", "w8a16", "mxfp4"]
    assert 5 < result["bits_per_weight"] <= 6
    assert moeq.inspect(tmp_path / "out")["record"]["recipe"]["layers"] == {"1": "w8a16"}


def test_scales_count_towards_the_bits(lopsided):
    def allocate(bits):
        return allocate_bits(Checkpoint.open(lopsided), CANDIDATES, bits, CALIBRATION_TEXT, 16, "cpu")

    assert set(allocate(4.25).values()) == {SCHEMES["mxfp4"]}
    assert set(allocate(16).values()) == {SCHEMES["bf16"]}
    with pytest.raises(MoeqError, match=r"mxfp4 alone takes 4\.25 bits per weight"):
        allocate(4.2)
