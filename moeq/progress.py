"""Progress of long jobs: a bar on a terminal, and lines in the "moeq" logger elsewhere."""

import io
import logging
import sys
from typing import Any

from tqdm import tqdm

log = logging.getLogger("moeq")

SECONDS_TO_FIRST_LINE = 10
SECONDS_BETWEEN_LINES = 300
LINE = "{desc}: {percentage:.0f}% of {total_fmt}B, {rate_fmt}, ETA {remaining}"


class _LoggedBar(tqdm):
    """A progress bar that is written to the log as whole lines: one with an early ETA, then few, and one at its end."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.n > self.initial:
            log.info(str(self))
            self.mininterval = SECONDS_BETWEEN_LINES


def progress_bar(label: str, total: int, done: int = 0) -> tqdm:
    """Return a bar that counts bytes, and shows only when the "moeq" logger is at INFO."""
    counts: dict[str, Any] = {"desc": label, "total": total, "initial": done, "unit": "B", "unit_scale": True}
    if log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        return tqdm(**counts)
    return _LoggedBar(**counts, file=io.StringIO(), bar_format=LINE, mininterval=SECONDS_TO_FIRST_LINE, miniters=1)
