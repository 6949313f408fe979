"""FastDeploy's own format: what its loader makes of the files, and what moeq reads back from them."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_tensor
from moeq.errors import MoeqError
from moeq.formats.checkpoints.native import Native
from moeq.formats.naming import NAMINGS
from moeq.formats.targets import TARGETS
from tests.support.fastdeploy_loader import (
    KINDS,
    MATRICES,
    SHAPE,
    exported,
    fixed_experts,
    kernel_scales,
    rank_tensors,
    run_expert,
)
from tests.support.interop import relative_error
from tests.support.layout_formulas import W4AFP8_SCALE
from tests.support.models import tiny_model
from tests.support.stand_in_hub import stand_in_hub
from tests.support.tiny import file_bytes, load_all, save_checkpoint

LOADED = {
    "w4a8": "9f87f1faafc730e94cf7924a0e80bcf54b64408d34e13646470a27df8f5dab7f",
    "w4afp8-static": "5e2e98c14dee5afe138ed6408030e9990a7fa591eb991dce2ca5258981d12eb4",
    "w4afp8-dynamic": "ad30f6b28853574e5ceb622ee2df276d5fc35fc249c31e1987953635dc2d0d28",
}
"""The SHA-256 of the scales that FastDeploy makes from the export of `fixed_experts`, before it reorders them.

They come from the arithmetic of `load_w4a8_scale_weights` and `load_w4afp8_scale_weights` in its
fused_moe_cutlass_backend.py at 49b1fb4c3c, copied out and run in float32 on paddlepaddle 3.3.1 for the CPU.
"""
FLAGS = {
    "w4a8": {"scheme": "w4a8", "static_activations": True, "calibration_tokens": 1024},
    "w4afp8-static": {"scheme": "w4a8-fp8", "static_activations": True, "calibration_tokens": 1024},
    "w4afp8-dynamic": {"scheme": "w4a8-fp8"},
}
SIZES = {"hidden": 128, "intermediate": 256, "experts": 4, "moe_k": 2, "tokenizer": True}
BLOCK = "layers.1.mlp"


def loaded(kind, tensors, matrix, expert):
    module = f"mlp.experts.{expert}.{matrix}"
    return kernel_scales(kind, tensors[f"{module}.weight_scale"], tensors.get(f"{module}.activation_scale"))


@pytest.mark.parametrize("kind", KINDS)
def test_its_loader_s_arithmetic_gives_the_recorded_scales(kind):
    tensors, digest = exported(*fixed_experts(kind)), hashlib.sha256()
    for matrix in MATRICES:
        for of_experts in zip(*(loaded(kind, tensors, matrix, index) for index in range(SHAPE.count)), strict=True):
            digest.update(b"".join(scales.tobytes() for scales in of_experts if scales is not None))
    assert digest.hexdigest() == LOADED[kind]


@pytest.mark.parametrize("kind", KINDS)
def test_target_paddle_stores_the_scales_that_its_loader_makes(kind):
    scheme, experts = fixed_experts(kind)
    tensors, codec = exported(scheme, experts), Native(TARGETS["paddle"]).codec(scheme, SHAPE, NAMINGS["per-expert"])
    for index, expert in enumerate(experts):
        ours = {name.rpartition(".")[2]: data for name, _, data in codec.encode("mlp", index, expert)}
        for matrix, stem in zip(MATRICES, ("w13", "w2"), strict=True):
            scales, in_scale = loaded(kind, tensors, matrix, index)
            scales = scales if kind == "w4a8" else W4AFP8_SCALE(scales.reshape(len(scales), -1))
            np.testing.assert_allclose(ours[f"{stem}_folded_scale"].view(np.float32), scales.ravel(), rtol=2**-21)
            if in_scale is not None:
                np.testing.assert_allclose(ours[f"{stem}_activation_scale"].view(np.float32), in_scale, rtol=2**-22)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A dense layer, then one with routed and shared experts."""
    folder = tmp_path_factory.mktemp("ernie") / "source"
    tiny_model("ernie4_5_moe", folder, **SIZES, moe_layer_start_index=1, tie_word_embeddings=False)
    return folder


