"""A row of the support table: a scheme that an engine loads from a format, on some chips."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace

from moeq.engines.arithmetic import Arithmetic
from moeq.engines.traits import CheckpointTraits
from moeq.families.roles import Role
from moeq.formats.checkpoints.registry import FORMATS
from moeq.formats.elements import FP16
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import SCHEMES, QuantSpec, Scheme


@dataclass(frozen=True)
class Support:
    """A row of the support table, which says that an engine loads `scheme` from `format` on `chips`."""

    scheme: str
    format: str
    chips: tuple[str, ...]
    _: KW_ONLY
    static: tuple[bool, ...] = (False,)
    """The values of `--static-activations` that the engine computes with."""
    group_sizes: tuple[int, ...] = ()
    """The group sizes that the engine takes, the usual one first. If empty, it takes only the scheme's own."""
    activations: QuantSpec | None = None
    """The dynamic activations that the checkpoint must declare, if they are not the scheme's own."""
    adapt: Callable[[Scheme], Scheme] | None = None
    """The function that gives the kernel's variant of the scheme, where more differs than its groups."""
    computes: tuple[Arithmetic, ...] = ()
    """What the engine computes with where that is not the scheme itself. The first that holds is the one."""
    alignment: tuple[int, int] = (1, 1)
    """The numbers that must divide the hidden size and each rank's intermediate size, beside the group size."""
    cuts_by_groups: bool = False
    """Whether the engine gives each rank whole groups and pads the last rank, so that no share need be aligned."""
    model_types: tuple[str, ...] = ()
    """The model types that the row holds for. If empty, it holds for all."""
    when: Callable[[CheckpointTraits], bool] | None = None
    """A further condition on the checkpoint, which `note` puts into words."""
    experts_only: bool = False
    """Whether the row holds only for routed experts. Otherwise it holds for the other linear modules too."""
    roles: tuple[Role, ...] = ()
    """The roles of the modules outside the routed experts that the row holds for. If empty, it holds for all."""
    converts_to: str | None = None
    """The scheme that the engine turns this row's scheme into as it loads, which `quantize` then writes instead."""
    flags: str = ""
    """The options that the engine's command needs, and its environment variables as NAME=VALUE."""
    note: str = ""
    needs_more: bool = False
    """Whether the engine's release is not enough, since it needs another package or a rebuild, as `note` says."""
    run_on: str | None = None
    """The chip on which the tests compared the engine's values with moeq's."""
    only_read: bool = False
    """Whether the engine's code never saw this row, although it parses its others, since it refuses a tiny model."""

    def holds_for(self, traits: CheckpointTraits) -> bool:
        """Return whether the row is for a checkpoint's model, whatever its scheme and format."""
        is_for_type = not self.model_types or traits.base_type in self.model_types
        return is_for_type and (self.when is None or self.when(traits))

    def variant(self, scheme: Scheme) -> Scheme | None:
        """Return the variant of `scheme` that this row takes, or None if the row is for another scheme."""
        preset = SCHEMES[self.scheme]
        if not scheme.quantized:
            return None if preset.quantized else scheme
        asks_for_static = scheme.static and not preset.static
        if scheme.name != self.scheme or asks_for_static not in self.static:
            return None
        if FORMATS[self.format].kernel_ready:  # moeq's own kernels take every variant
            return scheme
        if scheme.activations is None and preset.activations is not None:
            return None

        blocks = [(1, size) for size in self.group_sizes] or [preset.weights.block]
        block = scheme.weights.block if scheme.weights.block in blocks else blocks[0]
        dynamic_activations = self.activations or preset.activations
        activations = scheme.activations if scheme.static else dynamic_activations
        scale = FP16 if scheme.weights.scale == FP16 else preset.weights.scale  # engines cast it to the model's type
        variant = Scheme(self.scheme, replace(preset.weights, block=block, scale=scale), activations)
        return self.adapt(replace(variant, down_rotation=scheme.down_rotation)) if self.adapt else variant

    def arithmetic_for(self, scheme: Scheme, model_type: str, chip: str) -> Arithmetic | None:
        """Return what the engine computes a stored `scheme` with, or None if that is the scheme itself."""
        if scheme.activations is None and SCHEMES[self.scheme].activations is not None:
            return None  # only moeq's own kernels take such a variant
        arithmetic = next((one for one in self.computes if one.holds_for(model_type, chip)), None)
        return arithmetic if arithmetic and arithmetic.apply(scheme) != scheme else None

    def misaligned_reason(self, scheme: Scheme, shape: ExpertShape, tp: int) -> str | None:
        """Return why experts of `shape` do not fit this row's kernel on `tp` ranks, or None if they do."""
        if FORMATS[self.format].kernel_ready:  # moeq's own loader cuts by whole blocks, and pads
            return None
        block_rows, block_columns = scheme.weights.block
        group_size = block_columns if block_rows == 1 and block_columns else 1
        hidden, intermediate = (math.lcm(multiple, group_size) for multiple in self.alignment)
        if shape.hidden % hidden:
            return f"the hidden size {shape.hidden} is no multiple of {hidden}"
        if self.cuts_by_groups and shape.intermediate % math.lcm(intermediate, tp) == 0:
            return None
        if shape.intermediate % (intermediate * tp):
            share = f"{shape.intermediate / tp:g}"
            unit = f"{intermediate}, the smallest Hadamard size" if scheme.down_rotation else intermediate
            return f"each rank would have {share} of the {shape.intermediate} channels, no multiple of {unit}"
        return None
