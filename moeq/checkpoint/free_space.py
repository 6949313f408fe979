"""Whether all that a run writes fits on the disks, which may be one file system or several."""

import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from moeq.display.text import size_text
from moeq.errors import MoeqError


class Need(NamedTuple):
    """The room that one part of a run takes under a folder, which need not exist yet."""

    what: str
    folder: Path
    nbytes: int
    way_out: str
    """How to take that part elsewhere, in words that follow "or"."""


def require_space(needs: Iterable[Need]) -> None:
    """Refuse a run whose needs do not fit."""
    if message := shortage(needs):
        raise MoeqError(message)


def shortage(needs: Iterable[Need]) -> str | None:
    """Return a message for the first file system that cannot hold all of its needs, or None if all fit."""
    by_device = defaultdict(list)
    for need in needs:
        if need.nbytes > 0:
            by_device[device_of(need.folder)].append(need)
    for sharing in by_device.values():
        folder = nearest_existing(sharing[0].folder)
        usage = shutil.disk_usage(folder)
        if usage.total and sum(need.nbytes for need in sharing) > usage.free:  # some network file systems give no size
            sizes = " and ".join(f"{size_text(need.nbytes)} for {need.what}" for need in sharing)
            ways_out = ", or ".join(need.way_out for need in sharing)
            return f"The run needs {sizes}, and {folder} has {size_text(usage.free)} free. Free some, or {ways_out}."
    return None


def device_of(path: Path) -> int:
    """Return the number of the file system that holds a path, or would."""
    return nearest_existing(path).stat().st_dev


def nearest_existing(path: Path) -> Path:
    """Return the path if it exists, and else the nearest folder above it that does."""
    return next(folder for folder in (path, *path.parents) if folder.exists())
