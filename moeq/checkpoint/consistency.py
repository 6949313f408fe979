"""Checks, from headers alone, that a checkpoint is the whole model that its config describes.

Only contradictions count: of a tensor with the config, or of one layer with another. No list says which tensors a
family has, so towers, MTP layers, dense layers and hybrid models need no exceptions.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from moeq.checkpoint.layers import LAYER_NUMBER, Layer
from moeq.families import Family, LayerConfig, language_config, layer_config
from moeq.families.family import tensor_name
from moeq.json_types import Json


class DecoderLayer(NamedTuple):
    """The name of a decoder layer, as the stack that holds it, such as "model.layers.", and its number there."""

    stack: str
    number: int

    def __str__(self) -> str:
        return f"{self.stack}{self.number}"


Shapes = Mapping[str, tuple[int, ...]]
Decoder = dict[DecoderLayer, dict[str, tuple[int, ...]]]
"""The shapes of each decoder layer's tensors, by their names inside the layer."""

LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layers")
"""The config keys that may give the number of decoder layers.

The least value counts: LongCat's num_hidden_layers is the number of its attentions, two to a layer.
"""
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
"""The pattern of the architectures that have a language-model head. A classifier or a bare decoder has none."""
KV_SHARING = ("attention_k_eq_v", "num_kv_shared_layers", "use_cla")
"""The config keys that, when set, leave some layers with no k_proj or v_proj of their own."""


def loading_problems(config: Json, family: Family | None, layers: Sequence[Layer], shapes: Shapes) -> Iterator[str]:
    """Yield each reason why a checkpoint cannot be loaded as a model, as a clause.

    `shapes` are the shapes, before any packing, of all tensors but the routed experts'.
    """
    text_config = language_config(config)
    decoder = _decoder_layers(layers, shapes)
    yield from _ungathered(shapes)
    yield from _missing_layers(text_config, decoder)
    if family is None:  # an unknown model may mean something else by the same names
        return
    yield from _wrong_vocabulary(text_config, layers[0], shapes)
    yield from _missing_vocabulary(config, shapes)
    for layer in layers:
        config_of_layer = layer_config(config, layer.index)
        yield from _wrong_experts(config_of_layer, family, layer)
        yield from _wrong_router(config_of_layer, family, layer, shapes)
        yield from _too_few_experts(text_config, layer)
    num_layers = _num_layers(text_config)
    if num_layers is not None:  # later layers are for multi-token prediction
        decoder = {name: tensors for name, tensors in decoder.items() if name.number < num_layers}
    yield from _wrong_hidden_size(text_config, decoder)
    yield from _missing_tensors(text_config, family, layers, decoder)


def _split(name: str) -> tuple[DecoderLayer, str] | None:
    """Return the decoder layer that holds a tensor or module, and its name inside that layer, if any holds it."""
    match = LAYER_NUMBER.search(name)
    if match is None:
        return None
    return DecoderLayer(name[: match.start(1)], int(match[1])), name[match.end() :]


def _decoder_layers(layers: Sequence[Layer], shapes: Shapes) -> Decoder:
    """Group `shapes` by decoder layer, in the stacks of layers that hold experts, which leaves out towers."""
    decoder: Decoder = {}
    for layer in layers:
        if parts := _split(layer.name):
            decoder[parts[0]] = {}
    stacks = {layer.stack for layer in decoder}
    for name, shape in shapes.items():
        if parts := _split(name):
            decoder_layer, inner_name = parts
            if decoder_layer.stack in stacks:
                decoder.setdefault(decoder_layer, {})[inner_name] = shape
    return decoder


def _num_layers(config: Json) -> int | None:
    return min((config[key] for key in LAYER_COUNTS if type(config.get(key)) is int), default=None)


def _ungathered(shapes: Shapes) -> Iterator[str]:
    """Find weights that a trainer did not gather: ZeRO-3 leaves them with shape [0], and FSDP leaves them flat."""
    for name, shape in shapes.items():
        is_matrix = name.endswith(("_proj.weight", "embed_tokens.weight", "lm_head.weight"))
        if (name.endswith(".weight") and shape == (0,)) or (is_matrix and len(shape) < 2):
            yield f"tensor {name} has shape {list(shape)}, as when a trainer saves without gathering the weights"


def _missing_layers(config: Json, decoder: Decoder) -> Iterator[str]:
    """Find the first decoder layer that the config promises and the files lack."""
    promised = _num_layers(config)
    stored = {layer.number for layer in decoder}
    first_missing = next(number for number in count() if number not in stored)
    if decoder and promised is not None and first_missing < promised:
        present = len([number for number in stored if number < promised])
        yield f"config.json says {promised} layers, but the files hold {present}, and nothing of layer {first_missing}"


