"""The generations of chips that the support table tells apart."""

CHIPS = {
    "ampere": "Ampere",
    "hopper": "Hopper",
    "blackwell": "Blackwell",
    "mi300": "MI300",
    "mi355": "MI355",
    "ascend": "Ascend",
    "cpu": "CPU",
}
"""Every chip by its key in the support table, with its name as users see it."""

# Each is a tuple, so that a row of the support table can add them up: HOPPER + AMD.
AMPERE = ("ampere",)
HOPPER = ("hopper",)
BLACKWELL = ("blackwell",)
MI300 = ("mi300",)
MI355 = ("mi355",)
ASCEND = ("ascend",)
CPU = ("cpu",)
NVIDIA = AMPERE + HOPPER + BLACKWELL
AMD = MI300 + MI355

VENDORS = (NVIDIA, AMD, ASCEND, CPU)
"""Each vendor's chips, in the order in which they are tried when `--engine` comes without `--target`."""

CHIPS_OF_TARGET: dict[str, tuple[str, ...]] = {
    "rocm": MI355,
    "rocm-mi300": MI300,
    "hopper": HOPPER,
    "blackwell": BLACKWELL,
    "blackwell-trtllm": BLACKWELL,
    "ascend": ASCEND,
    "paddle": AMPERE + HOPPER,
}
"""The chips that each value of `--target` stands for."""
