"""Where a layer's input scales can go: the norm that feeds its experts, and every other matrix that reads that norm.

No table of families says so. A few tokens go through the model's own forward, which shows the norm and its readers.
They then go through again with scales folded in, and the folds are used only if the model computes the same.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.record import NormFold
from moeq.checkpoint.smoothed import scale_tensor
from moeq.checkpoint.to_torch import load_tensor
from moeq.modeling.layerwise import LayerActivations, LayerwiseModel
from moeq.modeling.taps import Taps

PROBE_TOKENS = 64
TOLERANCE = 2.0**-14
"""The relative difference up to which the two runs are the same: under a bf16's rounding, and over a float32's."""


class Call(NamedTuple):
    """What a module read and returned for the first token."""

    input: Tensor
    output: Tensor | None
    offset: int
    """For a norm, 1 if it multiplies by one plus its weight."""


@torch.no_grad()
def find_norm_folds(model: LayerwiseModel, windows: Tensor) -> dict[str, NormFold]:
    """Return the fold of each MoE layer that reads a norm, by name, or none at all if folding changes the model."""
    tokens, source = windows[:1, :PROBE_TOKENS], model.checkpoint
    shapes = source.other_shapes
    candidates = {layer.name: _candidates(layer, shapes) for layer in source.layers}

    calls: dict[str, Call] = {}
    with ExitStack() as hooks:
        taps = Taps(model.meta_model.model)
        for name in (name for names in candidates.values() for name in names):
            if module := taps.module(name.removesuffix(".weight")):
                hooks.enter_context(module.register_forward_hook(partial(_record_call, calls, name)))
        expected, inputs = _probe(model, tokens, scales={})

    found = {name: _fold(name, x, candidates[name], calls, shapes) for name, x in inputs.items()}
    folds = {name: fold for name, fold in found.items() if fold is not None}
    scales = {name: _probe_scales(len(inputs[name])) for name in folds}
    with model.reading(_folded_reader(model, folds, scales)):
        folded, _ = _probe(model, tokens, scales)
    return folds if all(map(_agree, folded, expected)) else {}


def _candidates(layer: Layer, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Return the weights in a layer's decoder layer that have the shape of its norm, or of a reader of that."""
    weights = (name for name in shapes if name.startswith(layer.decoder_prefix) and name.endswith(".weight"))
    return [name for name in weights if len(shapes[name]) <= 2 and shapes[name][-1:] == (layer.shape.hidden,)]


def _record_call(calls: dict[str, Call], name: str, module: nn.Module, args: tuple, output: object) -> None:
    if not args or not isinstance(args[0], Tensor) or not args[0].numel():
        return
    is_norm = isinstance(output, Tensor) and output.shape == args[0].shape
    is_norm = is_norm and all(parameter.dim() == 1 for parameter in module.parameters())
    calls.pop(name, None)  # the order is that of the calls
    if not is_norm:
        calls[name] = Call(_first_row(args[0]), None, 0)
        return
    assert isinstance(output, Tensor)
    with ExitStack() as restore:
        for parameter in module.parameters():
            restore.callback(setattr, parameter, "data", parameter.data)
            parameter.data = torch.zeros_like(parameter)
        offset = int(module.forward(*args).any())
    calls[name] = Call(_first_row(args[0]), _first_row(output), offset)


def _first_row(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])[0].float().clone()


def _fold(
    block: str, x: Tensor, candidates: list[str], calls: Mapping[str, Call], shapes: Mapping[str, tuple[int, ...]]
) -> NormFold | None:
    """Return the fold for experts whose first input was x [H]. A block may use a router's weight without calling it."""
    norms = [name for name, call in calls.items() if name in candidates and _is_same(call.output, x)]
    if not norms:
        return None
    matrices = [name for name in candidates if len(shapes[name]) == 2]
    readers = [
        name for name in matrices if (_is_same(calls[name].input, x) if name in calls else name.startswith(f"{block}."))
    ]
    bias = norms[-1].removesuffix("weight") + "bias"
    return NormFold(norms[-1], bias if bias in shapes else None, calls[norms[-1]].offset, readers)


def _is_same(row: Tensor | None, x: Tensor) -> bool:
    return row is not None and row.equal(x)


def _probe_scales(size: int) -> Tensor:
    """Return random powers of two, which change no other bit of a product."""
    return 2.0 ** torch.randint(-2, 3, (size,), generator=torch.Generator().manual_seed(0))


def _folded_reader(
    model: LayerwiseModel, folds: Mapping[str, NormFold], scales: Mapping[str, Tensor]
) -> Callable[[str], Tensor]:
    """Return a function that reads the model's tensors with `scales` folded in, in float32."""
    layer_of = {name: layer for layer, fold in folds.items() for name in fold.tensors}

    def read(name: str) -> Tensor:
        tensor = load_tensor(model.checkpoint, name)
        if name not in layer_of:
            return tensor
        return scale_tensor(folds[layer_of[name]], name, tensor.float(), scales[layer_of[name]])

    return read


def _probe(
    model: LayerwiseModel, tokens: Tensor, scales: Mapping[str, Tensor]
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Run the model with a cheap stand-in for its experts, and return all that it computes and each layer's first x.

    The stand-in divides its input by the layer's `scales`, as smoothed experts do.
    """
    results, inputs = [], {}
    with model.start(tokens) as forward:
        for step in forward.steps:
            if isinstance(step, LayerActivations):
                inputs[step.layer.name] = _first_row(step.x)
                x = step.x / scales[step.layer.name].to(step.x.device) if step.layer.name in scales else step.x
                step.output = x.tanh()
                results += [x, step.topk_ids, step.topk_weights]
            else:
                results += _tensors(forward.hidden_states.outputs)
    return results, inputs


def _tensors(tree: object) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def _agree(found: Tensor, expected: Tensor) -> bool:
    found, expected = found.double().nan_to_num(0, 0, 0), expected.double().nan_to_num(0, 0, 0)  # masks hold infinity
    return bool((found - expected).norm() <= TOLERANCE * expected.norm())
