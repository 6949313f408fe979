"""Calibration: text goes through the source a layer at a time, and each layer's experts are rounded on what they saw.

Every layer reads the source's own activations, so no expert's bytes depend on how another was rounded.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from moeq.checkpoint.layers import Layer
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import as_tensor
from moeq.errors import MoeqError
from moeq.formats.casts import dequantize
from moeq.formats.schemes import QuantSpec, Scheme, rotation_between
from moeq.formats.tensor import PROJECTIONS, Expert
from moeq.modeling.layerwise import LayerActivations, LayerwiseModel
from moeq.modeling.source_experts import gather_inputs, read_finite, run_source_experts, tokens_by_expert
from moeq.modeling.text.files import CALIBRATION_TEXT, TextPath
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.modeling.text.windows import read_excerpt
from moeq.modeling.threads import map_experts
from moeq.quantizers.already_quantized import already_quantized
from moeq.quantizers.calibrated import Group, batch_size, quantize_groups
from moeq.quantizers.hadamard import rotate
from moeq.quantizers.hessian import expert_inputs
from moeq.quantizers.rtn import Matrix, global_scale_for, quantize_mlp, scales_for

log = logging.getLogger("moeq")

TOKENS = 32768
FEW_TOKENS = 32


class Store(Protocol):
    """Where the experts go."""

    def wanted(self, layer: Layer) -> Sequence[int]:
        """The experts that are this process's to write."""

    def write(self, layer: Layer, index: int, expert: Expert[np.ndarray]) -> None: ...

    def finish(self, layer: Layer) -> None:
        """Called once for each layer, in order, even if none of its experts was wanted."""


def calibrate(
    source: Checkpoint,
    schemes: Mapping[str, Scheme],
    method: str,
    text: TextPath,
    tokens: int | None,
    device: str,
    store: Store,
) -> dict[str, int]:
    """Round the layers that `schemes` names. Returns how well the text covered their experts."""
    windows = _read_windows(source, text, tokens)
    waiting, counts = dict(schemes), []
    with LayerwiseModel(source, device).start(windows) as run:
        for step in run:
            if (scheme := waiting.pop(step.layer.name, None)) is None:
                step.output = run_source_experts(source, step)
                continue
            layer = LayerCalibration(source, step, scheme, method)
            step.output = run_source_experts(source, step, layer.watch)
            layer.write(store)
            counts += [len(visits.tokens) for visits in layer.visits]
            del layer
            if not waiting:
                return _coverage(windows.numel(), counts)
    raise MoeqError(
        f"transformers never runs {next(iter(waiting))}, so it cannot be calibrated. "
        "Give that layer the scheme bf16 under `layers` in a recipe."
    )


def _read_windows(source: Checkpoint, text: TextPath, tokens: int | None) -> Tensor:
    """The windows to calibrate on. A cut in the user's text that they did not ask for is a warning."""
    excerpt = read_excerpt(text, load_tokenizer(source), tokens or TOKENS)
    if text != CALIBRATION_TEXT:
        level = logging.WARNING if excerpt.is_cut and tokens is None else logging.INFO
        log.log(level, excerpt.describe("--calibration-tokens"))
    return excerpt.windows


def _coverage(tokens: int, counts: list[int]) -> dict[str, int]:
    few = sum(count < FEW_TOKENS for count in counts)
    if few > len(counts) / 10:
        log.warning(
            f"{few:,} of {len(counts):,} experts saw under {FEW_TOKENS} tokens, so they gain little from calibration. "
            "Give a longer or more varied text."
        )
    return {
        "tokens": tokens,
        "experts": len(counts),
        "median_tokens_each": median_low(counts),
        "fewest_tokens": min(counts),
        "rarely_visited": few - counts.count(0),
        "never_visited": counts.count(0),
    }


def static_scale(amax: Tensor, spec: QuantSpec) -> Tensor:
    """[1, 1], for activations whose largest magnitude is `amax`."""
    amax = amax.reshape(1, 1)
    return global_scale_for(amax, spec) if spec.has_global_scale else scales_for(-amax, amax, spec)


