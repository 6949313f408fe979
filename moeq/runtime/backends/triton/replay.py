"""Recording a call's launches once, on meta tensors, and replaying them on real ones at little cost to the host.

A recording holds no address, stream or memory. Each replay takes those afresh, so it serves every layer of one shape,
on any stream, in a CUDA graph, and after the weights have moved.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor, UntypedStorage
from triton.tools.tensor_descriptor import TensorDescriptor

POINTER_ALIGNMENT = 16
"""The alignment in bytes that Triton assumes of a pointer if the one that it compiled for had it, as meta ones do."""
BUFFER_ALIGNMENT = 512
"""The alignment in bytes of each buffer in a workspace, which is that of torch's own allocator."""
NO_LAUNCH_HOOKS = None, None, None
"""The metadata, the entry hook and the exit hook that Triton's launcher takes before a kernel's own arguments."""

Binder = Callable[[list[int]], Any]
"""A function that makes a kernel's argument from the addresses of a call's buffers."""


class Queue:
    """The place that a call puts its work: here, straight on the current stream through Triton's own launcher."""

    def launch(self, kernel: triton.JITFunction, grid: tuple[int, ...], /, **arguments: Any) -> None:
        """Launch a kernel. `arguments` are its own and the compiler's options."""
        kernel[grid](**arguments)

    def zero(self, buffer: Tensor) -> Tensor:
        """Fill a new buffer with zeros, and return it."""
        return buffer.zero_()


class Launch(NamedTuple):
    """One recorded launch."""

    kernel: triton.JITFunction
    grid: tuple[int, ...]
    arguments: dict[str, Any]

    def compile(self) -> Any:
        """Return the kernel as compiled for these arguments and the current device, from Triton's cache if it can."""
        return self.kernel.warmup(grid=self.grid, **self.arguments)

    @property
    def specialization(self) -> tuple:
        """A value that two launches share only if they take the same compiled kernel."""
        free = self.kernel.do_not_specialize
        arguments = (type(value) if name in free else _kind(value) for name, value in self.arguments.items())
        return self.kernel.fn, *arguments


@dataclass
class Recording(Queue):
    """A queue that runs nothing, and keeps the work of a call on meta tensors."""

    launches: list[Launch] = field(default_factory=list)
    zeroed: list[Tensor] = field(default_factory=list)

    def launch(self, kernel: triton.JITFunction, grid: tuple[int, ...], /, **arguments: Any) -> None:
        self.launches.append(Launch(kernel, grid, arguments))

    def zero(self, buffer: Tensor) -> Tensor:
        self.zeroed.append(buffer)
        return buffer


class Replay:
    """A recorded call, compiled for the current device. All of its temporaries share one allocation, the workspace."""

    def __init__(self, recording: Recording, inputs: Sequence[Tensor], out: Tensor) -> None:
        """`inputs` and `out` are the meta tensors that the recorded call read and returned."""
        self.out_shape, self.out_dtype = out.shape, out.dtype
        layout = _Layout([*inputs, out])
        for buffer in recording.zeroed:
            layout.index_of(buffer)
        self.zeroed_bytes = layout.workspace_bytes

        self.launches = []
        for launch in recording.launches:
            kernel = launch.compile()
            # `kernel[grid]` would also call Triton's launch hooks, which costs microseconds even when there are none.
            run = partial(kernel.run, *(*launch.grid, 1, 1)[:3])
            handles = kernel.function, kernel.packed_metadata, *NO_LAUNCH_HOOKS
            arguments = (launch.arguments[name] for name in launch.kernel.arg_names)
            self.launches.append((run, _binder((*handles, *arguments), layout)))
        self.places, self.workspace_bytes = layout.places, layout.workspace_bytes

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        """Run the call on the current stream. `inputs` are on the current device, and `as_recorded` gave them."""
        device, driver = inputs[0].device, triton.runtime.driver.active
        out = torch.empty(self.out_shape, dtype=self.out_dtype, device=device)
        workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=device)
        if self.zeroed_bytes:
            workspace[: self.zeroed_bytes].zero_()
        bases = [tensor.data_ptr() for tensor in (*inputs, out, workspace)]
        addresses = [bases[base] + offset for base, offset in self.places]
        stream = driver.get_current_stream(device.index)
        for run, bind in self.launches:
            run(stream, *bind(addresses))
        return out


