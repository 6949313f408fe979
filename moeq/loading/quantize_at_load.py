"""Quantizing a 16-bit checkpoint's experts by RTN as they are read, one at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeq.checkpoint.layers import Layer
from moeq.errors import MoeqError, NotFinite
from moeq.formats.casts import dequantize
from moeq.formats.schemes import Scheme
from moeq.formats.tensor import Expert
from moeq.loading.from_floats import InputScales, check_packable, checked_input_scales, chosen_scheme
from moeq.quantizers.rtn import quantize_expert
from moeq.runtime.lazy_stack import ReadExperts


@dataclass(frozen=True)
class QuantizeAtLoad:
    """The scheme that one layer's experts take as they load."""

    layer: Layer
    scheme: Scheme
    input_scales: Mapping[str, Tensor]
    """Each projection's static scales [E, 1, 1], if the scheme has any."""

    @classmethod
    def of(
        cls, layer: Layer, name: str | None, group_size: int | None, input_scales: InputScales | None
    ) -> "QuantizeAtLoad | None":
        """Check the keywords of `FusedMoE.from_checkpoint`. Return None if the experts are to stay as they are."""
        if name is not None and layer.is_quantized:
            raise MoeqError(
                f"{layer.name} is already quantized, and scheme= would round it twice. "
                "Leave that out, or load the 16-bit model."
            )
        scheme = chosen_scheme(name, group_size, input_scales)
        if scheme is None:
            return None
        check_packable(scheme, layer.shape.hidden, layer.shape.intermediate)
        return cls(layer, scheme, {} if input_scales is None else checked_input_scales(input_scales, layer.shape.count))

    @property
    def largest_input_scales(self) -> dict[str, float]:
        return {name: float(scales.max()) for name, scales in self.input_scales.items()}

    def read(self, read_floats: ReadExperts, device: torch.device, indexes: Sequence[int]) -> Iterator[Expert[Tensor]]:
        """Yield some of the experts, each quantized on the device."""
        for index, stored in zip(indexes, read_floats(indexes), strict=True):
            expert = stored.map(lambda part: part.to(device))
            for name, matrix in expert.projections.items():
                if not dequantize(matrix).isfinite().all():
                    raise NotFinite(self.layer.describe(index, name))
            matrices = quantize_expert(expert, self.scheme).projections
            for name in self.input_scales.keys() & matrices.keys():
                matrices[name] = replace(matrices[name], input_scale=self.input_scales[name][index])
            yield Expert.of(matrices)