def _wrong_vocabulary(config: Json, layer: Layer, shapes: Shapes) -> Iterator[str]:
    """Find an embedding or a head whose shape is not the config's vocab_size by hidden_size."""
    vocabulary, hidden = config.get("vocab_size"), config.get("hidden_size")
    parts = _split(layer.name)
    if parts is None or type(vocabulary) is not int or type(hidden) is not int:
        return
    model = parts[0].stack.removesuffix("layers.")
    for name in (f"{model}embed_tokens.weight", f"{model.removesuffix('model.')}lm_head.weight", "lm_head.weight"):
        if name in shapes and shapes[name] != (vocabulary, hidden):
            yield f"tensor {name} is {list(shapes[name])}, but vocab_size is {vocabulary} and hidden_size is {hidden}"


def _missing_vocabulary(config: Json, shapes: Shapes) -> Iterator[str]:
    """Find a language model with no embedding, or with no head though it is not tied.

    Their names differ by family, so they are recognized by shape.
    """
    text_config = language_config(config)
    vocabulary = text_config.get("unpadded_vocab_size") or text_config.get("vocab_size")
    if type(vocabulary) is not int or not GENERATES.search(str(config.get("architectures"))):
        return
    outside = [shape for name, shape in shapes.items() if not LAYER_NUMBER.search(name)]
    embeddings = [shape for shape in outside if len(shape) == 2 and max(shape) >= vocabulary]
    ties = [part["tie_word_embeddings"] for part in (config, text_config) if "tie_word_embeddings" in part]
    if not embeddings:
        yield f"no tensor is an embedding of {vocabulary} tokens"
    elif len(embeddings) == 1 and ties and not any(ties):
        yield "tie_word_embeddings is false, but the files hold only one of the embedding and the head"


def _too_few_experts(config: Json, layer: Layer) -> Iterator[str]:
    top_k, experts = config.get("num_experts_per_tok"), layer.shape.count
    if type(top_k) is int and top_k > experts:
        yield f"num_experts_per_tok is {top_k}, but {layer.name} has only {experts} experts"


def _wrong_experts(config: LayerConfig, family: Family, layer: Layer) -> Iterator[str]:
    """Find experts whose sizes are not those that the config gives."""
    shape = layer.shape
    hidden, width = config.get("hidden_size"), config.get("moe_intermediate_size")
    if type(hidden) is int and shape.hidden != hidden and not family.before:  # which may project to a latent size
        yield f"the experts of {layer.name} take {shape.hidden} inputs, but hidden_size is {hidden}"
    if type(width) is int and shape.intermediate not in (width, config.get("intermediate_size")):
        yield f"the experts of {layer.name} are {shape.intermediate} wide, but moe_intermediate_size is {width}"


def _wrong_router(config: LayerConfig, family: Family, layer: Layer, shapes: Shapes) -> Iterator[str]:
    """Find a router, or a router's bias, whose size does not fit the layer's number of experts."""
    experts, router = layer.shape.count, tensor_name(layer.name, family.router)
    if router not in shapes:
        return
    rows = family.router_rows(config, experts)
    if len(shapes[router]) != 2 or shapes[router][0] != rows:
        yield f"the router {router} is {list(shapes[router])}, but the layer's {experts} experts need {rows} rows"
    for part in ("bias", "correction_bias"):
        name = tensor_name(layer.name, family.router_parts.get(part, ""))
        if name in shapes and math.prod(shapes[name]) not in (experts, rows):
            yield f"the router's bias {name} is {list(shapes[name])}, but the layer has {experts} experts"


def _wrong_hidden_size(config: Json, decoder: Decoder) -> Iterator[str]:
    hidden = config.get("hidden_size")
    if type(hidden) is not int:
        return
    for layer, tensors in decoder.items():
        for name, axis in HIDDEN_AXES.items():
            if name in tensors and tensors[name][axis : axis + 1] != (hidden,):
                yield f"tensor {layer}.{name} is {list(tensors[name])}, but hidden_size is {hidden}"


def _missing_tensors(config: Json, family: Family, layers: Sequence[Layer], decoder: Decoder) -> Iterator[str]:
    """Find a decoder layer that has the tensors of another one, less one that both need.

    Layers of two kinds, as in a hybrid model, each have tensors that the other lacks, and so do not count.
    """
    needed = set(HIDDEN_AXES)
    if any(config.get(key) for key in KV_SHARING):
        needed -= {"self_attn.k_proj.weight", "self_attn.v_proj.weight"}
    shared = [f"{weight_name.stem}.weight" for weight_name in family.shared.weight_names] if family.shared else []
    for relative in (family.router, *shared):
        if parts := _split(tensor_name(layers[0].name, relative)):
            needed.add(parts[1])

    kinds = {frozenset(tensors): layer for layer, tensors in decoder.items()}
    for names, layer in kinds.items():
        for other_names, other in kinds.items():
            lost = needed & (other_names - names)
            if lost and names < other_names:
                yield f"tensor {layer}.{min(lost)} is missing, though {other} has one"
