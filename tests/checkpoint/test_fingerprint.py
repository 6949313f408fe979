import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from moeq.checkpoint.fingerprint import source_fingerprint
from moeq.checkpoint.reader import Checkpoint
from tests.support.models import tiny_model


def fingerprint(folder):
    return source_fingerprint(Checkpoint.open(folder))


def saved_again(source, folder, change=lambda tensors: None, **config):
    """A copy of a model in one shard."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {name: value for shard in source.glob("*.safetensors") for name, value in load_file(shard).items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | json.loads((source / "config.json").read_text()) | config))
    return folder


def test_paths_times_and_shards_play_no_part(tiny, tmp_path):
    assert fingerprint(saved_again(tiny, tmp_path / "copy", _name_or_path="/elsewhere")) == fingerprint(tiny)


def test_a_changed_config_shows(tiny, tmp_path):
    assert fingerprint(saved_again(tiny, tmp_path / "copy", rope_theta=5)) != fingerprint(tiny)


def test_training_any_one_tensor_shows(tiny, tmp_path):
    before = fingerprint(tiny)
    for name in Checkpoint.open(tiny).tensors:
        assert (
            fingerprint(saved_again(tiny, tmp_path / name, lambda tensors, name=name: tensors[name].mul_(1.02)))
            != before
        )


@pytest.mark.parametrize("expert", [0, -1])
def test_training_one_expert_of_a_fused_tensor_shows(tmp_path, expert):
    tiny_model("granitemoe", source := tmp_path / "source")
    fused = next(name for name, tensor in Checkpoint.open(source).tensors.items() if len(tensor.shape) == 3)
    tuned = saved_again(source, tmp_path / "tuned", lambda tensors: tensors[fused][expert].mul_(1.02))
    assert fingerprint(tuned) != fingerprint(source)
