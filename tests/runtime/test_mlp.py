"""The reference MLP of one expert, against its formula in float64 and against the whole layer."""

from operator import itemgetter

import pytest
import torch

from moeq.formats.moe import Activation
from moeq.formats.schemes import SCHEMES
from moeq.loading.from_floats import build_experts
from moeq.runtime.layer import MoELayer
from moeq.runtime.mlp import ExpertMLP

H, INTERMEDIATE, T = 128, 256, 5
generator = torch.Generator().manual_seed(0)
SHAPES = (INTERMEDIATE, H), (INTERMEDIATE, H), (H, INTERMEDIATE)
WEIGHTS = [torch.randn(1, *shape, generator=generator) * shape[1] ** -0.5 for shape in SHAPES]
BIASES = [torch.randn(1, shape[0], generator=generator) for shape in SHAPES]
X = torch.randn(T, H, generator=generator)


def first_of(experts):
    return ExpertMLP.from_quantized(experts.weights.map(itemgetter(0)).projections, experts.activation)


def test_it_is_swiglu_with_biases():
    def project(index, x):
        return x @ WEIGHTS[index][0].double().T + BIASES[index][0]

    gate, up = project(0, X.double()), project(1, X.double())
    mlp = first_of(build_experts(WEIGHTS, BIASES, None, Activation()))
    torch.testing.assert_close(mlp(X), project(2, gate * gate.sigmoid() * up).float())


@pytest.mark.parametrize("name", [name for name, scheme in SCHEMES.items() if not scheme.static])
def test_it_rounds_and_rotates_as_a_layer_of_one_expert_does(name):
    scheme = SCHEMES[name]
    experts = build_experts(WEIGHTS, BIASES, scheme, Activation())
    expected = MoELayer(experts, backend="torch").run_experts(X, torch.zeros(T, 1, dtype=torch.int32), torch.ones(T, 1))
    assert torch.equal(first_of(experts)(X, scheme.activations, scheme.down_rotation), expected)
