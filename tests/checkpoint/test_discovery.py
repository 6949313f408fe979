"""Finding experts from headers, in checkpoints that are written here by hand from each form's description."""

import pytest
import torch

from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_experts
from moeq.errors import MoeqError
from moeq.families import FAMILIES
from moeq.formats.casts import dequantize
from moeq.formats.naming import NAMINGS
from tests.support.tiny import save_checkpoint

EXPERTS = 3


def per_expert(**stacks):
    return {f"experts.{e}.{name}.weight": stack[e] for name, stack in stacks.items() for e in range(len(stack))}


def joined(gate, up):
    return torch.cat([gate, up], 1)


def interleaved(gate, up):
    return torch.stack([gate, up], 2).flatten(1, 2)


FORMS = {
    "per-expert": lambda g, u, d: per_expert(gate_proj=g, up_proj=u, down_proj=d),
    "per-expert-w123": lambda g, u, d: per_expert(w1=g, w3=u, w2=d),
    "per-expert-gateless": lambda g, u, d: per_expert(up_proj=u, down_proj=d),
    "fused": lambda g, u, d: {"experts.gate_up_proj": joined(g, u), "experts.down_proj": d},
    "fused-transposed": lambda g, u, d: {"experts.gate_up_proj": joined(g, u).mT, "experts.down_proj": d.mT},
    "gpt-oss": lambda g, u, d: {
        "experts.gate_up_proj": interleaved(g, u).mT,
        "experts.gate_up_proj_bias": interleaved(g, u)[..., 0],
        "experts.down_proj": d.mT,
        "experts.down_proj_bias": d[..., 0],
    },
    "granite": lambda g, u, d: {"input_linear.weight": joined(g, u), "output_linear.weight": d},
    "dbrx": lambda g, u, d: {f"experts.mlp.{k}": v.flatten(0, 1) for k, v in {"w1": g, "v1": u, "w2": d.mT}.items()},
    "stacked": lambda g, u, d: {"gate_proj.weight": g, "up_proj.weight": u, "down_proj.weight": d},
    "fused-interleaved": lambda g, u, d: {"experts.w13_weight": interleaved(g, u), "experts.w2_weight": d},
    "mlx": lambda g, u, d: {f"switch_mlp.{k}_proj.weight": v for k, v in {"gate": g, "up": u, "down": d}.items()},
    "aria": lambda g, u, d: {"experts.fc1.weight": joined(g, u).mT, "experts.fc2.weight": d.mT},
    "fused-gateless": lambda g, u, d: {"experts.up_proj": u, "experts.down_proj": d},
    "stacked-gateless-transposed": lambda g, u, d: {"up_proj": u.mT, "down_proj": d.mT},
}


def weights(hidden=16, inner=24):
    generator = torch.Generator().manual_seed(0)
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    return {name: torch.randn(EXPERTS, *shape, generator=generator).bfloat16() for name, shape in shapes.items()}


def block(name, form, **sizes):
    tensors = FORMS[form](*weights(**sizes).values())
    return {f"{name}.{key}": tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}


def opened(folder, tensors, model_type="newcomer", **keys):
    config = {"model_type": model_type, "num_hidden_layers": 2, "num_experts": EXPERTS} | keys
    return Checkpoint.open(save_checkpoint(folder / "model", tensors, config))


def assert_reads_back(checkpoint, form, **sizes):
    (layer,) = checkpoint.layers
    assert layer.codec.naming.name == form
    for name, matrix in load_experts(checkpoint, layer).projections.items():
        assert torch.equal(dequantize(matrix), weights(**sizes)[name].float())
        assert matrix.bias is None or torch.equal(matrix.bias, weights(**sizes)[name][..., :1].float())


def test_every_naming_is_written_by_hand_here():
    assert {name for family in FAMILIES for name in family.namings} <= set(FORMS) == set(NAMINGS)


@pytest.mark.parametrize("form", FORMS)
def test_an_unlisted_model_in_each_form(tmp_path, form):
    checkpoint = opened(tmp_path, block("model.layers.1.moe", form))
    assert checkpoint.family is None and checkpoint.layers[0].index == 1 and not checkpoint.others
    assert_reads_back(checkpoint, form)


@pytest.mark.parametrize("model_type", ["newcomer", "qwen3_vl_moe"])
@pytest.mark.parametrize("form", ["fused", "fused-transposed"])
@pytest.mark.parametrize("sizes", [{"hidden": 16, "inner": 16}, {"hidden": 16, "inner": 8}], ids=["down", "gate_up"])
def test_a_square_tensor_is_told_by_its_partner(tmp_path, model_type, form, sizes):
    assert_reads_back(opened(tmp_path, block("model.layers.0.mlp", form, **sizes), model_type), form, **sizes)


def test_each_layer_has_a_form_of_its_own(tmp_path):
    tensors = block("model.layers.0.mlp", "fused") | block("model.layers.1.mlp", "per-expert")
    layers = opened(tmp_path, tensors, "qwen3_5_moe").layers
    assert [layer.codec.naming.name for layer in layers] == ["fused", "per-expert"]


