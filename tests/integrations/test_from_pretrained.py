import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.quantizers import AutoQuantizationConfig

import moeq
import moeq.hf
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_experts
from moeq.formats.casts import dequantize
from tests.support.models import tiny_model

IDS = torch.randint(250, (2, 12), generator=torch.Generator().manual_seed(0))
META = torch.device("meta")
FLOAT32 = {"rtol": 1e-4, "atol": 1e-4}  # logits of unit size, from sums of a few hundred products in another order


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    tiny_model("granitemoe", folder, hidden=128, intermediate=256, experts=4, tie_word_embeddings=True)
    transformers.GenerationConfig(max_new_tokens=5).save_pretrained(folder)
    return folder


@pytest.fixture
def quantized(granite, tmp_path):
    moeq.quantize(granite, tmp_path / "quantized", scheme="mxfp4")
    return tmp_path / "quantized"


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS, use_cache=False).logits


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def packed(model):
    return [module for module in model.modules() if isinstance(module, moeq.FusedMoE)]


@torch.no_grad()
def decoded_twin(source, folder):
    """transformers' own experts, holding the values that `folder` stores."""
    model, checkpoint = load(source), Checkpoint.open(folder)
    for layer in checkpoint.layers:
        stored, experts = load_experts(checkpoint, layer), model.model.layers[layer.index].block_sparse_moe.experts
        experts.gate_up_proj.copy_(torch.cat([dequantize(stored.gate), dequantize(stored.up)], 1))
        experts.down_proj.copy_(dequantize(stored.down))
    return model


@pytest.mark.parametrize(
    "flags",
    [
        {"scheme": "mxfp4"},
        {"scheme": "nvfp4-a16"},
        {"scheme": "nvfp4-a16", "format": "modelopt"},
        {"scheme": "mxfp4", "format": "quark"},
        {"scheme": "w4a16"},
        {"scheme": "mxfp4", "target": "rocm"},
        {"scheme": "w8a16", "target": "hopper", "tp": 2},
        {"scheme": "bf16", "target": "rocm"},
    ],
    ids=str,
)
def test_weight_only_outputs_give_the_logits_of_their_decoded_weights(flags, granite, tmp_path):
    moeq.quantize(granite, tmp_path / "out", **flags)
    model = load(tmp_path / "out")
    assert len(packed(model)) == 2
    torch.testing.assert_close(logits(model), logits(decoded_twin(granite, tmp_path / "out")), **FLOAT32)


@pytest.mark.parametrize(("scheme", "format"), [("fp8-block", "fp8"), ("w8a8", "modelslim"), ("fp8", "quark")])
def test_a_format_gives_the_logits_of_the_kernel_ready_form(scheme, format, granite, tmp_path):
    moeq.quantize(granite, tmp_path / "plain", scheme=scheme, format=format)
    moeq.convert(tmp_path / "plain", tmp_path / "ready", target="hopper", tp=2)
    found, source = logits(load(tmp_path / "plain")), logits(load(granite))
    assert torch.equal(found, logits(load(tmp_path / "ready")))
    assert 0 < (found - source).abs().median() < 0.1 * source.abs().median()  # E4M3 is within 1/16


def test_quantized_shared_experts_are_decoded(tmp_path):
    tiny_model("qwen2_moe", tmp_path / "source")
    moeq.quantize(tmp_path / "source", tmp_path / "out", scheme="w8a16", shared_experts=True)
    found, source = (
        load(tmp_path / name).model.layers[0].mlp.shared_expert.up_proj.weight for name in ("out", "source")
    )
    assert 0 < (found - source).abs().max() <= source.abs().max() / 127


def test_it_generates_with_the_checkpoints_settings_and_stays_packed(granite, quantized):
    model = load(quantized, device_map="auto").to("cpu")
    assert model.name_or_path == str(quantized)
    assert torch.equal(model.generate(IDS), decoded_twin(granite, quantized).generate(IDS))
    assert model.generate(IDS).shape == (2, 17)
    weights = 2 * 4 * 3 * 128 * 256
    assert sum(part.nbytes for moe in packed(model) for part in moe.buffers()) < 0.7 * weights
    assert logits(model.to(torch.bfloat16)).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(quantized / "saved")


