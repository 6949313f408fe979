import pytest
import torch

from moeq.calibration.sinks import LOST_SINK_KL, WEAK_TOKENS, sink_costs
from moeq.checkpoint.reader import Checkpoint
from moeq.formats.casts import dequantize
from moeq.formats.schemes import SCHEMES
from moeq.modeling.layerwise import LayerwiseModel
from moeq.quantizers.rtn import quantize
from tests.support.models import tiny_model

TOKENS = torch.arange(WEAK_TOKENS)[:, None]
NARROW_AND_WIDE = [SCHEMES["mxfp4"], SCHEMES["w8a16"]]


@torch.no_grad()
def test_a_layers_cost_is_from_the_sink_that_transformers_loses_when_it_alone_is_rounded(tmp_path):
    model = tiny_model("qwen3_moe", tmp_path, experts=4, layers=6, dtype=torch.float32)
    model.model.layers[2].mlp.experts.down_proj *= 1000
    model.save_pretrained(tmp_path)
    costs = sink_costs(LayerwiseModel(Checkpoint.open(tmp_path)), TOKENS, NARROW_AND_WIDE)
    assert list(costs) == [0, 1, 2]

    def sinks(changed):
        outputs = torch.func.functional_call(model, changed, TOKENS, {"output_hidden_states": True})
        return outputs.hidden_states[3].norm(dim=2)

    for index, (narrow, wide) in costs.items():
        experts = model.model.layers[index].mlp.experts.named_parameters(f"model.layers.{index}.mlp.experts")
        rounded = {name: dequantize(quantize(weight, SCHEMES["mxfp4"].weights)) for name, weight in experts}
        lost = (1 - sinks(rounded) / sinks({})).clamp(min=0)
        assert narrow == pytest.approx(LOST_SINK_KL * float(lost.square().mean()), rel=1e-3)
        assert wide < narrow


def test_a_model_without_sinks_has_no_such_costs(tmp_path):
    tiny_model("qwen3_moe", tmp_path, experts=4, layers=4)
    assert sink_costs(LayerwiseModel(Checkpoint.open(tmp_path)), TOKENS, NARROW_AND_WIDE) == {}
