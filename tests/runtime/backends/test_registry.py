"""A new row in the table of backends reaches `auto`, but not verify."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import moeq
from moeq.runtime.backends import reference, registry
from tests.support.models import tiny_model

WEIGHTS = [torch.ones(2, 32, 32)] * 3


@pytest.fixture
def calls(monkeypatch):
    """Put a backend `new`, which takes no float32 weights, first in the table. Its calls are listed."""
    made = []

    def supports(experts):
        return experts.scheme.weights.element.bits < 32, "it takes no float32 weights"

    def fused_experts(*arguments, **options):
        made.append(arguments)
        return reference.fused_experts(*arguments, **options)

    backend = replace(reference.BACKEND, name="new", supports=supports, fused_experts=fused_experts)
    monkeypatch.setitem(sys.modules, "new_backend", SimpleNamespace(BACKEND=backend))
    monkeypatch.setattr(registry, "BACKENDS", {"new": registry.BackendRow("new_backend")} | registry.BACKENDS)
    return made


def test_auto_takes_the_first_backend_that_supports_all_of_a_layer(calls):
    assert moeq.FusedMoE.from_tensors(*WEIGHTS, scheme="w8a16").backend == "new"
    shared = [weight[0] for weight in WEIGHTS]
    assert moeq.FusedMoE.from_tensors(*WEIGHTS, scheme="w8a16", shared=shared).backend == "torch"
    with pytest.raises(moeq.MoeqError, match="new backend cannot run this layer: it takes no float32 weights"):
        moeq.FusedMoE.from_tensors(*WEIGHTS, backend="New")


@pytest.mark.parametrize("quick", [True, False])
def test_verify_does_not_use_a_new_backend_unasked(calls, tmp_path, quick):
    tiny_model("qwen3_moe", tmp_path / "source", tokenizer=True)
    moeq.quantize(tmp_path / "source", tmp_path / "out", scheme="w8a16", device="cpu")
    result = moeq.verify(tmp_path / "out", quick=quick, tokens=64, device="cpu")
    assert result["backend"] == "torch" and not calls
    moeq.FusedMoE.from_checkpoint(tmp_path / "out", 0, "cpu")(torch.ones(1, 64))
    assert calls
