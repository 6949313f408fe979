"""The parts of an opened checkpoint: its MoE layers, and its other quantized modules."""

import re
from dataclasses import dataclass

from moeq.formats.codec import ExpertCodec
from moeq.formats.fields import MatrixCodec
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import Scheme

LAYER_NUMBER = re.compile(r"(?:^|\.)(\d{1,9})(?:\.|$)")
"""The pattern of a number in a dotted name. The first such number is the decoder layer's index."""
BESIDE_THE_MODEL = re.compile(r"(^|[._])(mtp|nextn|vision|visual|audio|talker)([._]|$)")
"""The pattern of a name in a multi-token prediction layer or in a vision or audio tower."""
IN_ATTENTION = re.compile(r"(att|attn|attention)\.experts(\.|$)")
"""The pattern of a name in a mixture of attention heads, as JetMoE has, whose experts are not MLPs."""


@dataclass(frozen=True)
class Layer:
    """The routed experts of one MoE block in a checkpoint."""

    name: str
    """The MoE block's full name, such as `model.layers.3.mlp`."""
    index: int
    """The index of the decoder layer that holds the block."""
    codec: ExpertCodec

    @property
    def scheme(self) -> Scheme:
        return self.codec.scheme

    @property
    def shape(self) -> ExpertShape:
        return self.codec.shape

    @property
    def decoder_prefix(self) -> str:
        """What the names of all tensors of the block's decoder layer start with, such as `model.layers.3.`."""
        number = LAYER_NUMBER.search(self.name)
        return f"{self.name[: number.end(1)]}." if number else ""

    @property
    def is_quantized(self) -> bool:
        """Whether the layer is stored as codes and scales, even if it is read as floats."""
        return any(matrix.spec.scale for matrix in self.codec.matrices.values())

    def describe(self, expert: int, projection: str) -> str:
        """Return the words by which a message names one matrix of one expert, through the tensor that holds it."""
        weight_name, fields = next(
            (weight_name, fields) for weight_name, fields in self.codec.fields if projection in weight_name.projections
        )
        tensor = weight_name.module(self.name, expert) + fields[0].suffix
        if weight_name.per_expert:
            return f"Tensor {tensor}"
        return f"Tensor {tensor} (expert {expert}, {projection})"


@dataclass(frozen=True)
class Linear:
    """A quantized module outside the routed experts."""

    scheme: Scheme
    shape: tuple[int, int]
    codec: MatrixCodec


def natural_order(name: str) -> list[str | int]:
    """Return a sort key that puts layers.2 before layers.10."""
    parts = re.split(r"(\d{1,9})", name)  # text and numbers in turn, starting with text
    return [int(part) if position % 2 == 1 else part for position, part in enumerate(parts)]
