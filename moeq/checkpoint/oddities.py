"""What is unusual in a source and does not stop a run, with what becomes of it."""

from collections.abc import Iterator, Sequence

from moeq.checkpoint.reader import Checkpoint
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.widening import WIDENED


def oddities(source: Checkpoint) -> Iterator[str]:
    """Yield a sentence or two for each kind of thing in a source that moeq reads otherwise than it is declared."""
    method = CheckpointMetadata(source.documents, source.tensors).quantization.get("quant_method")
    is_quantized = source.linears or any(layer.is_quantized for layer in source.layers)
    if method and not is_quantized:
        yield f"config.json has quant_method {method!r}, but the weights are not quantized. Going by the tensors."
    elif is_quantized and source.format.quant_method is None:
        yield f"config.json has no quant_method that moeq knows ({method!r}). Going by the tensors' types and shapes."

    blocks = tuple(f"{layer.name}.experts." for layer in source.layers)
    kinds = {
        "Read as float32, since no one scheme describes their experts": [
            layer.name for layer in source.layers if layer.scheme == WIDENED
        ],
        "Widened, since no format can declare them as they are stored": [
            module for module, linear in source.linears.items() if linear.scheme == WIDENED
        ],
        "Copied, though they lie among the routed experts": [name for name in source.others if name.startswith(blocks)],
        "Copied as codes that the output does not declare, so that only the model's own code can read them": (
            source.unread_codes
        ),
    }
    for what, names in kinds.items():
        if names:
            yield f"{what}: {_listed(names)}."


def _listed(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
