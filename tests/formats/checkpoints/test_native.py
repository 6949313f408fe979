"""Kernel-ready checkpoints are read through what they record, whatever the targets' tables say today.

native-v1.jsonl holds a config of format version 1 for each target and scheme. Add lines to it; never change one.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import moeq
from moeq.engines.chips import CHIPS_OF_TARGET
from moeq.errors import MoeqError
from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.native import target_mismatch
from moeq.formats.checkpoints.native_config import build_entry
from moeq.formats.dtypes import TensorType
from moeq.formats.elements import BF16
from moeq.formats.layouts.ascend import ASCEND_NZ_INT8
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import SCHEMES
from moeq.formats.targets import TARGETS
from moeq.formats.targets.base import KernelLayout, with_layout
from tests.support.random_experts import BLOCK, PAIRS, codec_of, manifest, read, write
from tests.support.tiny import load_all

DATA = Path(__file__).parents[2] / "data"
V1 = DATA / "v1"
RELEASED = [json.loads(line) for line in (DATA / "native-v1.jsonl").read_text().splitlines()]
SHAPE = ExpertShape(2, 72, 424, bias=BF16)
OTHER_KERNEL = KernelLayout((with_layout(codes=ASCEND_NZ_INT8),), multiples=(512, 512))


def change_every_row(monkeypatch):
    for name, target in TARGETS.items():
        monkeypatch.setitem(TARGETS, name, replace(target, kernels=dict.fromkeys(target.kernels, OTHER_KERNEL)))


def drop_every_row(monkeypatch):
    for name, target in TARGETS.items():
        monkeypatch.setitem(TARGETS, name, replace(target, kernels={"bf16": OTHER_KERNEL}))


def drop_every_target(monkeypatch):
    for name in list(TARGETS):
        monkeypatch.delitem(TARGETS, name)
        monkeypatch.delitem(CHIPS_OF_TARGET, name)


@pytest.fixture(params=[change_every_row, drop_every_row, drop_every_target])
def change_tables(request, monkeypatch):
    """A function that makes the targets' tables those of a later release."""
    tables = [(table, dict(table)) for table in (TARGETS, CHIPS_OF_TARGET)]
    yield lambda: request.param(monkeypatch)
    monkeypatch.undo()
    for table, before in tables:  # undoing a deletion does not restore the order
        table.clear()
        table.update(before)


def released_metadata(config, tensors):
    return CheckpointMetadata({"config.json": {"quantization_config": config}}, tensors)


def test_released_configs_open_the_same_under_any_tables(change_tables):
    roomy = {f"{BLOCK}.experts.w13_weight": TensorType("U8", (2**30,))}
    codecs = [codec_of(released_metadata(config, roomy)) for config in RELEASED]
    change_tables()
    for config, codec in zip(RELEASED, codecs, strict=True):
        assert build_entry(codec) | {"blocks": [BLOCK]} == config["experts"][0]
        assert codec_of(released_metadata(config, codec.tensors(BLOCK))) == codec
        assert target_mismatch(codec, config["target"])


def test_every_row_reads_back_under_other_tables(change_tables):
    written = [write(target, SCHEMES[name], SHAPE, tp=2) for target, name in PAIRS]
    change_tables()
    for experts, stored, data in written:
        assert manifest(read(stored, data, 1)) == manifest(experts[1])


def test_a_released_checkpoint_opens_whole_under_other_tables(change_tables, tmp_path, caplog):
    x = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))
    expected = moeq.FusedMoE.from_checkpoint(V1 / "standard", layer=0, device="cpu")(x.bfloat16())
    change_tables()
    assert moeq.inspect(V1 / "kernel-ready")["target"] == "rocm"
    assert "so it is read as config.json says" in caplog.text
    layer = moeq.FusedMoE.from_checkpoint(V1 / "kernel-ready", layer=0, device="cpu")
    assert torch.equal(layer(x.bfloat16()), expected)
    moeq.convert(V1 / "kernel-ready", tmp_path / "out")
    old, new = load_all(V1 / "standard"), load_all(tmp_path / "out")
    assert old.keys() == new.keys() and all(torch.equal(old[key], new[key]) for key in old)


