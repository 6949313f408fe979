"""The fingerprint of a model, which stands in for the revision that a local folder lacks."""

import hashlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.tensor_source import TensorRange

SAMPLE_BYTES = 1024
READERS = 16
"""The number of samples that are read at once, which hides the latency of a network file system."""
ABOUT_THE_SAVE = ("_name_or_path", "transformers_version")
"""The keys of config.json that tell where and by what it was saved, and nothing of the model."""


def source_fingerprint(checkpoint: Checkpoint) -> str:
    """Return a SHA-256 of the config, of each tensor's name and type, and of a sample of each matrix.

    Paths, file times and the cut into shards play no part. Training changes a matrix throughout, so a fine-tune shows,
    even of one expert. An edit of a few values may not. Records hold the result, so what it covers must not change.
    """
    config = {key: value for key, value in checkpoint.config.items() if key not in ABOUT_THE_SAVE}
    types = {name: (tensor.dtype, tensor.shape) for name, tensor in checkpoint.tensors.items()}
    digest = hashlib.sha256(json.dumps([config, types], sort_keys=True).encode())
    samples = list(_samples(checkpoint))

    def digest_of_share(reader: int) -> bytes:
        return hashlib.sha256(b"".join(checkpoint.read(*one).tobytes() for one in samples[reader::READERS])).digest()

    with ThreadPoolExecutor(READERS) as pool:
        digest.update(b"".join(pool.map(digest_of_share, range(READERS))))
    return digest.hexdigest()


def _samples(checkpoint: Checkpoint) -> Iterator[TensorRange]:
    """Yield the middle of each tensor, or of each expert's part of a tensor that holds all of a layer's."""
    expert_counts = {layer.shape.count for layer in checkpoint.layers}
    for name, tensor in sorted(checkpoint.tensors.items()):
        parts = tensor.shape[0] if len(tensor.shape) > 2 and tensor.shape[0] in expert_counts else 1
        part_bytes = tensor.nbytes // parts
        length = min(SAMPLE_BYTES, part_bytes)
        for part in range(parts):
            yield TensorRange(name, part * part_bytes + (part_bytes - length) // 2, length)
