"""Finding a checkpoint's MoE layers, from its headers alone."""

import re

from moeq.checkpoint.expert_counts import EXPERT_NUMBER, check_count, count_of_layer, first_bank, numbered_experts
from moeq.checkpoint.layers import BESIDE_THE_MODEL, IN_ATTENTION, LAYER_NUMBER, Layer, natural_order
from moeq.errors import MoeqError
from moeq.families import Family, language_config
from moeq.families.family import tensor_name
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.stored_layer import is_stored
from moeq.formats.codec import ExpertCodec
from moeq.formats.dtypes import WEIGHT_ELEMENTS
from moeq.formats.fields import check_stored
from moeq.formats.naming import NAMINGS, ExpertNaming
from moeq.json_types import Json

OF_ANY_FAMILY = ("per-expert", "per-expert-gateless", "fused", "fused-transposed", "fused-gateless", "mlx")
"""The namings in which transformers, quantizers and mlx-lm save experts, whatever their family's own naming is."""
STEMS = {weight_name.stem for naming in NAMINGS.values() for weight_name in naming.weight_names}
STACKS = "|".join(re.escape(stem) for stem in sorted(STEMS) if "experts" not in stem)
STACK = re.compile(rf"(?P<block>.+?)(?<!shared_experts)\.({STACKS})(\.weight|\.weight_packed)?")
"""The pattern of the tensor names that mean routed experts only if the tensor has three axes."""
PROJECTIONS = "|".join(sorted({stem.rpartition(".")[2] for stem in STEMS}))
OF_A_MATRIX = re.compile(rf"\.(experts\.((?P<expert>\d{{1,9}})\.|mlp\.)?({PROJECTIONS})|{STACKS})([._]|$)")
"""The pattern of what follows a block's name in a tensor of an expert's matrix, under any naming."""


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
        index = _layer_index(block)
        count = _count_experts(metadata, config, family, block, names)
        codec = _read_layer(metadata, config, format, block, namings, count)
        if codec is None:
            raise MoeqError(_unmatched_message(metadata, format, block, names, namings))
        codec = known_codecs.setdefault(codec, codec)  # so that the layouts of equal layers are traced only once
        _check_tensors(metadata, block, names, codec)
        if not numbered_experts(names):
            stored = codec.shape.count
            check_count(block, count_of_layer(config, index, stored), stored, _router_rows(metadata, family, block))
        layers.append(Layer(block, index, codec))
    return sorted(layers, key=lambda layer: natural_order(layer.name))


def _find_blocks(metadata: CheckpointMetadata, family: Family | None) -> dict[str, list[str]]:
    """Return the name of everything that looks like an MoE block, with the tensors that look like its experts'."""
    blocks: dict[str, list[str]] = {}
    for name, tensor in metadata.tensors.items():
        if ".experts." in name:
            if not IN_ATTENTION.search(name):
                blocks.setdefault(name.partition(".experts.")[0], []).append(name)
        elif len(tensor.shape) == 3 and (stack := STACK.fullmatch(name)):
            blocks.setdefault(stack["block"], []).append(name)
    if stacked := {block for block, names in blocks.items() if ".experts." not in names[0]}:
        for name in metadata.tensors:  # their scales, biases and zero points
            stack = STACK.fullmatch(name.rpartition(".")[0])
            if stack and stack["block"] in stacked and not STACK.fullmatch(name):
                blocks[stack["block"]].append(name)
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
    if family is not None:
        own = [NAMINGS[name] for name in family.namings]
        others = [NAMINGS[name] for name in OF_ANY_FAMILY if NAMINGS[name].gated == own[0].gated]
        # No shape shows that rows alternate, so under the family's own names they always do.
        alternating = {naming.weight_names[0].stem for naming in own if naming.weight_names[0].interleaved}
        return own + [naming for naming in others if naming.weight_names[0].stem not in alternating]

    # Gated and gateless experts share the name of down_proj, so only a gate tells those namings apart.
    has_gate = any(".gate_" in name for names in blocks.values() for name in names)
    return [
        naming
        for naming in NAMINGS.values()
        if naming.gated == has_gate or not naming.weight_names[-1].stem.endswith("down_proj")
    ]


def _router_rows(metadata: CheckpointMetadata, family: Family | None, block: str) -> int | None:
    router = metadata.tensors.get(tensor_name(block, family.router if family else "gate.weight"))
    return router.shape[0] if router and router.shape else None


