"""The `moeq` program, and `python -m moeq`, which is how torchrun starts it."""

import atexit
import gc

from moeq import cli


def main() -> None:
    """Run the command line as a process of its own."""
    atexit.register(gc.freeze)  # else Python ends by searching all modules' objects for cycles: a second, with torch
    cli.main()


if __name__ == "__main__":
    main()