@pytest.fixture(scope="module")
def export(source):
    """Writes each checkpoint once, so leave it as it is."""

    def written(kind="w4afp8-dynamic", tp=1):
        folder = source.with_name(f"{kind}-{tp}")
        if not folder.exists():
            moeq.quantize(source, folder, engine="fastdeploy", tp=tp, method="nearest", **FLAGS[kind])
        return folder

    return written


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_its_kernels_would_compute_what_moeq_s_layer_does(source, export, kind, tp):
    folder, original = export(kind, tp), load_all(source)
    x = torch.randn(16, SIZES["hidden"], generator=torch.Generator().manual_seed(0)) / 2
    layer = moeq.FusedMoE.from_checkpoint(folder, layer=1, device="cpu", backend="torch")
    for index in range(SIZES["experts"]):
        found = sum(run_expert(kind, rank, f"ernie.{BLOCK}.experts.{index}", x) for rank in rank_tensors(folder))
        gate, up, down = (
            original[f"model.{BLOCK}.experts.{index}.{name}_proj.weight"].float() for name in ("gate", "up", "down")
        )
        # Three matrices of int4 with a scale for a row each lose 0.12, and SiLU enlarges gate's loss.
        assert relative_error(found, (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T) < 0.3
        ours = layer.run_experts(x, torch.full((len(x), 1), index), torch.ones(len(x), 1))
        # Dynamic FP8 inputs are rounded on another grid, of which each rounding loses 0.027.
        assert relative_error(found, ours) < (0.09 if kind == "w4afp8-dynamic" else 0.01)
    assert moeq.verify(folder, quick=True)["problems"] == []


@pytest.mark.parametrize("tp", [1, 2])
def test_the_other_tensors_have_paddle_s_names_and_axes_and_each_rank_s_share(source, export, tp):
    ranks = rank_tensors(export(tp=tp))
    wanted = [{} for _ in range(tp)]
    for name, tensor in load_all(source).items():
        if ".experts." in name:
            continue
        module = name.split(".")[-2]
        stored = tensor.T if module.endswith("_proj") or module in ("gate", "lm_head") else tensor
        axis = 0 if module in ("embed_tokens", "o_proj", "down_proj") else 1
        is_cut = module.endswith("_proj") or module in ("embed_tokens", "lm_head")
        for rank, share in enumerate(stored.chunk(tp, axis) if is_cut else [stored] * tp):
            wanted[rank][name.replace("model.", "ernie.")] = share
    found = [{name: tensor for name, tensor in rank.items() if ".experts." not in name} for rank in ranks]
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert {"lm_head.weight", "ernie.layers.0.mlp.up_proj.weight"} <= found[0].keys()
    assert ranks[-1][f"ernie.{BLOCK}.experts.3.up_gate_proj.quant_weight"].shape == (128 // 2, 2 * 256 // tp)


def test_the_config_says_all_that_the_engine_reads(source, export):
    original, config = (json.loads((folder / "config.json").read_text()) for folder in (source, export("w4a8", 2)))
    assert config["dtype"] == "bfloat16" and not {"torch_dtype", "transformers_version"} & config.keys()
    assert config["moe_use_aux_free"] and config["rope_theta"] == original["rope_parameters"]["rope_theta"]
    assert config["quantization_config"] == {
        "quantization": "mix_quant",
        "moe_quant_type": "w4a8",
        "is_quantized": True,
        "is_permuted": False,
        "hadamard_block_size": 128,
        "tp": 2,
    }
    peaks = {one.item() for name, one in rank_tensors(export("w4a8"))[0].items() if "down_proj.activation" in name}
    assert len(peaks) > 1
    (loader,) = moeq.inspect(export("w4a8", 2))["loads_in"]
    assert loader["tp"] == [2] and loader["command"].endswith("--tensor-parallel-size 2 --load-choices default")
    assert "built only for H 7168 and I 3584" in moeq.inspect(export())["loads_in"][0]["note"]


@pytest.mark.parametrize("kind", ["w4a8", "w4afp8-dynamic"])
def test_it_converts_to_other_ranks_and_to_the_target_and_back(export, tmp_path, kind):
    moeq.convert(export(kind), tmp_path / "two", engine="fastdeploy", tp=2, max_shard_size="200kB")
    summary = moeq.convert(tmp_path / "two", tmp_path / "ready", target="paddle")
    assert summary["convert_with"] == {"engine": "fastdeploy", "target": "paddle"}
    moeq.convert(tmp_path / "ready", tmp_path / "back", engine="fastdeploy", max_shard_size="5GB")
    assert file_bytes(tmp_path / "back") == file_bytes(export(kind))


def test_it_is_a_source_that_gives_back_the_model_s_own_tensors_and_config(source, export, tmp_path):
    moeq.quantize(export(tp=2), tmp_path / "bf16", scheme="bf16")
    assert json.loads((tmp_path / "bf16" / "config.json").read_text()) == json.loads(
        (source / "config.json").read_text()
    )
    found = load_all(tmp_path / "bf16")
    for name, tensor in load_all(source).items():
        assert relative_error(found[name], tensor) < 0.2 if ".experts." in name else torch.equal(found[name], tensor)
    assert not list((tmp_path / "bf16").glob("rank*"))


def test_the_whole_model_is_measured_and_rank_folders_are_uploaded_and_streamed(source, export, tmp_path):
    folder = shutil.copytree(export("w4a8", 2), tmp_path / "out")
    result = moeq.verify(folder, tokens=256)
    assert result["passed"] and 0 < result["kl"] < 0.1, result["problems"]
    with stand_in_hub(tmp_path / "hf"):
        assert "rank1/model.safetensors.index.json" in moeq.upload(folder, "me/ernie")["files"]
        streamed = Checkpoint.open("me/ernie", weights=False)
        with streamed.prefetch(streamed.tensor_ranges(["lm_head.weight"])):
            assert torch.equal(load_tensor(streamed, "lm_head.weight"), load_all(source)["lm_head.weight"])
        assert moeq.verify("me/ernie", against=source, quick=True)["problems"] == []


def without_checksums(export, folder):
    shutil.copytree(export(tp=2), folder, ignore=shutil.ignore_patterns("moeq*"))
    return folder


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("self_attn.o_proj.weight", "o_proj.weight should be a copy"),
        ("mlp.experts.2.down_proj.weight_scale", "Expert 2 of layer 1"),
        ("post_attention_layernorm.weight", "layernorm.weight should be a copy of rank0/"),
    ],
)
def test_a_fault_in_the_last_rank_s_files_is_found(source, export, tmp_path, name, message):
    (shard,) = (without_checksums(export, tmp_path / "out") / "rank1").glob("*.safetensors")
    tensors = load_file(shard)
    tensors[f"ernie.layers.1.{name}"] *= 2
    save_file(tensors, shard)
    try:
        problems = moeq.verify(tmp_path / "out", against=source, quick=True)["problems"]
    except MoeqError as error:  # ranks whose copies differ hold no one model
        problems = [str(error)]
    assert any(message in problem for problem in problems), problems


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("key", ["rope_theta", "moe_use_aux_free"])
def test_a_key_that_the_engine_would_do_without_in_silence_fails_verify(source, export, tmp_path, key):
    folder = edit_config(without_checksums(export, tmp_path / "out"), lambda config: config.pop(key))
    assert any(key in problem for problem in moeq.verify(folder, against=source, quick=True)["problems"])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"is_permuted": True}, "is_permuted: false"),
        ({"moe_quant_type": "wint4"}, "plain W4A8 or W4AFP8"),
        ({"hadamard_block_size": 64}, "no Hadamard size under 128"),
        ({"tp": 1}, "is not where FastDeploy looks for it"),
        ({"tp": 4}, "rank2/.* is missing"),
        ({"quantization": None}, "cut into a folder for each rank"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused(export, tmp_path, keys, cause):
    folder = without_checksums(export, tmp_path / "out")
    with pytest.raises(MoeqError, match=cause):
        moeq.inspect(edit_config(folder, lambda config: config["quantization_config"].update(keys)))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"scheme": "w4a8"}, "What works: .*--static-activations"),
        ({"scheme": "w4a8-fp8", "tp": 4}, "64 of the 256 channels, no multiple of 128, the smallest Hadamard size"),
        ({"scheme": "w4a8-fp8", "dense": "fp8"}, "outside the experts"),
        ({"scheme": "w4a8-fp8", "kv_cache": "fp8"}, "KV cache"),
        ({"scheme": "w4a16"}, "bf16 checkpoint with `--quantization wint4`"),
        ({"scheme": "w8a16"}, "bf16 checkpoint with `--quantization wint8`"),
    ],
)
def test_what_it_cannot_load_is_refused_with_the_way_to_serve_it(source, tmp_path, flags, cause):
    with pytest.raises(MoeqError, match=cause):
        moeq.quantize(source, tmp_path / "out", engine="fastdeploy", **flags)


