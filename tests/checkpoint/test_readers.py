"""Whatever a header, an index or a config holds, reading it gives the right result or a MoeqError."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

import moeq
from moeq.checkpoint.header import build_header, parse_header
from moeq.checkpoint.index import INDEX
from moeq.errors import MoeqError
from moeq.formats.dtypes import TensorType

SCALARS = st.none() | st.booleans() | st.integers(-2, 300) | st.integers() | st.floats() | st.text(max_size=8)
JSON = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner))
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


def mutated(document, data):
    """With one member, at any depth, dropped or replaced."""
    if not isinstance(document, dict | list) or not document or not data.draw(st.integers(0, 7)):
        return data.draw(JSON)
    key = data.draw(st.sampled_from(list(document) if isinstance(document, dict) else range(len(document))))
    changed = document.copy()
    changed[key] = mutated(document[key], data)
    if not data.draw(st.integers(0, 7)):
        del changed[key]
    return changed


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


SOURCES = {
    "bf16": None,
    "compressed-tensors": {"scheme": "w4a16"},
    "fp8": {"scheme": "fp8-block"},
    "quark": {"scheme": "mxfp4", "format": "quark"},
    "modelopt": {"scheme": "nvfp4-a16", "format": "modelopt"},
    "modelslim": {"scheme": "w8a8", "format": "modelslim"},
    "native": {"scheme": "mxfp4", "target": "rocm", "tp": 2},
}


@pytest.mark.parametrize("kind", SOURCES)
def test_any_change_to_a_json_file_is_refused_or_leaves_the_experts_as_they_are(kind, tiny, tmp_path):
    folder = tmp_path / "model"
    if SOURCES[kind]:
        moeq.quantize(tiny, folder, **SOURCES[kind])
    else:
        shutil.copytree(tiny, folder)
    originals = {path: path.read_bytes() for path in sorted(folder.glob("*.json"))}
    expected = moeq.inspect(folder)

    @settings(max_examples=60)
    @given(st.sampled_from(list(originals)), st.data())
    def check(path, data):
        path.write_text(json.dumps(mutated(json.loads(originals[path]), data)))
        try:
            with suppress(MoeqError):
                found = moeq.inspect(folder)
                assert found["tensors"] == expected["tensors"]
                assert found["expert_weights"] <= expected["expert_weights"]
                if path.name == INDEX:
                    assert found == expected
                moeq.quantize(folder, tmp_path / "out", scheme="fp8", dry_run=True)
                moeq.convert(folder, tmp_path / "out", dry_run=True)
        finally:
            path.write_bytes(originals[path])

    check()