@torch.no_grad()
def test_one_token_in_bf16_takes_the_cpu_kernel_in_the_other_linears_too(granite, quantized, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(quantized)
    expected = decoded_twin(granite, quantized)(IDS[:1, :1]).logits
    shapes, linear = [], torch.nn.functional.linear
    monkeypatch.setattr(
        torch.nn.functional, "linear", lambda x, w, *bias: shapes.append(w.shape) or linear(x, w, *bias)
    )
    found = model(IDS[:1, :1]).logits
    assert set(shapes) <= {(4, 128)}  # the routers' weights are bare parameters
    assert (found - expected).abs().median() < 2**-5 * expected.abs().median()  # a dozen roundings to bf16


def test_options_reach_a_models_own_class(quantized, tmp_path):
    options = {"subfolder": "quantized", "attn_implementation": "eager", "logits_scaling": 2.0}
    model, info = transformers.GraniteMoeForCausalLM.from_pretrained(tmp_path, output_loading_info=True, **options)
    assert (model.dtype, model.config._attn_implementation, model.config.logits_scaling) == (torch.bfloat16, "eager", 2)
    assert not info["missing_keys"]
    assert packed(model)
    assert packed(transformers.AutoModel.from_pretrained(quantized))


@pytest.mark.parametrize("flags", [{"target": "hopper"}, {"format": "fp8"}], ids=str)
def test_a_checkpoints_own_quantization_config_may_be_handed_back(flags, granite, tmp_path):
    out = tmp_path / "out"
    moeq.quantize(granite, out, scheme="fp8-block", **flags)
    written = json.loads((out / "config.json").read_text())["quantization_config"]
    read = AutoConfig.from_pretrained(out).quantization_config
    assert read == written
    forms = [written, read, AutoQuantizationConfig.from_dict(read)]
    if "format" in flags:
        forms.append(AutoQuantizationConfig.from_dict(written))
    for form in forms:
        assert torch.equal(logits(load(out, quantization_config=form)), logits(load(out)))
    for other in (written | {"bits": 2}, transformers.FineGrainedFP8Config(dequantize=True)):
        with pytest.raises(moeq.MoeqError, match="already quantized"):
            load(out, quantization_config=other)


def test_the_quantization_config_of_another_tool_is_parsed_as_ever(granite, tmp_path):
    moeq.quantize(granite, tmp_path / "out", scheme="fp8-block", format="fp8")
    (tmp_path / "out" / "moeq.json").unlink()
    parsed = AutoQuantizationConfig.from_dict(AutoConfig.from_pretrained(tmp_path / "out").quantization_config)
    assert isinstance(parsed, transformers.FineGrainedFP8Config)


def test_a_hub_id_loads_from_the_cache(quantized, tmp_path):
    repo, commit = tmp_path / "cache" / "models--owner--tiny", "a" * 40
    shutil.copytree(quantized, repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    model = load("owner/tiny", cache_dir=tmp_path / "cache", local_files_only=True)
    assert torch.equal(logits(model), logits(load(quantized)))


def test_a_move_to_another_kind_of_device_packs_the_experts_again_without_the_files(quantized, monkeypatch):
    model = load(quantized)
    before, expected = packed(model), logits(model)
    shutil.rmtree(quantized)
    assert packed(model.to("cpu")) == before

    def keep_data(tensor, *where, to=torch.Tensor.to, **options):
        """Every machine has the meta device, but data sent there is lost. So only empty tensors go."""
        return tensor if tensor.numel() and where[0] == META else to(tensor, *where, **options)

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "to", keep_data)
        for layer in model.model.layers:
            layer.block_sparse_moe.experts.to(META)
    assert not set(packed(model)) & set(before)
    assert torch.equal(logits(model), expected)
    assert all(buffer.is_meta for buffer in model.to(META).buffers())


@pytest.mark.gpu
def test_it_moves_to_the_gpu_and_back(quantized):
    model = load(quantized)
    expected = logits(model)
    found = model.to("cuda")(IDS.cuda()).logits.cpu()
    assert {moe.backend for moe in packed(model)} == {"triton"}
    assert (found - expected).abs().median() < 2**-6 * expected.abs().median()  # a few roundings to bf16
    assert torch.equal(logits(model.to("cpu")), expected)


def test_other_checkpoints_are_left_to_transformers(granite, tmp_path):
    moeq.quantize(granite, tmp_path / "plain", scheme="bf16")
    dense = transformers.LlamaConfig(vocab_size=258, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    dense.update({"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32})
    transformers.LlamaForCausalLM(dense).save_pretrained(tmp_path / "dense")
    for folder in (granite, tmp_path / "plain", tmp_path / "dense"):
        assert not hasattr(load(folder), "hf_quantizer")
    assert torch.equal(logits(load(tmp_path / "plain")), logits(load(granite)))
    with pytest.raises(OSError, match="no file named"):
        (tmp_path / "dense" / "model.safetensors").unlink()
        load(tmp_path / "dense")


def test_what_would_load_wrongly_is_refused(quantized):
    with pytest.raises(moeq.MoeqError, match="cannot be offloaded"):
        load(quantized, device_map={"model": "disk", "lm_head": "cpu"})
    (shard,) = quantized.glob("*.safetensors")
    save_file({name: part.clone() for name, part in load_file(shard).items() if name != "model.norm.weight"}, shard)
    (quantized / "model.safetensors.index.json").unlink(missing_ok=True)
    with pytest.raises(moeq.MoeqError, match=r"no tensor for the model's model\.norm\.weight"):
        load(quantized)
