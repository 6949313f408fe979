"""`quant_method: w4afp8`: int4 experts for FP8 activations, and block FP8 for the other linear modules."""

from collections.abc import Sequence
from dataclasses import replace

from moeq.formats.checkpoints.base import Contents, Dialect, Stored
from moeq.formats.checkpoints.fp8 import Fp8
from moeq.formats.checkpoints.unquantized import unquantized
from moeq.formats.codec import ExpertCodec
from moeq.formats.elements import BF16, FP32
from moeq.formats.fields import Field, fields_as_found, floats
from moeq.formats.layouts.values import FLAT
from moeq.formats.naming import Slot, Storage
from moeq.formats.schemes import SCHEMES, Scheme
from moeq.json_types import Json

EXPERTS, LINEARS = SCHEMES["w4a8-fp8"], SCHEMES["fp8-block"]
INPUT_SCALE = ".input_scale"
SHORT_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


class W4AFp8(Dialect):
    name = quant_method = "w4afp8"
    summary = "w4a8-fp8 in groups of 128"

    def holds(self, scheme: Scheme) -> bool:
        return scheme in (EXPERTS, EXPERTS.with_static_activations())

    def holds_beside(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        return linear == LINEARS

    def fields(self, scheme: Scheme, slot: Slot) -> tuple[Field, ...]:
        if not scheme.weights.element.is_integer:
            return Fp8().fields(scheme, slot)
        inputs = [floats(INPUT_SCALE, "input_scale", FP32, FLAT)] * scheme.static
        return Field(".weight", "I8", "codes"), floats(".weight_scale_inv", "scales", BF16), *inputs

    def declared(self, stored: Stored, module: str) -> Scheme | None:
        codes = stored.tensors.get(f"{module}.weight")
        if codes is None or codes.dtype != "I8":
            return Fp8().declared(stored, module)
        scheme = EXPERTS.with_group(int(stored.quantization.get("group_size", 128)))
        static = stored.has(module, INPUT_SCALE) or stored.has(module.rpartition(".")[0], f".w2{INPUT_SCALE}")
        return scheme.with_static_activations() if static else scheme

    def describe(self, contents: Contents) -> dict[str, Json]:
        config = {"quant_method": "w4afp8", "modules_to_not_convert": unquantized(contents), **self.kv_cache}
        return {"quantization_config": config}

    def read_layer(self, stored: Stored, block: str, storage: Storage, count: int | None) -> ExpertCodec | None:
        codec = super().read_layer(stored, block, storage, count)
        if codec is None or not codec.scheme.static or stored.has(codec.slots[-1][0].module(block), INPUT_SCALE):
            return codec
        return replace(codec, slots=tuple(_with_short_name(block, stored, *slot) for slot in codec.slots))


def _with_short_name(
    block: str, stored: Stored, slot: Slot, fields: tuple[Field, ...]
) -> tuple[Slot, tuple[Field, ...]]:
    """The published DeepSeek files have `w1.input_scale` beside `gate_proj.weight`, and so on."""
    stem, _, name = slot.stem.rpartition(".")
    slot, short = replace(slot, stem=stem), SHORT_NAMES[slot.projections[0]]
    renamed = [replace(one, suffix=f".{short if one.suffix == INPUT_SCALE else name}{one.suffix}") for one in fields]
    return slot, fields_as_found(renamed, slot.module(block), stored.tensors)
