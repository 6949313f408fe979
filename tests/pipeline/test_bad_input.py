"""Each ends with exit 2, a message that names the file or tensor, and nothing written."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

import moeq
from moeq.checkpoint.index import INDEX
from tests.support.command import run_moeq
from tests.support.tiny import load_all, save_checkpoint, tiny_tensors

SHARD = "model-00002-of-00002.safetensors"
EXPERT = "model.layers.1.mlp.experts.2"


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def place_norm(folder, file):
    edit_json(folder / INDEX, lambda index: index["weight_map"].update({"model.norm.weight": file}))


def overlap(folder):
    data = (folder / SHARD).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header["model.norm.weight"]["data_offsets"] = [0, 512]
    text = json.dumps(header).encode()
    (folder / SHARD).write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def nest_config(folder):
    edit_json(folder / "config.json", lambda config: config.update(extra=json.loads("[" * 64 + "]" * 64)))


def only(name):
    def change(folder):
        for path in folder.iterdir():
            path.unlink()
        (folder / name).write_bytes(b"weights")

    return change


FILES = {
    "missing shard": (lambda folder: (folder / SHARD).unlink(), SHARD, "missing"),
    "truncated shard": (lambda folder: os.truncate(folder / SHARD, 100_000), SHARD, "truncated"),
    "empty shard": (lambda folder: os.truncate(folder / SHARD, 0), SHARD, "truncated"),
    "lfs": (lambda folder: (folder / SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"), SHARD, "LFS"),
    "huge header": (lambda folder: (folder / SHARD).write_bytes(b"\xff" * 64), SHARD, "over 100,000,000"),
    "overlap": (overlap, SHARD, "overlapping"),
    "index points up": (lambda folder: place_norm(folder, "../x.safetensors"), INDEX, "outside"),
    "index is absolute": (lambda folder: place_norm(folder, str(folder / SHARD)), INDEX, "outside"),
    "no index": (lambda folder: (folder / INDEX).unlink(), INDEX, "Fetch the index"),
    "no config": (lambda folder: (folder / "config.json").unlink(), "config.json", "missing"),
    "broken config": (lambda folder: (folder / "config.json").write_text('{"a": 1,}'), "config.json", "not valid JSON"),
    "deep config": (lambda folder: (folder / "config.json").write_text("[" * 10**5), "config.json", "not valid JSON"),
    "nested config": (nest_config, "config.json", "more than 64 deep"),
    "huge config": (lambda folder: os.truncate(folder / "config.json", 10**10), "config.json", "over the limit"),
    "pickle": (only("pytorch_model.bin"), "pytorch_model.bin", "safetensors"),
    "gguf": (only("model.GGUF"), "model.GGUF", "safetensors"),
}


@pytest.fixture
def refusal(capsys, tmp_path):
    def refusal(model, *flags):
        before = set(tmp_path.iterdir())
        code, out, error = run_moeq(
            capsys, "quantize", model, "-o", tmp_path / "out", *(flags or ["--scheme", "mxfp4"])
        )
        assert (code, out) == (2, "") and set(tmp_path.iterdir()) == before
        return error.rpartition("Error: ")[2]

    return refusal


@pytest.mark.parametrize(("damage", "name", "cause"), FILES.values(), ids=FILES)
def test_a_damaged_folder(damage, name, cause, tiny, tmp_path, refusal):
    damage(shutil.copytree(tiny, tmp_path / "source"))
    message = refusal(tmp_path / "source")
    assert name in message and cause in message


@pytest.mark.parametrize(
    ("dropped", "named"),
    [
        (f"{EXPERT}.", EXPERT),
        (f"{EXPERT}.up_proj", f"{EXPERT}.up_proj.weight"),
        ("experts.3.", "experts.3."),
        ("layers.1.mlp.experts", "model.layers.1.mlp has a router and no experts"),
        (".mlp.", "No experts were found"),
    ],
)
def test_missing_experts(dropped, named, tmp_path, refusal):
    tensors, config = tiny_tensors()
    kept = {name: tensor for name, tensor in tensors.items() if dropped not in name}
    assert named in refusal(save_checkpoint(tmp_path / "source", kept, config))


def test_a_model_that_cannot_be_loaded_is_only_inspected(tiny, tmp_path, refusal, capsys):
    moeq.quantize(tiny, cut := tmp_path / "cut", scheme="fp8")
    edit_json(cut / "config.json", lambda config: config.update(num_hidden_layers=48))
    cause = "says 48 layers, but the files hold 2"
    assert cause in refusal(cut)
    code, _, error = run_moeq(capsys, "convert", cut, "--target", "rocm", "-o", tmp_path / "out")
    assert code == 2 and cause in error
    assert any(cause in problem for problem in moeq.verify(cut, quick=True)["problems"])
    assert len(moeq.inspect(cut)["layers"]) == 2


def test_a_missing_scale(tiny, tmp_path, refusal):
    moeq.quantize(tiny, fp8 := tmp_path / "fp8", scheme="fp8-block")
    tensors, name = load_all(fp8), f"{EXPERT}.up_proj.weight_scale_inv"
    del tensors[name]
    assert name in refusal(save_checkpoint(tmp_path / "source", tensors, json.loads((fp8 / "config.json").read_text())))


@pytest.mark.parametrize("name", [f"{EXPERT}.gate_proj.weight", "model.embed_tokens.weight"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_weights_that_are_not_finite(name, value, tmp_path, refusal):
    tensors, config = tiny_tensors()
    tensors[name][3, 5] = value
    assert f"Tensor {name} holds NaN or infinite" in refusal(save_checkpoint(tmp_path / "source", tensors, config))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--scheme mxpf4", "Did you mean mxfp4?"),
        ("--target rocm", "Give --scheme"),
        ("--scheme fp8 --target rocn", "Did you mean rocm?"),
        ("--scheme nvfp4-a16 --target ascend", "it has w8a8"),
        ("--scheme fp8-block --group-size 64", "for the int4 schemes"),
        ("--scheme w4a16 --static-activations", "Leave out --static-activations"),
        ("--scheme w4a16 --engine vllm --tp 2", "--group-size 64"),
        ("--scheme fp8 --max-shard-size 5", "such as 5GB"),
        ("--scheme fp8 --device tpu", "Unknown device"),
        ("--scheme mxfp4 --calibration nothing.txt", "nothing.txt"),
        ("--recipe qwen3-fp8", "Did you mean qwen3-fp8-h100?"),
    ],
)
def test_wrong_flags(flags, message, tiny, refusal):
    assert message in refusal(tiny, *flags.split())


@pytest.mark.parametrize("flags", ["--calibration default", "--method search", "--static-activations", "--bits 6"])
def test_a_dry_run_that_would_read_text_needs_a_tokenizer(flags, tiny, refusal):
    assert "has no tokenizer" in refusal(tiny, "--scheme", "w4a8", "--dry-run", *flags.split())


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_an_unreadable_side_file_is_refused_before_the_work(flags, tiny, tmp_path, refusal, monkeypatch):
    (locked := shutil.copytree(tiny, tmp_path / "source") / "tokenizer.json").touch()
    monkeypatch.setattr("os.access", lambda path, _: path != locked)  # a mode would not stop root
    assert f"Cannot read {locked}" in refusal(locked.parent, "--scheme", "fp8", *flags)


def test_a_path_that_is_no_model(tiny, tmp_path, refusal):
    assert "neither a folder nor a Hub id" in refusal(tmp_path / "absent")
    assert "Give the folder" in refusal(tiny / SHARD)


@pytest.mark.parametrize("typed", ["loop", "loop/inside", "absent/../loop"])
@pytest.mark.parametrize("flag", ["MODEL", "-o", "--recipe"])
def test_a_symlink_loop(flag, typed, tiny, tmp_path, capsys):
    (tmp_path / "loop").symlink_to("loop")
    given = {"MODEL": tiny, "-o": tmp_path / "out", "--scheme": "fp8"} | {flag: tmp_path / typed}
    code, _, error = run_moeq(capsys, "quantize", *[word for pair in given.items() for word in pair][1:])
    assert code == 2 and f"Cannot use the path '{tmp_path / typed}'" in error


CAPPED = """
import resource, sys
from moeq.cli import main

resource.setrlimit(resource.RLIMIT_DATA, (500_000_000, 500_000_000))
main()
"""


@pytest.mark.parametrize(
    ("name", "start", "size"),
    [
        (SHARD, (10**10).to_bytes(8, "little"), 2 * 10**10),
        ("config.json", b"[]," * 10**7, None),
        (INDEX, b"{", 10**10),
        ("recipe.yaml", b"scheme: mxfp4\n", 10**10),
        ("text.txt", b"words", 10**10),
    ],
    ids=["header", "config", "index", "recipe", "text"],
)
def test_an_input_past_its_limit_is_refused_under_a_memory_cap(name, start, size, tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "source")
    (source / "recipe.yaml").write_text("scheme: mxfp4\ncalibration: text.txt\n")
    (source / name).write_bytes(start)
    os.truncate(source / name, size or len(start))
    arguments = ["quantize", source, "--recipe", source / "recipe.yaml", "-o", tmp_path / "out", "--device", "cpu"]
    done = subprocess.run([sys.executable, "-c", CAPPED, *arguments], capture_output=True, text=True)
    assert done.returncode == 2 and name in done.stderr and "Traceback" not in done.stderr
