"""What a format is. This base class is also the format of unquantized checkpoints."""

import copy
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
from moeq.formats.naming import ExpertNaming, WeightName
from moeq.formats.schemes import PLAIN, Scheme, identify
from moeq.json_types import Json


@dataclass(frozen=True)
class CheckpointMetadata:
    """A checkpoint's metadata, for reading."""

    documents: Mapping[str, Json]
    """config.json, and the formats' own files, by name."""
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
class OutputManifest:
    """What is being written, for a format to declare."""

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


def _by_scheme(schemes: Mapping[str, Scheme]) -> dict[Scheme, list[str]]:
    names: dict[Scheme, list[str]] = {}
    for name, scheme in schemes.items():
        names.setdefault(scheme, []).append(name)
    return names


class CheckpointFormat:
    """A subclass gives `supports`, `fields`, `parse_config` and `build_config`, and may override the rest."""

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
    """The declaration to carry over from a source of this format, as `read_kv_cache` gave it."""

    def but(self, **changes: object) -> Self:
        """A copy with other attributes, for one engine."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def recognises(self, metadata: CheckpointMetadata) -> bool:
        return metadata.quantization.get("quant_method") == self.quant_method

    def adapt(self, scheme: Scheme, shape: ExpertShape) -> Scheme:
        """The variant of `scheme` that this format needs, such as one scale per row."""
        return scheme

    def unsupported_reason(self, scheme: Scheme, shape: ExpertShape) -> str | None:
        """Why experts like these cannot be written, if they cannot."""
        if not scheme.quantized:
            return None
        if scheme.down_rotation:
            return "it cannot declare the rotation of down_proj"
        if not self.supports(scheme):
            return f"it holds {self.summary}, not {scheme}"
        unit = self.unit(scheme)
        if shape.hidden % unit or shape.intermediate % unit:
            return f"it needs sizes that {unit} divides, and these experts are {shape.hidden} by {shape.intermediate}"
        return None

    def supports(self, scheme: Scheme) -> bool:
        """Whether its config can say all of a quantized `scheme`, so that reading gives it back."""
        return False

    def unit(self, scheme: Scheme) -> int:
        """What must divide H and I: groups are whole, and 4-bit codes fill words."""
        rows, group = scheme.weights.block
        return group if rows == 1 and group else 8 if scheme.weights.element.bits == 4 else 1

    def unsupported_mixture_reason(self, schemes: Sequence[Scheme]) -> str | None:
        """Why these cannot be in one checkpoint, if they cannot."""
        quantized = {scheme for scheme in schemes if scheme.quantized}
        if len(quantized) > 1 and not self.mixes_schemes:
            return "it holds one scheme for all quantized layers"
        if self.one_scale_format and len({scheme.weights.scale for scheme in quantized if is_blocked(scheme)}) > 1:
            return "it cannot hold FP8 blocks both with and without power-of-two scales"
        return None

    def fields(self, scheme: Scheme, weight_name: WeightName) -> tuple[Field, ...]:
        """The tensors of one quantized matrix, codes first, without its bias."""
        raise NotImplementedError

    def weight_names(self, naming: ExpertNaming) -> tuple[WeightName, ...]:
        """Where quantized experts go. Engines cannot mix forms, so unquantized layers beside them go there too."""
        return naming.weight_names if self.quant_method is None else naming.per_expert.weight_names

    def keeps(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        """Whether a quantized module outside the experts can be declared beside them. If not, it is widened."""
        declarable = any(scheme.quantized for scheme in experts) and self.supports_linear(linear, experts)
        return declarable and linear not in self.widened

    def supports_linear(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        return (
            self.supports(linear)
            and not linear.down_rotation
            and not self.unsupported_mixture_reason([*experts, linear])
        )

    def parse_config(self, metadata: CheckpointMetadata, module: str) -> Scheme | None:
        """The scheme of `module`, or None if it has no quantized weight of this format."""
        return None

    def read_kv_cache(self, metadata: CheckpointMetadata) -> Json:
        """Returns the entries that declare a quantized KV cache. It is empty if the checkpoint has none."""
        return {key: value for key in self.kv_cache_keys if (value := metadata.quantization.get(key))}

    def build_config(self, manifest: OutputManifest) -> dict[str, Json]:
        """Its side files by name, and under "quantization_config" what goes into config.json."""
        return {}

    def model_keys(self, manifest: OutputManifest) -> Json:
        """What the config.json of `model_types` says of the experts, whichever format holds them."""
        return {}

    def codec(self, scheme: Scheme, shape: ExpertShape, naming: ExpertNaming) -> ExpertCodec:
        """For writing."""
        return self._codec(scheme, shape, naming, self.weight_names(naming))

    def read_layer(
        self, metadata: CheckpointMetadata, block: str, naming: ExpertNaming, count: int | None
    ) -> ExpertCodec | None:
        """The codec of the experts under `block`, if they are of that form. `count` is needed where none is stacked."""
        weight_names, down = naming.weight_names, naming.weight_names[-1]
        scheme = metadata.plain_scheme(down.module(block) + down.weight)
        if scheme is None:
            weight_names = self.weight_names(naming)
            down = weight_names[-1]
            scheme = metadata.plain_scheme(down.module(block) + down.weight) or self.parse_config(
                metadata, down.module(block)
            )
            if scheme is None:
                return None
        codes = fields_as_found(self._matrix_fields(scheme, down), down.module(block), metadata.tensors)[0]
        weight = metadata.tensors.get(down.module(block) + codes.suffix)
        bias = metadata.tensors.get(down.module(block) + down.bias)
        stacked = not (down.per_expert or down.concatenated)
        if weight is None or len(weight.shape) < 2 + stacked or (naming.needs_bias and bias is None):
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
        shape = ExpertShape(count, hidden, intermediate, naming.gated, FLOATS.get(bias.dtype) if bias else None)
        codec = self._codec(scheme, shape, naming, weight_names)
        found = [
            (weight_name, fields_as_found(fields, weight_name.module(block), metadata.tensors))
            for weight_name, fields in codec.weight_names
        ]
        return replace(codec, weight_names=tuple(found))

    def _matrix_fields(self, scheme: Scheme, weight_name: WeightName) -> tuple[Field, ...]:
        return (
            self.fields(scheme, weight_name)
            if scheme.quantized
            else (plain_weight(weight_name, scheme.weights.element),)
        )

    def _codec(
        self, scheme: Scheme, shape: ExpertShape, naming: ExpertNaming, weight_names: Sequence[WeightName]
    ) -> ExpertCodec:
        fields = [
            (weight_name, self._matrix_fields(scheme, weight_name) + bias_fields(weight_name, shape.bias))
            for weight_name in weight_names
        ]
        return ExpertCodec(scheme, shape, naming, tuple(fields))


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
