"""A whole tiny model with a tokenizer, and a quantized copy that a test may damage."""

import pytest

import moeq
from tests.support.faults import edit_json
from tests.support.models import tiny_model


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole") / "source"
    tiny_model("mixtral", folder, hidden=128, intermediate=128, experts=4, tokenizer=True)
    edit_json(folder / "generation_config.json", stop_strings=["/end/"])
    (folder / "NOTICE").write_text("Ours.")
    return folder


@pytest.fixture
def out(source, tmp_path):
    moeq.quantize(source, tmp_path / "out", scheme="mxfp4")
    return tmp_path / "out"
