"""The command line, run in this process."""

import logging
import sys
from unittest.mock import patch

from moeq import cli


def run_moeq(capsys, *arguments):
    """The exit status, stdout and stderr."""
    log = logging.getLogger("moeq")
    before = log.handlers, log.propagate, log.level
    try:
        with patch.object(sys, "argv", ["moeq", *map(str, arguments)]):
            cli.main()
    except SystemExit as stop:
        return stop.code, *capsys.readouterr()
    finally:
        log.handlers, log.propagate = before[:2]
        log.setLevel(before[2])
    raise AssertionError("The command line always exits.")
