"""Parsing and building safetensors headers.

This is done by hand because the library hides offsets, and writes only whole shards from memory.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

from moeq.checkpoint.documents import LFS_POINTER, parse_object, refuse_lfs_pointer
from moeq.errors import MoeqError
from moeq.formats.dtypes import BITS, TensorType

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
MAX_AXES = 16

Header = dict[str, tuple[TensorType, int]]
"""A parsed safetensors header: each tensor's type, and the offset of its first byte in the file."""


@dataclass(frozen=True, slots=True)
class StoredTensor(TensorType):
    """A tensor's type, with the file and the offset at which its bytes begin."""

    file: str
    start: int


def parse_header(path: Path, size: int, read: Callable[[int, int], bytes]) -> Header:
    """Parse and check the header of a file of `size` bytes. `read` takes an offset and a length in that file."""

    def refuse(cause: str) -> MoeqError:
        return MoeqError(f"{path} {cause}. Fetch or export this file again.")

    start = read(0, min(size, len(LFS_POINTER)))
    refuse_lfs_pointer(start, path)
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise refuse(f"is not a safetensors file: its header would be {length:,} bytes, over {MAX_HEADER_BYTES:,}")
    data_start = 8 + length
    if size < data_start:
        raise refuse(f"is truncated: it ends inside its header, after {size:,} bytes")
    entries = parse_object(read(8, length), f"The header of {path}")
    entries.pop("__metadata__", None)
    for name, entry in entries.items():
        if problem := _problem_with(entry):
            raise refuse(f"describes tensor {name} wrongly: {problem}")

    tensors, covered = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        begin, end = entry["data_offsets"]
        if begin != covered:
            fault = "overlapping offsets" if begin < covered else "a gap"
            raise refuse(f"has {fault} at tensor {name}")
        tensors[name] = (TensorType(entry["dtype"], tuple(entry["shape"])), data_start + begin)
        covered = end
    expected = data_start + covered
    if size != expected:
        fault = "truncated" if size < expected else "too long"
        raise refuse(f"is {fault}: {size:,} bytes where {expected:,} are expected")
    return tensors


def _problem_with(entry: Any) -> str | None:
    """Return what is wrong with one tensor's entry in a header, or None if it is sound."""
    if not isinstance(entry, dict):
        return "it is not an object"
    dtype, shape, offsets = entry.get("dtype"), entry.get("shape"), entry.get("data_offsets")
    if not isinstance(dtype, str) or dtype not in BITS:
        return f"unknown dtype {dtype!r}"
    if not (_are_sizes(shape) and _are_sizes(offsets) and len(offsets) == 2):
        return "its shape or offsets are not lists of sizes"
    if math.prod(shape) * BITS[dtype] != 8 * (offsets[1] - offsets[0]):
        return f"offsets {offsets} do not fit {dtype} {shape}"
    return None


def _are_sizes(values: Any) -> TypeGuard[list[int]]:
    if type(values) is not list or len(values) > MAX_AXES:
        return False
    return all(type(value) is int and 0 <= value < 2**63 for value in values)


def build_header(tensors: Mapping[str, TensorType]) -> tuple[bytes, dict[str, int]]:
    """Return the header of a safetensors file that holds `tensors`, and each tensor's offset in that file.

    The format allows no padding, so tensors of odd lengths go last, widest first, and all stay aligned.
    """
    order = sorted(tensors, key=lambda name: -math.gcd(tensors[name].nbytes, 8))
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in order:
        tensor = tensors[name]
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (offset, offset + tensor.nbytes)}
        offset += tensor.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + entries[name]["data_offsets"][0] for name in order}
