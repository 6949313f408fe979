"""An error for `backward()` where autograd would otherwise give a wrong gradient, or none, in silence."""

from typing import Any

import torch
from torch import Tensor

from moeq.errors import MoeqError


def refuse_backward(output: Tensor, *inputs: Tensor | None) -> Tensor:
    """Return `output`, tied to the `inputs` that it was computed from so that a gradient on its way to them raises.

    The forward pass still works with autograd on, as it is in a model that is called without `no_grad`.
    """
    tracked = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    if not tracked or not torch.is_grad_enabled():
        return output
    return _RefuseBackward.apply(output, *tracked)


class _RefuseBackward(torch.autograd.Function):
    """An autograd function that copies its first argument, and whose backward pass raises."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *inputs: Tensor) -> Tensor:
        ctx.shapes = [list(tensor.shape) for tensor in inputs]
        return output.clone()  # autograd forbids changing an input that is handed back as it is

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(_no_gradient(gradients[0], shape) for shape in ctx.shapes)


@torch.library.custom_op("moeq::no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor, shape: list[int]) -> Tensor:
    """Raise the error that says FusedMoE has no gradient here.

    As a custom op, this lets torch.compile trace a backward pass that is never taken.
    """
    raise MoeqError(
        "FusedMoE has no gradient through quantized activations, fused kernels or a dispatch among ranks. "
        "For gradients, use backend='torch' in one process, with a weight-only scheme such as w4a16."
    )


_no_gradient.register_fake(lambda gradient, shape: gradient.new_empty(shape))
