"""The tensors outside the routed experts that differ from the source's: which may be transformed, and which not."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from moeq.checkpoint.layers import BESIDE_THE_MODEL, LAYER_NUMBER, Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_tensor
from moeq.families import language_config
from moeq.families.family import tensor_name
from moeq.families.roles import EMBEDDING
from moeq.verification.bounds import UNROUNDED_LIMIT, relative_distance
from moeq.verification.structure.tensors import is_for_prediction
from moeq.verification.transforms.basis import Transforms
from moeq.verification.transforms.discovery import embedding_name

ROUTER_TOKENS = 64


def layer_of(name: str) -> int | None:
    """Return the index of the decoder layer that holds a tensor, or None for one outside the layers."""
    number = LAYER_NUMBER.search(name)
    return int(number[1]) if number else None


def router_problems(checkpoint: Checkpoint, source: Checkpoint, transforms: Transforms) -> Iterator[str]:
    """Yield a message for each router that does not follow its experts' input into a changed basis."""
    for layer, name in _routers(checkpoint, source, transforms):
        basis = transforms.of(layer)
        x = torch.randn(ROUTER_TOKENS, layer.shape.hidden, generator=torch.Generator().manual_seed(0))
        x *= basis.source_gain
        found, expected = (
            basis.inputs(x) @ load_tensor(checkpoint, name).float().T,
            x @ load_tensor(source, name).float().T,
        )
        if (error := relative_distance(found, expected)) > UNROUNDED_LIMIT:
            yield (
                f"Tensor {name}, a router, was not transformed as its input was: its logits are off by {error:.3g}, "
                f"where {UNROUNDED_LIMIT:.3g} is allowed."
            )


def explained_names(checkpoint: Checkpoint, source: Checkpoint, transforms: Transforms) -> set[str]:
    """Return the embeddings that a rotation was found from, and the routers, which `router_problems` judges."""
    names = {name for _, name in _routers(checkpoint, source, transforms)}
    if transforms.stream.is_changed and (embedding := embedding_name(checkpoint)):
        names.add(embedding)
    return names


def maybe_transformed(changed: Sequence[str], checkpoint: Checkpoint, transforms: Transforms) -> list[str]:
    """Return those of the `changed` tensors that an exact transform could have changed. The rest are simply wrong.

    A transform changes one tensor to make up for another, and a tool treats its layers alike. So a tensor is wrong if
    nothing else in its layer has changed, or if it alone there is of a kind that has changed in no other layer.
    Embeddings, towers and prediction layers are never excused, since no pass could judge them.
    """
    num_layers = language_config(checkpoint.config).get("num_hidden_layers")
    changed = [name for name in changed if not (_is_outside(name) or is_for_prediction(name, num_layers))]
    if transforms.stream.is_changed:
        return changed
    norms = {basis.norm for basis in transforms.by_layer.values()}  # the experts make up for these; the rest may not
    of_kind = Counter(map(_kind, changed))
    odd_in_layer = Counter(layer_of(name) for name in changed if of_kind[_kind(name)] == 1 and name not in norms)
    in_layer = Counter(map(layer_of, changed))
    quantized_layers = set(map(layer_of, checkpoint.linears))  # rounding hides a mild change of scale there

    def has_counterpart(name: str) -> bool:
        layer = layer_of(name)
        if name in norms:
            return True
        if of_kind[_kind(name)] == 1:
            return odd_in_layer[layer] > 1
        is_norm = name in checkpoint.tensors and len(checkpoint.tensors[name].shape) == 1
        return in_layer[layer] > 1 or (is_norm and layer in quantized_layers)

    return list(filter(has_counterpart, changed))


def _is_outside(name: str) -> bool:
    return bool(BESIDE_THE_MODEL.search(name) or EMBEDDING.search(name.removesuffix(".weight")))


def _kind(name: str) -> str:
    return LAYER_NUMBER.sub(".N.", name, count=1)


def _routers(checkpoint: Checkpoint, source: Checkpoint, transforms: Transforms) -> Iterator[tuple[Layer, str]]:
    """Yield each layer with a changed basis, and its router's weight, if that is a plain map of the experts' input."""
    family = checkpoint.family
    if family is None or family.routing is None or family.before:
        return
    unquantized = set(checkpoint.others) & set(source.others)
    for layer in checkpoint.layers:
        name = tensor_name(layer.name, family.router)
        if layer.name in transforms.by_layer and name in unquantized:
            shape = checkpoint.tensors[name].shape
            if shape == source.tensors[name].shape and tuple(shape[1:]) == (layer.shape.hidden,):
                yield layer, name
