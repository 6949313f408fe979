"""Finding a checkpoint's MoE layers and its other quantized modules, from its headers alone."""

import re
from collections.abc import Iterable, Iterator

from moeq.checkpoint.layers import BESIDE_THE_MODEL, LAYER_NUMBER, Layer, Linear, natural_order
from moeq.errors import MoeqError
from moeq.families import Family, expert_count, language_config
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.codec import ExpertCodec
from moeq.formats.fields import check_stored, fields_as_found, linear_codec, matrix_shape
from moeq.formats.naming import NAMINGS, ExpertNaming
from moeq.json_types import Json

EXPERT_NUMBER = re.compile(r"\.experts\.(\d{1,9})\.")
STACKED_SUFFIXES = [
    f".{weight_name.stem}.weight"
    for naming in NAMINGS.values()
    for weight_name in naming.weight_names
    if "experts" not in weight_name.stem
]
"""The endings of tensor names that mean routed experts only if the tensor has three axes."""


def find_layers(metadata: CheckpointMetadata, format: CheckpointFormat, family: Family | None) -> list[Layer]:
    """Return a model's MoE layers, in order.

    Tensors that look like experts and match no naming are refused, never passed over.
    """
    config = language_config(metadata.documents["config.json"])
    blocks = _find_blocks(metadata, family)
    blocks = {block: names for block, names in blocks.items() if not _is_beside_the_model(block, config)}
    namings = _possible_namings(family, blocks)

    layers = []
    known_codecs: dict[ExpertCodec, ExpertCodec] = {}
    for block, names in blocks.items():
        count = _count_experts(metadata, config, block, names)
        codec = next(_matching_codecs(metadata, format, block, namings, count, known_codecs), None)
        if codec is None:
            raise MoeqError(_unmatched_message(metadata, block, names, namings))
        _check_layer(metadata, block, names, codec, count)
        layers.append(Layer(block, _layer_index(block), codec))
    return sorted(layers, key=lambda layer: natural_order(layer.name))


def find_linears(metadata: CheckpointMetadata, format: CheckpointFormat, names: Iterable[str]) -> dict[str, Linear]:
    """Return the quantized modules that own any of the tensors `names`, by module name."""
    linears = {}
    for module in dict.fromkeys(name.rpartition(".")[0] for name in names):
        if metadata.plain_scheme(f"{module}.weight"):
            continue
        scheme = format.parse_config(metadata, module)
        if scheme is None:
            continue
        fields = fields_as_found(format.fields(scheme), module, metadata.tensors)
        codes = metadata.tensors.get(module + fields[0].suffix)
        if codes is None or len(codes.shape) != 2 or not codes.nbytes:
            raise MoeqError(f"{module} has scales, but no matrix {fields[0].suffix[1:]}. Fetch the checkpoint again.")
        shape = matrix_shape(fields[0], scheme, codes)
        codec = linear_codec(fields, scheme, *shape)
        check_stored({module + suffix: wanted for suffix, wanted in codec.types.items()}, metadata.tensors)
        linears[module] = Linear(scheme, shape, codec)
    return linears


def _find_blocks(metadata: CheckpointMetadata, family: Family | None) -> dict[str, list[str]]:
    """Return the name of everything that looks like an MoE block, with the tensors that look like its experts'."""
    blocks: dict[str, list[str]] = {}
    for name, tensor in metadata.tensors.items():
        if ".experts." in name:
            blocks.setdefault(name.partition(".experts.")[0], []).append(name)
        elif len(tensor.shape) == 3 and (suffix := next(filter(name.endswith, STACKED_SUFFIXES), None)):
            blocks.setdefault(name.removesuffix(suffix), []).append(name)
    if family is None:
        return blocks

    # A router that lies where other layers have an MoE block marks a layer that has lost its experts.
    places = {_without_layer_index(block) for block in blocks}
    router_suffix = f".{family.router}"
    for name in metadata.tensors:
        block = name.removesuffix(router_suffix)
        if name.endswith(router_suffix) and _without_layer_index(block) in places:
            blocks.setdefault(block, [])
    return blocks


def _without_layer_index(block: str) -> str:
    return LAYER_NUMBER.sub("..", block, count=1)


def _layer_index(block: str) -> int:
    match = LAYER_NUMBER.search(block)
    return int(match[1]) if match else 0


