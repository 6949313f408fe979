"""`quant_method: fp8`, the form in which DeepSeek and Qwen publish."""

from collections.abc import Sequence
from dataclasses import replace

from moeq.formats.dialects.base import Contents, Dialect, Json, Stored
from moeq.formats.dialects.codec import ExpertShape
from moeq.formats.dialects.fields import Field, floats
from moeq.formats.dialects.storage import Slot
from moeq.formats.layouts.values import SCALAR
from moeq.formats.numbers import E4M3, E8M0, FP32
from moeq.formats.schemes import FP8_PER_TENSOR, Grid, Scheme, identify


class Fp8(Dialect):
    name = quant_method = "fp8"

    def refusal(self, scheme: Scheme, shape: ExpertShape) -> str | None:
        if scheme.quantized and (scheme.weights.element != E4M3 or scheme.weights.block[0] == 1):
            return f"it holds FP8 per tensor or per block, not {scheme.name}"
        return "it has no static scales beside blocks" if scheme.static and not scheme.weights.per_tensor else None

    def fields(self, scheme: Scheme, slot: Slot) -> tuple[Field, ...]:
        codes = Field(".weight", "F8_E4M3", "codes")
        if not scheme.weights.per_tensor:  # FP32 even for powers of two: engines would take exponents for numbers
            return codes, floats(".weight_scale_inv", "scales", FP32)
        static = [floats(".input_scale", "input_scale", FP32, SCALAR)] if scheme.static else []
        return codes, floats(".weight_scale", "scales", FP32, SCALAR), *static

    def keeps(self, linear: Scheme, experts: Sequence[Scheme]) -> bool:
        return linear in experts

    def declared(self, stored: Stored, module: str) -> Scheme | None:
        config = stored.quantization
        if f"{module}.weight_scale_inv" in stored.tensors:
            rows, columns = config.get("weight_block_size") or (128, 128)
            scale = E8M0 if config.get("scale_fmt") == "ue8m0" else FP32
            return identify(Grid(E4M3, (int(rows), int(columns)), scale), Grid(E4M3, (1, int(columns)), scale))
        if f"{module}.weight_scale" in stored.tensors:
            return identify(FP8_PER_TENSOR, replace(FP8_PER_TENSOR, static=config.get("activation_scheme") == "static"))
        return None

    def describe(self, contents: Contents) -> dict[str, Json]:
        scheme = next(codec.scheme for codec in contents.layers.values() if codec.scheme.quantized)
        config: Json = {"quant_method": "fp8", "activation_scheme": "static" if scheme.static else "dynamic"}
        if not scheme.weights.per_tensor:
            config["weight_block_size"] = list(scheme.weights.block)
        if scheme.weights.scale == E8M0:
            config["scale_fmt"] = "ue8m0"
        kept = [f"{block}.experts" for block, codec in contents.layers.items() if not codec.scheme.quantized]
        return {"quantization_config": config | {"modules_to_not_convert": [*contents.plain, *kept]}}
