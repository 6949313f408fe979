"""A 16-bit linear module that takes one token through the cpu backend's kernel, which outruns torch's on that."""

from array import array
from functools import cache

import torch
from torch import Tensor, nn

from moeq.formats.elements import BF16, FP16
from moeq.formats.schemes import QuantSpec
from moeq.runtime.backends.cpu.kernel import Matmul
from moeq.runtime.backends.cpu.launch import Kernel, Rows, compiled, cut_into_tiles
from moeq.runtime.backends.cpu.processor import host

ELEMENTS = {torch.bfloat16: BF16, torch.float16: FP16}
ONE_ROW = Rows(cut_into_tiles([0], height=1), array("q", [0]), array("q", [0]), array("f", [1]))


class DecodeLinear(nn.Linear):
    """An `nn.Linear` that is quicker on one token on a CPU. Like torch, it sums in float32 and then rounds once."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not _is_plain_decode(input, weight) or not (kernel := _kernel(weight.dtype, weight.shape)):
            return nn.functional.linear(input, weight, bias)
        out = kernel({"codes": weight}, kernel.reordered(input.detach().float()), ONE_ROW, 1)
        return (out if bias is None else out + bias).to(input.dtype).view(*input.shape[:-1], -1)


def speed_up_linears(model: nn.Module) -> None:
    """Make each plain `nn.Linear` of a model a `DecodeLinear`, with the same parameters and hooks."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = DecodeLinear


def _is_plain_decode(x: Tensor, weight: Tensor) -> bool:
    """Return whether a call is of one token on the CPU, and nothing in torch needs to see it."""
    if not x.is_cpu or torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    is_plain_weight = type(weight) is nn.Parameter and weight.is_cpu and weight.is_contiguous()
    return is_plain_weight and x.dtype == weight.dtype and x.numel() == x.shape[-1] == weight.shape[1]


@cache
def _kernel(dtype: torch.dtype, shape: torch.Size) -> Kernel | None:
    """Return the kernel for a weight [N, K], if there is one whose vectors it fills."""
    if dtype not in ELEMENTS or not host().has_vectors or shape[1] % host().lanes:
        return None
    return compiled(Matmul(QuantSpec(ELEMENTS[dtype]), shape[0], shape[1], has_bias=False, processor=host()))
