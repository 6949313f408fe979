"""Float32 linear maps on the CPU through oneDNN, where torch would use MKL.

The two libraries add in different orders, so the bytes of a calibrated checkpoint depend on this choice. Which one is
faster depends on the processor.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

BOTH_LIBRARIES = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
"""Whether this torch has oneDNN beside MKL, as on x86."""
MIN_ELEMENTS = 1 << 16
"""The size of the smallest input that goes to oneDNN, whose set-up costs too much for a smaller one."""


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `torch.nn.functional.linear` of the arguments, computed by oneDNN for a large float32 input on a CPU."""
    suits_onednn = input.is_cpu and input.dtype == weight.dtype == torch.float32 and weight.dim() == 2
    needs_grad = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (input, weight, bias))
    if not BOTH_LIBRARIES or not suits_onednn or needs_grad or input.numel() < MIN_ELEMENTS:
        return torch.nn.functional.linear(input, weight, bias)
    rows = input.reshape(-1, input.shape[-1])
    count = len(rows)
    # oneDNN compiles and keeps over half a megabyte for each shape, so row counts are rounded up to four leading bits.
    multiple = 1 << max(count.bit_length() - 4, 0)
    if padding := -count % multiple:
        rows = torch.cat([rows, rows.new_zeros(padding, rows.shape[1])])
    out = torch.ops.mkldnn._linear_pointwise(rows, weight.contiguous(), bias, "none", [], "")
    return out[:count].view(*input.shape[:-1], -1)


class OneDnnLinear(TorchFunctionMode):
    """A context in which every call of torch's `linear` on this thread goes to the `linear` of this module."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear:
            func = linear
        return func(*args, **(kwargs or {}))
