"""The coordinates of a checkpoint's activations, where a tool changed them and folded the inverse into the weights."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from moeq.checkpoint.layers import Layer


@dataclass(frozen=True)
class Basis:
    """How what one layer's experts read and write in a checkpoint follows from the same in its source."""

    rotation: Tensor | None = None
    """The orthogonal matrix [H, H] by which the residual stream is multiplied."""
    norm: str | None = None
    """The name of the weight of the norm before the experts, if its gains have changed."""
    source_gain: Tensor = field(default_factory=lambda: torch.ones(()))
    """The gains that are divided out before the rotation. Without a rotation, `gain` holds the ratio instead."""
    gain: Tensor = field(default_factory=lambda: torch.ones(()))

    @classmethod
    def through_norm(cls, rotation: Tensor | None, norm: str, source_gain: Tensor, gain: Tensor) -> Self:
        """Return the basis of experts that read a norm, which has these gains in the source and in the checkpoint."""
        if rotation is None:
            return cls(None, norm, gain=(gain / source_gain).where(source_gain != 0, 1))
        return cls(rotation, norm, source_gain, gain)

    @property
    def is_changed(self) -> bool:
        return self.rotation is not None or self.norm is not None

    def inputs(self, x: Tensor) -> Tensor:
        """Return the source's inputs [T, H] as the checkpoint's experts would get them."""
        if not self.is_changed:
            return x
        source_gain = self.source_gain.to(x)
        return self.rotated((x / source_gain).where(source_gain != 0, 0)) * self.gain.to(x)

    def rotated(self, stream: Tensor) -> Tensor:
        """Return what the source has in its residual stream [..., H], or adds to it, as the checkpoint would."""
        return stream if self.rotation is None else stream @ self.rotation.to(stream)


@dataclass(frozen=True)
class Transforms:
    """The changes of coordinates that were found in one checkpoint. By default there are none."""

    stream: Basis = field(default_factory=Basis)
    """The basis of the residual stream."""
    by_layer: dict[str, Basis] = field(default_factory=dict)
    """The basis of each MoE layer that has a changed one, by the layer's name."""

    def of(self, layer: Layer) -> Basis:
        return self.by_layer.get(layer.name) or Basis()
