import itertools

import pytest

import moeq
from moeq.calibration import bit_allocation
from moeq.calibration.bit_allocation import allocate_bits, spend
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.formats.schemes import SCHEMES
from moeq.modeling.text.calibration_set import CalibrationSet
from tests.support.models import tiny_model

CANDIDATES = {SCHEMES[name]: SCHEMES[name] for name in ("mxfp4", "w8a16", "bf16")}


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    """Of three layers, the experts of the middle one say by far the most."""
    folder = tmp_path_factory.mktemp("lopsided")
    model = tiny_model("qwen3_moe", folder, layers=3, experts=4, tokenizer=True)
    for index in (0, 2):
        model.model.layers[index].mlp.experts.down_proj.data /= 4
    model.save_pretrained(folder)
    return folder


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


@pytest.mark.parametrize(("method", "widened"), [("nearest", 0), ("gptq", 2)])
def test_gptq_spends_no_bits_on_an_error_in_first_tokens(method, widened, lopsided, monkeypatch):
    def sensitivities(model, windows, schemes, first_tokens):
        return {0: [9.0 if first_tokens else 1.0, 0.0], 1: [2.0, 0.0], 2: [3.0, 0.0]}.items()

    monkeypatch.setattr(bit_allocation, "sensitivities", sensitivities)
    chosen = allocate_bits(Checkpoint.open(lopsided), CANDIDATES, 6, method, CalibrationSet(tokens=16), "cpu")
    assert [index for index, scheme in chosen.items() if scheme.name == "w8a16"] == [widened]


def test_scales_count_towards_the_bits(lopsided):
    def allocate(bits):
        return allocate_bits(Checkpoint.open(lopsided), CANDIDATES, bits, "nearest", CalibrationSet(tokens=16), "cpu")

    assert set(allocate(4.25).values()) == {SCHEMES["mxfp4"]}
    assert set(allocate(16).values()) == {SCHEMES["bf16"]}
    with pytest.raises(MoeqError, match=r"mxfp4 alone takes 4\.25 bits per weight"):
        allocate(4.2)
