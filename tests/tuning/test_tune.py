"""`moeq tune` from the command line to the layer that takes what it stored."""

import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import moeq
from moeq import FusedMoE, MoeqError
from moeq.runtime.backends.triton.backend import read_packed
from moeq.runtime.backends.triton.kernel_config import choose_config, default_config
from moeq.runtime.backends.triton.support import kernel_caps
from moeq.runtime.device_caps import DeviceCaps
from moeq.runtime.fused_experts import FusedExperts
from tests.support.command import run_moeq
from tests.support.kernel_cases import DEVICE, GPU, assert_checkpoint_runs
from tests.support.models import tiny_model
from tests.support.tuning import cpu_rig, with_stages


@pytest.fixture
def use_rig(monkeypatch):
    """A function that lets `tune` run with the interpreter, on a rig of the test's."""

    def use(rig):
        monkeypatch.setattr("moeq.tuning.options.choose_device", lambda requested: f"{DEVICE}:0")
        monkeypatch.setattr("moeq.tuning.tune.gpu_rig", lambda device: nullcontext(rig))

    use(cpu_rig())
    return use


def layer_of(path, **options):
    """The `LayerInfo` and caps of a layer, as a program of the user's builds it."""
    moe = FusedMoE.from_checkpoint(path, 1, DEVICE, "triton", **options)
    info, _ = read_packed(next(one for one in moe.routed.modules() if isinstance(one, FusedExperts)).packed)
    return info, kernel_caps(next(moe.routed.buffers()).device)


def is_tuned(info, caps, num_slots):
    chosen, default = choose_config(info, num_slots, caps), default_config(info, num_slots, caps)
    assert chosen in (default, with_stages(default, w13=1, w2=1))
    return chosen != default


def test_a_layer_takes_what_was_stored_for_its_shape_batch_and_card(tiny, folder, use_rig, restart, capsys):
    code, out, _ = run_moeq(capsys, "tune", tiny, "--tokens", 1, "--json")
    result = json.loads(out)
    (layer,) = result["layers"]
    assert (code, result["finished"], layer["shape"], layer["top_k"]) == (0, True, [4, 256, 128], 2)
    assert [(one["microseconds"], one["stored_for"]) for one in layer["batches"]] == [(70, [1, 1])]
    assert [path for path in folder.rglob("*") if path.is_file()] == [Path(layer["file"])]

    restart()
    info, caps = layer_of(tiny)
    assert is_tuned(info, caps, 2)
    assert not is_tuned(info, caps, 4)
    assert not is_tuned(replace(info, num_experts=5), caps, 2)
    assert not is_tuned(info, replace(caps, name="Another card"), 2)
    assert_checkpoint_runs(FusedMoE.from_checkpoint(tiny, 0, DEVICE, "triton"), tiny, 1)


def test_an_engines_rank_takes_what_was_stored_for_its_share(tiny, use_rig, capsys):
    code, out, _ = run_moeq(capsys, "tune", tiny, "--tokens", 1, "--tp", 2, "--ep", 2)
    assert code == 0 and "bf16, 2 experts of 256 x 64, top-2" in out and "1 to 1 tokens" in out
    assert is_tuned(*layer_of(tiny, routed_only=True, tp=2, ep=2, rank=3, reduce_results=False), 2)
    assert not is_tuned(*layer_of(tiny), 2)


def test_a_layer_is_tuned_with_and_without_its_shared_expert(tmp_path, use_rig):
    path = tmp_path / "model"
    tiny_model("deepseek_v3", path)
    engines, whole = moeq.tune(path, tokens=[1])["layers"]
    assert whole["top_k"] > engines["top_k"]
    assert is_tuned(*layer_of(path, routed_only=True), engines["top_k"])
    assert is_tuned(*layer_of(path), whole["top_k"])


