"""vLLM's own loader and MoE blocks around the plug-in, against transformers on a source that is stored without loss."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
import vllm
from safetensors.torch import save_file
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.model_loader import get_model

import moeq
from moeq.errors import MoeqError
from moeq.formats.elements import E2M1, E4M3, INT8
from moeq.formats.schemes import SCHEMES
from moeq.formats.targets import TARGETS
from tests.support.exact_models import HIDDEN, block_output, exact_model, tokens, worst_error
from tests.support.interop import relative_error, with_fp8_attention, write
from tests.support.tiny import load_all
from tests.support.vllm_cpu import engine_config, loaded, moe_blocks

FLOAT32 = 1e-5
"""The same products, summed in another order."""
HALF_STEP = {None: 0, INT8: 2.0**-6, E4M3: 2.0**-4, E2M1: 2.0**-2}
"""Of an activation's code, as a share of its value; for int8, of a deviation under a peak of four."""
X = tokens()
FAMILIES = [
    *("qwen3_moe", "qwen3_next", "mixtral", "granitemoe", "gpt_oss", "llama4_text"),
    *("deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "minimax_m2", "lfm2_moe"),
]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A source's folder, and its model in transformers."""
    folder = tmp_path_factory.mktemp("qwen") / "source"
    return folder, exact_model("qwen3_moe", folder, exponents=1, layers=2)


def served(folder, x=X, **arguments):
    with loaded(folder, dtype="float32", **arguments) as model:
        return [block(x.clone()) for block in moe_blocks(model)]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_families_kernel_ready_and_standard(tmp_path, model_type):
    model = exact_model(model_type, tmp_path / "source")
    moeq.quantize(tmp_path / "source", tmp_path / "ready", scheme="mxfp4", target="rocm")
    standard = "mxfp4" if model_type == "gpt_oss" else "compressed-tensors"
    moeq.convert(tmp_path / "ready", output=tmp_path / "standard", format=standard)
    wanted = [block_output(model, X, layer) for layer in range(2)]
    for found in (served(tmp_path / "ready"), served(tmp_path / "standard", quantization="moeq")):
        assert worst_error(torch.stack(found), torch.stack(wanted)) < FLOAT32


def first_target(scheme):
    return next(name for name, target in TARGETS.items() if target.kernel(SCHEMES[scheme]))


EVERY_SCHEME = [(scheme, first_target(scheme)) for scheme in SCHEMES]
EVERY_TARGET = [(next(s for s in SCHEMES if target.kernel(SCHEMES[s])), name) for name, target in TARGETS.items()]


@pytest.mark.parametrize(("scheme", "target"), dict.fromkeys([*EVERY_SCHEME, *EVERY_TARGET]))
def test_every_scheme_and_target(tmp_path, qwen, scheme, target):
    source, model = qwen
    folder = write(source, tmp_path / "out", scheme, target=target)
    found, spec = served(folder)[0], SCHEMES[scheme]
    assert relative_error(found, moeq.FusedMoE.from_checkpoint(folder, 0, "cpu")(X)) < FLOAT32
    weights = HALF_STEP[E4M3] if spec.weights.scale == E4M3 else 0
    if spec.weights.element.is_integer:
        weights = 0.5 / spec.weights.element.max
    activations = HALF_STEP[spec.activations and spec.activations.element]
    # Each of three matmuls adds both errors. That of the weights is the same for all of them here, so it adds in full.
    assert relative_error(found, block_output(model, X)) < FLOAT32 + 3 * weights + 3**0.5 * activations


def test_an_unquantized_checkpoint_and_one_that_was_cut_for_two_ranks(tmp_path, qwen):
    source, model = qwen
    moeq.quantize(source, tmp_path / "out", scheme="mxfp4", target="rocm", tp=2)
    for found in (served(source, quantization="moeq"), served(tmp_path / "out")):
        assert worst_error(found[0], block_output(model, X)) < FLOAT32


def test_layers_that_differ(tmp_path, qwen):
    source, model = qwen
    (tmp_path / "recipe.yaml").write_text("scheme: mxfp4\ntarget: rocm\nlayers: {1: bf16}")
    moeq.quantize(source, tmp_path / "out", recipe=tmp_path / "recipe.yaml")
    for layer, found in enumerate(served(tmp_path / "out")):
        assert worst_error(found, block_output(model, X, layer)) < FLOAT32


def test_a_planted_wrong_scale_is_seen(tmp_path, qwen):
    source, model = qwen
    tensors = load_all(write(source, tmp_path / "out", "mxfp4", target="rocm"))
    tensors["model.layers.0.mlp.experts.w2_weight_scale"].view(torch.uint8)[3, 0, 0] += 1
    save_file(tensors, tmp_path / "out" / "model.safetensors")
    assert worst_error(served(tmp_path / "out")[0], block_output(model, X)) > 100 * FLOAT32


def test_quantized_shared_experts_are_widened_on_a_cpu(tmp_path):
    model = exact_model("glm4_moe", tmp_path / "source", also="shared_experts")
    moeq.quantize(tmp_path / "source", tmp_path / "out", scheme="mxfp4", target="rocm", shared_experts=True)
    assert any("shared_experts.up_proj.weight_scale" in name for name in load_all(tmp_path / "out"))
    assert worst_error(served(tmp_path / "out")[0], block_output(model, X)) < FLOAT32


def test_a_sources_fp8_attention_is_widened_on_a_cpu(tmp_path):
    model = exact_model("qwen3_moe", tmp_path / "source", also=r"attn\.\w_proj")
    published = with_fp8_attention(write(tmp_path / "source", tmp_path / "fp8", "fp8-block"))
    ready = write(published, tmp_path / "ready", "mxfp4", target="rocm")
    assert load_all(ready)["model.layers.1.self_attn.q_proj.weight"].dtype == torch.float8_e4m3fn
    attention = model.model.layers[1].self_attn
    wanted = torch.cat([attention.q_proj(X), attention.k_proj(X), attention.v_proj(X)], 1)
    for folder in (published, ready):
        with loaded(folder, dtype="float32", quantization="moeq") as found:
            assert worst_error(found.model.layers[1].self_attn.qkv_proj(X)[0], wanted) < FLOAT32


def test_aiter_gets_the_stored_bytes(tmp_path, qwen, aiter_on):
    source, model = qwen
    folder, chip = write(source, tmp_path / "out", "mxfp4", target="rocm"), aiter_on("gfx950")
    x = X.bfloat16()
    ids, weights = model.model.layers[1].mlp.gate(x.float())[:0:-1]
    with loaded(folder) as found:
        layer = moe_blocks(found)[1].experts.routed_experts
        out = layer.quant_method.apply(layer, x, weights, ids)
    stored = load_all(folder)["model.layers.1.mlp.experts.w13_weight"]
    assert torch.equal(chip.calls[-1]["w1"].view(torch.uint8), stored.view(torch.uint8))
    assert relative_error(out, block_output(model, x.float(), 1)) < 3**0.5 * HALF_STEP[E4M3]


def test_a_missing_expert_tensor_is_an_error(tmp_path, qwen):
    tensors = load_all(write(qwen[0], tmp_path / "out", "fp8-block"))
    del tensors["model.layers.1.mlp.experts.5.up_proj.weight"]
    save_file(tensors, tmp_path / "out" / "model.safetensors")
    with pytest.raises(MoeqError, match=r"layers\.1\.mlp\.experts\.5\.up_proj"):
        served(tmp_path / "out", quantization="moeq")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mlp_only_layers": [1]}, "does not let a plug-in run the experts of model.layers.1.mlp"),
        ({"num_hidden_layers": 3}, r"no tensors for model\.layers\.2\.mlp\.experts.*w13_weight"),
        ({"num_experts": 4}, "vLLM takes the number of experts as 4, and moeq as 8"),
    ],
)
def test_a_model_that_is_not_the_checkpoints_is_an_error(tmp_path, qwen, overrides, message):
    with pytest.raises(MoeqError, match=message):
        served(write(qwen[0], tmp_path / "out", "mxfp4", target="rocm"), hf_overrides=overrides)


