"""Durable writes, and checks of what a file system must be able to do before a job starts on it."""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moeq.checkpoint.free_space import nearest_existing
from moeq.errors import MoeqError, RunError

NOT_SUPPORTED = {errno.EINVAL, errno.EBADF, errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK, errno.ESPIPE}
MOUNTS = Path("/proc/self/mounts")
BUCKET_MOUNTS = {"fuse.gcsfuse", "fuse.s3fs", "fuse.rclone"}
"""The file system types of bucket mounts, which are refused.

They accept a write in the middle of a file, and then upload the whole file again: 5 GB for each expert.
"""
WRITE_ELSEWHERE = "Give an -o on a local disk, and copy the result here."

sync_data = getattr(os, "fdatasync", os.fsync)  # macOS has no fdatasync


@contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    """Turn a failed write into an error that says how to resume."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {error.filename or folder}: {error.strerror}. Finished work is kept: "
            "mend that, then run the same command to resume."
        ) from None


def sync_folder(folder: Path) -> None:
    """Make a folder's entries durable. A file system that cannot do so has nothing to wait for."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in NOT_SUPPORTED:
            raise
    finally:
        os.close(descriptor)


def write_durably(path: Path, data: bytes) -> None:
    """Write a file, and wait until its bytes are on disk."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def copy_durably(source: Path, path: Path) -> None:
    """Copy a file, and wait until the copy is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, path)
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def files_under(folder: Path) -> set[str]:
    """Return the relative path of each file under `folder`. A link counts as a file, and is never followed."""
    found = set()
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        found |= {Path(parent, name).relative_to(folder).as_posix() for name in [*files, *links]}
    return found


def check_file_system(path: Path) -> None:
    """Refuse a `path` where files cannot be made, locked, or written at any offset. Nothing is left behind."""
    folder = nearest_existing(path)
    if (kind := _file_system_type(folder)) in BUCKET_MOUNTS:
        raise MoeqError(f"{folder} is a bucket mount ({kind}), where shards cannot be filled in. {WRITE_ELSEWHERE}")
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            with _needs(folder, "locks (flock)"):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with _needs(folder, "writes in the middle of a file"):
                file.truncate(2)
                os.pwrite(file.fileno(), b"\0", 1)
    except OSError as error:
        raise MoeqError(f"Cannot write in {folder}: {error.strerror}. Choose another -o.") from None


@contextmanager
def _needs(folder: Path, ability: str) -> Iterator[None]:
    """Turn a "not supported" error into a refusal that names the missing ability."""
    try:
        yield
    except OSError as error:
        if error.errno not in NOT_SUPPORTED:
            raise
        raise MoeqError(f"The file system of {folder} has no {ability}. {WRITE_ELSEWHERE}") from None


def _file_system_type(folder: Path) -> str | None:
    """Return the type of the mount that holds `folder`, where the system lists its mounts."""
    if not MOUNTS.exists():
        return None
    mounts = [line.split() for line in os.fsdecode(MOUNTS.read_bytes()).splitlines()]
    types = {Path(point.replace("\\040", " ")): kind for _, point, kind, *_ in mounts}
    return next((types[point] for point in (folder, *folder.parents) if point in types), None)
