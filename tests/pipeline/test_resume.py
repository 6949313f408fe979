"""However a run ends, the same command finishes it, with the bytes of an unbroken run."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

import moeq
from moeq.errors import MoeqError, RunError
from moeq.pipeline import driver, executor, journal, writer
from tests.support.models import tiny_model
from tests.support.tiny import file_bytes, tiny_checkpoint

JOB = {"scheme": "mxfp4", "target": "rocm", "max_shard_size": "500kB"}
STEPS = [
    (os, "pwrite"),
    (os, "fsync"),
    (writer, "sync_data"),
    (journal, "sync_data"),
    (os, "replace"),
    (os, "rename"),
    (Path, "unlink"),
]
FULL_DISK = OSError(errno.ENOSPC, "No space left on device")


class Killed(BaseException):
    """From here on nothing reaches the disk, as after kill -9."""


@contextmanager
def failing_at(point, error):
    """Make the step of that number fail, a write with half of its bytes done. Yields the steps taken."""
    taken, lock = [], threading.Lock()

    def watched(name, function):
        def step(*arguments, **keywords):
            if not taken and name != "fsync":  # the checks of the disk and the lock, which change nothing
                return function(*arguments, **keywords)
            with lock:
                taken.append(name)
                fails = len(taken) == point or (isinstance(error, Killed) and len(taken) > point)
            if not fails:
                return function(*arguments, **keywords)
            if name == "pwrite":
                function(arguments[0], arguments[1][: len(arguments[1]) // 2], arguments[2])
            raise error

        return step

    def write(self, number, pieces, original=writer.ShardWriter.write):
        original(self, number, pieces)
        if number % 2 == 0:
            self.commit()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOEQ_THREADS", "1")
        patch.setattr(executor, "COMMIT_SECONDS", 60)
        patch.setattr(writer.ShardWriter, "write", write)
        for owner, name in STEPS:
            patch.setattr(owner, name, watched(name, getattr(owner, name)))
        yield taken


def interrupt(point, error, *paths, **flags):
    with failing_at(point, error), pytest.raises(RunError if error is FULL_DISK else type(error)):
        moeq.quantize(*paths, **flags)


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    """Its files, and the steps that it took."""
    with failing_at(0, None) as taken:
        moeq.quantize(tiny, out := tmp_path_factory.mktemp("unbroken") / "out", **JOB)
    return file_bytes(out), taken


def test_a_run_resumes_from_sixty_points(tiny, unbroken, tmp_path):
    files, steps = unbroken
    generator, last = random.Random(0), steps.index("unlink") + 1
    for number, point in enumerate([*generator.sample(range(1, last - 11), 48), *range(last - 11, last + 1)]):
        out = tmp_path / str(number) / "out"
        interrupt(point, [FULL_DISK, KeyboardInterrupt(), Killed()][number % 3], tiny, out, **JOB)
        assert not out.exists() or file_bytes(out) == files, f"half an output after step {point}"
        moeq.quantize(tiny, out, **JOB)
        assert file_bytes(out) == files and list(out.parent.iterdir()) == [out], f"after step {point}"


def test_finished_work_is_not_done_again(tiny, unbroken, tmp_path):
    files, steps = unbroken
    writes = [number for number, name in enumerate(steps, 1) if name == "pwrite"]
    interrupt(writes[-1], FULL_DISK, tiny, tmp_path / "out", **JOB)
    with failing_at(0, None) as taken:
        moeq.quantize(tiny, tmp_path / "out", **JOB)
    assert 0 < taken.count("pwrite") <= 4 and file_bytes(tmp_path / "out") == files


def test_a_lost_machine_loses_only_what_was_never_synced(tiny, unbroken, tmp_path):
    interrupt(50, Killed(), tiny, tmp_path / "out", **JOB)
    (file,) = tmp_path.glob("*/journal-*")
    os.truncate(file, file.stat().st_size - 3)
    vouched = [piece for task in journal.read_journals(file.parent).values() for piece in task]
    for number, shard in enumerate(sorted(tmp_path.glob("*/out/*.safetensors"))):
        data = shard.read_bytes()
        kept = [(0, 8 + int.from_bytes(data[:8], "little")), *(piece[1:3] for piece in vouched if piece[0] == number)]
        survivor = bytearray(b"\xaa" * len(data))
        for offset, length in kept:
            survivor[offset : offset + length] = data[offset : offset + length]
        shard.write_bytes(survivor)
    moeq.quantize(tiny, tmp_path / "out", **JOB)
    assert vouched and file_bytes(tmp_path / "out") == unbroken[0]


STALLED = """
import sys, time, moeq
from moeq.pipeline.writer import ShardWriter

def write(self, task, pieces, original=ShardWriter.write):
    if task == 15:
        self.commit()
        print(flush=True)
        time.sleep(600)
    original(self, task, pieces)

