"""What `quantize` writes, and what it accepts."""

import json
import os
import shutil
import stat

import pytest
import torch

import moeq
from moeq.errors import MoeqError
from tests.support.tiny import file_bytes, load_all, save_checkpoint, tiny_checkpoint, tiny_tensors


def weights_of(folder):
    return {name: data for name, data in file_bytes(folder).items() if not name.startswith("moeq")}


def test_only_experts_change(tiny, tmp_path):
    shutil.copytree(tiny, source := tmp_path / "source")
    (source / "docs").mkdir()
    side_files = {"tokenizer.json": b"\xef\xbb\xbf{}\r\n", "docs/é.png": bytes(range(256))}
    for name, data in (side_files | {"pytorch_model.bin": b"other weights"}).items():
        (source / name).write_bytes(data)
    before = file_bytes(source)
    moeq.quantize(source, tmp_path / "out", scheme="fp8")

    original, written, files = load_all(source), load_all(tmp_path / "out"), file_bytes(tmp_path / "out")
    for name, tensor in original.items():
        if ".experts." in name:
            found = written[name].float() * written[f"{name}_scale"]
            assert written[name].dtype == torch.float8_e4m3fn
            assert ((found - tensor).abs() <= tensor.abs() / 16 + written[f"{name}_scale"] * 2**-10).all()
        else:
            assert written[name].dtype == tensor.dtype and torch.equal(written[name], tensor)
    config = json.loads(files["config.json"])
    assert config.pop("quantization_config") and config == json.loads(before["config.json"])
    assert files.keys() - side_files.keys() == {"config.json", "model.safetensors", "moeq.json", "moeq-recipe.yaml"}
    assert side_files.items() <= files.items() and file_bytes(source) == before
    record = json.loads(files["moeq.json"])
    assert (record["source"], record["scheme"], record["moeq_version"]) == (
        str(source),
        "fp8-channel",
        moeq.__version__,
    )


def test_shards_keep_to_their_limit_and_agree_with_the_index(tiny, tmp_path):
    whole = moeq.quantize(tiny, tmp_path / "whole", scheme="w8a8")
    result = moeq.quantize(tiny, tmp_path / "out", scheme="w8a8", max_shard_size="200kb")
    sizes = [path.stat().st_size for path in (tmp_path / "out").glob("*.safetensors")]
    assert whole["shards"] == 1 and result["shards"] == len(sizes) > 5 and max(sizes) <= 200_000
    assert result["output_bytes"] == sum(sizes)
    index, tensors = json.loads((tmp_path / "out/model.safetensors.index.json").read_text()), load_all(tmp_path / "out")
    assert index["weight_map"].keys() == tensors.keys()
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    assert all(torch.equal(tensor, tensors[name]) for name, tensor in load_all(tmp_path / "whole").items())


