"""What a GPU can do, as far as the kernels care."""

from dataclasses import dataclass
from functools import cache

import torch


@dataclass(frozen=True)
class DeviceCaps:
    """The sizes of a GPU, and the features of it that the kernels may use."""

    arch: str
    """The architecture's name, such as sm_90, which selects the file of tuned configs."""
    num_sms: int
    """The number of streaming multiprocessors."""
    shared_bytes: int
    """The most shared memory that one program can have."""
    has_bf16: bool
    """Whether the tensor cores multiply bf16."""
    has_fp8: bool
    """Whether the GPU converts and multiplies FP8."""
    has_tma: bool
    """Whether the kernels may use the tensor memory accelerator (TMA), which copies whole tiles."""
    has_pdl: bool
    """Whether a kernel may start while the one before it still runs, by programmatic dependent launch (PDL)."""

    @classmethod
    def nvidia(cls, capability: int, num_sms: int, shared_bytes: int) -> "DeviceCaps":
        """Return the caps of an NVIDIA GPU. `capability` is 89 for compute capability 8.9."""
        hopper = capability // 10 == 9  # later chips have TMA and PDL too, but those paths have not run on one
        return cls(
            arch=f"sm_{capability}",
            num_sms=num_sms,
            shared_bytes=shared_bytes,
            has_bf16=capability >= 80,
            has_fp8=capability >= 89,
            has_tma=hopper,
            has_pdl=hopper,
        )


H100 = DeviceCaps.nvidia(90, num_sms=132, shared_bytes=227 << 10)


@cache
def device_caps(device: torch.device) -> DeviceCaps | None:
    """Return the caps of a device, or None if it is not an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip:
        return None
    gpu = torch.cuda.get_device_properties(device)
    shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]  # torch's stubs lack it
    return DeviceCaps.nvidia(10 * gpu.major + gpu.minor, gpu.multi_processor_count, shared_bytes)


def amd_arch(device: torch.device) -> str | None:
    """Return the architecture of an AMD GPU, such as gfx942, or None for any other device."""
    if device.type != "cuda" or not torch.version.hip:
        return None
    return torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
