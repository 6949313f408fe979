"""Finding the quantized modules outside the routed experts, from a checkpoint's headers alone."""

import re
from collections.abc import Iterable, Mapping, Sequence

from moeq.checkpoint.header import StoredTensor
from moeq.checkpoint.layers import BESIDE_THE_MODEL, LAYER_NUMBER, Layer, Linear
from moeq.errors import MoeqError
from moeq.families.roles import Role, role_of
from moeq.formats.checkpoints.base import CheckpointFormat
from moeq.formats.checkpoints.inference import SCALES
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.stored_matrix import Reading, StoredMatrix
from moeq.formats.dtypes import TensorType
from moeq.formats.fields import Field, check_stored, linear_codec
from moeq.formats.widening import WIDENED, WideningCodec

PART = r"\.(?:shard|part|chunk)[_.]?\d+"
TABLE = re.compile(rf"embed(dings?|_tokens\w*)?({PART})?$")
"""The pattern of the name of an embedding table."""
PART_OF_A_TABLE = re.compile(rf"(?P<table>.+){PART}(?=\.weight$)")
"""The pattern of the name of one of the parts in which a large embedding table is saved."""
CAST_WEIGHT = Field(".weight", "F8_E4M3", "codes")
PACKED_CODES = ("weight_packed", ".qweight")


def with_scales_of_parts(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return `tensors` with the one scale of a table that is saved in parts moved to each of the parts."""
    moved, shared = {}, set()
    for name, tensor in tensors.items():
        if ".experts." not in name and _holds_codes(name, tensor) and (part := PART_OF_A_TABLE.match(name)):
            for suffix in SCALES:
                scale = tensors.get(part["table"] + suffix)
                if scale is not None and set(scale.shape) <= {1} and part[0] + suffix not in tensors:
                    moved[part[0] + suffix] = scale
                    shared.add(part["table"] + suffix)
    return {name: tensor for name, tensor in tensors.items() if name not in shared} | moved


def find_linears(
    metadata: CheckpointMetadata, format: CheckpointFormat, layers: Sequence[Layer], names: Iterable[str]
) -> dict[str, Linear]:
    """Return the quantized modules that own any of the tensors `names`, by module name.

    A table, or a module among the experts of `layers`, is to be widened: no declaration could single it out. One that
    cannot be read is left to be copied, unless it is a projection.
    """
    linears, experts = {}, tuple(f"{layer.name}.experts." for layer in layers)
    for module in dict.fromkeys(name.rpartition(".")[0] for name in names):
        matrix = StoredMatrix(metadata, module)
        if metadata.plain_scheme(f"{module}.weight") or any(map(_is_a_stack, matrix.stored.items())):
            continue
        try:
            if reading := format.read_matrix(matrix):
                is_odd = not format.kernel_ready and bool(TABLE.search(module) or module.startswith(experts))
                linears[module] = _linear(reading, widens=reading.widens or is_odd)
        except MoeqError as error:
            if format.kernel_ready or _is_projection(module):
                raise MoeqError(f"{module} cannot be read. {error}") from None
    return linears


def _is_projection(module: str) -> bool:
    """Return whether a module is one of the language model's usual ones, which engines build as the config declares."""
    return role_of(module) != Role.OTHER and not BESIDE_THE_MODEL.search(module)


def _is_a_stack(item: tuple[str, TensorType]) -> bool:
    return _holds_codes(*item) and len(item[1].shape) > 2


def _linear(reading: Reading, widens: bool) -> Linear:
    """Return the module that a reading describes, or refuse one whose tensors contradict it."""
    module, scheme = reading.matrix.module, reading.scheme
    if reading.shape is None:
        codes = reading.fields[0].suffix[1:]
        raise MoeqError(f"It has scales, but no matrix {codes}. Fetch the checkpoint again.")
    codec = linear_codec(reading.fields, scheme, *reading.shape)
    check_stored({module + suffix: wanted for suffix, wanted in codec.types.items()}, reading.matrix.checkpoint.tensors)
    if widens:
        return Linear(WIDENED, reading.shape, WideningCodec(reading.fields, scheme.weights, *reading.shape))
    return Linear(scheme, reading.shape, codec)


def unread_codes(metadata: CheckpointMetadata, others: Iterable[str], linears: Iterable[str]) -> list[str]:
    """Return those of the tensors `others` that hold codes which no format explains, and which can only be copied.

    Two kinds are refused. One whose like is among the quantized `linears` has lost its scale. And an engine would take
    a projection's codes for floats, which is right only for FP8 with no scale.
    """
    quantized = {_kind(module): module for module in linears}
    names = [name for name in others if _holds_codes(name, metadata.tensors[name])]
    for name in names:
        module, tensor = name.rpartition(".")[0], metadata.tensors[name]
        if like := quantized.get(_kind(module)):
            raise MoeqError(
                f"Tensor {name} is quantized ({tensor}) as {like} is, but its scale is missing or the config does not "
                "declare it. Fetch the checkpoint again, or start from the unquantized model."
            )
        is_cast = tensor.dtype.startswith("F8") and not StoredMatrix(metadata, module).unexplained([CAST_WEIGHT])
        if _is_projection(module) and not is_cast:
            raise MoeqError(
                f"Tensor {name} is quantized ({tensor}) in a way that moeq cannot read, under quant_method "
                f"{metadata.quant_method!r}, and engines could not load a copy of it. Start from the unquantized model."
            )
    return names


def _kind(module: str) -> str:
    """Return what modules that a writer treats alike share: a projection's role, or else the name in any layer."""
    return role_of(module) if _is_projection(module) else LAYER_NUMBER.sub("..", module)


def _holds_codes(name: str, tensor: TensorType) -> bool:
    """Return whether a tensor's name and type show that it holds a quantized weight's codes."""
    if name.endswith(PACKED_CODES):
        return True
    if tensor.dtype in ("I8", "U8", "I32", "U32"):
        return name.endswith((".weight", "_proj", "_blocks"))
    return tensor.dtype.startswith("F8") and len(tensor.shape) > 1 and "scale" not in name.rpartition(".")[2]
