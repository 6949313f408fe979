"""The work folder beside OUT: one run owns it at a time, it outlives a crash, and OUT appears from it whole."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from moeq.checkpoint.documents import Json, json_bytes
from moeq.checkpoint.record import RECORD
from moeq.errors import MoeqError, RunError


@contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {error.filename or folder}: {error.strerror}. Finished work is kept: "
            "mend that, then run the same command to resume."
        ) from None


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


class Staging:
    """<OUT>.moeq-partial holds `job.json`, the journals, and `out`, which becomes OUT by one rename."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self.folder = output.with_name(f"{output.name}.moeq-partial")
        self.building = self.folder / "out"
        self._lock: int | None = None
        self._inherited = False

    def check_output(self, overwrite: bool) -> None:
        """Refuse an OUT that may not be replaced. An empty folder may."""
        output = self.output
        if not output.exists() or (output.is_dir() and not any(output.iterdir())):
            if os.path.ismount(output):
                raise MoeqError(f"{output} is a mount point, which cannot be replaced. Give a folder inside it.")
            return
        if not (output / RECORD).is_file():
            raise MoeqError(f"{output} exists, and moeq did not write it, so it is never replaced. Choose another -o.")
        if not overwrite:
            raise MoeqError(f"{output} already holds a moeq output. Add --overwrite, or choose another -o.")

    def claim(self, job: Json, overwrite: bool) -> bool:
        """Take the folder for `job`. True if an earlier run of the same job had published OUT and not cleaned up."""
        self._acquire()
        earlier = self.recall("job")
        self._inherited = earlier is not None
        if earlier is None:
            self._empty()
        elif self.recall("sealed") and not self.building.exists():
            if earlier == job and self.output.exists():
                return True
            self._empty()
        elif earlier != job:
            if not overwrite:
                raise MoeqError(
                    f"{self.folder} holds an unfinished run, and since then {_changes(earlier, job)}. "
                    "Restore that to resume, or add --overwrite to start again."
                )
            self._empty()
        self.check_output(overwrite)
        self.remember("job", job)
        self.building.mkdir(exist_ok=True)
        return False

    def _acquire(self) -> None:
        """The kernel drops the lock with the process, so a killed run never blocks the next."""
        path = self.folder / "lock"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise MoeqError(f"Cannot create {self.folder}: {error.strerror}. Choose another -o.") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock).st_ino != path.stat().st_ino:  # its owner finished between our opening and locking it
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError):
            os.close(lock)
            raise MoeqError(f"Another moeq run is writing {self.output}. Wait for it, or choose another -o.") from None
        self._lock = lock

    def remember(self, name: str, value: Any) -> None:
        temporary = self.folder / f"{name}.tmp"
        write_durably(temporary, json_bytes({name: value}))
        temporary.replace(self.folder / f"{name}.json")
        sync_folder(self.folder)

    def recall(self, name: str) -> Any:
        try:
            return json.loads((self.folder / f"{name}.json").read_bytes())[name]
        except (FileNotFoundError, ValueError):
            return None

    def publish(self, overwrite: bool) -> None:
        sync_folder(self.building)
        self.check_output(overwrite)  # hours may have passed
        self.remember("sealed", True)
        if self.output.exists():
            self.output.replace(self.folder / "replaced")
        self.building.replace(self.output)
        sync_folder(self.output.parent)

    def _empty(self) -> None:
        """`job.json` goes first, so that no later run trusts what is left."""
        self._inherited = False
        (self.folder / "job.json").unlink(missing_ok=True)
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != "lock":
                path.unlink()

    def __enter__(self) -> "Staging":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Give up the lock. Success and bad input leave nothing behind; after any other failure, work is kept."""
        if self._lock is None:
            return
        refused = isinstance(error, MoeqError) and not isinstance(error, RunError)
        try:
            if error is None or (refused and not self._inherited) or self.recall("job") is None:
                self._empty()
                (self.folder / "lock").unlink()
        finally:
            os.close(self._lock)
            self._lock = None
        with suppress(OSError):  # it is not empty
            self.folder.rmdir()


def _changes(earlier: Json, job: Json) -> str:
    changes = []
    for key in {**earlier, **job}:
        before, now = earlier.get(key), job.get(key)
        if before != now:
            is_digest = str(before).startswith("#") or str(now).startswith("#")
            changes.append(f"{key} changed" + ("" if is_digest else f" from {before} to {now}"))
    return "; ".join(changes[:5])
