"""Finds the MoE layers and the other quantized modules, from headers alone."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from moeq.errors import MoeqError
from moeq.families import Family, expert_count, language_config
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.codec import ExpertCodec
from moeq.formats.fields import MatrixCodec, check_stored, fields_as_found, linear_codec, logical_shape
from moeq.formats.moe import ExpertShape
from moeq.formats.naming import NAMINGS, ExpertNaming
from moeq.formats.schemes import Scheme
from moeq.json_types import Json

EXPERT_NUMBER = re.compile(r"\.experts\.(\d{1,9})\.")
LAYER_NUMBER = re.compile(r"(?:^|\.)(\d{1,9})(?:\.|$)")
BESIDE_THE_MODEL = re.compile(r"(^|[._])(mtp|nextn|vision|visual|audio|talker)([._]|$)")
STACKED = [
    f".{weight_name.stem}.weight"
    for form in NAMINGS.values()
    for weight_name in form.weight_names
    if "experts" not in weight_name.stem
]
"""Endings that mean experts only on a tensor with three axes."""


@dataclass(frozen=True)
class Layer:
    """The routed experts of one MoE block. `name` is the block's, and `index` is its decoder layer's."""

    name: str
    index: int
    codec: ExpertCodec

    @property
    def scheme(self) -> Scheme:
        return self.codec.scheme

    @property
    def shape(self) -> ExpertShape:
        return self.codec.shape

    def describe(self, expert: int, projection: str) -> str:
        """Names one matrix of one expert for the user, by the tensor that holds it."""
        weight_name, fields = next(
            (weight_name, fields) for weight_name, fields in self.codec.fields if projection in weight_name.projections
        )
        tensor = weight_name.module(self.name, expert) + fields[0].suffix
        return f"Tensor {tensor}" + ("" if weight_name.per_expert else f" (expert {expert}, {projection})")


@dataclass(frozen=True)
class Linear:
    """A quantized module outside the routed experts."""

    scheme: Scheme
    shape: tuple[int, int]
    codec: MatrixCodec


def natural_order(name: str) -> list[str | int]:
    """Returns a sort key that puts layers.2 before layers.10."""
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"(\d{1,9})", name))]


def find_layers(metadata: CheckpointMetadata, format: CheckpointFormat, family: Family | None) -> list[Layer]:
    """Returns the model's MoE layers. What looks like experts and matches no form is refused, never passed over."""
    config = language_config(metadata.documents["config.json"])
    blocks = {block: names for block, names in _blocks(metadata, family).items() if not _is_extra(block, config)}
    forms = _forms(family, (name for names in blocks.values() for name in names))
    layers: list[Layer] = []
    known: dict[ExpertCodec, ExpertCodec] = {}
    for block, names in blocks.items():
        index = _layer_index(block)
        numbered = max((int(match[1]) + 1 for name in names if (match := EXPERT_NUMBER.search(name))), default=None)
        count = expert_count(config, index) or numbered
        if count and count > len(metadata.tensors) and numbered:
            raise MoeqError(f"config.json promises {count} experts, and {block} has {numbered}. Fetch both again.")
        for form in forms:
            codec = format.read_layer(metadata, block, form, count)
            if codec is None:
                continue
            codec = known.setdefault(codec, codec)  # equal layers share one, and so trace its layouts once
            if _fits(codec, form, metadata, block):
                break
        else:
            raise MoeqError(_unmatched(block, names, forms, metadata))
        expected = codec.tensors(block)
        check_stored(expected, metadata.tensors)
        if count and count != codec.shape.count:
            raise MoeqError(f"config.json says {count} experts, but {block} has {codec.shape.count}. Fetch both again.")
        if stray := next((name for name in names if name not in expected), None):
            raise MoeqError(
                f"Tensor {stray} lies among the experts, but is no part of {codec.shape.count} {codec.scheme.name} "
                "experts. moeq will not drop it or guess its meaning: start from the unquantized model."
            )
        layers.append(Layer(block, index, codec))
    return sorted(layers, key=lambda layer: natural_order(layer.name))


