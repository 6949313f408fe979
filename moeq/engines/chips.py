"""The generations of chips that the support table tells apart."""

from moeq.errors import look_up
from moeq.formats.targets import ALIASES

CHIPS = {
    "ampere": "Ampere",
    "hopper": "Hopper",
    "blackwell": "Blackwell",
    "mi300": "MI300",
    "mi355": "MI355",
    "ascend": "Ascend",
    "ascend950": "Ascend 950",
    "cpu": "CPU",
}
"""Every chip by its key in the support table, with its name as users see it. "Ascend" is 910B and A3."""

# Each is a tuple, so that a row of the support table can add them up: HOPPER + AMD.
AMPERE = ("ampere",)
HOPPER = ("hopper",)
BLACKWELL = ("blackwell",)
MI300 = ("mi300",)
MI355 = ("mi355",)
ASCEND = ("ascend",)
ASCEND_950 = ("ascend950",)
CPU = ("cpu",)
NVIDIA = AMPERE + HOPPER + BLACKWELL
AMD = MI300 + MI355

VENDORS = (NVIDIA, AMD, ASCEND + ASCEND_950, CPU)
"""Each vendor's chips, in the order in which they are tried when `--engine` comes without `--target`."""
USUAL_FIRST = HOPPER + BLACKWELL + AMPERE + MI355 + MI300 + ASCEND + ASCEND_950 + CPU
"""Every chip, in the order in which one is picked to speak of when the user names none."""

CHIPS_OF_TARGET: dict[str, tuple[str, ...]] = {
    "rocm": MI355,
    "rocm-mi300": MI300,
    "rocm-triton": MI355,
    "hopper": HOPPER,
    "blackwell": BLACKWELL,
    "blackwell-trtllm": BLACKWELL,
    "ascend": ASCEND,
    "paddle": AMPERE + HOPPER,
}
"""The chips that each value of `--target` stands for."""


def chips_named(name: str) -> tuple[str, ...]:
    """Return the chips that a user's text names, which is a target or a chip."""
    return look_up("target", name, {chip: (chip,) for chip in CHIPS} | CHIPS_OF_TARGET, ALIASES)
