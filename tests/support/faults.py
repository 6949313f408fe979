"""Faults that look as if moeq had written them, so that no checksum gives them away."""

import json

from safetensors.torch import save_file

from moeq.checkpoint.record import crc32_of
from tests.support.tiny import load_all


def plant(folder, fault):
    """Let `fault` change the tensors of a checkpoint with one shard."""
    tensors = {name: tensor.clone() for name, tensor in load_all(folder).items()}
    fault(tensors)
    save_file(tensors, folder / "model.safetensors")
    record = json.loads((folder / "moeq.json").read_text())
    record["crc32"] = {"model.safetensors": crc32_of(folder / "model.safetensors")}
    (folder / "moeq.json").write_text(json.dumps(record))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