def _blocks(metadata: CheckpointMetadata, family: Family | None) -> dict[str, list[str]]:
    """Returns everything that looks like an MoE block, with the tensors that look like its experts'."""
    blocks: dict[str, list[str]] = {}
    for name, tensor in metadata.tensors.items():
        block, found, _ = name.partition(".experts.")
        if found:
            blocks.setdefault(block, []).append(name)
        elif len(tensor.shape) == 3 and (suffix := next(filter(name.endswith, STACKED), None)):
            blocks.setdefault(name.removesuffix(suffix), []).append(name)
    if family is not None:  # a router without experts is a layer that has lost them
        places, ending = {_without_number(block) for block in blocks}, f".{family.router}"
        for block in (name.removesuffix(ending) for name in metadata.tensors if name.endswith(ending)):
            if _without_number(block) in places:
                blocks.setdefault(block, [])
    return blocks


def _without_number(block: str) -> str:
    return LAYER_NUMBER.sub("..", block, count=1)


def _layer_index(block: str) -> int:
    match = LAYER_NUMBER.search(block)
    return int(match[1]) if match else 0


def _is_extra(block: str, config: Json) -> bool:
    """Says whether a block belongs to a multi-token prediction layer or a tower, which are kept as they are."""
    depth = config.get("num_hidden_layers")
    return bool(BESIDE_THE_MODEL.search(block)) or (type(depth) is int and _layer_index(block) >= depth)


def _forms(family: Family | None, names: Iterable[str]) -> list[ExpertNaming]:
    """Returns the forms in which the experts may be stored, the likeliest first."""
    if family is not None:
        own = [NAMINGS[name] for name in family.namings]
        return [*own, *(form for form in (NAMINGS["per-expert"], NAMINGS["fused"]) if form.gated == own[0].gated)]
    has_gate = any(".gate_proj." in name for name in names)
    return [form for form in NAMINGS.values() if form.gated == has_gate or not _is_per_expert_proj(form)]


def _is_per_expert_proj(form: ExpertNaming) -> bool:
    return form.weight_names[-1].stem == NAMINGS["per-expert"].weight_names[-1].stem


def _fits(codec: ExpertCodec, form: ExpertNaming, metadata: CheckpointMetadata, block: str) -> bool:
    """Says whether the stored shapes are this form's.

    Fused forms share their names, and either tensor may be square, so only the pair tells them apart.
    """
    if codec.weight_names[0] != form.weight_names[0] or form.weight_names[0].per_expert:
        return True
    found = [(metadata.tensors.get(name), wanted) for name, wanted in codec.tensors(block).items()]
    return all(tensor is None or tensor.shape == wanted.shape for tensor, wanted in found)


def _unmatched(block: str, names: list[str], forms: list[ExpertNaming], metadata: CheckpointMetadata) -> str:
    if not names:
        return f"{block} has a router and no experts. The checkpoint is incomplete: fetch or export it again."
    method = metadata.quantization.get("quant_method")
    down = forms[0].per_expert.weight_names[-1].module(block) if EXPERT_NUMBER.search(names[0]) else None
    weights = f"quant_method {method}" if method else "unquantized weights"
    hint = f"the weight or scale of {down} is missing, or " if down else ""
    return (
        f"The experts of {block}, such as {names[0]} ({metadata.tensors[names[0]]}), match no form that moeq knows for "
        f"{weights}: {hint}their names or shapes are unusual. "
        "Fetch the checkpoint again, or start from the publisher's own."
    )


def find_linears(metadata: CheckpointMetadata, format: CheckpointFormat, names: Iterable[str]) -> dict[str, Linear]:
    """Returns the quantized modules that own any of the tensors `names`."""
    linears = {}
    for module in dict.fromkeys(name.rpartition(".")[0] for name in names):
        if metadata.plain_scheme(f"{module}.weight") or (scheme := format.parse_config(metadata, module)) is None:
            continue
        fields = fields_as_found(format.fields(scheme), module, metadata.tensors)
        codes = metadata.tensors.get(module + fields[0].suffix)
        if codes is None or len(codes.shape) != 2 or not codes.nbytes:
            raise MoeqError(f"{module} has scales, but no matrix {fields[0].suffix[1:]}. Fetch the checkpoint again.")
        shape = logical_shape(fields[0], scheme, codes)
        codec = linear_codec(fields, scheme, *shape)
        check_stored({module + suffix: wanted for suffix, wanted in codec.types.items()}, metadata.tensors)
        linears[module] = Linear(scheme, shape, codec)
    return linears