def test_bytes_do_not_depend_on_the_threads_or_the_sources_sharding(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("MOEQ_THREADS", "1")
    moeq.quantize(tiny, tmp_path / "one", scheme="mxfp4", target="rocm")
    monkeypatch.setenv("MOEQ_THREADS", "7")
    moeq.quantize(tiny_checkpoint(tmp_path / "source"), tmp_path / "many", scheme="mxfp4", target="rocm")
    assert weights_of(tmp_path / "one") == weights_of(tmp_path / "many")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_float_types(dtype, tmp_path):
    moeq.quantize(tiny_checkpoint(tmp_path / "source", dtype=dtype), tmp_path / "out", scheme="mxfp4")
    assert moeq.verify(tmp_path / "out", quick=True)["problems"] == []
    assert load_all(tmp_path / "out")["model.norm.weight"].dtype == dtype


def test_layers_can_have_their_own_scheme(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", layers=4)
    (tmp_path / "r.yaml").write_text(
        "scheme: w4a16\ngroup_size: 32\nlayers:\n 0: bf16\n 2: {group_size: 128}\n 3: w8a16"
    )
    moeq.quantize(source, tmp_path / "out", recipe=tmp_path / "r.yaml")
    schemes = [layer["scheme"] for layer in moeq.inspect(tmp_path / "out")["layers"]]
    assert schemes == ["bf16", "w4a16 (groups of 32)", "w4a16", "w8a16"]
    assert moeq.verify(tmp_path / "out", quick=True)["problems"] == []
    moeq.quantize(source, tmp_path / "again", recipe=tmp_path / "out/moeq-recipe.yaml")
    assert file_bytes(tmp_path / "again") == file_bytes(tmp_path / "out")


def test_a_conversions_recipe_keeps_what_the_first_target_picked(tiny, tmp_path):
    moeq.quantize(tiny, tmp_path / "ascend", scheme="w4a8", target="ascend", max_shard_size="500kB")
    moeq.convert(tmp_path / "ascend", tmp_path / "plain")
    moeq.quantize(tiny, tmp_path / "again", recipe=tmp_path / "plain/moeq-recipe.yaml")
    assert file_bytes(tmp_path / "again") == file_bytes(tmp_path / "plain")


def test_a_dry_run_writes_nothing_and_foretells_the_result(tiny, tmp_path):
    foretold = moeq.quantize(tiny, tmp_path / "out", scheme="mxfp4", dry_run=True)
    assert not any(tmp_path.iterdir())
    done = moeq.quantize(tiny, tmp_path / "out", scheme="mxfp4")
    assert foretold.pop("dry_run") and foretold.items() <= done.items()


def test_the_default_output_has_ordinary_permissions_and_nothing_beside_it(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    try:
        moeq.quantize(tiny, scheme="FP8_Block", target="rocm")
    finally:
        os.umask(before)
    assert [path.name for path in tmp_path.iterdir()] == ["tiny-fp8-block-rocm"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o644, 0o755}


def test_paths_and_files_as_people_have_them(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (source := tmp_path / "mes modèles" / "petit").mkdir(parents=True)
    for path in tiny.iterdir():
        (source / path.name).symlink_to(path)
    (source / "config.json").unlink()
    text = json.dumps(json.loads((tiny / "config.json").read_text()), indent=2)
    (source / "config.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    moeq.quantize("~/mes modèles/petit/", "~/là bas/out", scheme=" MXFP4", max_shard_size="5gb")
    moeq.quantize(tiny, tmp_path / "clean", scheme="mxfp4")
    assert weights_of(tmp_path / "là bas/out") == weights_of(tmp_path / "clean")
    assert not any(path.is_symlink() for path in (tmp_path / "là bas/out").iterdir())


def test_a_stray_shard_is_named_and_the_index_is_followed(tiny, tmp_path, caplog):
    shutil.copytree(tiny, source := tmp_path / "source")
    (source / "model-00001-of-00009.safetensors").write_bytes(b"left by an older revision")
    moeq.quantize(source, tmp_path / "out", scheme="fp8")
    assert "model-00001-of-00009.safetensors" in caplog.text
    assert [path.name for path in (tmp_path / "out").glob("*.safetensors")] == ["model.safetensors"]


def test_an_unlisted_family_converts_with_a_notice(tmp_path, caplog):
    tensors, config = tiny_tensors()
    moeq.quantize(
        save_checkpoint(tmp_path / "new", tensors, config | {"model_type": "novel"}), tmp_path / "out", scheme="fp8"
    )
    assert "novel" in caplog.text
    result = moeq.verify(tmp_path / "out", quick=True)
    assert result["passed"] and len(result["layers"]) == 2 and "router was not run" in result["notes"][0]


def test_a_failed_overwrite_keeps_the_old_output(tiny, tmp_path):
    moeq.quantize(tiny, out := tmp_path / "out", scheme="fp8")
    before, (tensors, config) = file_bytes(out), tiny_tensors()
    tensors["model.layers.1.mlp.experts.3.down_proj.weight"][0, 0] = torch.nan
    with pytest.raises(MoeqError, match="NaN"):
        moeq.quantize(save_checkpoint(tmp_path / "bad", tensors, config), out, scheme="w8a8", overwrite=True)
    assert file_bytes(out) == before


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_calibrated_run_needs_a_tokenizer(dry_run, tiny, tmp_path):
    with pytest.raises(MoeqError, match="tokenizer"):
        moeq.quantize(tiny, tmp_path / "out", scheme="mxfp4", calibration="default", dry_run=dry_run)
    assert not any(tmp_path.iterdir())
