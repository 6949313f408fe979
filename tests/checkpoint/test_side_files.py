"""Which of the files beside the weights are copied, and which are named as left behind."""

import shutil

import pytest
import torch
from safetensors.torch import save

import moeq
from moeq.checkpoint.reader import Checkpoint
from tests.support.stand_in_hub import stand_in_hub
from tests.support.tiny import file_bytes, tiny_checkpoint

CODEC = save({"model.layers.0.mlp.down_proj.weight": torch.ones(512, 512)})
COPIED = {
    ".gitattributes": b"*.bin lfs",
    "tokenizer.json": b'{"model": {"vocab": {"a": 0}}}',
    "spk_dict.pt": b"voices",
    "speech_tokenizer/config.json": b"{}",
    "speech_tokenizer/model.safetensors": CODEC,
    "speech_tokenizer/model.safetensors.index.json": b"{}",
    "vocoder/pytorch_model.bin": b"a small model",
    "original/tokenizer.model": b"pieces",
    "lora/adapter_config.json": b"{}",
    "lora/adapter_model.safetensors": CODEC,
    "recipes/moeq.json": b"{}",
}
UNLISTED = [".git/config", ".env", "__pycache__/a.pyc", "out.moeq-partial/job.json", ".moeq-partial/out/config.json"]
LEFT_FILES = [
    *("pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json", "consolidated.safetensors", "Q4/tiny.GGUF"),
    *("adapter_config.json", "adapter_model.safetensors"),
    *("optimizer.pt", "rng_state_0.pth", "training_args.bin", "original/consolidated.00.pth", "metal/model.bin"),
]
LEFT_FOLDERS = ["checkpoint-500/global_step500/a.pt", "checkpoint-500/vocab.json", "q/moeq.json", "q/config.json"]
LEFT_BEHIND = sorted([*LEFT_FILES, "checkpoint-500/", "q/", "best/model.safetensors", "last/weights.pt"])


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@pytest.fixture
def source(tmp_path):
    return tiny_checkpoint(tmp_path / "models" / "source", layers=1)


@pytest.fixture
def crowded(source):
    weights = (source / "model.safetensors").read_bytes()
    write(source, COPIED | dict.fromkeys([*UNLISTED, *LEFT_FILES, *LEFT_FOLDERS], b"{}"))
    write(source, {"best/model.safetensors": weights, "last/weights.pt": bytes(len(weights))})
    return source


def test_only_other_copies_and_a_trainers_state_stay_behind(crowded):
    found = Checkpoint.open(crowded).side_files
    assert found.sizes == {name: (crowded / name).stat().st_size for name in [*COPIED, "config.json"]}
    assert (found.left_behind, found.linked) == (LEFT_BEHIND, [])


def test_an_output_has_the_side_files_and_the_rest_is_named(crowded, tmp_path, caplog):
    moeq.quantize(crowded, tmp_path / "out", scheme="fp8")
    written = file_bytes(tmp_path / "out")
    assert COPIED.items() <= written.items() and written.keys().isdisjoint([*UNLISTED, *LEFT_FILES, *LEFT_FOLDERS])
    assert "best/model.safetensors" in caplog.text and moeq.verify(tmp_path / "out", quick=True)["passed"]


def test_a_hub_models_side_weights_are_listed_before_they_are_fetched(crowded, tmp_path):
    with stand_in_hub(tmp_path / "hf") as hub:
        hub.put("maker/tiny", crowded)
        checkpoint = Checkpoint.open("maker/tiny", weights=False)
        assert checkpoint.side_files == Checkpoint.open(crowded).side_files
        assert not list(checkpoint.folder.rglob("*.safetensors"))
        checkpoint.fetch()
    fetched = file_bytes(checkpoint.folder)
    assert COPIED.items() <= fetched.items() and "best/model.safetensors" not in fetched
    assert Checkpoint.open(checkpoint.folder).side_files.linked == []


def test_links_are_followed_and_those_that_lead_out_are_known(source, tmp_path):
    write(tmp_path, {"codec/model.safetensors": CODEC, "notes.txt": b"private"})
    write(source, {"docs/a.md": b"a"})
    links = {"codec": tmp_path / "codec", "NOTICE": tmp_path / "notes.txt", "manual": "docs", "README.md": "docs/a.md"}
    for name, target in links.items():
        (source / name).symlink_to(target)
    found = Checkpoint.open(source).side_files
    assert found.linked == ["NOTICE", "codec/model.safetensors"]
    assert found.sizes.keys() == {*found.linked, "README.md", "config.json", "docs/a.md", "manual/a.md"}


def test_a_link_into_another_models_cache_leads_out(source, tmp_path):
    snapshot = shutil.copytree(source, tmp_path / "models--a--b" / "snapshots" / ("0" * 40))
    write(tmp_path, {"models--a--b/blobs/1": b"ours", "models--c--d/blobs/2": b"theirs"})
    (snapshot / "LICENSE").symlink_to("../../blobs/1")
    (snapshot / "NOTICE").symlink_to("../../../models--c--d/blobs/2")
    assert Checkpoint.open(snapshot).side_files.linked == ["NOTICE"]


def test_link_loops_end(source):
    write(source.parent, {"neighbour.txt": b"not ours"})
    write(source, {"a/one": b"1", "b/two": b"2"})
    for name, target in {"self": "self", "here": ".", "up": "..", "gone": "none", "a/b": "../b", "b/a": "../a"}.items():
        (source / name).symlink_to(target)
    found = Checkpoint.open(source).side_files
    assert {name.rpartition("/")[2] for name in found.sizes} == {"config.json", "one", "two"}
    assert {"self", "here/", "up/", "gone"} <= set(found.left_behind)
