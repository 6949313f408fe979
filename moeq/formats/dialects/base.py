"""What a dialect is. This base class is also the dialect of unquantized checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from moeq.errors import MoeqError
from moeq.formats.dialects.codec import ExpertCodec, ExpertShape
from moeq.formats.dialects.fields import Field, bias_fields, fields_as_found, logical_shape, plain_weight
from moeq.formats.dialects.storage import Slot, Storage
from moeq.formats.dtypes import FLOATS, TensorType
from moeq.formats.schemes import PLAIN, Scheme

Json = dict[str, Any]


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


class Dialect:
    """A subclass gives `fields`, `declared` and `describe`, and overrides the rest only where it differs."""

    name = "plain"
    quant_method: str | None = None
    side_files: tuple[str, ...] = ()
    mixes_schemes = False
    """Quantized layers may differ in their scheme."""

    def recognises(self, stored: Stored) -> bool:
        return stored.quantization.get("quant_method") == self.quant_method

    def adapt(self, scheme: Scheme, shape: ExpertShape) -> Scheme:
        """The variant of `scheme` that this dialect needs, such as one scale per row."""
        return scheme

    def refusal(self, scheme: Scheme, shape: ExpertShape) -> str | None:
        """Why experts like these cannot be written, if they cannot."""
        return f"it cannot hold {scheme.name}" if scheme.quantized else None

    def fields(self, scheme: Scheme, slot: Slot) -> tuple[Field, ...]:
        """The tensors of one quantized matrix, codes first, without its bias."""
        raise NotImplementedError

    def slots(self, storage: Storage) -> tuple[Slot, ...]:
        """Where quantized experts go. Engines cannot mix forms, so unquantized layers beside them go there too."""
        return storage.slots if self.quant_method is None else storage.per_expert.slots

    def keeps(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        """Whether a quantized module outside the experts can be declared beside them. If not, it is widened."""
        return False

    def declared(self, stored: Stored, module: str) -> Scheme | None:
        """The scheme of `module`, or None if it has no quantized weight of this dialect."""
        return None

    def describe(self, contents: Contents) -> dict[str, Json]:
        """Its side files by name, and under "quantization_config" what goes into config.json."""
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
            if (scheme := self.declared(stored, down.module(block))) is None:
                return None
        codes = self._matrix_fields(scheme, down)[0]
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
        shape = ExpertShape(count, hidden, intermediate, storage.gated, bias and FLOATS.get(bias.dtype))
        codec = self._codec(scheme, shape, storage, slots)
        found = [(slot, fields_as_found(fields, slot.module(block), stored.tensors)) for slot, fields in codec.slots]
        return replace(codec, slots=tuple(found))

    def _matrix_fields(self, scheme: Scheme, slot: Slot) -> tuple[Field, ...]:
        return self.fields(scheme, slot) if scheme.quantized else (plain_weight(slot, scheme.weights.element),)

    def _codec(self, scheme: Scheme, shape: ExpertShape, storage: Storage, slots: Sequence[Slot]) -> ExpertCodec:
        fields = [(slot, self._matrix_fields(scheme, slot) + bias_fields(slot, shape.bias)) for slot in slots]
        return ExpertCodec(scheme, shape, storage, tuple(fields))