def _is_beside_the_model(block: str, config: Json) -> bool:
    """Return whether a block belongs to a multi-token prediction layer or a tower, which are kept as they are."""
    if BESIDE_THE_MODEL.search(block):
        return True
    num_layers = config.get("num_hidden_layers")
    return type(num_layers) is int and _layer_index(block) >= num_layers


def _possible_namings(family: Family | None, blocks: dict[str, list[str]]) -> list[ExpertNaming]:
    """Return the namings under which a model's experts may be stored, the likeliest first."""
    per_expert, fused = NAMINGS["per-expert"], NAMINGS["fused"]
    if family is not None:
        own = [NAMINGS[name] for name in family.namings]
        saved_by_transformers = [naming for naming in (per_expert, fused) if naming.gated == own[0].gated]
        return own + saved_by_transformers

    # Gated and gateless experts share the name of down_proj, so only a gate_proj tells those namings apart.
    has_gate = any(".gate_proj." in name for names in blocks.values() for name in names)
    down_proj = per_expert.weight_names[-1].stem
    return [
        naming for naming in NAMINGS.values() if naming.gated == has_gate or naming.weight_names[-1].stem != down_proj
    ]


def _count_experts(metadata: CheckpointMetadata, config: Json, block: str, names: list[str]) -> int | None:
    """Return how many experts a block should have, by the config or else by its tensors' numbers, if either says."""
    matches = filter(None, map(EXPERT_NUMBER.search, names))
    numbered = max((int(match[1]) + 1 for match in matches), default=None)
    count = expert_count(config, _layer_index(block)) or numbered
    if count and numbered and count > len(metadata.tensors):
        raise MoeqError(f"config.json promises {count} experts, and {block} has {numbered}. Fetch both again.")
    return count


def _matching_codecs(
    metadata: CheckpointMetadata,
    format: CheckpointFormat,
    block: str,
    namings: list[ExpertNaming],
    count: int | None,
    known_codecs: dict[ExpertCodec, ExpertCodec],
) -> Iterator[ExpertCodec]:
    """Yield a codec for each of `namings` that a block's tensors match.

    Equal layers get the same object from `known_codecs`, so that its layouts are traced only once.
    """
    for naming in namings:
        codec = format.read_layer(metadata, block, naming, count)
        if codec is None:
            continue
        codec = known_codecs.setdefault(codec, codec)
        if _shapes_match(metadata, block, naming, codec):
            yield codec


def _shapes_match(metadata: CheckpointMetadata, block: str, naming: ExpertNaming, codec: ExpertCodec) -> bool:
    """Return whether a block's stored shapes are those of `naming`.

    Fused namings share their tensor names, and either tensor may be square, so only the pair tells them apart.
    """
    first = naming.weight_names[0]
    if first.per_expert or codec.weight_names[0] != first:
        return True
    for name, wanted in codec.tensors(block).items():
        if name in metadata.tensors and metadata.tensors[name].shape != wanted.shape:
            return False
    return True


def _check_layer(
    metadata: CheckpointMetadata, block: str, names: list[str], codec: ExpertCodec, count: int | None
) -> None:
    """Refuse a block whose expert tensors are not exactly those that its codec and its expert count call for."""
    expected = codec.tensors(block)
    check_stored(expected, metadata.tensors)
    if count and count != codec.shape.count:
        raise MoeqError(f"config.json says {count} experts, but {block} has {codec.shape.count}. Fetch both again.")
    for name in names:
        if name not in expected:
            raise MoeqError(
                f"Tensor {name} lies among the experts, but is no part of {codec.shape.count} {codec.scheme.name} "
                "experts. moeq will not drop it or guess its meaning: start from the unquantized model."
            )


def _unmatched_message(metadata: CheckpointMetadata, block: str, names: list[str], namings: list[ExpertNaming]) -> str:
    """Return the message that refuses a block whose experts match none of `namings`."""
    if not names:
        return f"{block} has a router and no experts. The checkpoint is incomplete: fetch or export it again."
    method = metadata.quantization.get("quant_method")
    weights = f"quant_method {method}" if method else "unquantized weights"
    cause = "their names or shapes are unusual"
    if EXPERT_NUMBER.search(names[0]):
        down = namings[0].per_expert.weight_names[-1].module(block)
        cause = f"the weight or scale of {down} is missing, or {cause}"
    return (
        f"The experts of {block}, such as {names[0]} ({metadata.tensors[names[0]]}), match no form that moeq knows for "
        f"{weights}: {cause}. Fetch the checkpoint again, or start from the publisher's own."
    )
