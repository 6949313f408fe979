"""The GPUs that `--gpu` and `--target` know by name, and the reading of a name as people write it."""

import re
from dataclasses import dataclass, replace

GIB = 2**30


@dataclass(frozen=True)
class Gpu:
    """A model of accelerator, with the generation that the support table knows it by."""

    label: str
    """The name as its vendor writes it."""
    chip: str
    """The generation's key in `CHIPS`."""
    gigabytes: int
    """The memory that it is sold with."""
    usable_gib: float
    """The part of that memory which programs can have, since error correction and the driver take some."""

    def __str__(self) -> str:
        return f"{self.label} {self.gigabytes} GB"

    @property
    def name(self) -> str:
        """The name as moeq writes it in a command, such as rtx4090."""
        return squeezed(self.label)

    @property
    def memory(self) -> int:
        """The bytes that programs can have."""
        return int(self.usable_gib * GIB)

    def with_gigabytes(self, gigabytes: int) -> "Gpu":
        """Return the variant that is sold with another amount of memory."""
        return replace(self, gigabytes=gigabytes, usable_gib=self.usable_gib * (gigabytes / self.gigabytes))


IGNORED_WORDS = re.compile(
    r"\b(nvidia|geforce|tesla|amd|instinct|huawei|pcie|sxm\d?|oam|hbm\de?|generation|(server|workstation) edition)\b"
)
"""The words of a product's name that say nothing of its generation or its memory."""
MEMORY = re.compile(r"(?<= )([1-9]\d{0,3}) ?g(?:i?b)?\b")


def squeezed(typed: str) -> str:
    """Return a name in lower case, without its vendor, form factor, memory, spaces and dashes."""
    words = IGNORED_WORDS.sub("", MEMORY.sub("", _spaced(typed)))
    return re.sub(r"^ascend(?=910)", "", words.replace(" ", ""))


def _spaced(typed: str) -> str:
    return re.sub(r"[\s_-]+", " ", str(typed).lower())


_GPUS = (
    Gpu("A100", "ampere", 80, 79.2),
    Gpu("A800", "ampere", 80, 79.2),
    Gpu("A40", "ampere", 48, 44.3),
    Gpu("A30", "ampere", 24, 23.5),
    Gpu("A10", "ampere", 24, 22.0),
    Gpu("A10G", "ampere", 24, 22.0),
    Gpu("RTX A6000", "ampere", 48, 47.4),
    Gpu("RTX A5000", "ampere", 24, 23.5),
    Gpu("RTX 3090", "ampere", 24, 23.5),
    Gpu("L40S", "ada", 48, 44.3),
    Gpu("L40", "ada", 48, 44.3),
    Gpu("L20", "ada", 48, 44.3),
    Gpu("L4", "ada", 24, 22.0),
    Gpu("RTX 6000 Ada", "ada", 48, 47.4),
    Gpu("RTX 4090", "ada", 24, 23.5),
    Gpu("RTX 4080", "ada", 16, 15.5),
    Gpu("H100", "hopper", 80, 79.1),
    Gpu("H100 NVL", "hopper", 94, 93.0),
    Gpu("H800", "hopper", 80, 79.1),
    Gpu("H200", "hopper", 141, 139.7),
    Gpu("H20", "hopper", 96, 95.0),
    Gpu("GH200", "hopper", 96, 94.5),
    Gpu("B200", "blackwell", 180, 178.3),
    Gpu("GB200", "blackwell", 186, 184.0),
    Gpu("B300", "blackwell", 270, 267.6),
    Gpu("GB300", "blackwell", 279, 276.5),
    Gpu("RTX 5090", "sm120", 32, 31.3),
    Gpu("RTX 5080", "sm120", 16, 15.4),
    Gpu("RTX PRO 6000", "sm120", 96, 94.9),
    Gpu("MI300X", "mi300", 192, 191.9),
    Gpu("MI325X", "mi300", 256, 255.9),
    Gpu("MI355X", "mi355", 288, 287.9),
    Gpu("MI350X", "mi355", 288, 287.9),
    Gpu("910B", "ascend", 64, 60.9),
    Gpu("910B4", "ascend", 32, 29.5),
    Gpu("910C", "ascend", 64, 61.2),
)
GPUS = {gpu.name: gpu for gpu in _GPUS}
"""Every GPU by its name. The first of a generation stands for that generation. A 910C counts as two, one a die."""
GPU_ALIASES = {
    **{number: f"rtx{number}" for number in ("3090", "4080", "4090", "5080", "5090")},
    **dict.fromkeys(("910b1", "910b2", "910b3"), "910b"),
    **dict.fromkeys(("pro6000", "rtxpro6000blackwell"), "rtxpro6000"),
    "a6000": "rtxa6000",
    "a5000": "rtxa5000",
    "rtx3090ti": "rtx3090",
    "rtx4090d": "rtx4090",
    "rtx4080super": "rtx4080",
    "rtx5090d": "rtx5090",
    "h200nvl": "h200",
    "mi325": "mi325x",
    "mi350": "mi350x",
    "a3": "910c",
}


def find_gpu(typed: str) -> Gpu | None:
    """Return the GPU that a text such as "NVIDIA A100-SXM4-40GB" names, or None if it names none."""
    name = squeezed(typed)
    gpu = GPUS.get(GPU_ALIASES.get(name, name))
    return with_memory_of(typed, gpu) if gpu else None


def with_memory_of(typed: str, gpu: Gpu) -> Gpu:
    """Return `gpu` with the memory that a text such as "a100-40gb" gives, if it gives any."""
    memory = MEMORY.search(_spaced(typed))
    return gpu.with_gigabytes(int(memory[1])) if memory else gpu
