"""What a GPU can do, as far as the kernels care."""

from dataclasses import dataclass, field, replace
from functools import cache

import torch

AMD_SHARED_BYTES = {"gfx942": 64 << 10, "gfx950": 160 << 10}
"""The AMD chips that the kernels compile for, each with the LDS that one program can have."""


@dataclass(frozen=True)
class DeviceCaps:
    """The sizes of a GPU, and the features of it that the kernels may use."""

    arch: str
    """The architecture's name, such as sm_90 or gfx942, which selects the file of tuned configs."""
    num_sms: int
    """The number of streaming multiprocessors, which AMD calls compute units."""
    shared_bytes: int
    """The most shared memory, or LDS, that one program can have."""
    warp_size: int = 32
    """The threads in a warp, which AMD calls a wave."""
    has_bf16: bool = True
    """Whether the tensor cores multiply bf16."""
    has_fp8: bool = True
    """Whether the GPU converts and multiplies FP8."""
    fp8_is_fnuz: bool = False
    """Whether its FP8 is of the fnuz kind, in which a byte has half the usual value and 0x80 is NaN, not -0."""
    has_ptx: bool = False
    """Whether the kernels may hold inline PTX. If not, they take the portable path: plain Triton and cautious tiles."""
    has_tma: bool = False
    """Whether the kernels may use the tensor memory accelerator (TMA), which copies whole tiles."""
    has_pdl: bool = False
    """Whether a kernel may start while the one before it still runs, by programmatic dependent launch (PDL)."""
    has_wgmma: bool = False
    """Whether the tensor cores are Hopper's, which read registers after their instruction has been issued."""
    is_tested: bool = False
    """Whether the kernels' tests have run on such a GPU. If not, each layer is checked as it is built."""
    name: str = field(default="", repr=False)
    """The card's name, under which `moeq tune` stores its results. Kernels are keyed by the repr, which omits it."""

    @classmethod
    def nvidia(cls, capability: int, num_sms: int, shared_bytes: int) -> "DeviceCaps":
        """Return the caps of an NVIDIA GPU. `capability` is 89 for compute capability 8.9."""
        hopper = capability // 10 == 9  # later chips have PTX, TMA and PDL too, but those paths have not run on one
        return cls(
            arch=f"sm_{capability}",
            num_sms=num_sms,
            shared_bytes=shared_bytes,
            has_bf16=capability >= 80,
            has_fp8=capability >= 89,
            has_ptx=capability < 100,
            has_tma=hopper,
            has_pdl=hopper,
            has_wgmma=hopper,
            is_tested=hopper,
        )

    @classmethod
    def amd(cls, arch: str, num_sms: int) -> "DeviceCaps":
        """Return the caps of an AMD GPU whose architecture is in `AMD_SHARED_BYTES`."""
        return cls(arch, num_sms, AMD_SHARED_BYTES[arch], warp_size=64, fp8_is_fnuz=arch == "gfx942")

    def portable(self) -> "DeviceCaps":
        """Return caps under which this GPU takes the portable path, and checks itself as an untested one does."""
        if not self.has_ptx:
            return self
        return replace(self, arch=f"{self.arch}-portable", has_ptx=False, has_tma=False, has_pdl=False, is_tested=False)


H100 = DeviceCaps.nvidia(90, num_sms=132, shared_bytes=227 << 10)


@cache
def device_caps(device: torch.device) -> DeviceCaps | None:
    """Return the caps of a device, or None if it is neither an NVIDIA GPU nor one of `AMD_SHARED_BYTES`."""
    if device.type != "cuda":
        return None
    gpu, arch = torch.cuda.get_device_properties(device), amd_arch(device)
    if arch is None:
        shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]  # torch's stubs lack it
        caps = DeviceCaps.nvidia(10 * gpu.major + gpu.minor, gpu.multi_processor_count, shared_bytes)
    elif arch in AMD_SHARED_BYTES:
        caps = DeviceCaps.amd(arch, gpu.multi_processor_count)
    else:
        return None
    return replace(caps, name=gpu.name)


def amd_arch(device: torch.device) -> str | None:
    """Return the architecture of an AMD GPU, such as gfx942, or None for any other device."""
    if device.type != "cuda" or not torch.version.hip:
        return None
    return torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
