"""The check of each expert against the others of its layer, which is all that can stand in for a source."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from moeq.checkpoint.layers import Layer
from moeq.formats.tensor import QuantizedTensor
from moeq.formats.widening import widened

FAR_RATIO = 100
"""The factor by which a matrix's scales must differ from its layer's to be named. Smoothing moves them far less."""
USUAL_QUANTILE = 0.75
"""The place among a layer's experts of the one that counts as usual. It is high, since many experts may have died."""
SAMPLED_ROWS = 16


class MatrixSize(NamedTuple):
    """What is kept of one matrix, to compare it with its like in the layer's other experts."""

    size: float
    """The median scale, or for weights that are read as floats the mean magnitude."""
    is_blank: bool
    """Whether all codes are the same, as where a write was lost."""

    @classmethod
    def of(cls, matrix: QuantizedTensor[np.ndarray]) -> "MatrixSize":
        if matrix.scales is None:
            rows = matrix.codes[:: max(len(matrix.codes) // SAMPLED_ROWS, 1)]
            values = widened(QuantizedTensor(matrix.spec, np.ascontiguousarray(rows))).codes.view(np.float32)
            return cls(float(np.abs(values).mean()), bool((values[:, :-1:2] == values[:, 1::2]).all()))
        global_scale = 1.0 if matrix.global_scale is None else matrix.global_scale.item()
        is_blank = all((codes == matrix.codes[0, 0]).all() for codes in (matrix.codes[0], matrix.codes))
        return cls(float(np.median(np.abs(matrix.scales))) * abs(global_scale), is_blank)


class Oddity(NamedTuple):
    """One matrix that is unlike its layer's."""

    message: str
    is_damage: bool
    """Whether no trained model has such a matrix. One that is far too small may be an expert that died."""


def odd_experts(layer: Layer, sizes: Sequence[Mapping[str, MatrixSize]]) -> Iterator[Oddity]:
    """Yield each matrix that is blank or far larger than usual, and one for all that are far smaller."""
    small = []
    for projection in sizes[0]:
        usual = float(np.quantile([expert[projection].size for expert in sizes], USUAL_QUANTILE, method="lower"))
        for index, expert in enumerate(sizes if 0 < usual < np.inf else ()):
            ratio, subject = expert[projection].size / usual, f"Expert {index} of layer {layer.index} ({layer.name})"
            message = f"{subject}: the scales of its {projection} are {ratio:.3g} times those usual in its layer."
            if ratio > FAR_RATIO:
                yield Oddity(message, is_damage=True)
            elif ratio < 1 / FAR_RATIO:
                small.append(message)
            elif expert[projection].is_blank:
                yield Oddity(f"{subject}: all codes of its {projection} are the same, under usual scales.", True)
    if small:
        more = f" So are {len(small) - 1:,} more of the layer's matrices." if small[1:] else ""
        yield Oddity(f"{small[0]}{more} Either it is damaged, or it died in training.", is_damage=False)
