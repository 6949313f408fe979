"""The check that a kernel-ready checkpoint's recorded layouts and padding are those of its target."""

from moeq.checkpoint.reader import CONFIG, Checkpoint
from moeq.checkpoint.record import crc32_of, read_record
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.native import target_mismatch


def target_problem(checkpoint: Checkpoint) -> str | None:
    """Return a message if a kernel-ready checkpoint's config is not what moeq writes for its target.

    A config that still has the checksum in moeq.json passes, since another version may lay a target out otherwise.
    """
    if not checkpoint.format.kernel_ready or _has_written_config(checkpoint):
        return None
    target = checkpoint.format.read_target(CheckpointMetadata(checkpoint.documents, checkpoint.tensors))
    for layer in checkpoint.layers:
        if mismatch := target_mismatch(layer.codec, str(target)):
            return (
                f"In {CONFIG}: {layer.name} {mismatch}. Restore the config that moeq wrote; "
                "or, if another version wrote it, run `moeq convert --target`."
            )
    return None


def _has_written_config(checkpoint: Checkpoint) -> bool:
    record = read_record(checkpoint.folder)
    if record is None or record.files is None:
        return False
    return record.files.get(CONFIG) == crc32_of(checkpoint.folder / CONFIG)
