"""Finds, from headers alone, why a checkpoint cannot be loaded as the model that its config describes.

Only contradictions count: of a tensor with the config, or of one layer with another. No list says which tensors a
family has, so towers, MTP layers, dense layers and hybrid models need no exceptions.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count

from moeq.checkpoint.layers import LAYER_NUMBER, Layer
from moeq.families import Family, LayerConfig, language_config, layer_config
from moeq.families.family import tensor_name
from moeq.json_types import Json

Shapes = Mapping[str, tuple[int, ...]]
Decoder = dict[tuple[str, int], dict[str, tuple[int, ...]]]
"""For each decoder layer, such as ("model.layers.", 3), the shapes of its tensors by their names inside it."""

LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layers")
"""The least one counts: LongCat's num_hidden_layers is that of its attentions, two to a layer."""
HIDDEN_AXES = {
    "self_attn.q_proj.weight": 1,
    "self_attn.k_proj.weight": 1,
    "self_attn.v_proj.weight": 1,
    "self_attn.o_proj.weight": 0,
    "input_layernorm.weight": 0,
    "post_attention_layernorm.weight": 0,
}
"""The common tensors of a decoder layer, each with its axis of length hidden_size."""
GENERATES = re.compile("ForCausalLM|ForConditionalGeneration")
"""The architectures that have a head. A classifier or a bare decoder has none."""
KV_SHARING = ("attention_k_eq_v", "num_kv_shared_layers", "use_cla")
"""With one of these set, some layers have no k_proj or v_proj of their own."""


def loading_problems(config: Json, family: Family | None, layers: Sequence[Layer], shapes: Shapes) -> Iterator[str]:
    """Yields each reason as a clause. `shapes` are the logical shapes of all tensors but the routed experts'."""
    text_config = language_config(config)
    decoder = _decoder_layers(layers, shapes)
    yield from _ungathered(shapes)
    yield from _missing_layers(text_config, decoder)
    if family is None:  # an unknown model may mean something else by the same names
        return
    yield from _wrong_vocabulary(text_config, layers[0], shapes)
    yield from _missing_vocabulary(config, shapes)
    for layer in layers:
        settings = layer_config(config, layer.index)
        yield from _wrong_experts(settings, family, layer)
        yield from _wrong_router(settings, family, layer, shapes)
        yield from _too_few_experts(text_config, layer)
    if (depth := _depth(text_config)) is not None:
        decoder = {place: tensors for place, tensors in decoder.items() if place[1] < depth}
    yield from _wrong_hidden_size(text_config, decoder)
    yield from _missing_tensors(text_config, family, layers, decoder)


def _split(name: str) -> tuple[str, int, str] | None:
    """Splits model.layers.3.mlp into "model.layers.", 3 and "mlp"."""
    match = LAYER_NUMBER.search(name)
    return (name[: match.start(1)], int(match[1]), name[match.end() :]) if match else None


def _decoder_layers(layers: Sequence[Layer], shapes: Shapes) -> Decoder:
    """Groups the tensors of the stacks of layers that hold experts, which leaves out towers."""
    decoder: Decoder = {parts[:2]: {} for layer in layers if (parts := _split(layer.name))}
    stacks = {stack for stack, _ in decoder}
    for name, shape in shapes.items():
        if (parts := _split(name)) and parts[0] in stacks:
            decoder.setdefault(parts[:2], {})[parts[2]] = shape
    return decoder


def _depth(config: Json) -> int | None:
    return min((config[key] for key in LAYER_COUNTS if type(config.get(key)) is int), default=None)


def _ungathered(shapes: Shapes) -> Iterator[str]:
    """Finds weights that a trainer did not gather: ZeRO-3 leaves them with shape [0], and FSDP leaves them flat."""
    for name, shape in shapes.items():
        is_matrix = name.endswith(("_proj.weight", "embed_tokens.weight", "lm_head.weight"))
        if (name.endswith(".weight") and shape == (0,)) or (is_matrix and len(shape) < 2):
            yield f"tensor {name} has shape {list(shape)}, as when a trainer saves without gathering the weights"


def _missing_layers(config: Json, decoder: Decoder) -> Iterator[str]:
    depth, stored = _depth(config), {index for _, index in decoder}
    first_missing = next(index for index in count() if index not in stored)
    if decoder and depth is not None and first_missing < depth:
        present = sum(index < depth for index in stored)
        yield f"config.json says {depth} layers, but the files hold {present}, and nothing of layer {first_missing}"


