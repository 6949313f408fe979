"""A watch for operations that a CUDA graph could not capture, which works on the CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Waits(TorchDispatchMode):
    """Lists the operations that would make the host wait for a GPU: reads of values, and shapes that depend on them."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if operation == torch.ops.aten.index.Tensor:
            waits = any(index.dtype == torch.bool for index in args[1] if index is not None)
        if waits or operation == torch.ops.aten.lift_fresh.default:  # the last is a copy of the host's values
            self.found.append(operation)
        return operation(*args, **kwargs or {})