@pytest.mark.skipif(GPU, reason="the backend cannot run this case: the GPU at hand is of one kind")
def test_on_an_amd_chip(tiny, use_rig, folder, monkeypatch):
    monkeypatch.setattr("moeq.runtime.backends.triton.support.INTERPRETED_CAPS", DeviceCaps.amd("gfx942", 304))
    (layer,) = moeq.tune(tiny, tp=2, tokens=[1])["layers"]
    assert layer["batches"][0]["stored_for"] == [1, 1] and Path(layer["file"]).parent == folder / "gfx942-304"


def test_a_second_run_keeps_other_batches_and_drops_what_is_no_longer_faster(tiny, use_rig):
    moeq.tune(tiny, tokens=[1, 2])
    use_rig(cpu_rig(lambda config, tokens: 100 + (config.w13.num_stages == 1)))
    moeq.tune(tiny, tokens=[2])
    assert [is_tuned(*layer_of(tiny), num_slots) for num_slots in (2, 4)] == [True, False]


def test_a_run_with_no_time_says_so_and_stores_nothing(tiny, folder, use_rig, capsys):
    code, out, _ = run_moeq(capsys, "tune", tiny, "--tokens", 1, "--seconds", 1e-6)
    assert code == 0 and "not reached" in out and "The time ran out" in out and not list(folder.iterdir())


def test_a_file_that_cannot_be_trusted_is_named_and_not_used(tiny, use_rig, restart, caplog):
    path = Path(moeq.tune(tiny, tokens=[1])["layers"][0]["file"])
    text, layer = path.read_text(), layer_of(tiny)
    for changed, words in [
        (text[: len(text) // 2], "is damaged"),
        ("[]", "is damaged"),
        (text.replace('"num_stages": 1', '"num_stages": 2'), "does not match its checksum"),
        (text.replace("Triton 3", "Triton 2"), "is stale: it was measured with moeq"),
    ]:
        path.write_text(changed)
        restart()
        caplog.clear()
        assert not is_tuned(*layer, 2) and not is_tuned(*layer, 4)
        (message,) = caplog.messages
        assert str(path) in message and words in message and "moeq tune" in message
    moeq.tune(tiny, tokens=[1])
    assert is_tuned(*layer, 2)


def test_a_failed_write_leaves_the_old_file_whole(tiny, folder, use_rig, monkeypatch):
    path = Path(moeq.tune(tiny, tokens=[1])["layers"][0]["file"])
    before = path.read_bytes()

    def fill_the_disk(self, text, encoding):
        self.write_bytes(b"{")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        moeq.tune(tiny, tokens=[1])
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tokens": [0]}, "--tokens"),
        ({"tokens": 8}, "tokens is 8"),
        ({"seconds": 0}, "--seconds"),
        ({"ep": 5}, "rank empty"),
    ],
)
def test_bad_flags_are_refused(options, words, tiny, folder, use_rig):
    with pytest.raises(MoeqError, match=words):
        moeq.tune(tiny, **options)
    assert not folder.exists()


def test_a_folder_that_cannot_be_written_is_refused(tiny, folder, use_rig):
    folder.touch()
    with pytest.raises(MoeqError, match=r"cannot be written.*MOEQ_TUNED_FOLDER"):
        moeq.tune(tiny)


def test_it_says_that_it_needs_a_gpu(tiny, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    code, out, err = run_moeq(capsys, "tune", tiny)
    assert (code, out) == (2, "") and "on a GPU, and torch sees none" in err


@pytest.mark.gpu
def test_on_the_gpu(tiny):
    (layer,) = moeq.tune(tiny, tokens=[4], seconds=15)["layers"]
    (batch,) = layer["batches"]
    assert batch["tried"] - batch["failed"] >= 5 and 1 < batch["microseconds"] <= batch["default_microseconds"] < 1000
    info, caps = layer_of(tiny)
    assert (choose_config(info, 8, caps) != default_config(info, 8, caps)) == bool(batch["stored_for"])
    assert_checkpoint_runs(FusedMoE.from_checkpoint(tiny, 0, DEVICE, "triton"), tiny, 4)