def _wrong_vocabulary(config: Json, layer: Layer, shapes: Shapes) -> Iterator[str]:
    """Checks the embedding beside the decoder layers, and the head beside that."""
    vocabulary, hidden, parts = config.get("vocab_size"), config.get("hidden_size"), _split(layer.name)
    if parts is None or type(vocabulary) is not int or type(hidden) is not int:
        return
    model = parts[0].removesuffix("layers.")
    for name in (f"{model}embed_tokens.weight", f"{model.removesuffix('model.')}lm_head.weight", "lm_head.weight"):
        if name in shapes and shapes[name] != (vocabulary, hidden):
            yield f"tensor {name} is {list(shapes[name])}, but vocab_size is {vocabulary} and hidden_size is {hidden}"


def _missing_vocabulary(config: Json, shapes: Shapes) -> Iterator[str]:
    """Finds a language model with no embedding, or with no head though it is not tied. Their names differ by family."""
    text_config = language_config(config)
    vocabulary = text_config.get("unpadded_vocab_size") or text_config.get("vocab_size")
    if type(vocabulary) is not int or not GENERATES.search(str(config.get("architectures"))):
        return
    outside = [shape for name, shape in shapes.items() if not LAYER_NUMBER.search(name)]
    found = sum(len(shape) == 2 and max(shape) >= vocabulary for shape in outside)
    ties = [part["tie_word_embeddings"] for part in (config, text_config) if "tie_word_embeddings" in part]
    if found == 0:
        yield f"no tensor is an embedding of {vocabulary} tokens"
    elif found == 1 and ties and not any(ties):
        yield "tie_word_embeddings is false, but the files hold only one of the embedding and the head"


def _too_few_experts(config: Json, layer: Layer) -> Iterator[str]:
    top_k, experts = config.get("num_experts_per_tok"), layer.shape.count
    if type(top_k) is int and top_k > experts:
        yield f"num_experts_per_tok is {top_k}, but {layer.name} has only {experts} experts"


def _wrong_experts(settings: LayerConfig, family: Family, layer: Layer) -> Iterator[str]:
    shape, hidden, width = layer.shape, settings.get("hidden_size"), settings.get("moe_intermediate_size")
    if type(hidden) is int and shape.hidden != hidden and not family.before:  # which may project to a latent size
        yield f"the experts of {layer.name} take {shape.hidden} inputs, but hidden_size is {hidden}"
    if type(width) is int and shape.intermediate not in (width, settings.get("intermediate_size")):
        yield f"the experts of {layer.name} are {shape.intermediate} wide, but moe_intermediate_size is {width}"


def _wrong_router(settings: LayerConfig, family: Family, layer: Layer, shapes: Shapes) -> Iterator[str]:
    """Checks that a router has a row for each expert. Some families also score identity experts or shared ones."""
    experts, router = layer.shape.count, tensor_name(layer.name, family.router)
    if router not in shapes:
        return
    rows = family.router_rows(settings, experts)
    if len(shapes[router]) != 2 or shapes[router][0] != rows:
        yield f"the router {router} is {list(shapes[router])}, but the layer's {experts} experts need {rows} rows"
    for part in ("bias", "correction_bias"):
        name = tensor_name(layer.name, family.router_parts.get(part, ""))
        if name in shapes and math.prod(shapes[name]) not in (experts, rows):
            yield f"the router's bias {name} is {list(shapes[name])}, but the layer has {experts} experts"


def _wrong_hidden_size(config: Json, decoder: Decoder) -> Iterator[str]:
    if type(hidden := config.get("hidden_size")) is not int:
        return
    for (stack, index), tensors in decoder.items():
        for name, axis in HIDDEN_AXES.items():
            if name in tensors and tensors[name][axis : axis + 1] != (hidden,):
                yield f"tensor {stack}{index}.{name} is {list(tensors[name])}, but hidden_size is {hidden}"


def _missing_tensors(config: Json, family: Family, layers: Sequence[Layer], decoder: Decoder) -> Iterator[str]:
    """Finds a layer that is another one less a tensor that both need. Layers of two kinds each have their own."""
    needed = set(HIDDEN_AXES)
    if any(config.get(key) for key in KV_SHARING):
        needed -= {"self_attn.k_proj.weight", "self_attn.v_proj.weight"}
    shared = [f"{weight_name.stem}.weight" for weight_name in family.shared.weight_names] if family.shared else []
    for relative in (family.router, *shared):
        if parts := _split(tensor_name(layers[0].name, relative)):
            needed.add(parts[2])

    kinds = {frozenset(tensors): f"{stack}{index}" for (stack, index), tensors in decoder.items()}
    for names, layer in kinds.items():
        for other_names, other in kinds.items():
            if names < other_names and (lost := needed & (other_names - names)):
                yield f"tensor {layer}.{min(lost)} is missing, though {other} has one"
