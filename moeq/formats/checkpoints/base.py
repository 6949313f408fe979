"""What a dialect is. This base class is also the dialect of unquantized checkpoints."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, Self

from moeq.errors import MoeqError
from moeq.formats.codec import ExpertCodec
from moeq.formats.dtypes import FLOATS, TensorType
from moeq.formats.elements import E8M0
from moeq.formats.fields import Field, bias_fields, fields_as_found, logical_shape, plain_weight
from moeq.formats.moe import ExpertShape
from moeq.formats.naming import Slot, Storage
from moeq.formats.schemes import PLAIN, Scheme, identify
from moeq.json_types import Json

SHARED_EXPERT = re.compile(r"(.*\.(?:shared_experts?|share_expert|shared_mlp))\.(\w+)")
"""Matches a module of a shared expert. Its groups are the expert's name and the projection's."""
DECODER_LAYER = re.compile(r".*?\d+(?=\.|$)")


@dataclass(frozen=True)
class Stored:
    """A checkpoint's metadata, for reading."""

    documents: Mapping[str, Json]
    """config.json, and the dialects' own files, by name."""
    tensors: Mapping[str, TensorType]

    @property
    def quantization(self) -> Json:
        config = self.documents["config.json"]
        return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}

    def has(self, module: str, *suffixes: str) -> bool:
        return any(module + suffix in self.tensors for suffix in suffixes)

    def plain_scheme(self, weight: str) -> Scheme | None:
        stored = self.tensors.get(weight)
        return PLAIN[FLOATS[stored.dtype]] if stored and stored.dtype in FLOATS else None


@dataclass(frozen=True)
class Contents:
    """What is being written, for a dialect to declare."""

    layers: Mapping[str, ExpertCodec]
    """By the name of the MoE block. Some may be unquantized."""
    linears: Mapping[str, Scheme] = field(default_factory=dict)
    """Quantized modules outside those experts."""
    plain: Sequence[str] = ()
    """Every other module that has a matrix, and `lm_head` even when it is tied."""
    tensors: Mapping[str, TensorType] = field(default_factory=dict)
    engine: str | None = None

    @property
    def blocks(self) -> dict[Scheme, list[str]]:
        """The quantized MoE blocks, by scheme."""
        return _by_scheme({block: codec.scheme for block, codec in self.layers.items() if codec.scheme.quantized})

    @property
    def modules(self) -> dict[Scheme, list[str]]:
        """`linears`, by scheme."""
        return _by_scheme(dict(sorted(self.linears.items())))

    @property
    def schemes(self) -> list[Scheme]:
        """Every quantized scheme, the experts' first."""
        return list(self.blocks | self.modules)

    @property
    def shared_expert_differs(self) -> bool:
        """Whether a shared expert has another scheme than the quantized experts of its layer."""
        routed = {block: codec.scheme for block, codec in self.layers.items()}
        return shared_expert_differs(routed, self.linears, self.tensors)


def shared_expert_differs(
    routed: Mapping[str, Scheme], linears: Mapping[str, Scheme], tensors: Mapping[str, TensorType]
) -> bool:
    """Returns whether a shared expert among `tensors` has another scheme than its layer's block in `routed`.

    `linears` has the quantized modules. All unquantized types count as one scheme.
    """
    by_layer = {_decoder_layer(block): scheme if scheme.quantized else None for block, scheme in routed.items()}
    for name, tensor in tensors.items():
        match = SHARED_EXPERT.match(name) if "share" in name and len(tensor.shape) > 1 else None
        if match and (layer := _decoder_layer(name)) in by_layer and linears.get(match[0]) != by_layer[layer]:
            return True
    return False


def _decoder_layer(name: str) -> str:
    match = DECODER_LAYER.match(name)
    return match[0] if match else name


def _by_scheme(schemes: Mapping[str, Scheme]) -> dict[Scheme, list[str]]:
    names: dict[Scheme, list[str]] = {}
    for name, scheme in schemes.items():
        names.setdefault(scheme, []).append(name)
    return names


