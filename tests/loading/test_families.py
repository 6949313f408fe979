"""FusedMoE against transformers' own MoE block, for every family that transformers can build."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from moeq import FusedMoE
from moeq.checkpoint.layers import BESIDE_THE_MODEL
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.families import FAMILIES, LayerConfig, family_of, layer_config
from moeq.families.config import NESTED_CONFIGS, SPELLINGS
from moeq.families.defaults import DEFAULTS
from moeq.formats.tensor import Expert
from moeq.loading import block
from tests.support.architectures import LANGUAGE_MODELS
from tests.support.models import MODEL_TYPES, VOCABULARY, tiny_model
from tests.support.tiny import load_all, save_checkpoint

HIDDEN, TOKENS = 64, 48
# Both sides sum some hundreds of float32 products (2^-24 each), and LFM2 adds 1e-6 to its weights' sum.
TOLERANCE = 1e-5
DBRX = {"ffn_hidden_size": 96, "moe_num_experts": 8, "moe_top_k": 2}
ROUTED = [name for family in FAMILIES if family.routing for name in family.model_types]
BUILT = list(dict.fromkeys([*MODEL_TYPES, *(name for name in ROUTED if name in LANGUAGE_MODELS)]))
VARIANTS = {name: (name, {}) for name in BUILT} | {
    "latent nemotron_h": ("nemotron_h", {"moe_latent_size": 32, "mlp_bias": True}),
    "greedy deepseek_v2": ("deepseek_v2", {"topk_method": "greedy"}),
    "dbrx with a 2-norm": ("dbrx", {"ffn_config": DBRX | {"moe_normalize_expert_weights": 2.0}}),
    "dbrx with no norm": ("dbrx", {"ffn_config": DBRX | {"moe_normalize_expert_weights": None}}),
    "ernie4_5_moe with no shared expert": ("ernie4_5_moe", {"moe_num_shared_experts": 0}),
    "lfm2_moe with no bias": ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
    "summing cohere2_moe": ("cohere2_moe", {"shared_expert_combination_strategy": "sum"}),
}

generator = torch.Generator().manual_seed(0)
X = 2 * torch.randn(1, TOKENS, HIDDEN, generator=generator)  # gate and up then have a deviation of 2, past the clamps
TOKEN_IDS = torch.randint(VOCABULARY, (1, TOKENS), generator=generator)


@torch.no_grad()
def block_output(model, index):
    blocks = [(name, module) for name, module in model.named_modules() if hasattr(module, "experts")]
    name, block = [(name, module) for name, module in blocks if not BESIDE_THE_MODEL.search(name)][index]
    layer = block if name[-1].isdigit() else model.get_submodule(name.rpartition(".")[0])
    if block is layer:  # Gemma-4 has no block, only this branch of the layer
        _, weights, ids = layer.router(X[0])
        return layer.post_feedforward_layernorm_2(layer.experts(layer.pre_feedforward_layernorm_2(X[0]), ids, weights))
    out = block(X, TOKEN_IDS) if hasattr(block, "is_hash") else block(X)
    out = out[0] if isinstance(out, tuple) else out
    return out + layer.shared_mlp(X) if hasattr(layer, "shared_mlp") else out


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    cache = {}

    def build(variant):
        model_type, overrides = VARIANTS[variant]
        if variant not in cache:
            folder = tmp_path_factory.mktemp("model")
            model = tiny_model(model_type, folder, **overrides).float()
            cache[variant] = folder, [block_output(model, index).view(TOKENS, HIDDEN) for index in range(2)]
        return cache[variant]

    return build


def worst_error(folder, index, expected):
    moe = FusedMoE.from_checkpoint(folder, index, "cpu", "torch")
    out = moe(X, token_ids=TOKEN_IDS) if Checkpoint.open(folder).family.name == "DeepSeek-V4" else moe(X)
    return ((out[0] - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


def edited(folder, to, tensors=lambda tensors: tensors, **keys):
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(keys)
    return save_checkpoint(to / "edited", tensors(load_all(folder)), config)


def without(ending):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if ending not in name}


def test_every_model_type_has_its_defaults():
    assert DEFAULTS.keys() == {name for family in FAMILIES for name in family.model_types}


def rules_of(config):
    """All that the family reads from a config for its first two layers, or None if it refuses the config."""
    family = family_of(config)
    readers = [family.routing, family.activation]
    if family.shared:
        readers += [family.shared.weight, family.shared.activation or family.activation]
    try:
        return [read(layer_config(config, layer)) for read in readers for layer in range(2)]
    except MoeqError:
        return None


def left_out(config, keys):
    names = {name for key in keys for name in (key, *SPELLINGS.get(key, ()))}
    kept = {name: value for name, value in config.items() if name not in names}
    return {name: left_out(value, keys) if name in NESTED_CONFIGS else value for name, value in kept.items()}


@pytest.mark.parametrize("model_type", BUILT)
def test_a_key_left_out_takes_the_default_of_transformers_config_class(built, model_type, tmp_path, monkeypatch):
    config = json.loads((built(model_type)[0] / "config.json").read_text())
    if "num_experts" in (text := config.get("text_config", config)):
        text["num_experts"] = 512  # some classes check their default top-k against it
    keys, get = set(), LayerConfig.get
    monkeypatch.setattr(LayerConfig, "get", lambda settings, key: keys.add(key) or get(settings, key))
    assert rules_of(config)
    monkeypatch.undo()
    for dropped in [keys, *([key] for key in keys)]:
        sparse = left_out(config, dropped)
        (tmp_path / "config.json").write_text(json.dumps(sparse))
        filled = transformers.AutoConfig.from_pretrained(tmp_path).to_dict()
        assert rules_of(sparse) == rules_of(filled), dropped


@pytest.mark.parametrize(
    ("model_type", "sizes", "keys"),
    [
        ("deepseek_v3", {"experts": 16}, ["routed_scaling_factor", "n_group", "topk_group"]),
        ("inkling_mm_model", {}, ["n_shared_experts", "routed_scaling_factor"]),
        ("longcat_flash", {"zero_expert_num": 256}, ["zero_expert_num", "routed_scaling_factor"]),
    ],
)
def test_a_config_that_leaves_keys_out_gives_the_block_that_transformers_loads(tmp_path, model_type, sizes, keys):
    kind = type(tiny_model(model_type, tmp_path, **sizes))
    path = tmp_path / "config.json"
    path.write_text(json.dumps(left_out(json.loads(path.read_text()), keys)))
    model = kind.from_pretrained(tmp_path, dtype=torch.float32, experts_implementation="eager")
    assert worst_error(tmp_path, 1, block_output(model, 1).view(TOKENS, HIDDEN)) < TOLERANCE


def test_a_null_switch_is_off(tmp_path):
    model = tiny_model("deepseek_v3", tmp_path, norm_topk_prob=None).float()
    assert worst_error(tmp_path, 1, block_output(model, 1).view(TOKENS, HIDDEN)) < TOLERANCE


def test_a_router_that_holds_nan_is_named(built, tmp_path):
    name = "model.layers.0.mlp.gate.e_score_correction_bias"
    folder = edited(built("deepseek_v3")[0], tmp_path, lambda tensors: tensors | {name: tensors[name] * torch.nan})
    with pytest.raises(MoeqError, match=f"{name} holds NaN"):
        FusedMoE.from_checkpoint(folder, 0)


def test_the_docs_list_every_model_type_and_mark_those_that_are_not_compared():
    page = (Path(__file__).parents[2] / "docs/families.md").read_text("utf-8")
    for name in (name for family in FAMILIES for name in family.model_types):
        assert f"`{name}`" in page and (f"`{name}`†" in page) == (name not in LANGUAGE_MODELS), name


@pytest.mark.parametrize("variant", VARIANTS)
def test_equals_transformers_and_not_with_gate_and_up_swapped(built, variant, monkeypatch):
    folder, expected = built(variant)
    checkpoint = Checkpoint.open(folder)
    assert [layer.index for layer in checkpoint.layers] == [0, 1]
    assert checkpoint.layers[0].codec.naming.name in checkpoint.family.namings
    for index in range(2):
        assert worst_error(folder, index, expected[index]) < TOLERANCE

    def swapped(checkpoint, layer, index, real=Checkpoint.read_expert):
        expert = real(checkpoint, layer, index)
        if expert.gate is None:
            return replace(expert, up=real(checkpoint, layer, layer.shape.count - 1 - index).up)
        return Expert(expert.up, expert.gate, expert.down)

    monkeypatch.setattr(Checkpoint, "read_expert", swapped)
    assert worst_error(folder, 1, expected[1]) > 0.1


@pytest.mark.parametrize(
    ("variant", "key", "value"),
    [
        *((name, "swiglu_limit", 100.0) for name in ("gpt_oss", "deepseek_v4", "minimax_m3_vl", "glm5_next", "hy_v4")),
        ("step3p7", "swiglu_limits", [1.5, 0]),
        ("step3p7", "swiglu_limits_shared", [0, 1.0]),
        ("deepseek_v3", "topk_group", 2),
        ("deepseek_v2", "topk_method", "noaux_tc"),
        ("phimoe", "router_jitter_noise", 0.01),
        ("hunyuan_v1_moe", "moe_topk", [2, 2]),
    ],
)
def test_the_inputs_reach_each_rule(built, tmp_path, variant, key, value):
    folder, expected = built(variant)
    assert worst_error(edited(folder, tmp_path, **{key: value}), 1, expected[1]) > 0.01


@pytest.mark.parametrize(
    ("variant", "lost"),
    [
        ("deepseek_v3", "gate.e_score_correction_bias"),
        ("deepseek_v3", "shared_experts"),
        ("qwen2_moe", "shared_expert_gate"),
        ("granitemoeshared", "shared_mlp"),
        ("gpt_oss", "router.bias"),
        ("latent nemotron_h", "fc2_latent_proj"),
    ],
)
def test_a_lost_part_is_named(built, tmp_path, variant, lost):
    with pytest.raises(MoeqError, match=f"{lost}.* is missing"):
        FusedMoE.from_checkpoint(edited(built(variant)[0], tmp_path, without(lost)), 1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_experts_per_tok": None}, "no value for num_experts_per_tok"),
        ({"num_experts_per_tok": "2"}, "'2' for num_experts_per_tok"),
        ({"num_experts_per_tok": 9}, "top_k is 9"),
        ({"n_group": 3}, "3 equal groups"),
        ({"scoring_func": "tanh"}, "Unknown scoring"),
        ({"hidden_act": "xielu"}, "activation 'xielu'"),
    ],
)
def test_a_bad_config_is_refused(built, tmp_path, keys, message):
    with pytest.raises(MoeqError, match=message):
        FusedMoE.from_checkpoint(edited(built("deepseek_v3")[0], tmp_path, **keys), 0)


def test_a_router_for_other_experts_is_refused(built, tmp_path):
    name = "model.layers.0.mlp.gate.weight"
    folder = edited(built("qwen3_moe")[0], tmp_path, lambda tensors: tensors | {name: torch.zeros(9, HIDDEN)})
    with pytest.raises(MoeqError, match=rf"{name} has shape \[9, 64\]"):
        FusedMoE.from_checkpoint(folder, 0)


def test_a_hash_layer_asks_for_token_ids(built):
    folder, _ = built("deepseek_v4")
    with pytest.raises(MoeqError, match="token_ids=ids"):
        FusedMoE.from_checkpoint(folder, 0, "cpu")(X)
    with pytest.raises(MoeqError, match="token_ids has shape"):
        FusedMoE.from_checkpoint(folder, 0, "cpu")(X, token_ids=TOKEN_IDS[:, 1:])


@pytest.mark.parametrize("variant", ["gemma4", "longcat_flash", "inkling_mm_model", "latent nemotron_h", "phimoe"])
def test_rare_blocks_take_logits_16_bit_floats_and_no_tokens(built, variant):
    moe = FusedMoE.from_checkpoint(built(variant)[0], 0, "cpu")
    assert torch.equal(moe(X, moe.router.logits(X[0])), moe(X))
    assert moe(X.bfloat16()).dtype == torch.bfloat16
    assert moe(X[:, :0]).shape == (1, 0, HIDDEN)


@pytest.mark.parametrize("variant", ["gemma4", "inkling_mm_model", "latent nemotron_h", "cohere2_moe"])
def test_a_state_holds_all_of_a_rare_block(built, variant):
    first, second = (FusedMoE.from_checkpoint(built(variant)[0], index, "cpu") for index in range(2))
    assert not torch.equal(first(X), second(X))
    first.load_state_dict(second.state_dict())
    assert torch.equal(first(X), second(X))


def test_an_unlisted_model_runs_its_experts_without_a_router(built, tmp_path):
    folder, _ = built("glm5_next")
    config = json.loads((folder / "config.json").read_text())["text_config"] | {"model_type": "newcomer"}
    unlisted = FusedMoE.from_checkpoint(save_checkpoint(tmp_path / "new", load_all(folder), config), 1, "cpu")
    listed = FusedMoE.from_checkpoint(folder, 1, "cpu")
    choice = listed.router.select_experts(listed.router.logits(X[0]))
    assert torch.equal(unlisted.run_experts(X[0], *choice), listed.run_experts(X[0], *choice))
    with pytest.raises(MoeqError, match="no known router"):
        unlisted(X)


def test_kimi_k3_against_its_equations(built, tmp_path):
    """transformers has no K3. It is Kimi-Linear with another activation, and experts in a normed latent space."""
    prefix, generator = "model.layers.1.block_sparse_moe", torch.Generator().manual_seed(1)
    added = {name: torch.randn(HIDDEN, HIDDEN, generator=generator) / 8 for name in ("down_proj", "up_proj")}
    added["norm"] = torch.rand(HIDDEN, generator=generator) + 0.5
    named = {f"{prefix}.routed_expert_{name}.weight": tensor for name, tensor in added.items()}
    keys = {"hidden_act": "situ", "activation_situ_beta": 1.5, "activation_situ_linear_beta": 2.5, "rms_norm_eps": 0.1}
    folder = edited(built("kimi_linear")[0], tmp_path, lambda tensors: tensors | named, model_type="kimi_k3", **keys)
    tensors, moe, x = load_all(folder), FusedMoE.from_checkpoint(folder, 1, "cpu"), X[0]

    def mlp(x, module, *stems):
        gate, up, down = (tensors[f"{prefix}.{module}.{stem}.weight"].float() for stem in stems)
        g, u = x @ gate.T, x @ up.T
        return (1.5 * (g / 1.5).tanh() * g.sigmoid() * 2.5 * (u / 2.5).tanh()) @ down.T

    ids, weights = moe.router.select_experts(moe.router.logits(x))
    every = torch.stack([mlp(x @ added["down_proj"].T, f"experts.{e}", "w1", "w3", "w2") for e in range(8)], 1)
    mixed = (every[torch.arange(TOKENS)[:, None], ids] * weights[..., None]).sum(1)
    normed = mixed * (mixed.square().mean(-1, keepdim=True) + 0.1).rsqrt() * added["norm"]
    expected = normed @ added["up_proj"].T + mlp(x, "shared_experts", "gate_proj", "up_proj", "down_proj")
    assert worst_error(folder, 1, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("variant", "module", "block_size", "packed"),
    [
        ("deepseek_v3", "shared_experts", 32, True),
        ("granitemoeshared", "shared_mlp", 32, True),
        ("granitemoeshared", "shared_mlp", 128, False),
    ],
)
def test_a_shared_expert_that_the_source_quantized(built, tmp_path, variant, module, block_size, packed):
    tensors = load_all(built(variant)[0])
    quantized, widened = dict(tensors), dict(tensors)
    for name in (name for name in tensors if f".{module}." in name):
        rows, columns = tensors[name].shape
        blocks = -(-rows // block_size), -(-columns // block_size)
        scales = 2.0 ** torch.randint(-9, -5, blocks, generator=torch.Generator().manual_seed(rows))
        steps = scales.repeat_interleave(block_size, 0).repeat_interleave(block_size, 1)[:rows, :columns]
        codes = (tensors[name] / steps).to(torch.float8_e4m3fn)
        quantized |= {name: codes, f"{name}_scale_inv": scales}
        widened[name] = (codes.float() * steps).bfloat16()
    declared = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [block_size, block_size]}
    source = Checkpoint.open(
        edited(built(variant)[0], tmp_path / "a", lambda _: quantized, quantization_config=declared)
    )
    shared = block.load_block_parts(source, 1).shared
    plain = block.load_block_parts(Checkpoint.open(edited(built(variant)[0], tmp_path / "b", lambda _: widened)), 1)

    assert shared.scheme.quantized == packed
    choice = torch.zeros(TOKENS, 1, dtype=torch.int32), torch.ones(TOKENS, 1)
    weights_only = replace(shared, scheme=replace(shared.scheme, activations=None))
    ours, theirs = (FusedMoE(one, backend="torch").run_experts(X[0], *choice) for one in (weights_only, plain.shared))
    assert torch.equal(ours, theirs)
