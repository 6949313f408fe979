"""Layers with numbers of experts of their own, and layers with two banks of experts."""

import re

import pytest
import torch

import moeq
from moeq.errors import MoeqError
from tests.support.tiny import load_all, save_checkpoint, tiny_tensors

LAST = "model.layers.1.mlp"


def pruned(folder, **keys):
    """The second of two layers keeps two of four experts."""
    tensors, config = tiny_tensors()
    tensors = {name: one for name, one in tensors.items() if not re.match(rf"{LAST}\.experts\.[23]", name)}
    tensors[f"{LAST}.gate.weight"] = tensors[f"{LAST}.gate.weight"][:2].clone()
    return save_checkpoint(folder / "in", tensors, config | keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"num_experts": [4, 2]},
        {"num_experts_per_layer": [4, 2]},
        {"layer_experts": {"0": 4, "1": 2}},
        {"kept_experts": [[0, 1, 2, 3], [1, 3]]},
    ],
)
def test_each_layer_has_the_count_that_any_list_gives_it(tmp_path, keys):
    moeq.quantize(pruned(tmp_path, **keys), tmp_path / "out", scheme="fp8")
    assert [layer["experts"] for layer in moeq.inspect(tmp_path / "out")["layers"]] == [4, 2]
    assert moeq.verify(tmp_path / "out", quick=True)["passed"]


@pytest.mark.parametrize("keys", [{}, {"num_experts_per_tok": [2, 2]}, {"num_experts": 2}])
def test_a_count_that_pruning_left_behind_is_not_blamed_on_the_files(tmp_path, keys):
    with pytest.raises(MoeqError, match=r"and so has its router, as after pruning .* num_experts_per_layer"):
        moeq.inspect(pruned(tmp_path, **keys))


def two_banks(folder, width):
    tensors, config = tiny_tensors(layers=3, experts=2)
    second = {
        k: v for k, v in tiny_tensors(layers=3, intermediate=width, seed=1)[0].items() if re.search(r"ts\.[23]", k)
    }
    del config["num_experts"]
    config |= {"model_type": "newcomer", "moe_num_experts": [2, 2], "moe_intermediate_size": [128, width]}
    return save_checkpoint(folder / "in", tensors | second, config), second


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("options", [{}, {"target": "rocm"}], ids=str)
def test_a_second_bank_is_copied(tmp_path, width, options, caplog):
    source, second = two_banks(tmp_path, width)
    moeq.quantize(source, tmp_path / "out", scheme="fp8", **options)
    assert [layer["experts"] for layer in moeq.inspect(tmp_path / "out")["layers"]] == [2, 2, 2]
    out = load_all(tmp_path / "out")
    assert all(torch.equal(out[name], one) for name, one in second.items())
    assert "Copied, though they lie among the routed experts: model.layers.0.mlp.experts.2" in caplog.text
    assert moeq.verify(tmp_path / "out", quick=True)["problems"] == []


@pytest.mark.parametrize("format", ["fp8", "modelopt", "quark"])
def test_a_format_that_cannot_single_out_a_second_bank_is_refused(tmp_path, format):
    with pytest.raises(MoeqError, match=r"experts\.2\.down_proj stays unquantized .* --format compressed-tensors"):
        moeq.quantize(two_banks(tmp_path, 64)[0], tmp_path / "out", scheme="fp8-block", format=format)