def as_recorded(tensor: Tensor) -> Tensor:
    """Return a tensor contiguous and aligned, as those of a recording are: itself, or else a copy."""
    if tensor.is_contiguous() and tensor.data_ptr() % POINTER_ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def compile_in_parallel(launches: Iterable[Launch], device: torch.device) -> None:
    """Compile the kernels of some launches and load them onto a device, each kernel once, on many threads."""
    distinct = {launch.specialization: launch for launch in launches}.values()
    index = device.index if device.type == "cuda" else -1

    def load(kernel: Any) -> None:
        with torch.cuda.device(index):
            kernel[1, 1, 1]  # Triton 3.6 runs the C compiler here, for the kernel's launcher

    with torch.cuda.device(index), ThreadPoolExecutor() as threads:
        with triton.AsyncCompileMode(threads, ignore_errors=True):  # the second `compile` raises them
            for launch in distinct:
                launch.compile()
        list(threads.map(load, {launch.compile() for launch in distinct}))


class _Layout:
    """The place of each buffer of a recorded call: in one of the caller's tensors, or in the workspace after them."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        self.starts: dict[UntypedStorage, tuple[int, int]] = {
            tensor.untyped_storage(): (base, 0) for base, tensor in enumerate(given)
        }
        self.workspace_base, self.workspace_bytes = len(given), 0
        self.places: list[tuple[int, int]] = []
        """For each buffer, the number of the tensor that it lies in, and its offset there in bytes."""

    def index_of(self, buffer: Tensor) -> int:
        """Return a buffer's index in `places`, after finding room for it in the workspace if it is new."""
        storage = buffer.untyped_storage()
        if storage not in self.starts:
            self.starts[storage] = self.workspace_base, self.workspace_bytes
            self.workspace_bytes += storage.nbytes() + -storage.nbytes() % BUFFER_ALIGNMENT
        base, start = self.starts[storage]
        place = base, start + int(buffer.storage_offset()) * buffer.element_size()
        if place not in self.places:
            self.places.append(place)
        return self.places.index(place)


class _Pointer(NamedTuple):
    """As much of a tensor as a TMA descriptor needs."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def _binder(argument: Any, layout: _Layout) -> Any:
    """Return the `Binder` of a recorded argument, or None if it holds no buffer and so never changes."""
    if isinstance(argument, Tensor):
        return itemgetter(layout.index_of(argument))
    if isinstance(argument, TensorDescriptor):
        index, dtype = layout.index_of(argument.base), argument.base.dtype
        sizes = argument.shape, argument.strides, argument.block_shape
        return lambda addresses: TensorDescriptor(_Pointer(addresses[index], dtype), *sizes)
    if not isinstance(argument, tuple):
        return None
    binders = [(position, bind) for position, item in enumerate(argument) if (bind := _binder(item, layout))]

    def bind_items(addresses: list[int]) -> tuple:
        items = list(argument)
        for position, bind in binders:
            items[position] = bind(addresses)
        return tuple(items)

    return bind_items if binders else None


def _kind(argument: Any) -> Hashable:
    """Return all of a recorded argument that the compiler may see: not a buffer's size, but its type."""
    if isinstance(argument, Tensor):
        return argument.dtype
    if isinstance(argument, TensorDescriptor):
        return argument.base.dtype, *argument.block_shape
    if isinstance(argument, tuple):
        return tuple(map(_kind, argument))
    return argument