def test_other_families_are_told_to_quantize_at_load(tiny, tmp_path):
    with pytest.raises(MoeqError, match=r"only ernie4_5_moe models.*--quantization wint4"):
        moeq.quantize(tiny, tmp_path / "out", engine="fastdeploy", **FLAGS["w4a8"])


def test_a_bias_that_the_engine_would_drop_and_heads_that_ranks_cannot_share_are_refused(source, tmp_path):
    tensors, config = load_all(source), json.loads((source / "config.json").read_text())
    bias = {"model.layers.0.self_attn.o_proj.bias": torch.zeros(128)}
    with pytest.raises(MoeqError, match=r"o_proj\.bias has no place"):
        with_bias = save_checkpoint(tmp_path / "bias", tensors | bias, config)
        moeq.quantize(with_bias, tmp_path / "out", engine="fastdeploy", scheme="w4a8-fp8")
    with pytest.raises(MoeqError, match="num_key_value_heads is 1"):
        one_head = save_checkpoint(tmp_path / "head", tensors, config | {"num_key_value_heads": 1})
        moeq.quantize(one_head, tmp_path / "out", engine="fastdeploy", scheme="w4a8-fp8", tp=2)


def test_it_is_written_only_when_asked_for(source, tmp_path):
    assert moeq.quantize(source, tmp_path / "out", scheme="w4a8-fp8", dry_run=True)["format"] == "compressed-tensors"
    summary = moeq.quantize(source, tmp_path / "out", scheme="w4a8-fp8", format="fastdeploy", tp=2, dry_run=True)
    assert [(loader["engine"], loader["tp"]) for loader in summary["loads_in"]] == [("fastdeploy", [2])]
