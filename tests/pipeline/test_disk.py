"""File systems that are not a local disk: moeq works on them, or refuses at the start."""

import errno
import fcntl
import os
import shutil
import stat

import pytest

import moeq
from moeq.errors import MoeqError
from moeq.pipeline import disk
from tests.support.tiny import file_bytes


def failing(code):
    def call(*_):
        raise OSError(code, os.strerror(code))

    return call


def test_a_file_system_with_no_folder_sync_and_no_size_works(tiny, tmp_path, monkeypatch):
    moeq.quantize(tiny, tmp_path / "local", scheme="fp8")

    def fsync(descriptor, real=os.fsync):
        (failing(errno.EINVAL) if stat.S_ISDIR(os.fstat(descriptor).st_mode) else real)(descriptor)

    usage = shutil.disk_usage(tmp_path)._replace(total=0, used=0, free=0)
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    moeq.quantize(tiny, tmp_path / "out", scheme="fp8")
    assert file_bytes(tmp_path / "out") == file_bytes(tmp_path / "local")


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("owner", "name", "code", "cause"),
    [
        (fcntl, "flock", errno.ENOSYS, "has no locks.*local disk"),
        (fcntl, "flock", errno.ENOLCK, "has no locks.*local disk"),
        (os, "pwrite", errno.EINVAL, "writes in the middle.*local disk"),
        (os, "pwrite", errno.EROFS, "Read-only file system"),
    ],
)
def test_what_a_file_system_lacks_is_named_at_the_start(owner, name, code, cause, dry_run, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(owner, name, failing(code))
    with pytest.raises(MoeqError, match=cause) as refusal:
        moeq.quantize(tiny, tmp_path / "new" / "out", scheme="fp8", dry_run=dry_run)
    assert refusal.value.exit_code == 2 and not any(tmp_path.iterdir())


def test_locks_that_keep_nobody_out_are_refused(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with pytest.raises(MoeqError, match="grants a lock to all"):
        moeq.quantize(tiny, tmp_path / "out", scheme="fp8")
    assert not any(tmp_path.iterdir())


def test_a_bucket_mount_is_refused(tiny, tmp_path, monkeypatch):
    (bucket := tmp_path / "my bucket").mkdir()
    (mounts := tmp_path / "mounts").write_text(
        f"/dev/sda / ext4 rw 0 0\nmodels {tmp_path}/my\\040bucket fuse.gcsfuse rw 0 0\n"
    )
    monkeypatch.setattr(disk, "MOUNTS", mounts)
    with pytest.raises(MoeqError, match=r"bucket mount.*local disk"):
        moeq.quantize(tiny, bucket / "out", scheme="fp8")
    assert moeq.quantize(tiny, tmp_path / "my bucket 2", scheme="fp8")["shards"] == 1


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("output", ["file/out", "/proc/out", "loop", "loop/out", "x" * 250])
def test_an_output_that_cannot_be_written_is_refused(output, dry_run, tiny, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(MoeqError) as refusal:
        moeq.quantize(tiny, tmp_path / output, scheme="fp8", dry_run=dry_run)
    assert refusal.value.exit_code == 2 and output.removesuffix("/out") in str(refusal.value)


def test_free_space_is_checked_first(tiny, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(MoeqError, match=r"has 1\.00 kB free"):
        moeq.quantize(tiny, tmp_path / "out", scheme="fp8")
    assert not any(tmp_path.iterdir())
