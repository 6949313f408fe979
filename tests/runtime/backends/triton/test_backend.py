"""What the Triton backend says that it supports."""

from dataclasses import replace

import pytest

from moeq.formats.elements import E2M1, E4M3, INT4
from moeq.runtime.backends.triton.backend import supports
from tests.support.kernel_cases import RAGGED, experts_of


def with_weight_element(experts, element):
    matrices = experts.weights.projections
    changed = {name: replace(matrix, spec=replace(matrix.spec, element=element)) for name, matrix in matrices.items()}
    return replace(experts, weights=replace(experts.weights, **changed))


def with_activation_element(experts, element):
    activations = replace(experts.scheme.activations, element=element)
    return replace(experts, scheme=replace(experts.scheme, activations=activations))


@pytest.mark.parametrize(("scheme", "like"), [("mxfp4", E2M1), ("mxfp8", E4M3), ("w4a16", INT4)])
def test_an_unknown_type_of_weights_is_refused_even_at_a_known_width(scheme, like):
    experts = experts_of(RAGGED, scheme)
    assert supports(experts) == (True, "")
    unknown = with_weight_element(experts, replace(like, name="novel"))
    assert supports(unknown) == (False, "it has no kernel for novel weights")


def test_an_unknown_type_of_activations_is_refused():
    experts = with_activation_element(experts_of(RAGGED, "mxfp8"), replace(E4M3, name="novel"))
    assert supports(experts) == (False, "it has no kernel for novel activations")


def test_known_types_that_the_tensor_cores_cannot_pair_are_refused():
    supported, reason = supports(with_weight_element(experts_of(RAGGED, "w4a8"), E2M1))
    assert not supported
    assert "no arithmetic" in reason
