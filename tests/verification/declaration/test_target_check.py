"""A kernel-ready config that opens, but whose layouts are not its target's."""

import json

import pytest

import moeq
from moeq.errors import MoeqError
from moeq.formats.targets import TARGETS
from tests.support.stand_in_hub import stand_in_hub


@pytest.fixture
def kernel_ready(tiny, tmp_path):
    moeq.quantize(tiny, tmp_path / "out", scheme="fp8", target="rocm")
    return tmp_path / "out"


def test_a_config_that_names_another_target_fails_verify_and_is_not_uploaded(kernel_ready, tmp_path):
    config = json.loads((kernel_ready / "config.json").read_text())
    config["quantization_config"]["target"] = "hopper"
    (kernel_ready / "config.json").write_text(json.dumps(config))
    with stand_in_hub(tmp_path / "hf"), pytest.raises(MoeqError, match="not those of target hopper"):
        moeq.upload(kernel_ready, "me/tiny", dry_run=True)
    (problem,) = moeq.verify(kernel_ready, quick=True)["problems"]
    assert "not those of target hopper" in problem


def test_the_config_that_moeq_wrote_passes_though_the_targets_row_has_changed(kernel_ready, monkeypatch, caplog):
    monkeypatch.setitem(TARGETS, "rocm", TARGETS["hopper"])
    assert moeq.verify(kernel_ready, quick=True)["passed"]
    assert "so it is read as config.json says" in caplog.text
