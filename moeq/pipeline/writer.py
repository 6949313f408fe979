"""Writes at planned offsets, and a journal of the tasks whose bytes are known to be on disk."""

import json
import os
import threading
import uuid
from collections.abc import Iterable
from pathlib import Path

from zlib_ng import zlib_ng

from moeq.errors import RunError
from moeq.pipeline.disk import sync_folder
from moeq.pipeline.plan import Plan
from moeq.pipeline.tasks import Piece
from moeq.pipeline.work_folder import Staging

Written = tuple[int, int, int, int]
"""A shard's number, an offset, a length, and the CRC-32 of those bytes."""

sync_data = getattr(os, "fdatasync", os.fsync)


def read_journals(staging: Staging) -> dict[int, list[Written]]:
    """What each finished task wrote, by the task's number. A line that a crash tore is simply work to do again."""
    finished = {}
    for journal in staging.journals:
        for line in journal.read_bytes().splitlines():
            try:
                task, written = json.loads(line)
            except (ValueError, TypeError):
                continue
            finished[task] = [tuple(piece) for piece in written]
    return finished  # type: ignore[return-value]


def create_shards(plan: Plan, staging: Staging) -> None:
    """Give each shard its header and its size. The journals vouch only for files that are still there."""
    paths = [staging.building / shard.name for shard in plan.shards]
    if all(path.exists() and path.stat().st_size == shard.size for path, shard in zip(paths, plan.shards, strict=True)):
        if staging.journals:
            return
    else:
        for journal in staging.journals:
            journal.unlink()
        sync_folder(staging.folder)
    for path, shard in zip(paths, plan.shards, strict=True):
        with path.open("wb") as file:
            file.write(shard.header)
            file.truncate(shard.size)
            os.fsync(file.fileno())
    sync_folder(staging.building)


def shard_checksums(plan: Plan, finished: dict[int, list[Written]]) -> dict[str, str]:
    """Each whole file's CRC-32, from those of its pieces. That they fit together proves every byte was written."""
    crcs = [zlib_ng.crc32(shard.header) for shard in plan.shards]
    ends = [len(shard.header) for shard in plan.shards]
    for number, offset, length, crc in sorted(piece for written in finished.values() for piece in written):
        if offset == ends[number]:
            crcs[number], ends[number] = zlib_ng.crc32_combine(crcs[number], crc, length), offset + length
    for shard, end in zip(plan.shards, ends, strict=True):
        if end != shard.size:
            raise RunError(f"{shard.name} was not written past byte {end:,}. Run the same command to resume.")
    return {shard.name: f"{crc:08x}" for shard, crc in zip(plan.shards, crcs, strict=True)}


class Writer:
    """Many threads may `write`, while one calls `commit`."""

    def __init__(self, plan: Plan, staging: Staging) -> None:
        self._places = plan.places
        self._paths: list[Path] = [staging.building / shard.name for shard in plan.shards]
        self._journal = staging.folder / f"journal-{uuid.uuid4().hex}"
        self._unsynced: list[tuple[int, list[Written]]] = []
        self._lock = threading.Lock()

    def write(self, task: int, pieces: Iterable[Piece]) -> None:
        written, descriptors = [], {}
        try:
            for name, offset, data in pieces:
                shard, start = self._places[name]
                if shard not in descriptors:
                    descriptors[shard] = os.open(self._paths[shard], os.O_WRONLY)
                written.append((shard, start + offset, len(data), zlib_ng.crc32(data.data)))
                done = 0
                while done < len(data):
                    done += os.pwrite(descriptors[shard], data[done:].data, start + offset + done)
        finally:
            for descriptor in descriptors.values():
                os.close(descriptor)
        with self._lock:
            self._unsynced.append((task, written))

    def commit(self) -> None:
        """Make finished tasks durable: first their bytes, and only then the journal lines that vouch for them."""
        with self._lock:
            tasks, self._unsynced = self._unsynced, []
        if not tasks:
            return
        for shard in {shard for _, written in tasks for shard, *_ in written}:
            descriptor = os.open(self._paths[shard], os.O_WRONLY)
            try:
                sync_data(descriptor)
            finally:
                os.close(descriptor)
        with self._journal.open("a") as journal:
            journal.write("\n" + "\n".join(json.dumps(task, separators=(",", ":")) for task in tasks))
            journal.flush()
            sync_data(journal.fileno())
