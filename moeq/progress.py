"""Progress on stderr, shown when the "moeq" logger is at INFO: a bar on a terminal, plain lines elsewhere."""

import logging
import sys
import threading
import time

from tqdm import tqdm

log = logging.getLogger("moeq")

SECONDS_BETWEEN_LINES = 10


class Progress:
    """Counts bytes. Threads may share it."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self._label, self._total, self._initial, self.done = label, total, done, done
        self._began = self._last_line = time.monotonic()
        self._lock = threading.Lock()
        shown = log.isEnabledFor(logging.INFO) and sys.stderr.isatty()
        self._bar = tqdm(desc=label, total=total, initial=done, unit="B", unit_scale=True) if shown else None

    def advance(self, count: int) -> None:
        with self._lock:
            self.done += count
            if self._bar is not None:
                self._bar.update(count)
            elif time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
                self._print_line()

    def _print_line(self) -> None:
        self._last_line = time.monotonic()
        rate = (self.done - self._initial) / max(self._last_line - self._began, 1e-9)
        left = tqdm.format_interval((self._total - self.done) / rate) if rate else "unknown"
        share = self.done / max(self._total, 1)
        log.info(f"{self._label}: {share:.0%} of {size_text(self._total)}, {size_text(rate)}/s, ETA {left}")

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self.done > self._initial:
            self._print_line()


def size_text(count: float) -> str:
    """In decimal units, as the Hub counts."""
    unit = min((len(str(int(count))) - 1) // 3, 4)
    return f"{count / 1000**unit:.{2 if unit else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"
