import pytest
import torch

from moeq.calibration.sensitivity import sensitivities
from moeq.checkpoint.reader import Checkpoint
from moeq.formats.casts import dequantize
from moeq.formats.schemes import SCHEMES
from moeq.modeling.layerwise import LayerwiseModel
from moeq.quantizers.rtn import quantize
from tests.support.models import tiny_model
from tests.support.quantizer_samples import DEVICES

NARROW_AND_WIDE = [SCHEMES["mxfp4"], SCHEMES["w8a16"]]
WINDOWS = torch.randint(250, (2048, 1), generator=torch.Generator().manual_seed(0))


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


@torch.no_grad()
def test_first_tokens_can_be_left_out(tmp_path):
    # An error in the last layer reaches only its own token's logits.
    model = tiny_model("qwen3_moe", tmp_path, experts=4, top_k=4, layers=1, dtype=torch.float32)
    windows, scheme = WINDOWS.view(-1, 4), SCHEMES["w8a16"]
    experts = model.model.layers[0].mlp.experts.named_parameters("model.layers.0.mlp.experts")
    changed = {name: dequantize(quantize(weight, scheme.weights)) for name, weight in experts}
    source = model(windows).logits.double().log_softmax(2)
    found = torch.func.functional_call(model, changed, windows).logits.double().log_softmax(2)
    by_position = ((source.exp() * (source - found)).sum((0, 2)) / windows.numel()).tolist()
    for first_tokens, expected in {True: sum(by_position), False: sum(by_position[1:])}.items():
        ((_, (estimate,)),) = sensitivities(LayerwiseModel(Checkpoint.open(tmp_path)), windows, [scheme], first_tokens)
        assert estimate == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4_text", "deepseek_v4", "qwen3_next", "longcat_flash"])
def test_gradients_reach_every_layer_of_unusual_families(model_type, tmp_path):
    tiny_model(model_type, tmp_path, experts=4)
    model = LayerwiseModel(Checkpoint.open(tmp_path))
    estimates = dict(sensitivities(model, WINDOWS[:32].view(2, 16), NARROW_AND_WIDE))
    assert len(estimates) == 2
    assert all(0 < 20 * wide < narrow < 1 for narrow, wide in estimates.values())