@pytest.mark.parametrize(
    "extra",
    [
        "model.layers.2.mlp",
        "mtp.layers.0.mlp",
        "model.mtp_block.0.mlp",
        "model.visual.blocks.0.mlp",
        "vision_tower.layers.1.mlp",
        "talker.model.layers.0.mlp",
    ],
)
@pytest.mark.parametrize("form", ["per-expert", "fused"])
def test_prediction_layers_and_towers_are_kept_as_they_are(tmp_path, extra, form):
    kept = block(extra, form) | {f"{extra}.gate.weight": torch.zeros(EXPERTS, 16)}
    checkpoint = opened(tmp_path, block("model.layers.0.mlp", "per-expert") | kept, "deepseek_v3")
    assert [layer.name for layer in checkpoint.layers] == ["model.layers.0.mlp"]
    assert set(checkpoint.others) == set(kept)


@pytest.mark.parametrize("model_type", ["newcomer", "qwen3_moe"])
@pytest.mark.parametrize("lost", ["experts.0.", "experts.1.", "experts.2.", "experts.1.gate_proj", "gate_proj"])
def test_a_missing_expert_is_named(tmp_path, model_type, lost):
    tensors = {name: one for name, one in block("model.layers.0.mlp", "per-expert").items() if lost not in name}
    tensors |= block("model.layers.1.mlp", "per-expert")
    with pytest.raises(MoeqError, match=rf"model.layers.0.mlp.*{lost}.* missing"):
        opened(tmp_path, tensors, model_type)


@pytest.mark.parametrize("form", ["fused", "granite", "dbrx", "stacked", "fused-interleaved"])
@pytest.mark.parametrize("lost", [0, -1])
def test_half_a_stacked_layer_is_refused(tmp_path, form, lost):
    tensors = block("model.layers.0.moe", form)
    del tensors[list(tensors)[lost]]
    with pytest.raises(MoeqError, match=r"model\.layers\.0\.moe"):
        opened(tmp_path, tensors | block("model.layers.1.moe", form))


@pytest.mark.parametrize(("model_type", "name"), [("mixtral", "model.layers.{}.moe"), ("mistral_large4", "layers.{}")])
def test_a_router_without_experts_is_refused(tmp_path, model_type, name):
    tensors = block(name.format(0), "per-expert-w123") | {f"{name.format(1)}.attention.gate.weight": torch.zeros(4, 16)}
    assert len(opened(tmp_path / "sound", tensors, model_type).layers) == 1
    with pytest.raises(MoeqError, match=f"{name.format(1)} has a router and no experts"):
        opened(tmp_path, tensors | {f"{name.format(1)}.gate.weight": torch.zeros(EXPERTS, 16)}, model_type)


@pytest.mark.parametrize(
    ("form", "stray"),
    [
        ("fused", "experts.down_proj_zero_point"),
        ("per-expert", "experts.1.up_proj.pre_quant_scale"),
        ("per-expert", "experts.2.w3.weight"),
        ("granite", "input_linear.weight_g_idx"),
    ],
)
def test_an_unknown_tensor_of_an_experts_matrix_is_refused(tmp_path, form, stray):
    tensors = block("model.layers.0.mlp", form) | {f"model.layers.0.mlp.{stray}": torch.ones(16)}
    with pytest.raises(MoeqError, match=f"{stray} lies among the experts"):
        opened(tmp_path, tensors)


@pytest.mark.parametrize("form", ["fused", "per-expert"])
@pytest.mark.parametrize("other", ["e_score_correction_bias", "norm.weight", "1.act_fn.alpha"])
def test_any_other_tensor_among_the_experts_is_kept(tmp_path, form, other):
    name = f"model.layers.0.mlp.experts.{other}"
    checkpoint = opened(tmp_path, block("model.layers.0.mlp", form) | {name: torch.ones(16)})
    assert checkpoint.others == [name]
    assert_reads_back(checkpoint, form)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_mlx_s_stacks_in_a_listed_family(tmp_path, model_type):
    assert_reads_back(opened(tmp_path, block("model.layers.0.mlp", "mlx"), model_type), "mlx")


def test_gpt_oss_without_its_biases_is_not_taken_for_another_form(tmp_path):
    with pytest.raises(MoeqError, match="match no form"):
        opened(tmp_path, block("model.layers.0.mlp", "fused-transposed"), "gpt_oss")


def test_a_stack_with_its_axes_the_other_way_round_is_not_misread(tmp_path):
    tensors = {name: one.mT.contiguous() for name, one in block("model.layers.0.mlp", "fused-gateless").items()}
    with pytest.raises(MoeqError, match="match no form"):
        opened(tmp_path, tensors, hidden_size=16)


def test_the_expert_count_is_read_for_each_layer(tmp_path):
    tensors = block("model.layers.0.mlp", "fused") | block("model.layers.1.mlp", "fused")
    with pytest.raises(MoeqError, match=r"says 4 experts, but model\.layers\.1\.mlp has 3"):
        opened(tmp_path, tensors, num_experts=[3, 4])
