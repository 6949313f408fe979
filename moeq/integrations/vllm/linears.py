"""The quantized modules outside the routed experts: vLLM's own kernels run those in FP8, and the rest are widened."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.platforms import current_platform

from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import TORCH_DTYPES, as_tensor
from moeq.formats.casts import dequantize
from moeq.formats.checkpoints.compressed_tensors import CompressedTensors, build_group
from moeq.formats.fields import linear_codec
from moeq.formats.schemes import Scheme

KEPT_PRESETS = ("fp8-tensor", "fp8-channel", "fp8-block", "fp8-block-ue8m0")
"""The schemes for which vLLM has a linear kernel on every GPU."""
FORMAT = CompressedTensors()
"""The format in which such modules are handed to vLLM, whichever they are stored in."""
DTYPES = TORCH_DTYPES | {"F8_E4M3": torch.float8_e4m3fn}


def linear_method(layer: LinearBase, prefix: str, modules: Sequence[str], checkpoint: Checkpoint) -> LinearMethodBase:
    """Return the method for a layer that joins the checkpoint's quantized `modules`, or none of them.

    A layer that keeps them quantized lists them as `moeq_modules`. All others are widened as they load, so that a
    module whose name was not matched costs memory, but is never misread.
    """
    schemes = {checkpoint.linears[module].scheme for module in modules}
    if len(schemes) != 1 or not _can_keep(layer, scheme := schemes.pop()):
        return UnquantizedLinearMethod()
    group = build_group(scheme, [prefix])
    config = CompressedTensorsConfig.from_config({"format": group["format"], "config_groups": {"group_0": group}})
    layer.moeq_modules = modules
    return config.get_quant_method(layer, prefix)


def _can_keep(layer: LinearBase, scheme: Scheme) -> bool:
    """Return whether vLLM has a kernel for the scheme here, and neither joins nor cuts the layer inside a block."""
    if scheme.preset not in KEPT_PRESETS or scheme.activations is None or not current_platform.is_cuda_alike():
        return False
    block_rows, block_columns = (size or 1 for size in scheme.weights.block)
    rows = getattr(layer, "output_partition_sizes", [layer.output_size])
    columns = getattr(layer, "input_size_per_partition", layer.input_size)
    inner_edges = rows[:-1] if sum(rows) == layer.output_size else rows
    return columns % block_columns == 0 and all(size % block_rows == 0 for size in inner_edges)


def kept_tensors(checkpoint: Checkpoint, module: str) -> Iterator[tuple[str, Tensor]]:
    """Yield a quantized module's codes and scales as `FORMAT` stores them."""
    linear = checkpoint.linears[module]
    codec = linear_codec(FORMAT.fields(linear.scheme), linear.scheme, *linear.shape)
    for suffix, data in codec.encode(checkpoint.read_linear(module), module).items():
        stored = codec.types[suffix]
        yield module + suffix, as_tensor(data).view(DTYPES[stored.dtype]).reshape(stored.shape)


def widened_weight(checkpoint: Checkpoint, module: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a quantized module's weight as plain floats."""
    return dequantize(checkpoint.read_linear(module).map(lambda part: as_tensor(part).to(device))).to(dtype)