def test_what_cannot_reach_the_experts_is_refused(tmp_path, qwen):
    folder = write(qwen[0], tmp_path / "out", "mxfp4", target="rocm")
    with pytest.raises(MoeqError, match="--load-format dummy"):
        served(folder, load_format="dummy")
    with loaded(folder) as model, pytest.raises(MoeqError, match="cannot be updated"):
        model.load_weights(load_all(qwen[0]).items())


def test_other_models_are_untouched(tmp_path, qwen):
    standard = write(qwen[0], tmp_path / "out", "fp8-block")
    assert engine_config(standard).model_config.quantization == "fp8"
    served(standard, quantization="moeq")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    dense = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=258, **sizes))
    dense.save_pretrained(tmp_path / "dense")
    with loaded(tmp_path / "dense", dtype="float32") as model:
        assert "load_weights" not in vars(model)
        assert worst_error(model.model.layers[0].mlp(X), dense.model.layers[0].mlp(X).detach()) < FLOAT32


def test_an_untested_release_is_refused_for_moeqs_models_alone(tmp_path, qwen, monkeypatch):
    folder = write(qwen[0], tmp_path / "out", "mxfp4", target="rocm")
    monkeypatch.setattr(vllm, "__version__", "0.36.1")
    assert engine_config(qwen[0]).quant_config is None
    with pytest.raises(MoeqError, match=r"tested with vLLM 0\.35, and this is 0\.36\.1.*MOEQ_ALLOW_UNTESTED_VLLM=1"):
        engine_config(folder)
    monkeypatch.setenv("MOEQ_ALLOW_UNTESTED_VLLM", "1")
    assert engine_config(folder).quant_config.get_name() == "moeq"


