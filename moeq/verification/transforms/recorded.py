"""The transforms that moeq itself applied, which need no search: the checkpoint records them."""

import filecmp

from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import RECORD, SMOOTHING, Record
from moeq.checkpoint.smoothed import SmoothedCheckpoint
from moeq.checkpoint.smoothing_file import read_smoothing
from moeq.checkpoint.to_torch import as_tensor
from moeq.errors import MoeqError
from moeq.verification.transforms.basis import Basis, Transforms


def with_recorded_smoothing(
    checkpoint: Checkpoint, record: Record, source: Checkpoint
) -> tuple[Checkpoint, Transforms]:
    """Return the source as moeq rounded it, for judging every matrix, and what that does to the layers' inputs.

    The whole model is still compared with the source as it is, so a record cannot excuse a transform that is not exact.
    """
    if not record.smoothing or _is_smoothed_alike(checkpoint, source):
        return source, Transforms()
    smoothings, bases = read_smoothing(checkpoint.folder, source.layers, record.smoothing), {}
    shapes = source.other_shapes
    for name, (fold, scales, *_) in smoothings.items():
        if fold is None:
            continue
        if any(shapes.get(tensor, ())[-1:] != scales.shape for tensor in fold.tensors):
            raise MoeqError(f"{RECORD} folds the scales of {name} into tensors that the source lacks.")
        bases[name] = Basis(norm=fold.weight, gain=as_tensor(scales))
    return SmoothedCheckpoint(source, smoothings), Transforms(by_layer=bases)


def _is_smoothed_alike(checkpoint: Checkpoint, source: Checkpoint) -> bool:
    """Return whether the source has the same transforms in it already, as one that `convert` read has."""
    same, _, _ = filecmp.cmpfiles(checkpoint.folder, source.folder, [SMOOTHING], shallow=False)
    return bool(same)
