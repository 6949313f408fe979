"""How the linear modules outside the routed experts are written: as asked, as the source has them, or widened."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from moeq.checkpoint.layers import Linear
from moeq.checkpoint.module_groups import ModuleGroup
from moeq.checkpoint.reader import Checkpoint
from moeq.engines import FormatChoice
from moeq.errors import MoeqError
from moeq.families import language_config
from moeq.families.roles import Role, role_of
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.elements import BF16, E8M0, FP16, ElementType
from moeq.formats.fields import linear_codec, plain_weight
from moeq.formats.schemes import PLAIN, Scheme


@dataclass(frozen=True)
class LinearGroup:
    """A group of modules that is not simply copied, and how the output stores it."""

    group: ModuleGroup
    scheme: Scheme
    linears: Mapping[str, Linear]
    """How each module is written, by its name."""
    carried: bool
    """Whether the modules keep the source's codes and scales, or are only widened, so that nothing is chosen anew."""


def plan_linears(
    source: Checkpoint,
    groups: Sequence[ModuleGroup],
    asked: Mapping[ModuleGroup, Scheme],
    choice: FormatChoice,
    lossless: bool,
) -> Iterator[LinearGroup]:
    """Yield how each group is written that is `asked` for in a quantized scheme, or that the source quantized.

    The latter keeps its scheme if the output can declare it, and otherwise becomes bf16.
    """
    keeps, element = cache(choice.keeps), _model_element(source)
    for group in groups:
        if group in asked and asked[group].quantized:
            yield _stored_as(group, asked[group], choice.format, element, carried=False)
            continue
        for module in filter(source.linears.__contains__, group.modules):
            linear = source.linears[module]
            may_stay = group not in asked and group.role not in choice.format.unquantized_roles
            stays = may_stay and keeps(linear.scheme, role_of(module))
            if lossless and not stays and linear.scheme.weights.scale != E8M0:  # powers of two widen exactly
                raise MoeqError(
                    f"Format {choice.format.name} cannot declare {module} ({linear.scheme.name}), and widening it to "
                    "bf16 would round again. `moeq quantize` with the same scheme does that, and keeps the experts' "
                    "codes."
                )
            alone = replace(group, modules=(module,), shapes=(linear.shape,))
            yield _stored_as(alone, linear.scheme if stays else PLAIN[BF16], choice.format, element, carried=True)


def shared_as_routed(
    source: Checkpoint, groups: Sequence[ModuleGroup], choice: FormatChoice, flag: str
) -> dict[ModuleGroup, Scheme]:
    """Return the scheme of its layer's routed experts for each group of a shared expert, since `flag` asks for that."""
    layers = {layer.index: (layer, scheme) for layer, scheme in zip(source.layers, choice.schemes, strict=True)}
    schemes = {}
    for group in groups:
        if group.role != Role.SHARED or group.layer not in layers:
            continue
        layer, routed = layers[group.layer]
        if not routed.quantized:
            continue
        scheme, (rows, columns) = routed.without_kernel_traits(), group.shapes[0]
        sizes = replace(layer.shape, hidden=rows, intermediate=columns)
        if not choice.keeps(scheme, Role.SHARED) or choice.format.unsupported_reason(scheme, sizes):
            raise MoeqError(
                f"Format {choice.format.name} cannot hold {group.modules[0]} as {scheme}. Leave out {flag}."
            )
        schemes[group] = scheme
    return schemes


def _model_element(source: Checkpoint) -> ElementType:
    """Return the 16-bit type in which engines compute a model unless they are told another."""
    configs = source.config, language_config(source.config)
    declared = (config.get(key) for config in configs for key in ("dtype", "torch_dtype"))
    return FP16 if next(filter(None, declared), None) == "float16" else BF16


def _stored_as(
    group: ModuleGroup, scheme: Scheme, format: CheckpointFormat, model_element: ElementType, carried: bool
) -> LinearGroup:
    fields = format.linear_fields(scheme, model_element) if scheme.quantized else (plain_weight(BF16),)
    linears = {
        module: Linear(scheme, shape, linear_codec(fields, scheme, *shape))
        for module, shape in zip(group.modules, group.shapes, strict=True)
    }
    return LinearGroup(group, scheme, linears, carried)
