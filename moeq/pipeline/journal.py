"""The journal: a list of the tasks whose bytes are known to be on disk, from which a run resumes.

Each process appends to a file of its own in the work folder, with one line of JSON for each task.
"""

import json
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from moeq.pipeline.disk import sync_data, sync_folder

JOURNAL_NAME = re.compile(r"journal-[0-9a-f]{32}")


class Extent(NamedTuple):
    """A range of bytes that a task wrote in one shard, with their CRC-32."""

    shard: int
    offset: int
    length: int
    crc32: int


class Journal:
    """This process's journal file, which is made by the first `append`."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"journal-{uuid.uuid4().hex}"

    def append(self, finished: Mapping[int, list[Extent]]) -> None:
        """Record durably what some tasks wrote, by task number. Their bytes must already be on disk."""
        with self._path.open("a") as file:
            for entry in finished.items():
                file.write("\n" + json.dumps(entry, separators=(",", ":")))
            file.flush()
            sync_data(file.fileno())


def journal_files(folder: Path) -> list[Path]:
    """Return the journals that all runs and ranks have left in a work folder."""
    return sorted(path for path in folder.iterdir() if JOURNAL_NAME.fullmatch(path.name))


def read_journals(folder: Path) -> dict[int, list[Extent]]:
    """Return what each finished task wrote, by task number."""
    finished = {}
    for path in journal_files(folder):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # a line that a crash tore is work to do again
                number, extents = json.loads(line)
                finished[number] = [Extent._make(extent) for extent in extents]
    return finished


def delete_journals(folder: Path) -> None:
    """Delete all journals in a work folder, so that no later run trusts the shards there."""
    for path in journal_files(folder):
        path.unlink()
    sync_folder(folder)
