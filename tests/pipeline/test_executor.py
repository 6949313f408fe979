import errno
import weakref

import pytest

import moeq
from moeq.calibration.observers import LayerObserver
from moeq.errors import RunError
from moeq.pipeline.calibrated_rounding import CalibratedRounding
from moeq.pipeline.writer import ShardWriter
from tests.support.models import tiny_model
from tests.support.quantizer_samples import DEVICES
from tests.support.tiny import file_bytes

GPTQ = {"scheme": "nvfp4", "calibration": "default", "calibration_tokens": 512}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Two layers of eight experts."""
    tiny_model("mixtral", folder := tmp_path_factory.mktemp("mixtral"), tokenizer=True)
    return folder


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("size", "solved_again"), [(1, [1, 1, 1, 1]), (3, [3, 2])])
def test_a_resumed_run_solves_the_same_batches_and_writes_only_what_is_missing(
    size, solved_again, device, source, tmp_path, monkeypatch
):
    monkeypatch.setenv("MOEQ_THREADS", "1")
    monkeypatch.setattr(CalibratedRounding, "batch_size", size)
    moeq.quantize(source, tmp_path / "unbroken", device=device, **GPTQ)
    solved, written, full_at = [], [], "model.layers.1.block_sparse_moe.experts.4."

    def write(self, number, pieces, original=ShardWriter.write):
        pieces = list(pieces)
        if full_at and pieces[0][0].startswith(full_at):
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(number)
        original(self, number, pieces)

    def solve(self, experts, original=CalibratedRounding.solve):
        solved.append(len(experts))
        return original(self, experts)

    monkeypatch.setattr(ShardWriter, "write", write)
    monkeypatch.setattr(CalibratedRounding, "solve", solve)
    with pytest.raises(RunError, match="No space left"):
        moeq.quantize(source, tmp_path / "out", device=device, **GPTQ)
    solved, written, full_at = [], [], None
    moeq.quantize(source, tmp_path / "out", device=device, **GPTQ)
    assert (solved, len(written)) == (solved_again, 4)
    assert file_bytes(tmp_path / "out") == file_bytes(tmp_path / "unbroken")


def test_only_one_layers_activations_and_one_batchs_hessians_are_alive(source, tmp_path, monkeypatch):
    monkeypatch.setenv("MOEQ_THREADS", "1")
    monkeypatch.setattr(CalibratedRounding, "batch_size", 3)
    observers, stats, observers_alive, stats_alive = [], [], set(), set()

    def count_alive(references):
        return len({id(reference()) for reference in references if reference() is not None})

    def record(self, *arguments, original=LayerObserver.record):
        observers.append(weakref.ref(self))
        observers_alive.add(count_alive(observers))
        original(self, *arguments)

    def hessian_stats(self, index, original=LayerObserver.hessian_stats):
        gate_up, down = original(self, index)
        stats.append(weakref.ref(gate_up.fitted))
        stats_alive.add(count_alive(stats))
        return gate_up, down

    monkeypatch.setattr(LayerObserver, "record", record)
    monkeypatch.setattr(LayerObserver, "hessian_stats", hessian_stats)
    moeq.quantize(source, tmp_path / "out", device="cpu", **GPTQ)
    assert (len(stats), observers_alive, stats_alive) == (16, {1}, {1, 2, 3})
