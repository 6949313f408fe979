"""The generations of chips that the support table tells apart, and the names that lead to them."""

from dataclasses import replace

from moeq.engines.gpus import GPUS, Gpu, find_gpu, squeezed, with_memory_of
from moeq.errors import InvalidArgument, MoeqError, suggestion
from moeq.formats.elements import E2M1, E4M3, INT8, ElementType
from moeq.formats.targets import ALIASES, TARGETS, Target

CHIPS = {
    "ampere": "Ampere",
    "ada": "Ada",
    "hopper": "Hopper",
    "blackwell": "Blackwell",
    "sm120": "SM120",
    "mi300": "MI300",
    "mi355": "MI355",
    "ascend": "Ascend",
    "ascend950": "Ascend 950",
    "cpu": "CPU",
}
"""Every chip by its key in the support table, with its name as users see it.

"Blackwell" is the data centre's, and "SM120" that of the RTX cards, which has other kernels. "Ascend" is 910B and A3.
"""

# Each is a tuple, so that a row of the support table can add them up: HOPPER + AMD.
AMPERE = ("ampere",)
ADA = ("ada",)
HOPPER = ("hopper",)
BLACKWELL = ("blackwell",)
SM120 = ("sm120",)
MI300 = ("mi300",)
MI355 = ("mi355",)
ASCEND = ("ascend",)
ASCEND_950 = ("ascend950",)
CPU = ("cpu",)
NVIDIA = AMPERE + ADA + HOPPER + BLACKWELL + SM120
AMD = MI300 + MI355

VENDORS = (NVIDIA, AMD, ASCEND + ASCEND_950, CPU)
"""Each vendor's chips, in the order in which they are tried when `--engine` comes without `--target`."""
USUAL_FIRST = HOPPER + BLACKWELL + AMPERE + ADA + SM120 + MI355 + MI300 + ASCEND + ASCEND_950 + CPU
"""Every chip, in the order in which one is picked to speak of when the user names none."""

MULTIPLIED_TYPES: dict[str, tuple[ElementType, ...]] = {
    **dict.fromkeys(AMPERE + ASCEND + CPU, (INT8,)),
    **dict.fromkeys(ADA + HOPPER + MI300, (INT8, E4M3)),
    **dict.fromkeys(BLACKWELL + SM120 + MI355 + ASCEND_950, (INT8, E4M3, E2M1)),
}
"""The types of under 16 bits that each chip's matrix units multiply in the engines' kernels."""

CHIPS_OF_TARGET: dict[str, tuple[str, ...]] = {
    "rocm": MI355,
    "rocm-mi300": MI300,
    "rocm-triton": MI355,
    "hopper": HOPPER,
    "blackwell": BLACKWELL,
    "blackwell-trtllm": BLACKWELL,
    "ascend": ASCEND,
    "paddle": AMPERE + HOPPER,
    "ampere": AMPERE,
    "ada": ADA,
    "sm120": SM120,
}
"""The chips that each target stands for."""
ARCHITECTURES = {
    **dict.fromkeys(("sm80", "sm86"), "ampere"),
    "sm89": "ada",
    **dict.fromkeys(("sm90", "sm90a"), "hopper"),
    **dict.fromkeys(("sm100", "sm100a", "sm103"), "blackwell"),
    "gfx942": "mi300",
    "gfx950": "mi355",
}
"""The chip that each compiler's name for an architecture stands for."""


def chips_named(name: str) -> tuple[str, ...]:
    """Return the chips that a user's text names, which is a target, a generation, an architecture or a GPU."""
    if chips := _find_chips(name):
        return chips
    raise _unknown("target", name, [*TARGETS, *GPUS])


def kernel_target_named(name: str) -> Target:
    """Return the target whose layouts a user's text asks for: the one that it names, or else its chip's first."""
    if target := _find_target(name):
        return TARGETS[target]
    (chip,) = chips_named(name)
    for target, chips in CHIPS_OF_TARGET.items():
        if chips == (chip,):
            return TARGETS[target]
    raise MoeqError(f"moeq has no kernel-ready layouts for {CHIPS[chip]}. Add --engine, or leave out --target.")


def gpu_named(name: str) -> Gpu:
    """Return the GPU that a user's text names.

    A generation or a target stands for its most usual GPU, or with a memory size for a card that is not listed.
    """
    if gpu := find_gpu(name):
        return gpu
    chips = _find_chips(name)
    for gpu in GPUS.values():
        if gpu.chip in chips:
            sized = with_memory_of(name, gpu)
            return gpu if sized is gpu else replace(sized, label=CHIPS[gpu.chip])
    raise _unknown("GPU", name, list(GPUS))


def _find_target(name: str) -> str | None:
    targets = {squeezed(target): target for target in TARGETS} | ALIASES
    return targets.get(squeezed(name))


def _find_chips(name: str) -> tuple[str, ...]:
    if target := _find_target(name):
        return CHIPS_OF_TARGET[target]
    gpu = find_gpu(name)
    chip = gpu.chip if gpu else ARCHITECTURES.get(squeezed(name), squeezed(name))
    return (chip,) if chip in CHIPS else ()


def _unknown(kind: str, name: str, choices: list[str]) -> InvalidArgument:
    return InvalidArgument(
        f"Unknown {kind} {name!r:.60}. {suggestion(squeezed(name), choices)} For another card of these generations, "
        "give its architecture and memory, such as sm89-20gb. Older generations are not supported."
    )
