"""The shard writer: it puts each task's bytes at their planned offsets, and then enters the task in the journal."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from zlib_ng import zlib_ng

from moeq.errors import RunError
from moeq.pipeline.disk import sync_data, sync_folder
from moeq.pipeline.journal import Extent, Journal, delete_journals, journal_files
from moeq.pipeline.plan import Plan
from moeq.pipeline.tasks import Piece
from moeq.pipeline.work_folder import WorkFolder


def create_shards(plan: Plan, work: WorkFolder) -> None:
    """Create each shard with its header and its full size, unless an earlier run's shards can be filled further."""
    shards = {work.checkpoint / shard.name: shard for shard in plan.tensor_files}
    if not all(path.exists() and path.stat().st_size == shard.size for path, shard in shards.items()):
        delete_journals(work.path)  # they vouch only for files that are still there
    if journal_files(work.path):
        return
    for path, shard in shards.items():
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as file:
            file.write(shard.header)
            file.truncate(shard.size)
            os.fsync(file.fileno())
    for folder in {work.checkpoint, *(path.parent for path in shards)}:
        sync_folder(folder)


def shard_checksums(plan: Plan, finished: Mapping[int, list[Extent]]) -> dict[str, str]:
    """Return each shard's CRC-32, combined from those of the extents in the journal.

    The extents must follow each other with no gap, which proves that every byte was written.
    """
    crcs = [zlib_ng.crc32(shard.header) for shard in plan.shards]
    ends = [len(shard.header) for shard in plan.shards]
    for number, offset, length, crc in sorted(extent for extents in finished.values() for extent in extents):
        if offset == ends[number]:
            crcs[number] = zlib_ng.crc32_combine(crcs[number], crc, length)
            ends[number] += length
    for shard, end in zip(plan.shards, ends, strict=True):
        if end != shard.size:
            raise RunError(f"{shard.name} was not written past byte {end:,}. Run the same command to resume.")
    return {shard.name: f"{crc:08x}" for shard, crc in zip(plan.shards, crcs, strict=True)}


class ShardWriter:
    """A writer of tasks' bytes into the shards of a work folder. Many threads may `write` while one calls `commit`."""

    def __init__(self, plan: Plan, work: WorkFolder) -> None:
        self._places, self._placements = plan.places, plan.placements
        self._paths: list[Path] = [work.checkpoint / shard.name for shard in plan.shards]
        self._journal = Journal(work.path)
        self._uncommitted: dict[int, list[Extent]] = {}
        self._lock = threading.Lock()

    def write(self, number: int, pieces: Iterable[Piece]) -> None:
        """Write all the pieces of the task with this number."""
        extents, descriptors = [], {}
        try:
            for name, offset, data in self._as_stored(pieces):
                shard, start = self._places[name]
                if shard not in descriptors:
                    descriptors[shard] = os.open(self._paths[shard], os.O_WRONLY)
                extents.append(Extent(shard, start + offset, len(data), zlib_ng.crc32(data.data)))
                done = 0
                while done < len(data):
                    done += os.pwrite(descriptors[shard], data[done:].data, start + offset + done)
        finally:
            for descriptor in descriptors.values():
                os.close(descriptor)
        with self._lock:
            self._uncommitted[number] = extents

    def _as_stored(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Yield pieces of the model's tensors as pieces of the stored ones."""
        for name, offset, data in pieces:
            if name in self._placements:
                yield from self._placements[name].split(offset, data)
            else:
                yield name, offset, data

    def commit(self) -> None:
        """Make the written tasks durable: first their bytes, and only then the journal lines that vouch for them."""
        with self._lock:
            finished, self._uncommitted = self._uncommitted, {}
        if not finished:
            return
        for shard in {extent.shard for extents in finished.values() for extent in extents}:
            descriptor = os.open(self._paths[shard], os.O_WRONLY)
            try:
                sync_data(descriptor)
            finally:
                os.close(descriptor)
        self._journal.append(finished)