class Dialect:
    """A subclass gives `holds`, `fields`, `declared` and `describe`, and overrides the rest only where it differs."""

    name = "plain"
    quant_method: str | None = None
    side_files: tuple[str, ...] = ()
    mixes_schemes = False
    """Quantized layers may differ in their scheme."""
    one_scale_format = False
    """One key, `scale_fmt`, says for the whole checkpoint that the scales of FP8 blocks are powers of two."""
    model_types: tuple[str, ...] = ()
    """If it belongs to one family."""
    summary = "only unquantized experts"
    """What it holds, for messages."""
    widened: frozenset[Scheme] = frozenset()
    """Modules outside the experts that it could declare, but that the chosen engine could not load."""
    names_in_full = False
    """The chosen engine misreads a catch-all pattern among the unquantized modules."""
    kv_cache_keys: tuple[str, ...] = ("kv_cache_quant_algo", "kv_cache_scheme")
    """The keys of quantization_config that declare a quantized KV cache."""
    kv_cache: Mapping[str, Any] = MappingProxyType({})
    """The declaration to carry over from a source of this dialect, as `read_kv_cache` gave it."""

    def but(self, **changes: object) -> Self:
        """A copy with other attributes, for one engine."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def recognises(self, stored: Stored) -> bool:
        return stored.quantization.get("quant_method") == self.quant_method

    def adapt(self, scheme: Scheme, shape: ExpertShape) -> Scheme:
        """The variant of `scheme` that this dialect needs, such as one scale per row."""
        return scheme

    def refusal(self, scheme: Scheme, shape: ExpertShape) -> str | None:
        """Why experts like these cannot be written, if they cannot."""
        if not scheme.quantized:
            return None
        if scheme.down_rotation:
            return "it cannot declare the rotation of down_proj"
        if not self.holds(scheme):
            return f"it holds {self.summary}, not {scheme}"
        unit = self.unit(scheme)
        if shape.hidden % unit or shape.intermediate % unit:
            return f"it needs sizes that {unit} divides, and these experts are {shape.hidden} by {shape.intermediate}"
        return None

    def holds(self, scheme: Scheme) -> bool:
        """Whether its config can say all of a quantized `scheme`, so that reading gives it back."""
        return False

    def unit(self, scheme: Scheme) -> int:
        """What must divide H and I: groups are whole, and 4-bit codes fill words."""
        rows, group = scheme.weights.block
        return group if rows == 1 and group else 8 if scheme.weights.element.bits == 4 else 1

    def mixture_refusal(self, schemes: Sequence[Scheme]) -> str | None:
        """Why these cannot be in one checkpoint, if they cannot."""
        quantized = {scheme for scheme in schemes if scheme.quantized}
        if len(quantized) > 1 and not self.mixes_schemes:
            return "it holds one scheme for all quantized layers"
        if self.one_scale_format and len({scheme.weights.scale for scheme in quantized if is_blocked(scheme)}) > 1:
            return "it cannot hold FP8 blocks both with and without power-of-two scales"
        return None

    def fields(self, scheme: Scheme, slot: Slot) -> tuple[Field, ...]:
        """The tensors of one quantized matrix, codes first, without its bias."""
        raise NotImplementedError

    def slots(self, storage: Storage) -> tuple[Slot, ...]:
        """Where quantized experts go. Engines cannot mix forms, so unquantized layers beside them go there too."""
        return storage.slots if self.quant_method is None else storage.per_expert.slots

    def keeps(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        """Whether a quantized module outside the experts can be declared beside them. If not, it is widened."""
        declarable = any(scheme.quantized for scheme in experts) and self.holds_beside(linear, experts)
        return declarable and linear not in self.widened

    def holds_beside(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        return self.holds(linear) and not linear.down_rotation and not self.mixture_refusal([*experts, linear])

    def declared(self, stored: Stored, module: str) -> Scheme | None:
        """The scheme of `module`, or None if it has no quantized weight of this dialect."""
        return None

    def read_kv_cache(self, stored: Stored) -> Json:
        """Returns the entries that declare a quantized KV cache. It is empty if the checkpoint has none."""
        return {key: value for key in self.kv_cache_keys if (value := stored.quantization.get(key))}

    def describe(self, contents: Contents) -> dict[str, Json]:
        """Its side files by name, and under "quantization_config" what goes into config.json."""
        return {}

    def model_keys(self, contents: Contents) -> Json:
        """What the config.json of `model_types` says of the experts, whichever dialect holds them."""
        return {}

    def codec(self, scheme: Scheme, shape: ExpertShape, storage: Storage) -> ExpertCodec:
        """For writing."""
        return self._codec(scheme, shape, storage, self.slots(storage))

    def read_layer(self, stored: Stored, block: str, storage: Storage, count: int | None) -> ExpertCodec | None:
        """The codec of the experts under `block`, if they are of that form. `count` is needed where none is stacked."""
        slots, down = storage.slots, storage.slots[-1]
        scheme = stored.plain_scheme(down.module(block) + down.weight)
        if scheme is None:
            slots = self.slots(storage)
            down = slots[-1]
            scheme = stored.plain_scheme(down.module(block) + down.weight) or self.declared(stored, down.module(block))
            if scheme is None:
                return None
        codes = fields_as_found(self._matrix_fields(scheme, down), down.module(block), stored.tensors)[0]
        weight = stored.tensors.get(down.module(block) + codes.suffix)
        bias = stored.tensors.get(down.module(block) + down.bias)
        stacked = not (down.per_expert or down.concatenated)
        if weight is None or len(weight.shape) < 2 + stacked or (storage.needs_bias and bias is None):
            return None
        if stacked:
            count, weight = weight.shape[0], TensorType(weight.dtype, weight.shape[1:])
        elif not count:
            raise MoeqError(f"config.json does not say how many experts {block} has. Restore the original config.")
        elif down.concatenated:
            weight = TensorType(weight.dtype, (weight.shape[0] // count, *weight.shape[1:]))
        if not count or not weight.nbytes:
            raise MoeqError(f"Tensor {down.module(block)}{codes.suffix} is empty. Fetch or export the model again.")
        hidden, intermediate = logical_shape(codes, scheme, weight)
        shape = ExpertShape(count, hidden, intermediate, storage.gated, FLOATS.get(bias.dtype) if bias else None)
        codec = self._codec(scheme, shape, storage, slots)
        found = [(slot, fields_as_found(fields, slot.module(block), stored.tensors)) for slot, fields in codec.slots]
        return replace(codec, slots=tuple(found))

    def _matrix_fields(self, scheme: Scheme, slot: Slot) -> tuple[Field, ...]:
        return self.fields(scheme, slot) if scheme.quantized else (plain_weight(slot, scheme.weights.element),)

    def _codec(self, scheme: Scheme, shape: ExpertShape, storage: Storage, slots: Sequence[Slot]) -> ExpertCodec:
        fields = [(slot, self._matrix_fields(scheme, slot) + bias_fields(slot, shape.bias)) for slot in slots]
        return ExpertCodec(scheme, shape, storage, tuple(fields))


def is_blocked(scheme: Scheme) -> bool:
    return scheme.weights.block[0] > 1


def scale_format(schemes: Sequence[Scheme]) -> Json:
    return {"scale_fmt": "ue8m0"} if any(is_blocked(one) and one.weights.scale == E8M0 for one in schemes) else {}


def with_scale_format(scheme: Scheme, config: Json) -> Scheme:
    """The inverse of `scale_format`."""
    if not is_blocked(scheme) or config.get("scale_fmt") != "ue8m0":
        return scheme
    inputs = scheme.activations
    return identify(replace(scheme.weights, scale=E8M0), inputs and replace(inputs, scale=E8M0))