@dataclass
class LayerCalibration:
    """First `watch` sees all the experts, since they share static scales. Then `write` rounds the wanted ones."""

    source: Checkpoint
    step: LayerActivations
    scheme: Scheme
    method: str
    hidden: dict[int, Tensor] = field(default_factory=dict)
    """What each expert's `down` read, rotated as the scheme says, in bf16."""
    amaxes: list[Tensor] = field(default_factory=list)
    """The largest magnitudes of each visited expert's input, and of its `down`'s."""

    def __post_init__(self) -> None:
        self.visits = tokens_by_expert(self.step)

    def watch(self, index: int, hidden: Tensor) -> None:
        hidden = rotate(hidden, self.scheme.down_rotation)
        if self.method != "nearest":
            self.hidden[index] = hidden.bfloat16()
        if self.scheme.static and len(hidden):
            rows, _ = gather_inputs(self.step, self.visits[index])
            self.amaxes.append(torch.stack([rows.abs().max(), hidden.abs().max()]))

    def write(self, store: Store) -> None:
        """Batches are cut by index alone, so that an expert has the same company whichever ones are wanted."""
        layer, everyone = self.step.layer, range(len(self.visits))
        wanted, shape = set(store.wanted(layer)), layer.shape
        size = batch_size(shape.hidden, shape.intermediate, self.step.x.device) if self.method == "gptq" else 1
        batches = [batch for start in everyone[::size] if wanted.intersection(batch := everyone[start : start + size])]
        scales = self._input_scales()
        rounded = map_experts(layer, self.step.x.device, self._round, batches)
        for batch, experts in zip(batches, rounded, strict=True):
            for index, matrices in zip(batch, experts, strict=True):
                if index in wanted:
                    scaled = {name: replace(one, input_scale=scales[name]) for name, one in matrices.items()}
                    store.write(layer, index, Expert.of(scaled).map(lambda part: part.contiguous().cpu().numpy()))
        store.finish(layer)

    def _input_scales(self) -> dict[str, Tensor | None]:
        """Engines keep only a layer's largest, and an expert's own few tokens would give too small a range."""
        if not (spec := self.scheme.activations) or not spec.static:
            return dict.fromkeys(PROJECTIONS)
        amaxes = torch.stack(self.amaxes).amax(0) if self.amaxes else self.step.x.abs().max().expand(2)
        return {name: static_scale(amaxes[int(name == "down")], spec) for name in PROJECTIONS}

    def _round(self, batch: Sequence[int]) -> list[dict[str, Matrix]]:
        old, experts, groups = self.step.layer.scheme, {}, {}
        scheme = replace(self.scheme, down_rotation=rotation_between(old, self.scheme))
        for index in batch:
            stored = read_finite(self.source, self.step.layer, index)
            experts[index] = stored.map(lambda part: as_tensor(part).to(self.step.x.device)).projections
            if already_quantized(stored.projections, old, self.scheme):
                continue
            if self.method == "nearest":
                experts[index] = quantize_mlp(experts[index], scheme)
            else:
                groups[index] = self._groups(index, experts[index], scheme.down_rotation)
        for side in zip(*groups.values(), strict=True):
            for index, matrices in zip(groups, quantize_groups(side, scheme.weights, self.method), strict=True):
                experts[index] |= {name: replace(one, bias=experts[index][name].bias) for name, one in matrices.items()}
        return list(experts.values())

    def _groups(self, index: int, matrices: Mapping[str, Matrix], rotation: int) -> tuple[Group, Group]:
        weights = {name: dequantize(matrix) for name, matrix in matrices.items()}
        down = {"down": rotate(weights.pop("down"), rotation)}
        rows, gains = gather_inputs(self.step, self.visits[index])
        first, second = expert_inputs(rows, self.hidden[index].float(), gains[:, 0])
        return Group(weights, first), Group(down, second)
