"""The comparison of quantized linears outside the routed experts, such as FP8 attention, with the source's."""

from collections.abc import Iterator

import torch

from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import has_tensor, load_tensor
from moeq.formats.elements import BF16
from moeq.formats.schemes import QuantSpec
from moeq.verification.layers.weight_deviation import weight_deviation


def linear_problems(checkpoint: Checkpoint, source: Checkpoint, device: torch.device) -> Iterator[str]:
    """Yield a message for each linear, quantized on either side, whose values are too far from the source's."""
    for module in source.linears | checkpoint.linears:
        name = f"{module}.weight"
        if not (has_tensor(checkpoint, name) and has_tensor(source, name)):
            yield f"Module {module} is in only one of the checkpoint and its source."
            continue
        found, expected = (load_tensor(side, name).to(device, torch.float32) for side in (checkpoint, source))
        if found.shape != expected.shape:
            yield f"Module {module} is {list(found.shape)}, and in the source it is {list(expected.shape)}."
            continue
        linear = checkpoint.linears.get(module)
        spec = linear.scheme.weights if linear else QuantSpec(BF16)
        if problem := weight_deviation(found, expected, spec, is_rtn=False).problem:
            yield f"Module {module} {problem}."