def test_the_entry_point_imports_almost_nothing():
    script = """
import sys
from importlib.metadata import entry_points
from vllm.model_executor.layers import quantization
import vllm.platforms
vllm.platforms.current_platform
before = set(sys.modules)
entry_points(group="vllm.general_plugins")["moeq"].load()()
assert "moeq" in quantization.QUANTIZATION_METHODS
print("NEW", *set(sys.modules) - before)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    new = {name.split(".")[0] if name[:4] != "moeq" else name for name in done.stdout.split("NEW")[1].split()}
    plugin = {f"moeq.integrations.vllm{part}" for part in ("", ".plugin", ".config", ".versions")}
    package = {"moeq", "moeq.api", "moeq.arguments", "moeq.errors", "moeq.version", "moeq.json_types"}
    package |= {"moeq.integrations", "moeq.planning", "moeq.planning.result"}
    assert new - sys.stdlib_module_names <= plugin | package


def with_mtp_layer(folder):
    """Makes the second of DeepSeek's two layers its multi-token prediction layer."""
    tensors, layer = load_all(folder), "model.layers.1"
    tensors |= {f"{layer}.{name}.weight": torch.ones(HIDDEN) for name in ("enorm", "hnorm", "shared_head.norm")}
    tensors[f"{layer}.eh_proj.weight"] = torch.ones(HIDDEN, 2 * HIDDEN)
    tensors[f"{layer}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors[f"{layer}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "moeq.json").unlink()
    return folder


def test_an_mtp_layers_fp8_experts_reach_the_draft_model(tmp_path, monkeypatch):
    model = exact_model("deepseek_v3", tmp_path / "source")
    published = with_mtp_layer(write(tmp_path / "source", tmp_path / "fp8", "fp8-block"))
    folder = write(published, tmp_path / "out", "mxfp4", target="rocm")
    monkeypatch.setattr(UnquantizedFusedMoEMethod, "process_weights_after_loading", lambda *_: None)  # a compiled op
    monkeypatch.setattr(VllmConfig, "_validate_model_runner", lambda _: None)  # no runner is built
    with loaded(folder, speculative_config={"method": "mtp", "num_speculative_tokens": 1}) as target:
        config = get_current_vllm_config()
        draft = get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)
    assert len(moe_blocks(target)) == 1
    found = moe_blocks(draft)[0].experts.routed_experts
    assert torch.equal(found.w13_weight.float(), model.model.layers[1].mlp.experts.gate_up_proj)
