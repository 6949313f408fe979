"""The process around the command line: its standard streams, its log, its launcher and its exit."""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from moeq.errors import MoeqError

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

log = logging.getLogger("moeq")


def printable(text: str) -> str:
    """Escape control characters: names come from other people's files, and must not steer the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def show(result: Any, view: Callable[[Any], str], as_json: bool) -> None:
    """Print a command's result, as JSON or in the words of `view`."""
    print(json.dumps(result, indent=2) if as_json else printable(view(result)))


def started_by_torchrun() -> bool:
    """Say whether this process is a worker of torchrun, and so every rank was given the same command.

    The variables alone do not tell, since whatever a worker starts inherits them. Only a worker calls setsid.
    """
    return "TORCHELASTIC_RUN_ID" in os.environ and os.getsid(0) == os.getpid()


class _Handler(logging.StreamHandler):
    def format(self, record: logging.LogRecord) -> str:
        message = printable(record.getMessage())
        return f"Warning: {message}" if record.levelno > logging.INFO else message

    def handleError(self, record: logging.LogRecord) -> None:
        """Go on without stderr once its reader has left, as `head` does."""
        if isinstance(sys.exception(), BrokenPipeError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        else:
            super().handleError(record)


def set_up_streams() -> None:
    """Send the log to stderr. A closed stream gets the null device, or a shard could be opened under its number."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r" if name == "stdin" else "w"))
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a path or a model's answer may not fit the terminal's encoding
            stream.reconfigure(errors="backslashreplace")
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO)


def fail(error: MoeqError, as_json: bool) -> NoReturn:
    """Print an error and exit. torchrun ends with a summary of its own, so it is handed the message too."""
    text = f"Error: {printable(str(error))}"
    with suppress(OSError):
        if started_by_torchrun() and (error_file := os.environ.get("TORCHELASTIC_ERROR_FILE")):
            details = {"py_callstack": text, "timestamp": str(int(time.time()))}
            Path(error_file).write_text(json.dumps({"message": {"message": text, "extraInfo": details}}))
        print(text, file=sys.stderr)
    if as_json and not (started_by_torchrun() and os.environ.get("RANK", "0") != "0"):
        with suppress(OSError):
            print(json.dumps({"error": {"code": error.code, "message": str(error)}}, indent=2), flush=True)
    sys.exit(error.exit_code)
