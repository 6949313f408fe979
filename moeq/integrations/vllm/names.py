"""Matching the layers that vLLM builds with the modules of a checkpoint."""

from collections.abc import Mapping, Sequence

from vllm.model_executor.models.utils import WeightsMapper

from moeq.checkpoint.layers import BESIDE_THE_MODEL, LAYER_NUMBER
from moeq.checkpoint.reader import Checkpoint


def decoder_layer(module: str) -> int | None:
    """Return the index of the decoder layer that holds a module, or None if it is in none, as in a vision tower."""
    number = LAYER_NUMBER.search(module)
    return None if number is None or BESIDE_THE_MODEL.search(module) else int(number[1])


def vllm_names(checkpoint: Checkpoint, mappers: Sequence[WeightsMapper]) -> dict[str, str]:
    """Return the checkpoint's name of each quantized module, by the name that vLLM's renamings give it."""
    names = {f"{module}.weight": module for module in checkpoint.linears}
    for mapper in mappers:
        names = mapper.apply_dict(names)
    return {name.removesuffix(".weight"): module for name, module in names.items()}


def joined_modules(prefix: str, names: Mapping[str, str], packed: Mapping[str, list[str]]) -> list[str]:
    """Return the quantized modules that vLLM loads into the layer `prefix`, or none unless all its parts are such.

    `names` is from `vllm_names`, and `packed` has the parts of each kind of joined layer, such as `qkv_proj`.
    """
    parent, _, leaf = prefix.rpartition(".")
    parts = [prefix] if prefix in names else [f"{parent}.{part}" for part in packed.get(leaf, [])]
    return [names[part] for part in parts] if all(part in names for part in parts) else []
