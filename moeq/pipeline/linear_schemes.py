"""The schemes of the linear modules outside the routed experts: shared experts, and those that the source quantized."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

from moeq.checkpoint.layers import Layer, Linear
from moeq.checkpoint.reader import Checkpoint
from moeq.engines import FormatChoice
from moeq.errors import MoeqError
from moeq.families import shared_expert_module
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.elements import BF16, E8M0
from moeq.formats.fields import linear_codec, plain_weight
from moeq.formats.schemes import PLAIN, Scheme
from moeq.pipeline.layer_schemes import engine_fuses_shared_expert
from moeq.pipeline.recipe import Recipe

log = logging.getLogger("moeq")


def choose_linears(source: Checkpoint, recipe: Recipe, choice: FormatChoice, lossless: bool) -> list[dict[str, Linear]]:
    """Return how each module that is not simply copied is written, in groups that share global scales.

    A module that the source quantized keeps its scheme if the output can declare it, and otherwise becomes bf16.
    """
    groups = []
    if not lossless and (recipe.shared_experts or engine_fuses_shared_expert(source, choice)):
        flag = "--shared-experts" if recipe.shared_experts else "--engine"
        groups = _shared_expert_groups(source, choice, flag)
    taken = {module for group in groups for module in group}
    source_schemes = {linear.scheme for linear in source.linears.values()}
    kept = {scheme for scheme in source_schemes if choice.keeps(scheme)}
    for module, linear in source.linears.items():
        if module in taken:
            continue
        scheme = linear.scheme if linear.scheme in kept else PLAIN[BF16]
        widens_exactly = linear.scheme.weights.scale == E8M0
        if lossless and not scheme.quantized and not widens_exactly:
            raise MoeqError(
                f"Format {choice.format.name} cannot declare {module} ({linear.scheme.name}), and widening it to "
                "bf16 would round again. `moeq quantize` with the same scheme does that, and keeps the experts' codes."
            )
        groups.append({module: _linear(choice.format, scheme, linear.shape)})
    return groups


def _shared_expert_groups(source: Checkpoint, choice: FormatChoice, flag: str) -> list[dict[str, Linear]]:
    """Return how to write each shared expert's modules, in the scheme of the routed experts of the same layer.

    Gate and up are one group, and down is another. `flag` is the one that asked for them to be quantized.
    """
    shapes = {name.removesuffix(".weight"): source.tensors[name].shape for name in source.others}
    shapes |= {module: linear.shape for module, linear in source.linears.items()}
    groups: dict[tuple[str, bool], dict[str, Linear]] = {}
    for layer, routed_scheme in zip(source.layers, choice.schemes, strict=True):
        if not routed_scheme.quantized:
            continue
        scheme = replace(routed_scheme, down_rotation=0)
        for module, (rows, columns) in _matrices_beside(layer, shapes):
            shared = shared_expert_module(module)
            if shared is None or shared.name != module:
                continue
            sizes = replace(layer.shape, hidden=rows, intermediate=columns)
            if scheme.static or not choice.keeps(scheme) or choice.format.unsupported_reason(scheme, sizes):
                raise MoeqError(f"Format {choice.format.name} cannot hold {module} as {scheme}. Leave out {flag}.")
            group = groups.setdefault((shared.expert, shared.is_down), {})
            group[module] = _linear(choice.format, scheme, (rows, columns))
    if not groups:
        log.warning("--shared-experts changes nothing: no quantized layer of this model has shared experts.")
    return list(groups.values())


def _matrices_beside(layer: Layer, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the name and shape of each matrix in the decoder layer that holds `layer`'s routed experts."""
    parent = layer.name.rpartition(".")[0]
    prefix = f"{parent}." if parent.endswith(str(layer.index)) else f"{layer.name}."
    for module, shape in shapes.items():
        if module.startswith(prefix) and len(shape) == 2:
            yield module, shape


def _linear(format: CheckpointFormat, scheme: Scheme, shape: tuple[int, int]) -> Linear:
    fields = format.fields(scheme) if scheme.quantized else (plain_weight(BF16),)
    return Linear(scheme, shape, linear_codec(fields, scheme, *shape))