@pytest.mark.parametrize(("target", "name"), PAIRS)
def test_what_is_written_today_matches_its_target(target, name, caplog):
    schemes = [SCHEMES[name]]
    if SCHEMES[name].activations:
        schemes.append(SCHEMES[name].with_static_activations())
    for scheme in schemes:
        _, stored, _ = write(target, scheme, replace(SHAPE, intermediate=384))
        assert target_mismatch(codec_of(stored), target) is None
    assert not caplog.records


def set_key(config, path, value):
    *parents, last = path
    for key in parents:
        config = config[key]
    config[last] = value


LAYOUTS, PADDED = ("experts", 0, "layouts"), ("experts", 0, "padded_shape")
DAMAGE = [
    (("format_version",), 3, "format version 3.*Upgrade moeq"),
    ((*LAYOUTS, "w2_weight"), ["aiter_tile32"], "w2_weight the layout 'aiter_tile32', which this moeq does not know"),
    ((*LAYOUTS, "w2_weight"), ["trtllm_rows(tile_m=128)"], "does not know"),
    ((*LAYOUTS, "w2_weight"), [7], "does not know"),
    ((*LAYOUTS, "w2_weight"), "aiter_tile16", "no list of layouts for w2_weight"),
    ((*LAYOUTS, "w2_weight"), ["doubled"], "cannot be undone"),
    ((*LAYOUTS, "w2_weight"), ["reshape(7)"], "cannot be undone"),
    ((*LAYOUTS, "w2_weight"), ["pad(rows=0, columns=1, fill=0, parts=1)"], "cannot be undone"),
    ((*LAYOUTS, "w2_weight"), ["repeat_rows(999999)"], r"Tensor .*w2_weight is I8 \[2, 32, 32\]"),
    ((*LAYOUTS, "w2_weight_scale"), ["as_bf16"], "w2_weight_scale is F32"),
    ((*LAYOUTS, "w2_weight_scale"), ["as_fp32", "xor(0x88)"], "cannot be undone"),
    ((*LAYOUTS, "w2_zero_point"), [], "the tensor 'w2_zero_point', which this moeq does not know"),
    ((*LAYOUTS, "w2_scale_bias"), [], "w2_scale_bias is missing"),
    ((*LAYOUTS, "w2_folded_scale"), [], "Restore the config"),
    (LAYOUTS, {}, "no list of layouts for w13_weight"),
    (LAYOUTS, None, "Restore the config"),
    ((*PADDED, "hidden"), 16, "padded_shape that does not fit"),
    ((*PADDED, "hidden"), 2**40, "Tensor .*w13_weight is"),
    (("experts", 0, "shape", "intermediate"), 2**40, "cannot hold what config.json describes"),
    (("experts", 0, "storage"), "heaped", "Restore the config"),
    (("tp",), 0, "cannot hold what config.json describes"),
    (("tp",), 1, "padded_shape that does not fit"),
]


def damaged_copy(folder, path, value):
    shutil.copytree(V1 / "kernel-ready", folder)
    config = json.loads((folder / "config.json").read_text())
    set_key(config["quantization_config"], path, value)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(("path", "value", "message"), DAMAGE)
def test_a_damaged_config_is_refused_with_its_cause(path, value, message, tmp_path):
    with pytest.raises(MoeqError, match=message):
        moeq.inspect(damaged_copy(tmp_path / "model", path, value))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("target",), "hopper", "not those of target hopper"),
        (("target",), "tpu", "which this moeq lacks"),
        (("target",), "paddle", "a scheme that target paddle does not take"),
        ((*LAYOUTS, "w2_weight"), [], "not those of target rocm"),
    ],
)
def test_a_config_that_opens_but_does_not_describe_the_bytes_is_reported(path, value, message, tmp_path, caplog):
    moeq.inspect(damaged_copy(tmp_path / "model", path, value))
    assert message in caplog.text
