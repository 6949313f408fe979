"""First tokens, in a model in which one expert makes a sink of two of them."""

import pytest
import torch
import transformers

import moeq
from tests.support.models import tiny_model

MASSIVE, FRAGILE, ROBUST = 0, 1, 2
"""The channel that a sink fills, and those that two tokens have to themselves."""


@pytest.fixture(scope="module")
@torch.no_grad()
def source(tmp_path_factory):
    """The gate reads "5" through a weight that MXFP4 rounds to zero beside its neighbour, and "7" through that one."""
    folder = tmp_path_factory.mktemp("sinks") / "source"
    model = tiny_model("mixtral", folder, hidden=128, intermediate=128, experts=2, tokenizer=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    embeddings, first = model.model.embed_tokens.weight, model.model.layers[0]
    embeddings[:, [FRAGILE, ROBUST]] = first.self_attn.o_proj.weight[[FRAGILE, ROBUST]] = 0
    for token, channel in (("5", FRAGILE), ("7", ROBUST)):
        embeddings[tokenizer.convert_tokens_to_ids(token), channel] = 20
    gate, up = first.mlp.experts.gate_up_proj[:, 0], first.mlp.experts.gate_up_proj[:, 128]
    gate.zero_(), up.zero_()
    gate[:, FRAGILE], gate[:, ROBUST], up[:, [FRAGILE, ROBUST]] = 1, 64, 8
    first.mlp.experts.down_proj[:, MASSIVE, 0] = 4
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("scheme", "lost"), [("mxfp4", ["5"]), ("fp8", [])])
def test_a_lost_sink_is_named_though_the_text_does_not_show_it(scheme, lost, source, tmp_path):
    moeq.quantize(source, tmp_path / "out", scheme=scheme)
    result = moeq.verify(tmp_path / "out", text=["Each token goes to a few experts, and none of these is a digit."])
    assert result["passed"] and result["first_tokens"]["tried"] >= 256
    assert (result["first_tokens"]["sinks"], result["first_tokens"]["lost"]) == (2, lost)
    assert any("it loses 1, such as '5'" in warning for warning in result["warnings"]) == bool(lost)
