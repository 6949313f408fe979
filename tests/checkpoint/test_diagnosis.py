"""A folder that is no MoE model in transformers' format is refused for what it is."""

import pytest
import torch

import moeq
from moeq.errors import MoeqError
from tests.support.tiny import save_checkpoint, tiny_checkpoint, tiny_tensors


@pytest.mark.parametrize(
    ("file", "cause"),
    [("params.json", "Mistral's .* conversion script"), ("adapter_config.json", "PEFT adapter .* merge_and_unload")],
)
def test_another_kind_of_config(tmp_path, file, cause):
    folder = tiny_checkpoint(tmp_path / "in", layers=1)
    (folder / file).write_text("{}")
    assert moeq.inspect(folder)["moe_layers"] == 1
    (folder / "config.json").unlink()
    with pytest.raises(MoeqError, match=cause):
        moeq.inspect(folder)


@pytest.mark.parametrize("prefix", ["base_model.model.", ""])
@pytest.mark.parametrize("wrapped", ["q_proj", "up_proj"])
def test_an_adapter_that_was_not_merged(tmp_path, prefix, wrapped):
    tensors, config = tiny_tensors(layers=1)
    tensors = {prefix + name.replace(wrapped, f"{wrapped}.base_layer"): one for name, one in tensors.items()}
    with pytest.raises(MoeqError, match=rf"not merged, as .*{wrapped}\.base_layer.* merge_and_unload"):
        moeq.inspect(save_checkpoint(tmp_path / "in", tensors, config))


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("mlp.w_in", {"num_local_experts": 4}, "though config.json has num_local_experts = 4"),
        ("mlp.w_in", {"text_config": {"n_experts": 4}}, "though config.json has n_experts = 4"),
        ("mlp.w_in", {"moe_config": {"num_experts": 4}}, "though config.json has num_experts = 4"),
        ("moe.w_in", {}, r"though it has model\.layers\.0\.moe\.w_in \(F32 \[4, 8, 8\]\)"),
        ("mlp.w_in", {"num_experts": 0, "num_experts_per_tok": 2}, "It looks like a dense model"),
    ],
)
def test_only_a_model_with_no_sign_of_experts_is_called_dense(tmp_path, name, keys, cause):
    tensors = {f"model.layers.0.{name}": torch.ones(4, 8, 8)}
    with pytest.raises(MoeqError, match=cause):
        moeq.inspect(save_checkpoint(tmp_path / "in", tensors, {"model_type": "newcomer"} | keys))
