"""The smoothing of one layer, from what calibration saw there, and the check that it does more good than harm."""

from dataclasses import replace

import torch
from torch import Tensor

from moeq.calibration.observers import LayerObserver
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import NormFold
from moeq.checkpoint.smoothed import expert_smoothing
from moeq.checkpoint.smoothing_file import LayerSmoothing
from moeq.checkpoint.to_torch import load_tensor
from moeq.families import activation_of
from moeq.formats.schemes import Scheme
from moeq.modeling.source_experts import read_mlp, rounded_output
from moeq.modeling.threads import map_experts
from moeq.quantizers.smoothing import channel_scales_and_order, input_scales_for, is_linear_in_up, storable_scales

CHECKED_EXPERTS = 8
"""The number of a layer's experts on which smoothing is checked: those that matter most to the held-out tokens."""


def smooth_layer(source: Checkpoint, observer: LayerObserver, fold: NormFold | None) -> LayerSmoothing:
    """Return the transforms of an observed layer. Only those that are exact for the model differ from the identity."""
    layer = observer.layer
    input_scales = torch.ones(layer.shape.hidden)
    if fold is not None:
        wanted = input_scales_for(*observer.input_energies()).cpu()
        input_scales = storable_scales(load_tensor(source, fold.weight), wanted, fold.offset)
    channels = (channel_scales_and_order(*observer.down_energies(index)) for index in range(layer.shape.count))
    channel_scales, order = (torch.stack(parts).cpu() for parts in zip(*channels, strict=True))
    if not is_linear_in_up(layer.shape, activation_of(source.config, layer.index)):
        channel_scales = torch.ones_like(channel_scales)
    return LayerSmoothing(fold, input_scales.numpy(), channel_scales.numpy(), order.numpy()).as_stored(layer)


def smoothing_helps(source: Checkpoint, observer: LayerObserver, smoothing: LayerSmoothing, served: Scheme) -> bool:
    """Return whether RTN to `served` is closer to the source on the held-out tokens with `smoothing` than without."""
    layer, device = observer.layer, observer.device
    importance = [float(observer.held_out(index)[1].square().sum()) for index in range(layer.shape.count)]
    checked = sorted(sorted(range(layer.shape.count), key=importance.__getitem__)[-CHECKED_EXPERTS:])

    def errors(index: int) -> Tensor:
        (rows, weights), mlp = observer.held_out(index), read_mlp(source, layer, index, device)
        transform = expert_smoothing(smoothing, index, device)
        smoothed = replace(mlp, weights=transform.weights(mlp.weights), biases=transform.biases(mlp.biases))
        outputs = rounded_output(mlp, rows, served), rounded_output(smoothed, rows * transform.input_scales, served)
        expected = mlp(rows)
        relative = (torch.stack(outputs) - expected).norm(dim=2) / expected.norm(dim=1)
        return (relative.nan_to_num(0, 0) * weights).square().sum(1)

    with source.prefetch(source.expert_ranges(layer, checked)):
        without, with_smoothing = torch.stack(list(map_experts(layer, device, errors, checked))).sum(0)
    return bool(with_smoothing <= without)
