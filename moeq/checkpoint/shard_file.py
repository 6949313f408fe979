"""Reading from one safetensors file, with a check that it is still the file whose header was read."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from moeq.checkpoint.header import Header, parse_header
from moeq.errors import MoeqError, RunError

if TYPE_CHECKING:
    from moeq.checkpoint.hub_file import HubFile

FileStamp = tuple[int, int, int]
"""A file's size, mtime and ctime, which change when it is written or replaced."""


@dataclass
class ShardFile:
    """A safetensors file and its header. No descriptor is held, since a model may have thousands of shards."""

    path: Path
    header: Header
    stamp: FileStamp | None = None
    """The file's stamp when its header was read, or None while the header is known only from the Hub."""
    hub_file: "HubFile | None" = None
    """The file on the Hub, if the header was read from there."""

    @property
    def on_disk(self) -> bool:
        """Whether the file is local, or has been downloaded by now."""
        return self.stamp is not None or self.path.is_file()

    @classmethod
    def open(cls, path: Path) -> "ShardFile":
        """Read the header of a file on disk."""
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                header = parse_header(path, status.st_size, lambda at, length: os.pread(file.fileno(), length, at))
        except OSError as error:
            raise MoeqError(f"Cannot read {path}: {error.strerror}.") from None
        return cls(path, header, _stamp_of(status))

    def read_into(self, offset: int, data: np.ndarray) -> None:
        """Fill `data` with the file's bytes from `offset` on.

        The stamp is compared after the read, so a write during the read is caught too.
        """
        if self.stamp is None:
            self._adopt_download()
        done = 0
        try:
            with io.FileIO(self.path) as file:
                while done < len(data):
                    count = os.preadv(file.fileno(), [data[done:].data], offset + done)
                    if count == 0:
                        break
                    done += count
                stamp = _stamp_of(os.fstat(file.fileno()))
        except OSError as error:
            raise RunError(f"Cannot read {self.path}: {error.strerror}.") from None
        if done < len(data) or stamp != self.stamp:
            raise RunError(f"{self.path} has changed since moeq opened it. Start again once nothing is writing to it.")

    def _adopt_download(self) -> None:
        """Take the stamp of the file that has been downloaded, if its header is the one that the Hub gave."""
        downloaded = ShardFile.open(self.path)
        if downloaded.header != self.header:
            raise RunError(f"{self.path} is not the file that the Hub described. Delete it from the cache, and rerun.")
        self.stamp = downloaded.stamp


def _stamp_of(status: os.stat_result) -> FileStamp:
    """Return a file's stamp. A copy can keep the old mtime, but not the ctime."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
