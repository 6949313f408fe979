"""The rows for the kernel-ready checkpoints that moeq's plug-in serves in vLLM, whatever their target."""

from collections.abc import Iterator

from moeq.engines.arithmetic import Arithmetic
from moeq.engines.chips import AMD, CHIPS_OF_TARGET, CPU, NVIDIA
from moeq.engines.row import Support
from moeq.formats.schemes import SCHEMES, Scheme
from moeq.runtime.backends.aiter import kernels as aiter

CHIPS = NVIDIA + AMD + CPU
NOTE = "with moeq installed"


def _on_aiter(scheme: Scheme) -> Iterator[Arithmetic]:
    """Yield what AITER computes `scheme` with on each AMD chip. moeq's other backends compute the scheme itself."""
    for target in aiter.KERNELS:
        served = aiter.served_scheme(target, scheme)
        if served is not None and served != scheme:
            yield Arithmetic(served.activations, chips=CHIPS_OF_TARGET[target])


def _rows(preset: Scheme) -> Iterator[Support]:
    """Yield the row of a preset, and that of its variant with static activations if it has one."""
    variants = {False: preset}
    if preset.activations and not preset.static:
        variants[True] = preset.with_static_activations()
    for static, scheme in variants.items():
        computes = tuple(_on_aiter(scheme))
        yield Support(preset.name, "moeq", CHIPS, static=(static,), computes=computes, note=NOTE, run_on="cpu")


PLUG_IN_ROWS = [row for preset in SCHEMES.values() for row in _rows(preset)]
