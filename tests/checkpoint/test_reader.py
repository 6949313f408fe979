"""Whatever an index or a config holds, opening the checkpoint gives the right result or a MoeqError."""

import json
import shutil
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moeq
from moeq.checkpoint.index import INDEX
from moeq.errors import MoeqError
from tests.support.json_mutations import mutated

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
