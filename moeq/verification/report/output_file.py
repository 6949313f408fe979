"""The file that `--report` writes, which must be new or an earlier report."""

import os
from pathlib import Path

from moeq.checkpoint.location import expanded
from moeq.checkpoint.reader import CONFIG
from moeq.errors import MoeqError, RunError

SIGNATURE = b"Made by moeq "
"""The words in a report's footer by which an earlier report is recognised."""
FOOTER_BYTES = 1024


def report_path(typed: str | Path) -> Path:
    """Return the path to write the report to, or refuse one that would harm a file or a model."""
    path = expanded(typed)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise MoeqError(f"Cannot write the report to {path}. Give a file's name, in a folder that you can write in.")
    if path.is_file() and not _is_replaceable(path):
        raise MoeqError(f"{path} exists, and is not a report of moeq's, so it is never replaced. Choose another name.")
    real = path.resolve()
    if (real.parent / CONFIG).exists() and real.suffix.lower() not in (".html", ".htm"):
        raise MoeqError(f"A loader could take {path} for part of the model beside it. Give a name that ends in .html.")
    return path


def write_report(path: Path, page: str) -> None:
    """Write the report, after checking its path again, since the checks may have taken hours."""
    try:
        report_path(path).write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise RunError(f"Cannot write the report to {path}: {error.strerror}.") from None


def _is_replaceable(path: Path) -> bool:
    """Return whether a file is a report, or is empty, as `mktemp` leaves it."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - FOOTER_BYTES, 0))
        footer = file.read()
    return not footer or (SIGNATURE in footer and b"</html>" in footer)
