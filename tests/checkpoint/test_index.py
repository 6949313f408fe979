"""Which files are taken for the weights."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from moeq.checkpoint.index import INDEX, SINGLE_FILE
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_tensor
from moeq.errors import MoeqError
from tests.support.models import tiny_model
from tests.support.stand_in_hub import stand_in_hub
from tests.support.tiny import tiny_checkpoint

NORM = "model.norm.weight"
ROUTER = "model.layers.{}.mlp.gate.weight"


def declare(folder, file):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": file}))


@pytest.mark.parametrize("declared", [None, INDEX, "ema.safetensors", "weights/last.safetensors"])
def test_the_weights_are_those_that_transformers_loads(declared, tmp_path):
    model = tiny_model("qwen3_moe", tmp_path / "single", experts=2)
    tensors, folder = load_file(tmp_path / "single" / SINGLE_FILE), tmp_path / "model"
    model.save_pretrained(folder, max_shard_size="100KB")
    (folder / "weights").mkdir()
    for value, file in enumerate([SINGLE_FILE, "ema.safetensors", "weights/last.safetensors"], start=2):
        save_file(tensors | {NORM: torch.full_like(tensors[NORM], value)}, folder / file, {"format": "pt"})
    if declared:
        declare(folder, declared)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    checkpoint = Checkpoint.open(folder)
    assert torch.equal(load_tensor(checkpoint, NORM), loaded.model.norm.weight)
    assert not [name for name in checkpoint.side_files.sizes if "safetensors" in name]


def test_a_hub_models_single_file_wins_before_it_is_downloaded(tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "source")
    shutil.copy(tiny_checkpoint(tmp_path / "new", seed=1) / SINGLE_FILE, source)
    with stand_in_hub(tmp_path / "hf") as hub:
        hub.put("maker/tiny", source)
        assert Checkpoint.open("maker/tiny").shards == [SINGLE_FILE] and not hub.seen("-of-")


def test_an_index_that_lists_the_single_file_with_another_is_followed(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", layers=1)
    save_file({"mtp.norm.weight": torch.ones(4)}, source / "mtp.safetensors")
    weight_map = dict.fromkeys(load_file(source / SINGLE_FILE), SINGLE_FILE) | {"mtp.norm.weight": "mtp.safetensors"}
    (source / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert Checkpoint.open(source).tensors.keys() == weight_map.keys()


def test_a_declared_file_that_is_absent_is_passed_over_and_one_outside_is_refused(tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "source")
    declare(source, "import moeq.hf first.safetensors")
    assert Checkpoint.open(source).tensors == Checkpoint.open(tiny).tensors
    declare(source, "../other/model.safetensors")
    with pytest.raises(MoeqError, match=r"config\.json points outside its folder"):
        Checkpoint.open(source)


def reindex(folder, change):
    index = json.loads((folder / INDEX).read_text())
    change(index["weight_map"])
    (folder / INDEX).write_text(json.dumps(index))


def add_norm(folder, position):
    """Puts one more copy of the norm, with other values, into the first or the last shard."""
    file = sorted(folder.glob("*.safetensors"))[position]
    save_file(load_file(file) | {NORM: torch.full((64,), 3.0 + position).bfloat16()}, file, {"format": "pt"})
    return file.name


def listed_in_the_first_of_two(folder):
    add_norm(folder, -1)
    reindex(folder, lambda places: places.update({NORM: add_norm(folder, 0)}))


STALE_INDEXES = {
    "lists less": (lambda folder: reindex(folder, lambda places: places.pop(NORM)), "does not list"),
    "lists more": (
        lambda folder: reindex(folder, lambda places: places.update({ROUTER.format(2): places[NORM]})),
        "that no shard holds",
    ),
    "an earlier copy": (lambda folder: add_norm(folder, 0), ""),
    "a later copy": (listed_in_the_first_of_two, "another shard"),
}


@pytest.mark.parametrize(("change", "warning"), STALE_INDEXES.values(), ids=STALE_INDEXES)
def test_a_stale_index_gives_the_model_that_transformers_loads(change, warning, tmp_path, caplog):
    model, folder = tiny_model("qwen3_moe", tmp_path / "single", experts=2), tmp_path / "model"
    model.save_pretrained(folder, max_shard_size="100KB")
    change(folder)
    checkpoint, loaded = Checkpoint.open(folder), transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert checkpoint.tensors.keys() == load_file(tmp_path / "single" / SINGLE_FILE).keys()
    assert torch.equal(load_tensor(checkpoint, NORM), loaded.model.norm.weight)
    assert warning in caplog.text


def test_a_shard_that_lacks_a_layers_tensor_is_refused(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", shards=2)
    file = folder / Checkpoint.open(folder).tensors[lost := ROUTER.format(1)].file
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if name != lost}, file)
    with pytest.raises(MoeqError, match=f"puts tensor {lost} in {file.name}, which does not hold it"):
        Checkpoint.open(folder)