ShardWriter.write = write
moeq.quantize(*sys.argv[1:], **{job})
"""


def test_a_live_run_keeps_others_out_and_a_killed_one_does_not(tiny, unbroken, tmp_path):
    command = [sys.executable, "-c", STALLED.format(job=JOB), tiny, out := tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            with pytest.raises(MoeqError, match="Another moeq run is writing"):
                moeq.quantize(tiny, out, **JOB, overwrite=True)
        finally:
            process.send_signal(signal.SIGKILL)
    assert not out.exists() and any(tmp_path.glob("*/journal-*"))
    moeq.quantize(tiny, out, **JOB)
    assert file_bytes(out) == unbroken[0]


@pytest.mark.parametrize("next_job", [JOB, {"scheme": "w8a8"}], ids=["the same job", "another job"])
def test_an_overwrite_that_is_cut_short_leaves_no_mixture_and_loses_nothing(next_job, tiny, unbroken, tmp_path):
    """The old shards have the new ones' names and sizes, so that a mixture of the two would load."""
    moeq.quantize(tiny_checkpoint(tmp_path / "other", seed=1), old := tmp_path / "old", **JOB)
    moeq.quantize(tiny, wanted := tmp_path / "wanted", **next_job)
    mine = {"mmlu.json": b"{}"}
    (old / "mmlu.json").write_bytes(b"{}")
    with failing_at(0, None) as steps:
        moeq.quantize(tiny, shutil.copytree(old, tmp_path / "whole"), **JOB, overwrite=True)
    for point in range(steps.index("unlink") - 3, len(steps) + 1):
        interrupt(point, Killed(), tiny, out := shutil.copytree(old, tmp_path / str(point)), **JOB, overwrite=True)
        left = {name: data for name, data in file_bytes(out).items() if not name.startswith(".moeq-partial")}
        wholes = file_bytes(old), unbroken[0] | mine
        assert left in wholes or "config.json" not in left, f"a part loads after step {point}"
        assert any(left.items() <= whole.items() for whole in wholes), f"a mixture after step {point}"
        moeq.quantize(tiny, out, **next_job, overwrite=True)
        assert file_bytes(out) == file_bytes(wanted) | mine, f"after step {point}"


def test_a_file_put_in_the_way_during_a_run_costs_no_work(tiny, unbroken, tmp_path):
    def intrude(*arguments, original=driver._write_small_files):
        original(*arguments)
        (out / "config.json").write_text("mine")

    (out := tmp_path / "out").mkdir()
    with patch.object(driver, "_write_small_files", intrude), pytest.raises(MoeqError, match="did not write"):
        moeq.quantize(tiny, out, **JOB)
    assert (out / "config.json").read_text() == "mine"
    (out / "config.json").unlink()
    with failing_at(0, None) as taken:
        moeq.quantize(tiny, out, **JOB)
    assert "pwrite" not in taken and file_bytes(out) == unbroken[0]


def test_a_changed_job_says_what_changed_and_keeps_the_work(tiny, tmp_path):
    source, out = shutil.copytree(tiny, tmp_path / "source"), tmp_path / "out"
    interrupt(40, FULL_DISK, source, out, **JOB)
    before = file_bytes(tmp_path)
    with pytest.raises(MoeqError, match="scheme changed from mxfp4 to w8a8"):
        moeq.quantize(source, out, **JOB | {"scheme": "w8a8"})
    os.utime(source / "model-00001-of-00002.safetensors", (0, 0))
    with pytest.raises(MoeqError, match=r"model-00001-of-00002\.safetensors changed"):
        moeq.quantize(source, out, **JOB)
    assert file_bytes(tmp_path) == before
    moeq.quantize(source, out, scheme="w8a8", overwrite=True)
    assert moeq.verify(out, quick=True)["problems"] == []


@pytest.mark.parametrize("flags", [{"scheme": "nvfp4"}, {"bits": 6}], ids=["gptq", "bits"])
def test_a_calibrated_run_resumes_unless_its_text_changed(flags, tmp_path):
    tiny_model("qwen3_moe", source := tmp_path / "source", layers=3, tokenizer=True)
    (text := tmp_path / "text.txt").write_text(words := "".join(random.Random(0).choices("abc def\n", k=600)))
    flags |= {"calibration": text}
    with failing_at(0, None) as steps:
        moeq.quantize(source, tmp_path / "unbroken", **flags)
    writes = [number for number, name in enumerate(steps, 1) if name == "pwrite"]
    for share in (0.5, 0.9):
        interrupt(writes[int(share * len(writes))], FULL_DISK, source, out := tmp_path / str(share), **flags)
        text.write_text(words.upper())
        with pytest.raises(MoeqError, match="calibration text changed"):
            moeq.quantize(source, out, **flags)
        text.write_text(words)
        moeq.quantize(source, out, **flags)
        assert file_bytes(out) == file_bytes(tmp_path / "unbroken")