def _count_experts(
    metadata: CheckpointMetadata, config: Json, family: Family | None, block: str, names: list[str]
) -> int | None:
    """Return how many experts a block should have, by the config or else by its tensors' numbers, if either says."""
    numbered, rows = numbered_experts(names), _router_rows(metadata, family, block)
    if numbered and (first := first_bank(config, numbered)):
        return first
    count = count_of_layer(config, _layer_index(block), numbered)
    # If experts are only missing, the check of the tensors names them.
    if count and numbered and (count < numbered or rows == numbered or count > len(metadata.tensors)):
        check_count(block, count, numbered, rows)
    return count or numbered


def _read_layer(
    metadata: CheckpointMetadata,
    config: Json,
    format: CheckpointFormat,
    block: str,
    namings: list[ExpertNaming],
    count: int | None,
) -> ExpertCodec | None:
    """Return the codec of the first naming that a block's tensors fit, or else of the first that they nearly fit."""
    nearest = None
    for naming in namings:
        codec = format.read_layer(metadata, block, naming, count)
        if codec is None or _is_on_its_side(codec, config):
            continue
        if is_stored(codec, block, metadata):
            return codec
        if nearest is None and (format.kernel_ready or _codes_match(metadata, block, codec)):
            nearest = codec
    return nearest


def _is_on_its_side(codec: ExpertCodec, config: Json) -> bool:
    """Return whether a stack's axes are the other way round. Unless it joins gate and up, its shapes fit both ways."""
    first, shape = codec.weight_names[0], codec.shape
    either_way = first.stacked and len(first.projections) == 1
    return either_way and shape.intermediate == config.get("hidden_size") != shape.hidden


def _codes_match(metadata: CheckpointMetadata, block: str, codec: ExpertCodec) -> bool:
    """Return whether the codes that a block has in stacks are of the shapes that `codec` calls for.

    Fused namings share their tensor names, and either tensor may be square, so only the pair tells them apart.
    """
    wanted = codec.tensors(block)
    stacks = [one.module(block) + fields[0].suffix for one, fields in codec.fields if not one.per_expert]
    return all(metadata.tensors[name].shape == wanted[name].shape for name in stacks if name in metadata.tensors)


def _check_tensors(metadata: CheckpointMetadata, block: str, names: list[str], codec: ExpertCodec) -> None:
    """Refuse a block whose experts' matrices have other tensors than its codec calls for.

    What lies among the experts and is no part of their matrices, such as a router's bias or a second bank, is let be.
    """
    expected = codec.tensors(block)
    check_stored(expected, metadata.tensors)
    for name in names:
        matrix = None if name in expected else OF_A_MATRIX.match(name, len(block))
        if matrix and int(matrix["expert"] or 0) < codec.shape.count:
            raise MoeqError(
                f"Tensor {name} lies among the experts, but is no part of {codec.shape.count} {codec.scheme.name} "
                "experts. moeq will not drop it or guess its meaning: start from the unquantized model."
            )


def _unmatched_message(
    metadata: CheckpointMetadata, format: CheckpointFormat, block: str, names: list[str], namings: list[ExpertNaming]
) -> str:
    """Return the message that refuses a block whose experts match none of `namings`."""
    if not names:
        return f"{block} has a router and no experts. The checkpoint is incomplete: fetch or export it again."
    largest = max(names, key=lambda name: metadata.tensors[name].nbytes)
    tensor, method = metadata.tensors[largest], metadata.quantization.get("quant_method")
    if not tensor.nbytes:
        return f"Tensor {largest} is empty, as when a trainer saves without gathering the weights. Export it again."
    experts = f"The experts of {block}, such as {largest} ({tensor}),"
    if format.quant_method is None and tensor.dtype not in WEIGHT_ELEMENTS:
        declared = f"quant_method {method!r}, which moeq cannot read" if method else "no quant_method"
        return (
            f"{experts} are quantized. config.json has {declared}, and the tensors alone do not show their values. "
            "Start from the unquantized model."
        )
    cause = "their names or shapes are unusual"
    if EXPERT_NUMBER.search(largest):
        down = namings[0].per_expert.weight_names[-1].module(block)
        cause = f"the weight or scale of {down} is missing, or {cause}"
    elif len(tensor.shape) == 2:
        cause = f"config.json does not say how many there are, or {cause}"
    weights = f"quant_method {method}" if method else "unquantized weights"
    return (
        f"{experts} match no form that moeq knows for {weights}: {cause}. "
        "Fetch the checkpoint again, or start from the publisher's own."
    )
