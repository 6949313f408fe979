"""The search for a checkpoint's transforms: a rotation shows in the embeddings, and a smoothing in a norm."""

from operator import itemgetter
from statistics import median

import torch
from torch import Tensor

from moeq.checkpoint.layers import BESIDE_THE_MODEL, LAYER_NUMBER, Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import TORCH_DTYPES, as_tensor, load_experts, load_tensor
from moeq.families import activation_for_comparing
from moeq.families.roles import EMBEDDING
from moeq.formats.dtypes import WEIGHT_ELEMENTS
from moeq.modeling.packed_experts import float_weights
from moeq.runtime.mlp import ExpertMLP
from moeq.verification.bounds import FAR_OFF, UNROUNDED_LIMIT, relative_distance
from moeq.verification.structure.tensors import norm_names
from moeq.verification.transforms.basis import Basis, Transforms

PROBE_ROWS = 256
"""The number of embeddings that show whether there may be a rotation."""
ROWS_PER_CHANNEL = 8
"""The number of embeddings, for each of their channels, to which a rotation is fitted."""
TRIED_EXPERTS = 3
TRIED_TOKENS = 16


def find_transforms(checkpoint: Checkpoint, source: Checkpoint, device: torch.device) -> Transforms:
    """Return the transforms under which a checkpoint is nearest to its source. Their layers must be of one shape."""
    rotation = _find_rotation(checkpoint, source, device)
    by_layer = {}
    for layer, source_layer in zip(checkpoint.layers, source.layers, strict=True):
        reads_the_stream = rotation is not None and len(rotation) == layer.shape.hidden  # some run in a latent space
        bases = _possible_bases(checkpoint, source, layer, rotation if reads_the_stream else None)
        basis = bases[0]
        if len(bases) > 1:
            basis = _best_basis(bases, _first_experts(checkpoint, layer), _first_experts(source, source_layer), layer)
        if basis.is_changed:
            by_layer[layer.name] = basis
    return Transforms(Basis(rotation), by_layer)


def embedding_name(model: Checkpoint) -> str | None:
    """Return the name of the language model's table of token embeddings, unless that is quantized."""
    tables = [
        name
        for name in model.others
        if EMBEDDING.search(name.removesuffix(".weight"))
        and not (LAYER_NUMBER.search(name) or BESIDE_THE_MODEL.search(name))
        and len(model.tensors[name].shape) == 2
        and model.tensors[name].dtype in WEIGHT_ELEMENTS
    ]
    return max(tables, key=lambda name: model.tensors[name].shape[0], default=None)


def _find_rotation(checkpoint: Checkpoint, source: Checkpoint, device: torch.device) -> Tensor | None:
    """Return the orthogonal matrix that takes the source's embeddings to the checkpoint's, if one does."""
    name = embedding_name(source)
    if name is None or name != embedding_name(checkpoint):
        return None
    if checkpoint.tensors[name].shape != source.tensors[name].shape:
        return None
    ours, theirs = (_first_rows(model, name, PROBE_ROWS) for model in (checkpoint, source))
    keeps_angles = relative_distance(ours @ ours.T, theirs @ theirs.T) <= UNROUNDED_LIMIT
    if relative_distance(ours, theirs) < FAR_OFF or not keeps_angles:
        return None
    count = ROWS_PER_CHANNEL * theirs.shape[1]
    ours, theirs = (_first_rows(model, name, count).to(device) for model in (checkpoint, source))
    if not (ours.isfinite().all() and theirs.isfinite().all()):
        return None
    left, _, right = torch.linalg.svd(theirs.double().T @ ours.double())  # the orthogonal Procrustes problem
    rotation = (left @ right).float()
    return rotation if relative_distance(ours, theirs @ rotation) <= UNROUNDED_LIMIT else None


def _first_rows(model: Checkpoint, name: str, count: int) -> Tensor:
    stored = model.tensors[name]
    rows, columns = stored.shape
    data = model.read(name, length=stored.nbytes // rows * min(count, rows))
    return as_tensor(data).view(TORCH_DTYPES[stored.dtype]).view(-1, columns).float()


def _possible_bases(checkpoint: Checkpoint, source: Checkpoint, layer: Layer, rotation: Tensor | None) -> list[Basis]:
    """Return a basis for no norm and for each changed one. A family's gain is the norm's weight, or one more."""
    bases = [Basis(rotation)]
    for name in sorted(set(norm_names(checkpoint, layer)) & set(norm_names(source, layer))):
        weight, source_weight = load_tensor(checkpoint, name), load_tensor(source, name)
        if not torch.equal(weight, source_weight.to(weight.dtype)):
            weight, source_weight = weight.float(), source_weight.float()
            bases += [Basis.through_norm(rotation, name, source_weight + one, weight + one) for one in (0, 1)]
    return bases


def _first_experts(model: Checkpoint, layer: Layer) -> list[ExpertMLP]:
    count = min(layer.shape.count, TRIED_EXPERTS)
    stacked, activation = load_experts(model, layer, range(count)), activation_for_comparing(model.config, layer.index)
    return [ExpertMLP(*float_weights(stacked.map(itemgetter(one)), layer.scheme), activation) for one in range(count)]


def _best_basis(bases: list[Basis], ours: list[ExpertMLP], theirs: list[ExpertMLP], layer: Layer) -> Basis:
    """Return the basis in which the median expert is nearest to the source's, so that one wrong expert has no say."""
    tokens = torch.randn(TRIED_TOKENS, layer.shape.hidden, generator=torch.Generator().manual_seed(0))

    def distance(basis: Basis) -> float:
        x = tokens * basis.source_gain
        pairs = zip(ours, theirs, strict=True)
        return median(relative_distance(our(basis.inputs(x)), basis.rotated(their(x))) for our, their in pairs)

    return min(bases, key=distance)
