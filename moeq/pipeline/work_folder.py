"""The work folder: one run owns it at a time, it outlives a crash, and the output appears from it whole."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from moeq.checkpoint.documents import json_bytes, read_json
from moeq.errors import MoeqError, RunError
from moeq.json_types import Json
from moeq.pipeline.disk import WRITE_ELSEWHERE, check_file_system, files_under, sync_folder, write_durably
from moeq.pipeline.fingerprint import changes_between
from moeq.pipeline.journal import JOURNAL_NAME, delete_journals
from moeq.pipeline.output_folder import files_to_replace, move_files, remove_empty_folders, remove_output, work_folders

STATE = "moeq-job.json"
NEXT_STATE = "moeq-job.tmp"
LOCK = "moeq-job.lock"
CHECKPOINT = "out"


class WorkFolder:
    """A work folder, which holds the job's state, the journals, and the checkpoint that is being built.

    The state names each file before it is made, and no other file is ever removed. An output that does not exist is
    built beside its place and appears by one rename. One that exists may be a mount point, private or somebody's
    current folder, so it is built inside and the files are moved up.
    """

    def __init__(self, output: Path) -> None:
        beside, inside = work_folders(output)
        self.output = output
        begun_beside = (beside / STATE).exists() or (beside / LOCK).exists()
        self.path = inside if output.is_dir() and not begun_beside else beside
        self.checkpoint = self.path / CHECKPOINT
        """The folder in which the checkpoint is built."""
        self.state: Json = {}
        """What outlives a crash: the job's fingerprint, the files that it builds, and how far it has come."""
        self._lock = FileLock(self.path / LOCK, timeout=0)
        self._resumed = False

    @property
    def is_begun(self) -> bool:
        """Whether a run is at work here, or has left its work."""
        return (self.path / STATE).exists()

    def check(self, fingerprint: Json, files: Collection[str], overwrite: bool) -> None:
        """Refuse a job that `claim` would refuse, and write nothing."""
        self._check_place()
        self._load_state()
        if not self.state.get("sealed"):
            self._check_job(fingerprint, overwrite)
            files_to_replace(self.output, files, overwrite)

    def claim(self, fingerprint: Json, files: Collection[str], overwrite: bool) -> bool:
        """Lock the folder for a job that writes `files`, and return whether an earlier run had done all of the job."""
        self._check_place()
        self._acquire()
        self._load_state()
        self._resumed = bool(self.state)
        if self.state.get("sealed"):  # it alone knows which files of a half-replaced output are moeq's
            self._move_into_place()
            if self.state["job"] == fingerprint and self.output.exists():
                return True
            self._discard()
        self._check_job(fingerprint, overwrite)
        files_to_replace(self.output, files, overwrite)
        if self.state.get("job") != fingerprint:
            self._discard()
        self.save_state(job=fingerprint)
        self.checkpoint.mkdir(exist_ok=True)
        return False

    def save_state(self, **changes: object) -> None:
        """Change some keys of the state, atomically and durably."""
        write_durably(self.path / NEXT_STATE, json_bytes(self.state | changes))
        (self.path / NEXT_STATE).replace(self.path / STATE)
        self.state |= changes
        sync_folder(self.path)

    def announce(self, files: Collection[str]) -> None:
        """Record that `files` are about to be built, and remove any that an earlier run built and this one will not."""
        self._remove_built(set(self.state.get("files", ())) - set(files))
        self.save_state(files=list(files))

    def deliver(self, overwrite: bool) -> None:
        """Seal the finished checkpoint, and move it to the output. Once it is sealed, any later run completes that."""
        sync_folder(self.checkpoint)
        self._resumed = True  # a refusal now must not cost the finished work
        replaced = files_to_replace(self.output, self.state["files"], overwrite)
        self.save_state(sealed=True, replaced=replaced)
        self._move_into_place()

    def _move_into_place(self) -> None:
        """Rename the checkpoint to a new output, or swap its files for the old ones in an output that exists."""
        if self.output.exists():
            remove_output(self.output, self.state["replaced"])
            self.save_state(replaced={})
            move_files(self.checkpoint, self.output)
        elif self.checkpoint.exists():
            self.checkpoint.replace(self.output)
            sync_folder(self.output.parent)

    def _check_place(self) -> None:
        if self.path.is_symlink() or self.path.is_file():
            raise MoeqError(
                f"moeq works in {self.path}, and did not make what is there. Move it, or choose another -o."
            )
        check_file_system(self.path)

    def _check_job(self, fingerprint: Json, overwrite: bool) -> None:
        """Refuse a job that differs from the unfinished one in this folder, unless `overwrite`."""
        if self.state and self.state["job"] != fingerprint and not overwrite:
            changes = changes_between(self.state["job"], fingerprint)
            raise MoeqError(
                f"{self.path} holds an unfinished run, and since then {changes}. "
                "Restore that to resume, or add --overwrite to start again."
            )

    def _acquire(self) -> None:
        """Take the lock. The kernel drops it with the process, so a killed run never blocks the next."""
        try:
            self._lock.acquire()
        except Timeout:
            raise MoeqError(
                f"Another moeq run is writing {self.output}. Wait for it, or choose another -o. "
                "If both are ranks of one job, give each --distributed."
            ) from None
        with suppress(Timeout), FileLock(self.path / LOCK, timeout=0):
            raise MoeqError(f"The file system of {self.path} grants a lock to all who ask. {WRITE_ELSEWHERE}")

    def _load_state(self) -> None:
        """Read the state of an earlier run, and refuse a folder that holds anything which it does not account for."""
        state = read_json(self.path / STATE) if (self.path / STATE).exists() else {}
        own = {STATE, NEXT_STATE, LOCK, *(f"{CHECKPOINT}/{name}" for name in state.get("files", ()))}
        for name in sorted(files_under(self.path)):
            if (self.path / name).is_symlink() or not (name in own or JOURNAL_NAME.fullmatch(name)):
                raise MoeqError(
                    f"moeq works in {self.path}, which holds {name}, and this moeq did not write that. "
                    "Move it, or choose another -o."
                )
        self.state = state

    def _remove_built(self, files: Collection[str]) -> None:
        for name in files_under(self.checkpoint).intersection(files):
            (self.checkpoint / name).unlink()
        for name in files:
            remove_empty_folders(self.checkpoint, name)

    def _discard(self) -> None:
        """Remove the work. The journals go first, so that no later run trusts what is left, and the state last."""
        self._resumed = False
        if not self.state:
            return
        delete_journals(self.path)
        self._remove_built(self.state.get("files", ()))
        with suppress(OSError):  # it became the output, or somebody has put a file there
            self.checkpoint.rmdir()
        (self.path / STATE).unlink()
        self.state = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Give up the lock. Success and bad input leave nothing behind; after any other failure, work is kept."""
        if not self._lock.is_locked:
            return
        refused = isinstance(error, MoeqError) and not isinstance(error, RunError)
        try:
            if error is None or (refused and not self._resumed):
                self._discard()
            (self.path / NEXT_STATE).unlink(missing_ok=True)
            (self.path / LOCK).unlink(missing_ok=True)
        finally:
            self._lock.release()
        with suppress(OSError):  # it is not empty
            self.path.rmdir()
