"""The comparison of quantized linears outside the routed experts, such as FP8 attention, with the source's."""

from collections.abc import Iterator, Sequence

import torch

from moeq.checkpoint.module_groups import module_groups
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import as_tensor, has_tensor, load_tensor
from moeq.formats.casts import dequantize
from moeq.formats.elements import BF16
from moeq.formats.schemes import QuantSpec
from moeq.formats.widening import WideningCodec
from moeq.verification.layers.weight_deviation import absmax_of, weight_deviation
from moeq.verification.structure.tensors import Difference


def linear_differences(
    checkpoint: Checkpoint, source: Checkpoint, device: torch.device, is_rtn: bool
) -> Iterator[Difference]:
    """Yield each linear, quantized on either side, whose values are too far from the source's."""
    quantized = source.linears | checkpoint.linears
    for module in list(quantized):
        if not all(has_tensor(side, f"{module}.weight") for side in (checkpoint, source)):
            missing = f"{module}.weight" if module in source.linears else None
            yield Difference(f"Module {module} is in only one of the checkpoint and its source.", missing=missing)
            del quantized[module]
    for module, linear in source.linears.items():
        weight = checkpoint.tensors.get(f"{module}.weight")
        if (
            isinstance(linear.codec, WideningCodec)
            and weight
            and (weight.dtype, weight.shape) == ("BF16", linear.shape)
        ):
            yield from map(Difference, _widening_problems(checkpoint, source, module, linear.codec))
            del quantized[module]
    groups = {module: group.modules for group in module_groups(source) for module in group.modules}
    with source.prefetch(source.tensor_ranges(f"{module}.weight" for module in quantized)):
        for group in dict.fromkeys(groups.get(module, (module,)) for module in quantized):
            modules = [module for module in group if module in quantized]
            yield from _group_differences(checkpoint, source, modules, device, is_rtn)


def _widening_problems(checkpoint: Checkpoint, source: Checkpoint, module: str, codec: WideningCodec) -> Iterator[str]:
    """Compare a module that was widened to bf16 piece by piece, since a table may be larger than memory."""
    row_bytes = BF16.packed_bytes(codec.columns)
    for rows in codec.pieces:
        expected = dequantize(codec.decode_piece(rows, source.read, module).map(as_tensor))
        found = as_tensor(checkpoint.read(f"{module}.weight", rows.start * row_bytes, len(rows) * row_bytes))
        if not torch.equal(found.view(torch.bfloat16), expected.bfloat16().flatten()):
            yield f"Module {module} is not the source's in bf16, within rows {rows.start} to {rows.stop - 1}."
            return


def _group_differences(
    checkpoint: Checkpoint, source: Checkpoint, modules: Sequence[str], device: torch.device, is_rtn: bool
) -> Iterator[Difference]:
    """Compare modules that engines join, and which therefore share any scale that covers a whole matrix."""
    originals = {module: load_tensor(source, f"{module}.weight").to(device, torch.float32) for module in modules}
    absmax = max(map(absmax_of, originals.values()))
    for module, expected in originals.items():
        found = load_tensor(checkpoint, f"{module}.weight").to(device, torch.float32)
        if found.shape != expected.shape:
            yield Difference(f"Module {module} is {list(found.shape)}, and in the source it is {list(expected.shape)}.")
            continue
        linear = checkpoint.linears.get(module)
        spec = linear.codec.spec if linear else QuantSpec(BF16)
        if problem := weight_deviation(found, expected, spec, is_rtn and linear is not None, absmax).problem:
            yield Difference(f"Module {module} {problem}.", f"{module}.weight")
