"""Whatever a safetensors header holds, reading it gives the right result or a MoeqError."""

import json
from contextlib import suppress
from pathlib import Path

import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

from moeq.checkpoint.header import build_header, parse_header
from moeq.errors import MoeqError
from moeq.formats.dtypes import TensorType
from tests.support.json_mutations import mutated

TYPES = st.builds(
    TensorType,
    st.sampled_from(["U8", "BF16", "F32", "I64", "F8_E4M3"]),
    st.lists(st.integers(0, 5), max_size=3).map(tuple),
)
TENSORS = st.dictionaries(st.text(max_size=6), TYPES, max_size=4)


def parsed(data):
    return parse_header(Path("file"), len(data), lambda offset, length: data[offset : offset + length])


def whole_file(tensors):
    header, _ = build_header(tensors)
    return header + bytes(n % 251 for n in range(sum(tensor.nbytes for tensor in tensors.values())))


def assert_as_the_library_reads(data, header):
    ours = {name: (one.dtype, list(one.shape), data[at : at + one.nbytes]) for name, (one, at) in header.items()}
    assert ours == {name: (one["dtype"], one["shape"], one["data"]) for name, one in safetensors.deserialize(data)}


@given(TENSORS)
def test_a_written_header_is_aligned_and_read_alike_by_the_library(tensors):
    data = whole_file(tensors)
    header = parsed(data)
    assert_as_the_library_reads(data, header)
    assert {name: start for name, (_, start) in header.items()} == build_header(tensors)[1]
    assert all(start % {"BF16": 2, "F32": 4, "I64": 8}.get(one.dtype, 1) == 0 for one, start in header.values())


@settings(max_examples=300)
@given(TENSORS, st.data())
def test_a_changed_header_is_refused_or_read_as_the_library_does(tensors, data):
    original = whole_file(tensors)
    end = 8 + int.from_bytes(original[:8], "little")
    entries = json.loads(original[8:end])
    del entries["__metadata__"]
    text = json.dumps(mutated(entries, data)).encode()
    changed = len(text).to_bytes(8, "little") + text + original[end:]
    with suppress(MoeqError):
        assert_as_the_library_reads(changed, parsed(changed))


@settings(max_examples=300)
@given(TENSORS, st.data())
def test_damaged_bytes_are_refused_or_describe_the_whole_file(tensors, data):
    original = whole_file(tensors)
    start = data.draw(st.integers(0, len(original)))
    changed = original[:start] + data.draw(st.binary(max_size=4)) + original[start + data.draw(st.integers(0, 300)) :]
    with suppress(MoeqError):
        size = sum(tensor.nbytes for tensor, _ in parsed(changed).values())
        assert 8 + int.from_bytes(changed[:8], "little") + size == len(changed)
