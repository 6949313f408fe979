"""Float32 linear maps through oneDNN. torch sends them to MKL, which on AMD's processors is a third slower."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

BOTH_LIBRARIES = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
FEWEST_VALUES = 1 << 16
"""For a smaller input, oneDNN's set-up costs more than it saves."""


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    plain = input.is_cpu and input.dtype == weight.dtype == torch.float32 and weight.dim() == 2
    followed = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (input, weight, bias))
    if followed or not (BOTH_LIBRARIES and plain and input.numel() >= FEWEST_VALUES):
        return torch.nn.functional.linear(input, weight, bias)
    rows = input.reshape(-1, input.shape[-1])
    count = len(rows)
    # oneDNN compiles and keeps over half a megabyte for each shape, so row counts are rounded up to four leading bits.
    if padding := -count % (1 << max(count.bit_length() - 4, 0)):
        rows = torch.cat([rows, rows.new_zeros(padding, rows.shape[1])])
    out = torch.ops.mkldnn._linear_pointwise(rows, weight.contiguous(), bias, "none", [], "")
    return out[:count].view(*input.shape[:-1], -1)


class FastLinear(TorchFunctionMode):
    """In this block and on this thread, torch's `linear` is ours, whoever calls it."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (linear if func is torch.nn.functional.linear else func)(*args, **kwargs or {})
