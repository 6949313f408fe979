"""Reads from one safetensors file, which stop if it is no longer the file whose header was read."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moeq.checkpoint.header import Header, parse_header
from moeq.errors import MoeqError, RunError

Version = tuple[int, int, int]


@dataclass
class ShardFile:
    """A safetensors file and its header. No descriptor is held, since a model may have thousands of shards."""

    path: Path
    header: Header
    version: Version | None = None
    """None while the header is known only from the Hub."""

    @classmethod
    def open(cls, path: Path) -> "ShardFile":
        """Reads the header of a file on disk."""
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                header = parse_header(path, status.st_size, lambda at, length: os.pread(file.fileno(), length, at))
        except OSError as error:
            raise MoeqError(f"Cannot read {path}: {error.strerror}.") from None
        return cls(path, header, _version_of(status))

    def read_into(self, offset: int, data: np.ndarray) -> None:
        """Fills `data` from `offset` on. The version is compared after the read, so a write during it counts too."""
        if self.version is None:
            self._adopt_download()
        done = 0
        try:
            with self.path.open("rb", buffering=0) as file:
                while done < len(data) and (count := os.preadv(file.fileno(), [data[done:].data], offset + done)):
                    done += count
                version = _version_of(os.fstat(file.fileno()))
        except OSError as error:
            raise RunError(f"Cannot read {self.path}: {error.strerror}.") from None
        if done < len(data) or version != self.version:
            raise RunError(f"{self.path} has changed since moeq opened it. Start again once nothing is writing to it.")

    def _adopt_download(self) -> None:
        downloaded = ShardFile.open(self.path)
        if downloaded.header != self.header:
            raise RunError(f"{self.path} is not the file that the Hub described. Delete it from the cache, and rerun.")
        self.version = downloaded.version


def _version_of(status: os.stat_result) -> Version:
    """Returns what changes when a file is written or replaced. A copy can keep the old mtime, but not the ctime."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
