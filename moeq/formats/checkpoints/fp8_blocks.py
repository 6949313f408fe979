"""FP8 with a scale for each two-dimensional block, and the `scale_fmt` key that several formats share for it."""

from collections.abc import Sequence
from dataclasses import replace

from moeq.formats.elements import E4M3, E8M0, FP32
from moeq.formats.schemes import QuantSpec, Scheme, identify
from moeq.json_types import Json


def is_blocked(scheme: Scheme) -> bool:
    """Return whether each weight scale covers a block of several rows, such as 128x128."""
    return scheme.weights.block[0] > 1


def block_fp8(rows: int, columns: int) -> Scheme:
    """Return the scheme of FP8 weights in blocks of this size, with dynamic FP8 activations in groups to match."""
    return identify(QuantSpec(E4M3, (int(rows), int(columns)), FP32), QuantSpec(E4M3, (1, int(columns)), FP32))


def is_block_fp8(scheme: Scheme) -> bool:
    """Return whether `scheme` is one that `block_fp8` gives, with or without power-of-two scales."""
    if not is_blocked(scheme):
        return False
    return scheme == with_scale_fmt(block_fp8(*scheme.weights.block), scale_fmt([scheme]))


def scale_fmt(schemes: Sequence[Scheme]) -> Json:
    """Return the config entry that declares power-of-two block scales, or nothing if no scheme has them."""
    if any(is_blocked(scheme) and scheme.weights.scale == E8M0 for scheme in schemes):
        return {"scale_fmt": "ue8m0"}
    return {}


def with_scale_fmt(scheme: Scheme, config: Json) -> Scheme:
    """Return `scheme` with power-of-two scales if it is in blocks and `config` declares them."""
    if not is_blocked(scheme) or config.get("scale_fmt") != "ue8m0":
        return scheme
    activations = replace(scheme.activations, scale=E8M0) if scheme.activations else None
    return identify(replace(scheme.weights, scale=E8M0), activations)
